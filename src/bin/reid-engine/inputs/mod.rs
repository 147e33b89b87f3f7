//! Reads what users give: pictures, video, boxes and labelled data sets.

pub mod boxes;
pub mod dataset;
pub mod decode;
pub mod files;
pub mod footage;
pub mod sources;
pub mod table;
