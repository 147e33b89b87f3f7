//! Runs a plan over any number of crops, on either back end.

use super::options::{Device, EngineOptions};
use crate::backend::cpu::{CpuBackend, Isa};
use crate::backend::cuda::{self, CudaBackend};
use crate::backend::{Backend, Job, SLOTS};
use crate::error::Result;
use crate::model::Model;
use crate::pixels::Crop;
use crate::plan::Plan;

pub(crate) struct Executor {
    pub model: Model,
    pub device: Device,
    pub description: String,
    pub fallback_reason: Option<String>,
    pub max_batch: usize,
    pub(super) backend: Box<dyn Backend>,
    pub output_len: usize,
}

impl Executor {
    pub fn new(model: &Model, plan: &Plan, options: &EngineOptions) -> Result<Self> {
        options.check()?;
        let finish = |backend, device, description| Self {
            model: model.clone(),
            device,
            description,
            fallback_reason: None,
            max_batch: options.max_batch,
            backend,
            output_len: plan.result_len(),
        };
        match options.device {
            Device::Cpu => {
                let (isa, threads) = (Isa::detect(), options.threads);
                let backend = CpuBackend::new(plan.clone(), model.input(), threads, isa)?;
                let plural = if threads == 1 { "" } else { "s" };
                Ok(finish(Box::new(backend), Device::Cpu, format!("cpu ({}, {threads} thread{plural})", isa.name())))
            }
            Device::Cuda(ordinal) => {
                let backend = CudaBackend::new(plan.clone(), model.input(), ordinal, options.max_batch)?;
                let description = format!("cuda:{ordinal} ({})", backend.gpu().name);
                Ok(finish(Box::new(backend), options.device, description))
            }
            Device::Auto => Self::new(model, plan, &options.clone().device(Device::Cuda(0))).or_else(|cause| {
                // With no driver there is no GPU to have passed over.
                let fallback_reason = cuda::driver_version().is_ok().then(|| cause.to_string());
                Ok(Self { fallback_reason, ..Self::new(model, plan, &options.clone().device(Device::Cpu))? })
            }),
        }
    }

    /// The plan's result for each crop, one after another.
    pub fn run<'a>(&mut self, crops: &[Crop<'a>]) -> Result<Vec<f32>> {
        let job = |&crop: &Crop<'a>| Ok(Job { crop, domain_row: self.model.domain_row(crop.domain)? });
        let jobs = crops.iter().map(job).collect::<Result<Vec<Job>>>()?;
        let mut results = vec![0.0; crops.len() * self.output_len];

        // Each batch is submitted before the one ahead of it is collected, so the device is never left waiting.
        let mut under_way = None;
        let batches = jobs.chunks(self.max_batch).zip(results.chunks_mut(self.max_batch * self.output_len));
        for ((batch, output), slot) in batches.zip((0..SLOTS).cycle()) {
            self.backend.submit(slot, batch)?;
            if let Some((slot, output)) = under_way.replace((slot, output)) {
                self.backend.collect(slot, output)?;
            }
        }
        if let Some((slot, output)) = under_way {
            self.backend.collect(slot, output)?;
        }
        Ok(results)
    }
}
