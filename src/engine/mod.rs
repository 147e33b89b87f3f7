//! The engine: a model, planned and packed for one device.

mod embeddings;
mod executor;
mod measure;
mod options;

pub use self::embeddings::{Embeddings, Rejection};
pub(crate) use self::executor::Executor;
use self::options::Forgetting;
pub use self::options::{Device, EngineOptions, MAX_THREADS};
use crate::backend::measure::StepInfo;
use crate::error::{Error, Result};
use crate::model::Model;
use crate::pixels::Crop;
use crate::plan::Plan;

/// Turns crops into embeddings. It can move between threads; make one for each thread that embeds at once.
pub struct Engine {
    executor: Executor,
    steps: Vec<StepInfo>,
}

impl Engine {
    /// Plans the network and packs its weights. On CUDA, all device memory is allocated here.
    pub fn new(model: &Model, options: &EngineOptions) -> Result<Self> {
        let plan = match &options.forgetting {
            Forgetting::Under(policy) => Plan::new(model.nodes()).routed(policy.router(model)?),
            Forgetting::Unstated if model.has_adapters() => {
                return Err(Error::Policy("the model has forget adapters, so it needs its policy".into()));
            }
            Forgetting::Unstated | Forgetting::Frozen => Plan::new(model.nodes()),
        };
        let executor = Executor::new(model, &plan, options)?;
        Ok(Self { steps: executor.backend.steps(), executor })
    }

    /// Embeds any number of crops. On one device, a crop's embedding does not depend on the others in the call.
    pub fn embed(&mut self, crops: &[Crop]) -> Result<Embeddings> {
        Ok(Embeddings::new(self.executor.run(crops)?, self.executor.output_len, self.model().dimension()))
    }

    /// The model that it runs.
    pub fn model(&self) -> &Model {
        &self.executor.model
    }

    /// The device that it took; never [`Device::Auto`].
    pub fn device(&self) -> Device {
        self.executor.device
    }

    /// That device in words, such as `cuda:0 (Tesla T4)`.
    pub fn device_description(&self) -> &str {
        &self.executor.description
    }

    /// Why [`Device::Auto`] took the CPU although there is an NVIDIA driver.
    pub fn fallback_reason(&self) -> Option<&str> {
        self.executor.fallback_reason.as_deref()
    }

    /// How many crops run together.
    pub fn max_batch(&self) -> usize {
        self.executor.max_batch
    }
}

impl std::fmt::Debug for Engine {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "Engine({} on {})", self.model().architecture(), self.device_description())
    }
}
