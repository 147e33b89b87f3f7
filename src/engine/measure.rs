//! The engine's side of benchmarks: its steps, their times, and tuning.

use std::time::Duration;

use super::Engine;
use crate::backend::Job;
use crate::backend::measure::{Peak, StepInfo, Tuning};
use crate::error::{Error, Result};
use crate::pixels::Crop;

impl Engine {
    /// The planned steps, in the order that they run.
    #[doc(hidden)]
    #[deprecated = "it was exported only for `reid-engine bench`"]
    pub fn steps(&self) -> &[StepInfo] {
        &self.steps
    }

    /// Runs one of the [`steps`](Self::steps) by itself for `batch` images, on whatever the last call left behind.
    #[doc(hidden)]
    #[deprecated = "it was exported only for `reid-engine bench`"]
    pub fn time_step(&mut self, step: usize, batch: usize) -> Result<Duration> {
        if step >= self.steps.len() {
            return Err(Error::InvalidInput(format!("there is no step {step}: the plan has {}", self.steps.len())));
        }
        self.check_batch(batch)?;
        self.executor.backend.time_step(step, batch)
    }

    /// Runs the network alone for `batch` images, on whatever the last call left behind: no resizing and no transfers.
    #[doc(hidden)]
    #[deprecated = "it was exported only for `reid-engine bench`"]
    pub fn time_network(&mut self, batch: usize) -> Result<Duration> {
        self.check_batch(batch)?;
        self.executor.backend.time_network(batch)
    }

    /// Does only the host's share of embedding a batch on a GPU: it lays the crops out for their upload.
    #[doc(hidden)]
    pub fn time_staging(&mut self, crops: &[Crop]) -> Result<Duration> {
        self.check_batch(crops.len())?;
        let jobs: Vec<_> = crops.iter().map(|&crop| Job { crop, domain_row: 0 }).collect();
        self.executor.backend.time_staging(&jobs)
    }

    /// Measures the most that the device can multiply and copy. It takes under a second, and on a GPU sixteen times
    /// the size of its L2 cache.
    #[doc(hidden)]
    pub fn measure_peak(&mut self) -> Result<Peak> {
        self.executor.backend.peak()
    }

    /// The bytes of GPU memory that it has allocated, which leaves out the driver's own. It is 0 on the CPU.
    pub fn device_memory(&self) -> usize {
        self.executor.backend.device_memory()
    }

    /// Times every way to run each step on this GPU, at each batch size up to [`max_batch`](Self::max_batch): its tiles,
    /// fused or apart, and for how many images at a time.
    ///
    /// This engine then uses the winners, and so do later ones, which find them in the user's cache folder. Embeddings
    /// stay the same to the bit. Embed a full batch first, since real values take longer than zeros. If the winners
    /// fail the [check](crate::EngineOptions::verify), that is an error and nothing changes.
    pub fn tune(&mut self) -> Result<Tuning> {
        self.executor.backend.tune()
    }

    fn check_batch(&self, batch: usize) -> Result<()> {
        let most = self.max_batch();
        if !(1..=most).contains(&batch) {
            return Err(Error::InvalidInput(format!("the batch is {batch}, but must be from 1 to {most}")));
        }
        Ok(())
    }
}
