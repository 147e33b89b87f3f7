//! The flags that choose a model and where it runs.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Once;

use anyhow::{Context, Result, bail, ensure};
use image::RgbImage;
use os_display::Quotable;
use reid_engine::{Crop, Device, Engine, EngineOptions, MAX_THREADS, Model, Policy, Precision};

use crate::commands::model_source::ModelSource;
use crate::inputs::decode::as_crop;
use crate::terminal::note;

#[derive(clap::Args)]
pub struct Hardware {
    /// auto, cpu, cuda or cuda:N
    #[arg(long, default_value = "auto")]
    pub device: Device,
    /// auto, float or int8. With auto, a model from `quantize` runs in 8 bits where that is faster
    #[arg(long, default_value = "auto")]
    pub precision: Precision,
    /// CPU threads, for the network and for decoding [default: one for each core]
    #[arg(long, value_name = "N")]
    threads: Option<usize>,
    /// Do not check the GPU's kernels against the CPU at start-up
    #[arg(long)]
    no_verify: bool,
}

impl Hardware {
    pub fn options(&self) -> EngineOptions {
        let options = EngineOptions::default().device(self.device).precision(self.precision).verify(!self.no_verify);
        self.threads.into_iter().fold(options, EngineOptions::threads)
    }

    pub fn start_decoders(&self) -> Result<()> {
        // A count past the limit is refused by the engine, and must not be started first.
        let threads = self.threads.filter(|&threads| threads <= MAX_THREADS);
        Ok(rayon::ThreadPoolBuilder::new().num_threads(threads.unwrap_or(0)).build_global()?)
    }

    /// Says which device `auto` took.
    pub fn announce(&self, description: &str, fallback_reason: Option<&str>) {
        if self.device == Device::Auto {
            let reason = fallback_reason.map(|reason| format!(", because {reason}")).unwrap_or_default();
            note(format!("running on {description}{reason}"));
        }
    }
}

#[derive(clap::Args)]
pub struct Settings {
    #[command(flatten)]
    pub source: ModelSource,
    #[command(flatten)]
    pub hardware: Hardware,
    /// How many images run together [default: 32]
    #[arg(long, value_name = "N")]
    batch: Option<usize>,
}

impl Settings {
    /// It is not centred until a [domain](DomainChoice::apply) says so.
    pub fn load_model(&self) -> Result<Model> {
        Ok(self.source.load()?.with_centring(false))
    }

    pub fn options(&self) -> EngineOptions {
        self.batch.into_iter().fold(self.hardware.options(), EngineOptions::max_batch)
    }

    /// Starts the engine and the decoding threads, and says which device `auto` took. With no policy it is frozen.
    pub fn start(&self, model: &Model, policy: Option<&Policy>) -> Result<Engine> {
        self.start_with(model, under(self.options(), policy))
    }

    /// The same, for an engine that keeps to the policy as its file changes.
    pub fn start_following(&self, model: &Model, policy: Option<&Policy>, forget: &Forget) -> Result<Engine> {
        self.start_with(model, forget.path().into_iter().fold(under(self.options(), policy), EngineOptions::follow))
    }

    fn start_with(&self, model: &Model, options: EngineOptions) -> Result<Engine> {
        // A GPU's check may use these threads, and their number cannot be set once they run.
        self.hardware.start_decoders()?;
        let engine = Engine::new(model, &options)?;
        self.announce(&engine);
        Ok(engine)
    }

    pub fn announce(&self, engine: &Engine) {
        self.hardware.announce(engine.device_description(), engine.fallback_reason());
        if self.hardware.device != Device::Auto && engine.model().is_quantised() {
            note(format!("running on {}", engine.device_description()));
        }
        warn_of(engine.step_down_reason());
    }

    /// One more frozen engine on the same device.
    pub fn start_beside(&self, engine: &Engine, precision: Precision) -> Result<Engine> {
        Ok(Engine::new(engine.model(), &self.options().device(engine.device()).precision(precision).frozen())?)
    }

    /// Swaps an engine for one under another policy, on the same device and in the same precision.
    pub fn restart(&self, engine: Engine, policy: Option<&Policy>) -> Result<Engine> {
        let (model, options) = (engine.model().clone(), self.options().device(engine.device()));
        let options = options.precision(engine.precision());
        let has_warned = engine.step_down_reason().is_some();
        drop(engine);
        let engine = Engine::new(&model, &under(options, policy))?;
        warn_of(engine.step_down_reason().filter(|_| !has_warned));
        Ok(engine)
    }
}

