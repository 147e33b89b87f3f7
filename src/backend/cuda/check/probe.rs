//! Runs a built-in picture through the user's model on the GPU and on the CPU.
//!
//! Results that are close settle it. Results that are not may still be rounding, which an untrained network amplifies
//! without limit. So then each step is run by itself, and compared with the CPU's from the same inputs.

use std::collections::HashSet;

use super::steps::{Expected, Held};
use crate::backend::cpu::{CpuBackend, Isa};
use crate::backend::cuda::Setup;
use crate::backend::cuda::context::Launch;
use crate::backend::cuda::fault::Result;
use crate::backend::cuda::runner::Runner;
use crate::backend::{Backend, Job};
use crate::pixels::{Crop, Image, PixelFormat, Region, picture};

/// The distance between unit embeddings that the documentation promises.
const BOUND: f32 = 1e-2;
const WIDTH: usize = 64;
const HEIGHT: usize = 224;
/// The probe, and another crop to stand beside it in a batch, so that a kernel that mixes images up is seen. They are
/// of one picture, which is uploaded once.
const REGIONS: [Region; 2] =
    [Region { left: 0, top: 30, width: 56, height: 150 }, Region { left: 16, top: 120, width: 48, height: 104 }];

pub(in crate::backend::cuda) struct Probe<'a> {
    setup: &'a Setup,
    pixels: Vec<u8>,
    on_cpu: Vec<f32>,
}

impl<'a> Probe<'a> {
    /// It costs nothing until it is used.
    pub fn new(setup: &'a Setup) -> Self {
        Self { setup, pixels: Vec::new(), on_cpu: Vec::new() }
    }

    /// What the runner gets wrong, if anything.
    pub fn difference(&mut self, runner: &mut Runner) -> Result<Option<String>> {
        if self.on_cpu.is_empty() {
            self.pixels = picture(1, WIDTH, HEIGHT);
            self.on_cpu = self.run_on_cpu()?;
        }
        let (jobs, len) = (self.jobs(runner.network.max_batch)?, self.on_cpu.len());
        let mut alone = run(runner, &jobs[..1])?;
        let distance = alone.iter().zip(&self.on_cpu).map(|(a, b)| (a - b).powi(2)).sum::<f32>().sqrt();
        if (distance.is_nan() || distance > BOUND)
            && let Some(difference) = self.trace(runner, &jobs[..1], 0, &alone)?
        {
            return Ok(Some(difference));
        }
        for bucket in buckets_with_other_variants(runner)? {
            if alone.len() == len {
                alone.extend(run(runner, &jobs[1..2])?);
            }
            // Every variant sums in the same order, so the bits should not depend on the batch.
            let results = run(runner, &jobs[..bucket])?;
            let mut rows = results.chunks(len).zip(alone.chunks(len).cycle());
            if let Some(image) = rows.position(|(found, alone)| !is_same(found, alone))
                && let Some(difference) = self.trace(runner, &jobs[..bucket], image, &results[image * len..][..len])?
            {
                return Ok(Some(difference));
            }
        }
        Ok(None)
    }

    fn jobs(&self, count: usize) -> Result<Vec<Job<'_>>> {
        let image = Image::new(&self.pixels, WIDTH, HEIGHT, PixelFormat::Rgb)?;
        (0..count).map(|index| Ok(Job { crop: Crop::new(image, REGIONS[index % 2])?, domain_row: 0 })).collect()
    }

    fn run_on_cpu(&self) -> Result<Vec<f32>> {
        let Setup { model, plan, threads, .. } = self.setup;
        let mut backend = CpuBackend::new(plan.clone(), model.input(), *threads, Isa::choose()?)?;
        let mut result = vec![0.0; plan.result_len()];
        backend.submit(0, &self.jobs(1)?).and_then(|()| backend.collect(0, &mut result))?;
        Ok(result)
    }

    /// Runs a batch a pass at a time, and follows one image through it. `replayed` is what the graph made of that one.
    fn trace(&self, runner: &mut Runner, jobs: &[Job], image: usize, replayed: &[f32]) -> Result<Option<String>> {
        runner.network.poison(&runner.context)?;
        let batch = runner.load(0, jobs)?;
        let Runner { network, context, resizer, .. } = &*runner;
        let (plan, address_of) = (&network.plan, |value| network.address(value));
        // SAFETY: the arena holds every value for a batch.
        let held = unsafe { Held::new(context, plan, batch, &address_of) }?;
        let blame = |what: &str, how: &str| Ok(Some(format!("{what} differs from the CPU at batch {batch}: {how}")));

        if let Some(how) = held.difference(&Expected::resized(plan, &resizer.input, &jobs[image].crop), image)? {
            return blame("the resized picture (kernel resize)", &how);
        }
        let mut has_overflowed = false;
        for pass in &network.passes {
            let (expected, launch) = (held.expect(pass, image, 0, true)?, network.launch(pass, batch.into())?);
            held.run(pass, &launch)?;
            if expected.overflows {
                // That is the model's doing, and each picture reports it. Tame values let the later steps be judged.
                has_overflowed = true;
                held.overwrite(&expected.tamed(), image)?;
            } else if let Some(how) = held.difference(&expected, image)? {
                let kernels: Vec<_> = launch.sequence().map(|launch| launch.kernel).collect();
                return blame(
                    &format!("step {:?} (kernel {})", plan.steps[pass.steps.start].node, kernels.join(", ")),
                    &how,
                );
            }
        }
        let stepped = plan.outputs.iter().map(|&output| held.read(output, image)).collect::<Result<Vec<_>>>()?;
        if !has_overflowed && !is_same(&stepped.concat(), replayed) {
            return blame("the whole graph", "each step is right when it runs alone");
        }
        Ok(None)
    }
}

fn run(runner: &mut Runner, jobs: &[Job]) -> Result<Vec<f32>> {
    runner.network.poison(&runner.context)?;
    runner.submit(0, jobs)?;
    let mut results = vec![0.0; runner.taken(0) * runner.network.plan.result_len()];
    runner.collect(0, &mut results).map(|()| results)
}

fn is_same(a: &[f32], b: &[f32]) -> bool {
    a.iter().zip(b).all(|(a, b)| a == b || a.is_nan() && b.is_nan())
}

/// The smallest bucket of each set of variants, apart from batch 1's. A block's size makes a variant too.
fn buckets_with_other_variants(Runner { network, .. }: &Runner) -> Result<Vec<usize>> {
    let (mut seen, mut buckets) = (HashSet::new(), Vec::new());
    for bucket in network.buckets() {
        let launches = network.launches(bucket)?;
        let variants = launches.iter().flat_map(Launch::sequence).map(|launch| (launch.kernel, launch.threads));
        let is_new = seen.insert(variants.collect::<Vec<_>>());
        // One batch of several is checked even if no variant changes.
        if bucket == 2 || is_new && bucket > 1 {
            buckets.push(bucket);
        }
    }
    Ok(buckets)
}
