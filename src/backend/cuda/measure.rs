//! Timing for benchmarks.

use std::time::Duration;

use super::CudaBackend;
use crate::backend::measure::{Measure, StepInfo};
use crate::error::Result;
use crate::plan::Step;

impl Measure for CudaBackend {
    fn steps(&self) -> Vec<StepInfo> {
        let info =
            |step: &Step| StepInfo { node: step.node.clone(), operator: step.operator.name(), flops: step.flops() };
        self.network.plan.steps.iter().map(info).collect()
    }

    fn time_step(&mut self, step: usize, batch: usize) -> Result<Duration> {
        self.network.time_step(&self.context, step, batch)
    }
}
