//! What benchmarks ask of a back end.

use std::path::PathBuf;
use std::time::Duration;

use crate::error::Result;

/// One step of the planned network, for benchmarks.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct StepInfo {
    /// The graph node that it came from.
    pub node: String,
    /// Its kind, such as `conv`. Kinds change as more is fused.
    pub operator: &'static str,
    /// The floating-point operations in one image's matrix products.
    pub flops: u64,
}

/// What [`Engine::tune`](crate::Engine::tune) found.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Tuning {
    /// Where the winners are kept.
    pub cache: PathBuf,
}

/// Every timing runs on whatever the last batch left in memory.
pub(crate) trait Measure {
    fn steps(&self) -> Vec<StepInfo>;

    fn time_step(&mut self, step: usize, batch: usize) -> Result<Duration>;
}
