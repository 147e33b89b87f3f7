//! Names that were released only for this package's own tool and benchmarks. They keep working.

#[doc(hidden)]
#[deprecated = "it was exported only for the command-line tool; the `tempfile` crate does this"]
pub type AtomicFile = crate::internal::AtomicFile;

#[doc(hidden)]
#[deprecated = "it was exported only for `reid-engine bench --profile`"]
pub type StepInfo = crate::internal::StepInfo;

#[doc(hidden)]
#[deprecated = "it was exported only for this package's benchmarks; `Model::starter` is a model that needs no file"]
pub mod synthetic {
    use crate::internal::synthetic;
    use crate::{Model, Result};

    pub const DOMAINS: [&str; 2] = synthetic::DOMAINS;

    pub fn narrow_model() -> Result<Model> {
        synthetic::narrow_model()
    }

    pub fn cfd_r50() -> Result<Model> {
        synthetic::cfd_r50()
    }

    pub fn picture(seed: u64, width: usize, height: usize) -> Vec<u8> {
        synthetic::picture(seed, width, height)
    }
}
