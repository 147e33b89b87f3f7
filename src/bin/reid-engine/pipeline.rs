//! Decodes files in parallel while the engine embeds the ones before them. Only a few batches are ever in memory.

use std::path::Path;
use std::sync::mpsc::sync_channel;

use anyhow::Result;
use image::RgbImage;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use rayon::prelude::*;
use reid_engine::{Crop, Device, Engine, InputSpec};

use crate::decode::{as_crop, decode_for};
use crate::inputs::Input;
use crate::terminal::note;

/// On a GPU, uploads overlap with kernels only within one call.
const BATCHES_PER_GPU_CALL: usize = 4;

/// An input's embedding, or why it has none.
pub type Embedded = Result<Vec<f32>, String>;

/// A bar on stderr, if that is a terminal. Only then is `total` worked out.
pub fn progress_bar(total: impl FnOnce() -> usize) -> Result<ProgressBar> {
    let bar = ProgressBar::no_length().with_finish(ProgressFinish::AndClear);
    bar.set_style(ProgressStyle::with_template("{wide_bar} {human_pos}/{human_len} images, {eta} left")?);
    if !bar.is_hidden() {
        bar.set_length(total() as u64);
    }
    Ok(bar)
}

pub fn decode_all(spec: &InputSpec, inputs: &[Input]) -> Vec<Result<RgbImage, String>> {
    let decode = |input: &Input| match &input.problem {
        Some(problem) => Err(problem.clone()),
        None => decode_for(spec, &input.path).map_err(|cause| cause.to_string()),
    };
    inputs.par_iter().map(decode).collect()
}

pub fn report_failure(path: &Path, cause: &str) {
    note(format!("error: {}: {cause}", path.display()));
}

/// Calls `receive` for each input, in order, and reports each failure on stderr.
pub fn embed_files(
    engine: &mut Engine,
    mut inputs: impl Iterator<Item = Input> + Send,
    domain: Option<&str>,
    progress: &ProgressBar,
    mut receive: impl FnMut(&Path, Embedded) -> Result<()>,
) -> Result<()> {
    let spec = engine.model().input().clone();
    let call_len = engine.max_batch() * if engine.device() == Device::Cpu { 1 } else { BATCHES_PER_GPU_CALL };
    std::thread::scope(|scope| {
        let (sender, decoded) = sync_channel(0);
        scope.spawn(move || {
            loop {
                let call: Vec<_> = inputs.by_ref().take(call_len).collect();
                if call.is_empty() || sender.send((decode_all(&spec, &call), call)).is_err() {
                    break;
                }
            }
        });
        for (images, call) in decoded {
            let embedded = embed_decoded(engine, images, domain)?;
            progress.suspend(|| {
                call.iter().zip(embedded).try_for_each(|(input, embedded)| {
                    receive(&input.path, embedded.inspect_err(|cause| report_failure(&input.path, cause)))
                })
            })?;
            progress.inc(call.len() as u64);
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
    let mut row = 0;
    let next_row = |image: Result<RgbImage, String>| {
        image?;
        row += 1;
        embeddings.row(row - 1).map(<[f32]>::to_vec).map_err(|rejection| rejection.to_string())
    };
    Ok(images.into_iter().map(next_row).collect())
}
