//! The flags that choose a model and where it runs.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use reid_engine::{Device, Engine, EngineOptions, Model};

use crate::terminal::note;

#[derive(clap::Args)]
pub struct Settings {
    /// The model file, as `reid-train export` writes it
    #[arg(short, long)]
    pub model: Option<PathBuf>,
    /// auto, cpu, cuda or cuda:N
    #[arg(long, default_value = "auto")]
    pub device: Device,
    /// How many images run together [default: 32]
    #[arg(long, value_name = "N")]
    batch: Option<usize>,
    /// CPU threads, for the network and for decoding [default: one for each core]
    #[arg(long, value_name = "N")]
    threads: Option<usize>,
}

pub fn load_model(path: Option<&Path>) -> Result<Model> {
    Ok(Model::load(path.context("name a model with -m; `reid-train export` writes one")?)?)
}

impl Settings {
    pub fn load_model(&self) -> Result<Model> {
        load_model(self.model.as_deref())
    }

    pub fn options(&self) -> EngineOptions {
        let options = EngineOptions::default().device(self.device);
        let options = self.batch.into_iter().fold(options, EngineOptions::max_batch);
        self.threads.into_iter().fold(options, EngineOptions::threads)
    }

    /// Starts the engine and the decoding threads, and says which device `auto` took.
    pub fn start(&self, model: &Model) -> Result<Engine> {
        let engine = Engine::new(model, &self.options())?;
        rayon::ThreadPoolBuilder::new().num_threads(self.threads.unwrap_or(0)).build_global()?;
        if self.device == Device::Auto {
            let reason = engine.fallback_reason().map(|reason| format!(", because {reason}")).unwrap_or_default();
            note(format!("running on {}{reason}", engine.device_description()));
        }
        Ok(engine)
    }
}
