//! What this build contains, and what the machine offers.

use crate::backend::cpu::Isa;
use crate::backend::cuda::{self, Gpu};

/// A report for `doctor`, logs and bug reports.
#[derive(Clone, Debug, serde::Serialize)]
#[non_exhaustive]
pub struct System {
    /// The instruction set that the CPU back end uses here. It is "none" if `REID_CPU_PATH` names one that is missing.
    pub cpu_instructions: &'static str,
    /// The instructions that it uses for layers in 8 bits.
    pub cpu_integer_instructions: &'static str,
    /// The CUDA release that compiled the kernels, unless this build is CPU-only.
    pub cuda_toolkit: Option<&'static str>,
    /// The GPU architectures that have machine code in this build, such as `sm_87`.
    pub cuda_architectures: Vec<&'static str>,
    /// The newest CUDA release that the driver supports, if there is a driver.
    pub cuda_driver: Option<String>,
    /// The driver's own version, where the system tells it.
    pub cuda_driver_build: Option<String>,
    /// The version of ptxas that made the machine code for Blackwell, if this build has any.
    pub cuda_blackwell_assembler: Option<&'static str>,
    /// Identifies the kernels, their compilers, and the code that launches them.
    pub cuda_build: &'static str,
    /// The GPUs that the driver reports.
    pub gpus: Vec<Gpu>,
    /// Why they could not be listed.
    pub cuda_problem: Option<String>,
}

impl System {
    /// Looks, without opening any GPU.
    pub fn probe() -> Self {
        let gpus = cuda::gpus();
        Self {
            cpu_instructions: Isa::choose().map_or("none", Isa::name),
            cpu_integer_instructions: Isa::choose().map_or("none", Isa::integer_name),
            cuda_toolkit: Some(cuda::BUILT_TOOLKIT).filter(|release| !release.is_empty()),
            cuda_architectures: cuda::BUILT_ARCHITECTURES.split_whitespace().collect(),
            cuda_driver: cuda::driver_version().ok().map(|(major, minor)| format!("{major}.{minor}")),
            cuda_driver_build: cuda::driver_build(),
            cuda_blackwell_assembler: Some(cuda::BUILT_BLACKWELL_PTXAS).filter(|version| !version.is_empty()),
            cuda_build: cuda::BUILD_ID,
            cuda_problem: gpus.as_ref().err().map(ToString::to_string),
            gpus: gpus.unwrap_or_default(),
        }
    }
}