pub fn warn_of(step_down_reason: Option<&str>) {
    step_down_reason.iter().for_each(|reason| note(format!("warning: {reason}")));
}

pub fn under(options: EngineOptions, policy: Option<&Policy>) -> EngineOptions {
    policy.cloned().into_iter().fold(options.frozen(), EngineOptions::forget)
}

/// The model, centred if `domains` are its centred cameras. It is an error if only some are.
pub fn centred_for<'a>(model: &Model, domains: impl IntoIterator<Item = Option<&'a str>>) -> Result<Model> {
    let (mut centred, mut plain) = (None, None);
    for domain in domains {
        domain.into_iter().try_for_each(|name| model.check_domain(name))?;
        match domain.and_then(|name| model.camera(name)) {
            Some(camera) => centred = Some(&camera.name),
            None => plain = Some(domain),
        }
    }
    match (centred, plain) {
        (Some(centred), Some(plain)) => bail!(
            "{centred:?} is centred and {} not, so their embeddings cannot be compared; centre both with `adapt --centre`",
            plain.map_or("pictures with no camera of the model's are".into(), |name| format!("{name:?} is"))
        ),
        (None, _) if !model.cameras().is_empty() => {
            let names: Vec<_> = model.cameras().iter().map(|camera| &camera.name).collect();
            note(format!("not centring, since none of the model's cameras was named: {names:?}"));
        }
        _ => {}
    }
    Ok(model.with_centring(centred.is_some()))
}

#[derive(clap::Args)]
pub struct DomainChoice {
    /// Use this domain's statistics in place of the training domains' mean, or centre on this camera's mean
    #[arg(long, value_name = "NAME")]
    domain: Option<String>,
}

impl DomainChoice {
    pub fn name(&self) -> Option<&str> {
        self.domain.as_deref()
    }

    /// The domain, or else the camera if the model has a domain of its name.
    pub fn or_camera<'a>(&'a self, model: &Model, camera: Option<&'a str>) -> Option<&'a str> {
        self.name().or(camera.filter(|name| model.check_domain(name).is_ok()))
    }

    pub fn check(&self, model: &Model) -> reid_engine::Result<()> {
        self.domain.iter().try_for_each(|name| model.check_domain(name))
    }

    pub fn crop<'a>(&'a self, image: &'a RgbImage) -> reid_engine::Result<Crop<'a>> {
        Ok(self.name().into_iter().fold(as_crop(image)?, Crop::in_domain))
    }
}

#[derive(clap::Args)]
pub struct Forget {
    /// Make the people in this policy unmatchable
    #[arg(long, value_name = "POLICY")]
    forget: Option<PathBuf>,
}

impl Forget {
    pub fn path(&self) -> Option<&Path> {
        self.forget.as_deref()
    }

    /// Loads it, and checks that its people would be recognised in `domains`.
    pub fn load_for<'a>(
        &self,
        model: &Model,
        domains: impl IntoIterator<Item = Option<&'a str>>,
    ) -> Result<Option<Policy>> {
        let Some((path, policy)) = self.path().zip(self.load(model)?) else { return Ok(None) };
        // With no adapted domain and none named, it was most likely enrolled as it is used.
        let mut may_differ = model.domains().iter().any(|domain| !domain.trained);
        for domain in domains.into_iter().collect::<BTreeSet<_>>() {
            policy.check_covers(model, domain).with_context(|| path.display().to_string())?;
            may_differ |= domain.is_some_and(|name| model.camera(name).is_none_or(|camera| camera.domain.is_some()));
        }
        if may_differ && !policy.knows_its_domains() {
            note(format!(
                "warning: {}: it does not say which domain its people were enrolled in, and misses many of their crops in \
                 any other. Enrol them in a new policy, which covers every domain",
                path.display()
            ));
        }
        Ok(Some(policy))
    }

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
        // `bench` loads it for every batch size.
        static WARNING: Once = Once::new();
        if let Some(danger) = unchosen_threshold(path, &policy) {
            WARNING.call_once(|| note(format!("warning: {danger}")));
        }
        Ok(Some(policy))
    }
}

/// The danger in a policy whose threshold is the paper's, and what to do about it.
pub fn unchosen_threshold(path: &Path, policy: &Policy) -> Option<String> {
    let threshold = policy.threshold().filter(|_| !policy.is_threshold_chosen())?;
    Some(format!(
        "{}: its threshold of {threshold:.4} was neither calibrated nor chosen, and may catch many other people. Run \
         `reid-engine forget calibrate -- {} IMAGE...` on pictures of others, with the policy's model",
        path.display(),
        path.maybe_quote()
    ))
}
