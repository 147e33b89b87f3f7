//! `reid-engine bench`.
//!
//! Each batch size is measured by a fresh copy of this program, so that its cold start and peak memory are its own.

mod measure;
mod report;
mod turns;

use std::io::{BufRead, BufReader, Write};
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use image::RgbImage;
use reid_engine::internal::synthetic;
use reid_engine::{Crop, Engine, Model};
use serde_json::{Value, json};

use crate::commands::model_source::ModelSource;
use crate::commands::settings::{DomainChoice, Forget, Hardware, under, warn_of};
use crate::inputs::decode::decode;
use crate::inputs::files::walk_all;
use crate::outcome::Outcome;
use crate::terminal::{Printout, note, print_json};

/// The size of a drawn crop, which is Market-1501's.
const DRAWN_SIZE: (u32, u32) = (64, 128);

#[derive(clap::Args)]
pub struct Arguments {
    /// Crops to embed, which are decoded beforehand [default: drawn ones of 128x64]
    #[arg(value_name = "IMAGE")]
    images: Vec<PathBuf>,
    #[command(flatten)]
    source: ModelSource,
    #[command(flatten)]
    hardware: Hardware,
    /// The batch sizes to measure
    #[arg(long, value_name = "N,...", value_delimiter = ',', default_value = "1,8,64")]
    batch: Vec<NonZeroUsize>,
    #[command(flatten)]
    domain: DomainChoice,
    #[command(flatten)]
    forget: Forget,
    /// How long to measure each batch size
    #[arg(long, default_value = "3", value_parser = seconds)]
    seconds: Duration,
    /// Also give each step's time, FLOP/s and bytes/s
    #[arg(long)]
    profile: bool,
    /// First time every kernel variant on this GPU, and keep the winners for later runs
    #[arg(long)]
    tune: bool,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    /// Be the copy that measures this batch size
    #[arg(long, hide = true)]
    copy_for: Option<usize>,
    /// Take turns with `reid-train bench`
    #[arg(long, hide = true)]
    turns: bool,
}

fn seconds(text: &str) -> Result<Duration> {
    Ok(Duration::try_from_secs_f64(text.parse()?)?)
}

impl Arguments {
    fn start(&self, model: &Model, batch: usize) -> Result<Engine> {
        self.domain.check(model)?;
        let options = under(self.hardware.options().max_batch(batch), self.forget.load(model)?.as_ref());
        Ok(Engine::new(model, &options)?)
    }

    /// At least one, and at most `count`.
    fn pictures(&self, count: usize) -> Result<Vec<RgbImage>> {
        let (width, height) = DRAWN_SIZE;
        if self.images.is_empty() {
            let draw =
                |seed| RgbImage::from_raw(width, height, synthetic::picture(seed, width as usize, height as usize));
            return Ok((0..count as u64).filter_map(draw).collect());
        }
        let read = |path: PathBuf| decode(&path).with_context(|| path.display().to_string());
        let pictures = walk_all(&self.images).take(count).map(|input| read(input.path)).collect::<Result<Vec<_>>>()?;
        ensure!(!pictures.is_empty(), "{}: there are no images in it", self.images[0].display());
        Ok(pictures)
    }

    fn batch_of<'a>(&'a self, pictures: &'a [RgbImage], batch: usize) -> Result<Vec<Crop<'a>>> {
        Ok(pictures.iter().cycle().take(batch).map(|picture| self.domain.crop(picture)).collect::<Result<_, _>>()?)
    }
}

pub fn run(arguments: &Arguments) -> Result<Outcome> {
    if let Some(batch) = arguments.copy_for {
        return run_as_copy(arguments, batch).map(|()| Outcome::Complete);
    }
    let model = arguments.source.load()?.with_centring(false);
    let largest = arguments.batch.iter().max().map_or(1, |batch| batch.get());
    // Starting here finds bad input before any copy does.
    let (mut engine, pictures) = (arguments.start(&model, largest)?, arguments.pictures(largest)?);
    warn_of(engine.step_down_reason());
    if arguments.turns {
        return turns::take(&mut engine, &arguments.batch_of(&pictures, largest)?).map(|()| Outcome::Complete);
    }
    if let Some(reason) = engine.fallback_reason() {
        note(format!("running on {}, because {reason}", engine.device_description()));
    }
    let mut results = json!({"model": model.architecture(), "device": engine.device_description()});
    results["precision"] = engine.precision().to_string().into();
    let mut cache = None;
    if arguments.tune {
        engine.embed(&arguments.batch_of(&pictures, largest)?)?;
        let tuning = engine.tune()?;
        (results["tuning"], cache) = (measure::tuning(&tuning), Some(tuning.cache));
    }
    drop(engine);

    results["batches"] = arguments.batch.iter().map(|batch| measure_in_a_copy(batch.get())).collect::<Result<_>>()?;
    Printout::after(cache.as_deref(), || if arguments.json { print_json(&results) } else { report::print(&results) })?;
    Ok(Outcome::Complete)
}

fn measure_in_a_copy(batch: usize) -> Result<Value> {
    let mut command = Command::new(std::env::current_exe()?);
    command.args(["bench", "--copy-for", &batch.to_string()]).args(std::env::args_os().skip(2));
    let launched = Instant::now();
    let mut copy =
        command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().context("cannot start a copy to measure")?;
    let mut lines = BufReader::new(copy.stdout.take().context("the copy has no output")?).lines();
    let cold_start = lines.next().map(|_| launched.elapsed());
    let (measured, ended) = (lines.next(), copy.wait_with_output()?);
    let (Some(cold_start), Some(measured)) = (cold_start, measured) else {
        let messages = String::from_utf8_lossy(&ended.stderr);
        anyhow::bail!(
            "measuring batch {batch} failed ({}): {}",
            ended.status,
            messages.lines().last().unwrap_or_default()
        );
    };
    let mut measured: Value = serde_json::from_str(&measured?)?;
    measured["cold_start_ms"] = measure::milliseconds(cold_start).into();
    Ok(measured)
}

/// Prints an empty line at its first embedding, and then its results.
fn run_as_copy(arguments: &Arguments, batch: usize) -> Result<()> {
    let mut engine = arguments.start(&arguments.source.load()?.with_centring(false), batch)?;
    engine.embed(&arguments.batch_of(&arguments.pictures(1)?, 1)?)?;
    writeln!(std::io::stdout())?;

    let pictures = arguments.pictures(batch)?;
    let mut results = measure::speed(&mut engine, &arguments.batch_of(&pictures, batch)?, arguments.seconds)?;
    if arguments.profile {
        let peak = engine.measure_peak()?;
        results["steps"] = measure::profile(&mut engine, batch, peak, arguments.seconds)?;
        results["peak"] = json!(peak);
    }
    Ok(print_json(&results)?)
}
