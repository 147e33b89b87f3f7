//! Where and how an engine runs.

use std::path::PathBuf;
use std::str::FromStr;
use std::sync::Arc;

use crate::backend::MAX_BATCH;
use crate::backend::cuda::KernelChoice;
use crate::error::{Error, Result};
use crate::policy::Policy;

/// The most CPU threads that an engine can be given.
pub const MAX_THREADS: usize = 1024;

/// Where the network runs. Parses from `auto`, `cpu`, `cuda` and `cuda:N`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Device {
    /// GPU 0 if it works, otherwise the CPU. [`Engine::fallback_reason`](crate::Engine::fallback_reason) says why.
    #[default]
    Auto,
    /// The CPU.
    Cpu,
    /// The GPU with this ordinal. It never falls back.
    Cuda(usize),
}

impl FromStr for Device {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text {
            "auto" => Ok(Self::Auto),
            "cpu" => Ok(Self::Cpu),
            "cuda" => Ok(Self::Cuda(0)),
            _ => {
                text.strip_prefix("cuda:").and_then(|ordinal| ordinal.parse().ok()).map(Self::Cuda).ok_or_else(|| {
                    Error::InvalidInput(format!("{text:?} is not a device; use auto, cpu, cuda or cuda:N"))
                })
            }
        }
    }
}

/// The arithmetic of a model's large layers. Parses from `auto`, `float` and `int8`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Precision {
    /// 8 bits if the model is [quantised](crate::Quantisation) and the device should gain by them, otherwise float.
    #[default]
    Auto,
    /// fp16 on a GPU, and fp32 on the CPU.
    Float,
    /// 8 bits, even where they are slower. The model must be quantised.
    Int8,
}

impl FromStr for Precision {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let named = [Self::Auto, Self::Float, Self::Int8].into_iter().find(|it| it.to_string() == text);
        named.ok_or_else(|| Error::InvalidInput(format!("{text:?} is not a precision; use auto, float or int8")))
    }
}

impl std::fmt::Display for Precision {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str(match self {
            Self::Auto => "auto",
            Self::Float => "float",
            Self::Int8 => "int8",
        })
    }
}

/// The settings of an [`Engine`](crate::Engine). Start from `default()`.
#[derive(Clone, Debug)]
#[must_use]
pub struct EngineOptions {
    pub(super) device: Device,
    pub(super) precision: Precision,
    pub(super) max_batch: usize,
    /// A batch size that the caller chose is kept, or is an error.
    pub(super) batch_may_shrink: bool,
    pub(super) threads: usize,
    pub(super) forgetting: Forgetting,
    pub(super) policy_file: Option<PathBuf>,
    pub(super) kernels: KernelChoice,
}

#[derive(Clone, Debug)]
pub(super) enum Forgetting {
    Unstated,
    Frozen,
    Under(Arc<Policy>),
}

impl Default for EngineOptions {
    fn default() -> Self {
        let threads = std::thread::available_parallelism().map_or(1, usize::from).min(MAX_THREADS);
        Self {
            device: Device::Auto,
            precision: Precision::Auto,
            max_batch: 32,
            batch_may_shrink: true,
            threads,
            forgetting: Forgetting::Unstated,
            policy_file: None,
            kernels: KernelChoice::Checked,
        }
    }
}

impl EngineOptions {
    /// Where to run. The default is [`Device::Auto`].
    pub fn device(self, device: Device) -> Self {
        Self { device, ..self }
    }

    /// The arithmetic. The default is [`Precision::Auto`]. Galleries and policies work with either, whichever made them.
    pub fn precision(self, precision: Precision) -> Self {
        Self { precision, ..self }
    }

    /// How many crops run together. GPU memory grows with it. Longer calls are split.
    ///
    /// The default is 32, halved until it fits the GPU's memory. A size that is given here never shrinks.
    pub fn max_batch(self, max_batch: usize) -> Self {
        Self { max_batch, batch_may_shrink: false, ..self }
    }

    /// The CPU back end's threads; one for each core by default.
    pub fn threads(self, threads: usize) -> Self {
        Self { threads, ..self }
    }

    /// Whether an engine on a GPU first checks its kernels against the CPU with this model, and takes slower ones if
    /// they differ. It does by default. The result is remembered in the user's cache folder, so a restart is not slowed.
    pub fn verify(self, verify: bool) -> Self {
        Self { kernels: if verify { KernelChoice::Checked } else { KernelChoice::Fastest }, ..self }
    }

    /// Makes the policy's people unmatchable. A model with adapters needs this, or [`frozen`](Self::frozen).
    pub fn forget(self, policy: Policy) -> Self {
        Self { forgetting: Forgetting::Under(Arc::new(policy)), policy_file: None, ..self }
    }

    /// Has an [`Engine`](crate::Engine) keep to the policy at `path` as that changes. Give it after [`forget`](Self::forget).
    ///
    /// A [`Service`](crate::Service) refuses it, since its galleries would lag behind; use its `set_policy`.
    pub fn follow(self, path: impl Into<PathBuf>) -> Self {
        Self { policy_file: Some(path.into()), ..self }
    }

    pub(crate) fn follows_a_file(&self) -> bool {
        self.policy_file.is_some()
    }

    /// Runs without adapters and forgets nobody. These are the features that people are enrolled and routed by.
    pub fn frozen(self) -> Self {
        Self { forgetting: Forgetting::Frozen, policy_file: None, ..self }
    }

    pub(crate) fn policy(&self) -> Option<Arc<Policy>> {
        if let Forgetting::Under(policy) = &self.forgetting { Some(policy.clone()) } else { None }
    }

    pub(super) fn check(&self) -> Result<()> {
        for (what, value, most) in
            [("batch size", self.max_batch, MAX_BATCH), ("thread count", self.threads, MAX_THREADS)]
        {
            if !(1..=most).contains(&value) {
                return Err(Error::InvalidInput(format!("the {what} is {value}, but must be from 1 to {most}")));
            }
        }
        Ok(())
    }
}
