//! Timing for benchmarks.

use std::ops::Range;
use std::time::{Duration, Instant};

use super::CpuBackend;
use super::operator::name_of;
use crate::backend::measure::{Measure, Peak, StepInfo};
use crate::error::Result;

impl CpuBackend {
    fn time_groups(&self, groups: Range<usize>, batch: usize) -> Result<Duration> {
        let start = Instant::now();
        self.for_each_image(0..batch, |_, memory| {
            self.network.groups[groups.clone()].iter().for_each(|group| self.network.run_group(group, memory, 0))
        })?;
        Ok(start.elapsed())
    }
}

impl Measure for CpuBackend {
    fn steps(&self) -> Vec<StepInfo> {
        let plan = &self.network.plan;
        let info = |group: &Range<usize>| {
            StepInfo::new(plan, group.clone(), name_of(&plan.steps[group.clone()]), size_of::<f32>())
        };
        self.network.groups.iter().map(info).collect()
    }

    fn time_step(&mut self, step: usize, batch: usize) -> Result<Duration> {
        // Wakes the threads, as the step before would have.
        self.for_each_image(0..1, |_, _| ())?;
        self.time_groups(step..step + 1, batch)
    }

    fn peak(&mut self) -> Result<Peak> {
        Ok(super::peak::measure(&self.pool, self.network.isa))
    }

    fn time_network(&mut self, batch: usize) -> Result<Duration> {
        self.time_groups(0..self.network.groups.len(), batch)
    }
}
