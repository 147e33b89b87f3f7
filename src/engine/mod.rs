//! The engine: a model, planned and packed for one device.

mod embeddings;
mod executor;
mod following;
mod frame;
mod limits;
mod measure;
mod options;

use std::collections::BTreeSet;

pub use self::embeddings::{Embeddings, Rejection};
pub(crate) use self::executor::Executor;
pub(crate) use self::frame::Slot;
pub use self::frame::{BoundingBox, Frame};
use self::options::Forgetting;
pub use self::options::{Device, EngineOptions, MAX_THREADS, Precision};
use crate::backend::measure::StepInfo;
use crate::error::{Error, Result};
use crate::file_stamp::FileStamp;
use crate::model::Model;
use crate::pixels::Crop;
use crate::plan::Plan;

/// Turns crops into embeddings. It can move between threads; a [`Service`](crate::Service) shares one.
pub struct Engine {
    executor: Executor,
    steps: Vec<StepInfo>,
    options: EngineOptions,
    /// Of the policy's file when it was last read, if it is followed.
    policy_stamp: Option<FileStamp>,
    /// The domain rows that the policy has been found to cover.
    covered: BTreeSet<usize>,
}

impl Engine {
    /// Plans the network and packs its weights. On CUDA, all device memory is allocated here, and the kernels are
    /// [checked](EngineOptions::verify).
    pub fn new(model: &Model, options: &EngineOptions) -> Result<Self> {
        let router = match &options.forgetting {
            Forgetting::Under(policy) => Some(policy.router(model)?),
            Forgetting::Unstated if model.has_adapters() => {
                return Err(Error::Policy("the model has forget adapters, so it needs its policy".into()));
            }
            Forgetting::Unstated | Forgetting::Frozen => None,
        };
        let (frozen, routed) = (Plan::new(model.nodes()), |plan| router.clone().into_iter().fold(plan, Plan::routed));
        let integer = match (model.ranges(), options.precision) {
            (None, Precision::Int8) => {
                let path = model.path().display();
                return Err(Error::InvalidInput(format!(
                    "{path}: it has no ranges for 8 bits; run `reid-engine quantize`"
                )));
            }
            (None, _) | (_, Precision::Float) => None,
            (Some(ranges), _) => Some(routed(frozen.in_8_bits(ranges))),
        };
        let mut executor = Executor::choosing(model, &routed(frozen), integer.as_ref(), options)?;
        if model.is_quantised() {
            executor.description += if executor.precision == Precision::Int8 { ", in 8 bits" } else { ", in float" };
        }
        executor.log_warnings();
        log::info!("{} is running on {}", model.architecture(), executor.description);
        Ok(Self {
            steps: executor.backend.steps(),
            executor,
            options: options.clone(),
            policy_stamp: None,
            covered: BTreeSet::new(),
        })
    }

    /// Embeds any number of crops. On one device, a crop's embedding does not depend on the others in the call.
    pub fn embed(&mut self, crops: &[Crop]) -> Result<Embeddings> {
        self.refresh_policy()?;
        let model = self.model().clone();
        if let Some(policy) = self.policy() {
            for crop in crops {
                let row = model.domain_row(crop.domain)?;
                if !self.covered.contains(&row) {
                    policy.check_covers(&model, crop.domain)?;
                    self.covered.insert(row);
                }
            }
        }
        let centres = crops.iter().map(|crop| model.centre(crop.domain)).collect::<Result<Vec<_>>>()?;
        let embeddings = Embeddings::new(self.executor.run(crops)?, self.executor.output_len, model.dimension());
        // The device has judged the policy by now, on the embedding as it was.
        Ok(embeddings.centred(&centres))
    }

    /// Embeds every box of every frame. Each box has a slot in the result, in order: with the embedding of its
    /// [clipped](BoundingBox::clip) crop, or with the reason that it has none.
    pub fn embed_frames(&mut self, frames: &[Frame]) -> Result<Embeddings> {
        self.embed_slots(&frames.iter().flat_map(|frame| frame.slots()).collect::<Vec<_>>())
    }

    pub(crate) fn embed_slots(&mut self, slots: &[Slot]) -> Result<Embeddings> {
        let crops: Vec<_> = slots.iter().flatten().copied().collect();
        Ok(self.embed(&crops)?.spread(slots.iter().map(|slot| slot.err())))
    }

    /// The model that it runs.
    pub fn model(&self) -> &Model {
        &self.executor.model
    }

    /// The device that it took; never [`Device::Auto`].
    pub fn device(&self) -> Device {
        self.executor.device
    }

    /// The precision that it took; never [`Precision::Auto`].
    pub fn precision(&self) -> Precision {
        self.executor.precision
    }

    /// Its device in words, such as `cuda:0 (Tesla T4)`, and its precision if the model is quantised.
    pub fn device_description(&self) -> &str {
        &self.executor.description
    }

    /// Why [`Device::Auto`] took the CPU although there is an NVIDIA driver.
    pub fn fallback_reason(&self) -> Option<&str> {
        self.executor.fallback_reason.as_deref()
    }

    /// Why it runs slower kernels than its GPU could take: the faster ones failed the [check](EngineOptions::verify).
    /// This is logged as a warning too.
    pub fn step_down_reason(&self) -> Option<&str> {
        self.executor.step_down_reason.as_deref()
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
