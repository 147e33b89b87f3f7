//! Timing for benchmarks.

use std::time::{Duration, Instant};

use super::CpuBackend;
use crate::backend::measure::{Measure, StepInfo};
use crate::error::Result;
use crate::plan::Step;

impl Measure for CpuBackend {
    fn steps(&self) -> Vec<StepInfo> {
        let info =
            |step: &Step| StepInfo { node: step.node.clone(), operator: step.operator.name(), flops: step.flops() };
        self.network.plan.steps.iter().map(info).collect()
    }

    fn time_step(&mut self, step: usize, batch: usize) -> Result<Duration> {
        Ok(self.pool.install(|| {
            self.with_memory(|memory| {
                let start = Instant::now();
                (0..batch).for_each(|_| self.network.run_step(step, memory, 0));
                start.elapsed()
            })
        }))
    }
}
