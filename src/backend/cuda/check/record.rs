//! What the start-up check found, remembered for everything that it depends on.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use serde_json::json;
use xxhash_rust::xxh3::xxh3_128;

use super::Rung;
use crate::backend::cuda::network::Winners;
use crate::backend::cuda::{BUILD_ID, Gpu, Setup, cache, driver_build, driver_version};
use crate::plan::{Operator, Step};

#[derive(Default, Deserialize, Serialize)]
struct Findings {
    /// One for each rung, from the top. A fault on the GPU ends CUDA for a process, so only a later one can step down.
    failures: Vec<String>,
    /// The largest batch of the engine with which the rung after those passed.
    passed_batch: Option<usize>,
}

pub(super) struct Record {
    path: Option<PathBuf>,
    findings: Findings,
}

impl Record {
    pub fn load(gpu: &Gpu, rungs: &[Rung], setup: &Setup) -> Self {
        let folder = setup.cache.as_deref();
        let tuning = |rung: &Rung| (rung.code_path.name(), Winners::load(folder, gpu, rung.code_path).kernels);
        // Enrolling one more person changes no kernel, so only the order of the prototypes' number counts.
        let routing = |step: &Step| match &step.operator {
            Operator::Route(router) => Some(router.prototypes.len().checked_ilog2()),
            _ => None,
        };
        let subject = json!({
            "gpu": gpu,
            "driver": (driver_version().ok(), driver_build()),
            "build": (env!("CARGO_PKG_VERSION"), BUILD_ID),
            "tuning": rungs.iter().map(tuning).collect::<Vec<_>>(),
            "model": setup.model.fingerprint(),
            "plan": (setup.plan.steps.len(), setup.plan.steps.iter().filter_map(routing).collect::<Vec<_>>()),
            "rounding": setup.plan.steps.iter().map(|step| (step.is_integer(), step.output.levels)).collect::<Vec<_>>(),
            "batch": setup.max_batch,
        });
        let path =
            folder.map(|folder| folder.join(format!("check-{:032x}.json", xxh3_128(subject.to_string().as_bytes()))));
        let findings =
            Some(cache::load::<Findings>(path.as_deref())).filter(|found| found.failures.len() < rungs.len());
        Self { path, findings: findings.unwrap_or_default() }
    }

    pub fn failures(&self) -> &[String] {
        &self.findings.failures
    }

    pub fn has_passed(&self, batch: usize) -> bool {
        self.findings.passed_batch == Some(batch)
    }

    pub fn pass(&mut self, batch: usize) {
        if self.findings.passed_batch.replace(batch) != Some(batch) {
            self.save();
        }
    }

    pub fn fail(&mut self, failure: String) {
        self.findings.failures.push(failure);
        self.findings.passed_batch = None;
        self.save();
    }

    pub fn forget(self) {
        self.path.map(std::fs::remove_file);
    }

    /// A sentence to end a warning with, if there is a file.
    pub fn how_to_forget(&self) -> String {
        let path = self.path.as_ref().filter(|path| path.exists());
        path.map(|path| format!(" To check again, delete {}", path.display())).unwrap_or_default()
    }

    fn save(&self) {
        if let Err(cause) = cache::save(self.path.as_deref(), &self.findings) {
            log::debug!("the start-up check cannot be remembered: {cause}");
        }
    }
}
