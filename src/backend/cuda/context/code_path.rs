//! The three builds of the kernels, and which of them a GPU gets.

use crate::backend::cuda::driver::{BUILT_ARCHITECTURES, Gpu};
use crate::error::{Error, Result};

/// Names a code path to use in place of the newest that the GPU runs.
const OVERRIDE: &str = "REID_CUDA_PATH";

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum CodePath {
    /// `mma.sync`, fed through registers.
    Turing,
    /// `mma.sync`, fed by `cp.async`.
    Ampere,
    /// `wgmma`, fed by TMA.
    Hopper,
}

impl CodePath {
    pub fn choose(gpu: &Gpu) -> Result<Self> {
        let wanted = std::env::var(OVERRIDE).ok().filter(|name| !name.is_empty());
        let usable = [Self::Hopper, Self::Ampere, Self::Turing].into_iter().filter(|path| path.runs_on(gpu));
        let names: Vec<_> = usable.clone().map(Self::name).collect();
        usable.into_iter().find(|path| wanted.as_deref().is_none_or(|name| name == path.name())).ok_or_else(|| {
            Error::CudaUnavailable(match wanted {
                Some(name) => format!("{OVERRIDE} is {name:?}, but this build runs only {names:?} on {}", gpu.name),
                None => format!("the kernels were built for {BUILT_ARCHITECTURES}, which {} cannot run", gpu.name),
            })
        })
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Turing => "turing",
            Self::Ampere => "ampere",
            Self::Hopper => "hopper",
        }
    }

    /// Empty if the build left this path out.
    pub fn fatbin(self) -> &'static [u8] {
        static TURING: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/turing.fatbin"));
        static AMPERE: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/ampere.fatbin"));
        static HOPPER: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/hopper.fatbin"));
        match self {
            Self::Turing => TURING,
            Self::Ampere => AMPERE,
            Self::Hopper => HOPPER,
        }
    }

    fn runs_on(self, gpu: &Gpu) -> bool {
        let has_instructions = match self {
            Self::Turing => true,
            Self::Ampere => gpu.capability >= (8, 0),
            Self::Hopper => gpu.capability == (9, 0),
        };
        has_instructions && !self.fatbin().is_empty()
    }
}
