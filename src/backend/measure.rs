//! What benchmarks ask of a back end.

use std::ops::Range;
use std::path::PathBuf;
use std::time::Duration;

use super::Job;
use crate::error::{Error, Result};
use crate::plan::{Plan, Step, Value};

/// One step of the planned network, for benchmarks.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct StepInfo {
    /// The graph node that it came from; the first, if several are fused.
    pub node: String,
    /// Its kind, such as `conv`. Kinds change as more is fused.
    pub operator: &'static str,
    /// The floating-point operations in one image's matrix products, counted as for direct convolution.
    pub flops: u64,
    /// The size of one image's inputs and outputs.
    pub bytes: u64,
    /// The size of its filters, which a batch shares.
    pub weight_bytes: u64,
}

impl StepInfo {
    /// `value_bytes` is the size of one number of a feature map or a filter in float.
    pub(crate) fn new(plan: &Plan, group: Range<usize>, operator: &'static str, value_bytes: usize) -> Self {
        let bytes_of = |value: Value| value.shape.len() * value.number_bytes(value_bytes);
        let steps = &plan.steps[group.clone()];
        Self {
            node: steps[0].node.clone(),
            operator,
            flops: steps.iter().map(Step::flops).sum(),
            bytes: plan.boundary(group).map(bytes_of).sum::<usize>() as u64,
            weight_bytes: steps.iter().map(|step| step.weight_bytes(value_bytes) as u64).sum(),
        }
    }
}

/// What [`Engine::tune`](crate::Engine::tune) found.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Tuning {
    /// Where the winners are kept.
    pub cache: PathBuf,
    /// One for each batch size that has a graph of its own.
    pub batches: Vec<TunedBatch>,
}

/// The network's time at one batch size.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct TunedBatch {
    /// The batch size.
    pub batch: usize,
    /// With the rule's choices.
    pub by_rule: Duration,
    /// With the winners.
    pub tuned: Duration,
}

/// The most that a device was seen to do, with nothing else to do.
#[derive(Clone, Copy, Debug, serde::Serialize)]
#[non_exhaustive]
pub struct Peak {
    /// Of fp16 products on a GPU's tensor cores, or of fp32 products on the engine's threads.
    pub flops_per_second: f64,
    /// Read and written by a copy that is too large for the caches.
    pub bytes_per_second: f64,
}

/// `time` does so many rounds, each of `amount`. The rounds double until they are long enough to time well.
pub(crate) fn highest_rate<E>(amount: usize, mut time: impl FnMut(usize) -> Result<Duration, E>) -> Result<f64, E> {
    const LONG_ENOUGH: Duration = Duration::from_millis(10);
    const TRIES: usize = 5;
    let mut rounds = 1;
    while time(rounds)? < LONG_ENOUGH && rounds < 1 << 24 {
        rounds *= 2;
    }
    let least = (0..TRIES).try_fold(Duration::MAX, |least, _| time(rounds).map(|time| time.min(least)))?;
    Ok((amount * rounds) as f64 / least.as_secs_f64())
}

/// Every timing runs on whatever the last batch left in memory.
pub(crate) trait Measure {
    fn steps(&self) -> Vec<StepInfo>;

    fn time_step(&mut self, step: usize, batch: usize) -> Result<Duration>;

    fn time_network(&mut self, batch: usize) -> Result<Duration>;

    fn time_staging(&mut self, _: &[Job]) -> Result<Duration> {
        Err(Error::InvalidInput("only the CUDA back end stages crops, and this engine is on the CPU".into()))
    }

    fn peak(&mut self) -> Result<Peak>;

    fn device_memory(&self) -> usize {
        0
    }

    fn tune(&mut self) -> Result<Tuning> {
        Err(Error::InvalidInput("only the CUDA back end has variants to tune, and this engine is on the CPU".into()))
    }
}
