//! Decodes files in parallel while the engine embeds the ones before them. Only a few batches are ever in memory.

mod failures;
mod frames;
mod journal;
pub mod live;
mod reorder;
mod resume;
mod sample;
mod sources;
mod spool;
pub mod votes;

use std::path::{Path, PathBuf};
use std::sync::mpsc::sync_channel;

use anyhow::{Context, Result, ensure};
use image::RgbImage;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use rayon::prelude::*;
use reid_engine::{Crop, Device, Engine, InputSpec};

pub use self::failures::{report_failure, sum_up_failures};
pub use self::frames::embed_boxes;
pub use self::journal::{Journal, Key};
pub use self::sample::decode_sample;
pub use self::sources::embed_sources;
pub use self::spool::Spool;
use crate::inputs::decode::{as_crop, decode_for};
use crate::inputs::files::{Input, walk_all};
use crate::record::{Embedded, Tally};
use reid_engine::source;

/// On a GPU, uploads overlap with kernels only within one call.
const BATCHES_PER_GPU_CALL: usize = 4;

/// How many crops to give the engine at once.
pub fn call_len(engine: &Engine) -> usize {
    engine.max_batch() * if engine.device() == Device::Cpu { 1 } else { BATCHES_PER_GPU_CALL }
}

/// A bar on stderr, if that is a terminal. Only then is `total` worked out.
pub fn progress_bar(total: impl FnOnce() -> usize) -> Result<ProgressBar> {
    let bar = ProgressBar::no_length().with_finish(ProgressFinish::AndClear);
    bar.set_style(ProgressStyle::with_template("{wide_bar} {human_pos}/{human_len} images, {eta} left")?);
    if !bar.is_hidden() {
        bar.set_length(total() as u64);
    }
    Ok(bar)
}

fn decode_one(spec: &InputSpec, input: &Input) -> Result<RgbImage, String> {
    match &input.problem {
        Some(problem) => Err(problem.clone()),
        None => decode_for(spec, &input.path).map_err(|cause| cause.to_string()),
    }
}

pub fn decode_all(spec: &InputSpec, inputs: &[Input]) -> Vec<Result<RgbImage, String>> {
    inputs.par_iter().map(|input| decode_one(spec, input)).collect()
}

/// Embeds the images among files and folders, with a progress bar. It is an error if there are none, or if all fail.
pub fn embed_all(
    engine: &mut Engine,
    roots: &[PathBuf],
    domain: Option<&str>,
    receive: impl FnMut(&str, Embedded) -> Result<()>,
) -> Result<Tally> {
    resume_all(engine, roots, domain, None, receive)
}

/// As [`embed_all`], without repeating the work that is in `journal`.
pub fn resume_all(
    engine: &mut Engine,
    roots: &[PathBuf],
    domain: Option<&str>,
    journal: Option<&Journal>,
    mut receive: impl FnMut(&str, Embedded) -> Result<()>,
) -> Result<Tally> {
    let (progress, mut tally) = (progress_bar(|| walk_all(roots).count())?, Tally::default());
    domain.into_iter().try_for_each(|name| engine.model().check_domain(name))?;
    embed_files(engine, walk_all(roots), domain, journal, &progress, |path, embedded| {
        tally.count(&embedded);
        receive(&source::name_of(path), embedded)
    })?;
    ensure!(tally.inputs > 0, "no images in {roots:?}");
    ensure!(tally.failed < tally.inputs, "no image could be embedded");
    Ok(tally)
}

struct Task {
    input: Input,
    key: Option<Key>,
    recalled: Option<Embedded>,
}

/// Calls `receive` for each input, in order, and reports each failure on stderr.
pub fn embed_files(
    engine: &mut Engine,
    inputs: impl Iterator<Item = Input> + Send,
    domain: Option<&str>,
    journal: Option<&Journal>,
    progress: &ProgressBar,
    mut receive: impl FnMut(&Path, Embedded) -> Result<()>,
) -> Result<()> {
    let (spec, call_len) = (engine.model().input().clone(), call_len(engine));
    let mut tasks = inputs.enumerate().map(|(slot, input)| {
        let key = journal.and_then(|journal| journal.key(slot, &input.path));
        Task { recalled: journal.zip(key).and_then(|(journal, key)| journal.recall(key)), key, input }
    });
    std::thread::scope(|scope| {
        let (sender, decoded) = sync_channel(0);
        scope.spawn(move || {
            loop {
                let call: Vec<_> = tasks.by_ref().take(call_len).collect();
                let fresh = call.par_iter().filter(|task| task.recalled.is_none());
                let images: Vec<_> = fresh.map(|task| decode_one(&spec, &task.input)).collect();
                if call.is_empty() || sender.send((images, call)).is_err() {
                    break;
                }
            }
        });
        for (images, call) in decoded {
            let (mut fresh, len) = (embed_decoded(engine, images, domain)?.into_iter(), call.len());
            progress.suspend(|| {
                call.into_iter().try_for_each(|Task { input, key, recalled }| {
                    let keeping = journal.zip(key).filter(|_| recalled.is_none());
                    let embedded = recalled.or_else(|| fresh.next()).context("the engine returned too few rows")?;
                    keeping.map_or(Ok(()), |(journal, key)| journal.keep(key, &embedded))?;
                    embedded.error().inspect(|cause| report_failure(source::name_of(&input.path), cause));
                    receive(&input.path, embedded)
                })
            })?;
            progress.inc(len as u64);
        }
        Ok(())
    })
}

fn embed_decoded(
    engine: &mut Engine,
    images: Vec<Result<RgbImage, String>>,
    domain: Option<&str>,
) -> Result<Vec<Embedded>> {
    let crops =
        images.iter().flatten().map(|image| as_crop(image).map(|crop| domain.into_iter().fold(crop, Crop::in_domain)));
    let embeddings = engine.embed(&crops.collect::<Result<Vec<_>, _>>()?)?;
    let mut rows = Embedded::all(&embeddings);
    Ok(images.into_iter().filter_map(|image| image.err().map(Embedded::Failed).or_else(|| rows.next())).collect())
}
