//! `adapt --centre`: measures a camera's mean and threshold, from crops or from a video with boxes.

use std::path::Path;

use anyhow::{Result, anyhow};
use reid_engine::{Calibration, Frame, Model};

use super::Arguments;
use crate::inputs::boxes::{Boxes, Row};
use crate::inputs::decode::{as_crop, as_image};
use crate::pipeline::{progress_bar, report_failure};
use crate::terminal::note;

/// Whole frames are sampled evenly down to about this many boxes, whose embeddings stay in memory.
const MOST_BOXES: usize = 10_000;

/// The centred model, how many crops were used, and how many failed.
pub fn measure(arguments: &Arguments, model: &Model) -> Result<(Model, usize, usize)> {
    let Arguments { inputs, name, domain, settings, .. } = arguments;
    let boxes =
        arguments.boxes.as_deref().map(|path| Ok::<_, anyhow::Error>((path, Boxes::read(path, &arguments.box_flags)?)));
    let boxes = boxes.transpose()?;
    let mut calibration = Calibration::new(model, &settings.options(), name, domain.as_deref())?;
    settings.announce(calibration.engine());
    let failed = match boxes {
        Some((path, boxes)) => add_frames(&mut calibration, path, boxes.sampled().by_frame(), &inputs[0])?,
        None => {
            let (images, failed) = crate::pipeline::decode_sample(model, inputs);
            let rows = calibration.add_crops(&images.iter().map(as_crop).collect::<Result<Vec<_>, _>>()?)?;
            failed
                + rows
                    .iter()
                    .filter_map(Result::err)
                    .inspect(|cause| report_failure("a crop", &cause.to_string()))
                    .count()
        }
    };
    let least_variety = if arguments.few_people { 0.0 } else { Calibration::LEAST_VARIETY };
    let centred = calibration.finish(least_variety).map_err(|refusal| match calibration.finish(0.0) {
        Ok(_) => anyhow!("{refusal}. Give a busier time's, or --few-people if there are many who dress alike"),
        Err(_) => refusal.into(),
    })?;
    note(match centred.camera(name).and_then(|camera| camera.threshold.zip(camera.uncentred_threshold)) {
        Some((centred, plain)) => {
            format!("its match threshold is {centred:.3}, or {plain:.3} between embeddings that are not centred")
        }
        None => "no match threshold is stored: that takes a video with 1,000 pairs of boxes that lie apart in a frame"
            .into(),
    });
    Ok((centred, calibration.crop_count(), failed))
}

fn add_frames(calibration: &mut Calibration, path: &Path, boxes: Boxes, video: &Path) -> Result<usize> {
    let spacing = boxes.rows().len().div_ceil(MOST_BOXES).max(1);
    let frames: Vec<_> = boxes.rows().chunk_by(|a, b| a.place.frame == b.place.frame).step_by(spacing).collect();
    let (mut footage, mut failed) = (boxes.footage(video)?, 0);
    let progress = progress_bar(|| frames.iter().map(|rows| rows.len()).sum())?;
    for rows in frames {
        for (source, picture) in footage.read(&[rows[0].place.frame]) {
            let causes: Vec<_> = match &picture {
                Ok(picture) => {
                    let areas: Vec<_> = rows.iter().map(|row| row.place.bounding_box(picture.dimensions())).collect();
                    let embeddings = calibration.add_frame(Frame::new(as_image(picture)?, &areas))?;
                    embeddings.iter().map(|row| row.err().map(|cause| cause.to_string())).collect()
                }
                Err(cause) => vec![Some(cause.to_string()); rows.len()],
            };
            for (Row { line, .. }, cause) in rows.iter().zip(causes).filter_map(|(row, cause)| Some((row, cause?))) {
                progress.suspend(|| {
                    report_failure(format_args!("{}: line {line}: {}", path.display(), source.display()), &cause)
                });
                failed += 1;
            }
        }
        progress.inc(rows.len() as u64);
    }
    Ok(failed + usize::from(footage.finish(boxes.units())))
}
