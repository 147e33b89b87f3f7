//! What this package's own tool, bindings, tests and benchmarks need. It is no part of the API, and changes without notice.

pub mod synthetic;
pub mod unix_time;

pub use crate::atomic_file::AtomicFile;
pub use crate::backend::measure::{Peak, StepInfo};
