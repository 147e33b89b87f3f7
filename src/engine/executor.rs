//! Runs a plan over any number of crops, on either back end.

use super::limits;
use super::options::{Device, EngineOptions, Precision};
use crate::backend::cost::Costs;
use crate::backend::cpu::{CpuBackend, Isa};
use crate::backend::cuda::{self, CudaBackend, KernelChoice, Setup};
use crate::backend::{Backend, Job, SLOTS};
use crate::error::{Error, Result};
use crate::model::Model;
use crate::pixels::Crop;
use crate::plan::{Plan, Step};

pub(crate) struct Executor {
    pub model: Model,
    pub device: Device,
    pub precision: Precision,
    pub description: String,
    pub fallback_reason: Option<String>,
    pub step_down_reason: Option<String>,
    kernels: KernelChoice,
    pub max_batch: usize,
    pub(super) backend: Box<dyn Backend>,
    pub output_len: usize,
}

impl Executor {
    pub fn new(model: &Model, plan: &Plan, options: &EngineOptions) -> Result<Self> {
        Self::choosing(model, plan, None, options)
    }

    /// Takes `integer` in place of `float` if the options ask for it, or leave it open and the device gains by it.
    pub fn choosing(model: &Model, float: &Plan, integer: Option<&Plan>, options: &EngineOptions) -> Result<Self> {
        options.check()?;
        let costs = if options.device == Device::Cpu { Costs::cpu(Isa::choose()?) } else { Costs::GPU };
        let plan =
            integer.filter(|it| options.precision == Precision::Int8 || costs.favour(it, float)).unwrap_or(float);
        let precision = if plan.steps.iter().any(Step::is_integer) { Precision::Int8 } else { Precision::Float };
        limits::check(plan).map_err(|fault| model.error(fault))?;
        let finish = |backend, device, description, max_batch| Self {
            model: model.clone(),
            device,
            precision,
            description,
            fallback_reason: None,
            step_down_reason: None,
            kernels: options.kernels,
            max_batch,
            backend,
            output_len: plan.result_len(),
        };
        match options.device {
            Device::Cpu => {
                let (isa, threads) = (Isa::choose()?, options.threads);
                let backend = CpuBackend::new(plan.clone(), model.input(), threads, isa)?;
                let plural = if threads == 1 { "" } else { "s" };
                let instructions = if precision == Precision::Int8 { isa.integer_name() } else { isa.name() };
                let description = format!("cpu ({instructions}, {threads} thread{plural})");
                Ok(finish(Box::new(backend), Device::Cpu, description, options.max_batch))
            }
            Device::Cuda(ordinal) => {
                let &EngineOptions { max_batch, batch_may_shrink, kernels, threads, .. } = options;
                let (model, plan, cache) = (model.clone(), plan.clone(), cuda::cache::folder());
                let setup = Setup { model, plan, max_batch, batch_may_shrink, kernels, threads, cache };
                let backend = CudaBackend::new(ordinal, setup)?;
                let (batch, rung, step_down_reason) =
                    (backend.max_batch(), backend.rung(), backend.step_down_reason.clone());
                let mut description = format!("cuda:{ordinal} ({})", backend.gpu().name);
                if step_down_reason.is_some() {
                    description += &format!(", on {rung}");
                }
                if batch < max_batch {
                    description += &format!(", in batches of {batch} for lack of memory");
                }
                let executor = finish(Box::new(backend), options.device, description, batch);
                Ok(Self { step_down_reason, kernels: KernelChoice::Settled(rung), ..executor })
            }
            Device::Auto => {
                let on = |device| Self::choosing(model, float, integer, &options.clone().device(device));
                on(Device::Cuda(0)).or_else(|cause| {
                    // With no driver there is no GPU to have passed over.
                    let fallback_reason = cuda::driver_version().is_ok().then(|| cause.to_string());
                    Ok(Self { fallback_reason, ..on(Device::Cpu)? })
                })
            }
        }
    }

    /// `options` with the device and the kernels that it took, for more plans of its model that need no check.
    pub fn settled(&self, options: &EngineOptions) -> EngineOptions {
        EngineOptions { device: self.device, kernels: self.kernels, ..options.clone() }
    }

    pub fn log_warnings(&self) {
        self.fallback_reason.iter().for_each(|reason| log::warn!("passing over the GPU, because {reason}"));
        self.step_down_reason.iter().for_each(|reason| log::warn!("{reason}"));
    }

    /// The plan's result for each crop, one after another.
    pub fn run<'a>(&mut self, crops: &[Crop<'a>]) -> Result<Vec<f32>> {
        if self.device == Device::Cpu && crops.iter().any(|crop| crop.image.is_on_gpu()) {
            return Err(Error::InvalidInput("a frame is in GPU memory, and this engine runs on the CPU".into()));
        }
        let job = |&crop: &Crop<'a>| Ok(Job { crop, domain_row: self.model.domain_row(crop.domain)? });
        let jobs = crops.iter().map(job).collect::<Result<Vec<Job>>>()?;
        let mut results = vec![0.0; crops.len() * self.output_len];
        self.run_jobs(&jobs, &mut results).inspect_err(|_| self.backend.abandon())?;
        Ok(results)
    }

    fn run_jobs(&mut self, mut jobs: &[Job], mut results: &mut [f32]) -> Result<()> {
        // Each batch is submitted before the one ahead of it is collected, so the device is never left waiting.
        let (mut slot, mut under_way) = (0, None);
        while !jobs.is_empty() {
            let offered = jobs.len().min(self.max_batch);
            self.backend.submit(slot, &jobs[..offered])?;
            let taken = self.backend.taken(slot, offered);
            let (output, rest) = results.split_at_mut(taken * self.output_len);
            (jobs, results) = (&jobs[taken..], rest);
            if let Some((slot, output)) = under_way.replace((slot, output)) {
                self.backend.collect(slot, output)?;
            }
            slot = (slot + 1) % SLOTS;
        }
        under_way.map_or(Ok(()), |(slot, output)| self.backend.collect(slot, output))
    }
}
