//! The engine's side of benchmarks: its steps, their times, and tuning.

use std::time::Duration;

use super::Engine;
use crate::backend::measure::StepInfo;
use crate::error::{Error, Result};

impl Engine {
    /// The planned steps, in the order that they run.
    pub fn steps(&self) -> &[StepInfo] {
        &self.steps
    }

    /// Runs one of the [`steps`](Self::steps) by itself for `batch` images, on whatever the last call left behind.
    pub fn time_step(&mut self, step: usize, batch: usize) -> Result<Duration> {
        if step >= self.steps.len() {
            return Err(Error::InvalidInput(format!("there is no step {step}: the plan has {}", self.steps.len())));
        }
        self.check_batch(batch)?;
        self.executor.backend.time_step(step, batch)
    }

    fn check_batch(&self, batch: usize) -> Result<()> {
        let most = self.max_batch();
        if !(1..=most).contains(&batch) {
            return Err(Error::InvalidInput(format!("the batch is {batch}, but must be from 1 to {most}")));
        }
        Ok(())
    }
}
