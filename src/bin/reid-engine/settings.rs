//! The flags that choose a model and where it runs.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use reid_engine::{Device, Engine, EngineOptions, Model, Policy};

use crate::model_source::ModelSource;
use crate::terminal::note;

#[derive(clap::Args)]
pub struct Settings {
    #[command(flatten)]
    pub source: ModelSource,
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

impl Settings {
    pub fn load_model(&self) -> Result<Model> {
        self.source.load()
    }

    pub fn options(&self) -> EngineOptions {
        let options = EngineOptions::default().device(self.device);
        let options = self.batch.into_iter().fold(options, EngineOptions::max_batch);
        self.threads.into_iter().fold(options, EngineOptions::threads)
    }

    /// Starts the engine and the decoding threads, and says which device `auto` took. With no policy it is frozen.
    pub fn start(&self, model: &Model, policy: Option<&Policy>) -> Result<Engine> {
        let engine = Engine::new(model, &under(self.options(), policy))?;
        rayon::ThreadPoolBuilder::new().num_threads(self.threads.unwrap_or(0)).build_global()?;
        if self.device == Device::Auto {
            let reason = engine.fallback_reason().map(|reason| format!(", because {reason}")).unwrap_or_default();
            note(format!("running on {}{reason}", engine.device_description()));
        }
        Ok(engine)
    }

    /// Swaps an engine for one under another policy, on the same device.
    pub fn restart(&self, engine: Engine, policy: Option<&Policy>) -> Result<Engine> {
        let (model, options) = (engine.model().clone(), self.options().device(engine.device()));
        drop(engine);
        Ok(Engine::new(&model, &under(options, policy))?)
    }
}

fn under(options: EngineOptions, policy: Option<&Policy>) -> EngineOptions {
    policy.cloned().into_iter().fold(options.frozen(), EngineOptions::forget)
}

#[derive(clap::Args)]
pub struct Forget {
    /// Make the people in this policy unmatchable
    #[arg(long, value_name = "POLICY")]
    forget: Option<PathBuf>,
}

impl Forget {
    pub fn load(&self, model: &Model) -> Result<Option<Policy>> {
        let Some(path) = &self.forget else {
            ensure!(!model.has_adapters(), "the model has forget adapters, so it needs --forget POLICY");
            return Ok(None);
        };
        let policy = Policy::load(path)?;
        policy.check_model(model).with_context(|| path.display().to_string())?;
        ensure!(
            policy.threshold().is_some() || policy.people().is_empty(),
            "{}: it has one person and no threshold; run `reid-engine forget calibrate`",
            path.display()
        );
        Ok(Some(policy))
    }
}
