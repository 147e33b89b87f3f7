//! Writes what users get: rows, crops and pages.

pub mod crops;
pub mod html;
pub mod line_file;
pub mod overwrite;
pub mod pictures;
pub mod rows;
