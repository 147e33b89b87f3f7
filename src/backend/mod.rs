//! The two back ends, and the small trait through which the engine drives them.

pub(crate) mod cost;
pub(crate) mod cpu;
pub(crate) mod cuda;
pub(crate) mod measure;
#[cfg(test)]
mod tests;

use self::measure::Measure;
use crate::error::Result;
use crate::pixels::Crop;

/// The largest batch that an engine can be made for.
pub const MAX_BATCH: usize = 1024;

/// How many batches can be under way, so that one uploads while another runs.
pub(crate) const SLOTS: usize = 2;

#[derive(Clone, Copy)]
pub(crate) struct Job<'a> {
    pub crop: Crop<'a>,
    /// 0 is the mean path.
    pub domain_row: usize,
}

/// Runs one plan on batches of 1 to `max_batch` jobs.
pub(crate) trait Backend: Measure + Send {
    /// Starts a batch. Pixels that a GPU reads in place are needed until it is collected or abandoned.
    fn submit(&mut self, slot: usize, jobs: &[Job]) -> Result<()>;

    /// How many of the `offered` jobs the slot's batch has: fewer if the pixels of the rest did not fit.
    fn taken(&self, _slot: usize, offered: usize) -> usize {
        offered
    }

    /// Waits, after a failure, until no batch is reading the caller's pixels.
    fn abandon(&mut self) {}

    /// Waits for the slot's batch, and fills `output` with the plan's result for each of its jobs.
    fn collect(&mut self, slot: usize, output: &mut [f32]) -> Result<()>;
}
