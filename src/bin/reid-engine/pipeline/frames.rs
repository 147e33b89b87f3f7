//! Decodes frames while the engine embeds the boxes of the ones before them.

use std::collections::BTreeMap;
use std::sync::mpsc::sync_channel;

use anyhow::{Result, ensure};
use image::RgbImage;
use rayon::prelude::*;
use reid_engine::source::Place;
use reid_engine::{Engine, Frame};

use super::reorder::Reorder;
use super::resume::Recalled;
use super::{Journal, call_len, progress_bar, report_failure};
use crate::inputs::boxes::{Boxes, Row};
use crate::inputs::decode::as_image;
use crate::inputs::footage::{Decoded, Footage};
use crate::outputs::crops::CropFolder;
use crate::record::{Embedded, Origin, Sink, Tally};
use reid_engine::source;

/// Keeps a call's memory small when frames have few boxes.
const MOST_FRAMES_PER_CALL: usize = 8;

/// A frame's number, and the indices of its rows.
pub(super) type Wanted = (usize, Vec<usize>);

/// Gives `sink` a record for each box, in the file's order, and says whether any may have met the wrong pixels.
/// It is an error if every box fails.
pub fn embed_boxes(
    boxes: &Boxes,
    engine: &mut Engine,
    mut footage: Footage,
    domain: Option<&str>,
    journal: Option<&Journal>,
    crops: Option<&CropFolder>,
    sink: &mut Sink,
) -> Result<(Tally, bool)> {
    domain.into_iter().try_for_each(|name| engine.model().check_domain(name))?;
    let rows = boxes.rows();
    let (calls, progress) = (calls(rows, call_len(engine)), progress_bar(|| rows.len())?);
    let (mut reorder, mut tally) = (Reorder::new(engine.model().dimension()), Tally::default());
    let mut receive = |index: usize, source: &str, embedded: &Embedded| {
        let Row { line, place } = rows[index];
        if let Some(cause) = embedded.error() {
            report_failure(format_args!("{}: line {line}: {source}", boxes.path().display()), cause);
        }
        tally.count(embedded);
        sink(Origin::new(source, Some(place)), embedded)
    };
    std::thread::scope(|scope| {
        let ((sender, decoded), footage) = (sync_channel(0), &mut footage);
        let numbers = |call: &[Wanted]| call.iter().map(|(number, _)| *number).collect::<Vec<_>>();
        scope.spawn(move || {
            calls.into_iter().all(|mut call| {
                let recalled = journal.map(|journal| Recalled::take(&mut call, rows, footage, crops, journal));
                sender.send((footage.read(&numbers(&call)), call, recalled.unwrap_or_default())).is_ok()
            })
        });
        for (frames, call, Recalled { rows: recalled, keys }) in decoded {
            for (index, source, row) in recalled {
                progress.suspend(|| reorder.push(index, &source, row, &mut receive))?;
                progress.inc(1);
            }
            let shots = frames.iter().zip(&call).map(|((_, picture), (_, indices))| Shot {
                picture,
                places: indices.iter().map(|&index| rows[index].place).collect(),
                domain,
            });
            let results = embed_shots(engine, &shots.collect::<Vec<_>>())?;
            crops.map_or(Ok(()), |crops| save_crops(rows, crops, &frames, &call, &results))?;
            for (key, row) in keys.into_iter().zip(&results) {
                journal.zip(key).map_or(Ok(()), |(journal, key)| journal.keep(key, row))?;
            }
            let mut results = results.into_iter();
            for ((path, _), (_, indices)) in frames.iter().zip(&call) {
                let (source, mut of_frame) = (source::name_of(path), indices.iter().zip(&mut results));
                progress.suspend(|| {
                    of_frame.try_for_each(|(&index, row)| reorder.push(index, &source, row, &mut receive))
                })?;
                progress.inc(indices.len() as u64);
            }
        }
        anyhow::Ok(())
    })?;
    let is_in_doubt = !rows.is_empty() && footage.finish(boxes.units());
    ensure!(tally.failed < tally.inputs || rows.is_empty(), "no box could be embedded");
    Ok((tally, is_in_doubt))
}

/// A suppressed person's picture is not kept.
fn save_crops(
    rows: &[Row],
    crops: &CropFolder,
    frames: &[Decoded],
    call: &[Wanted],
    results: &[Embedded],
) -> Result<()> {
    let boxes = frames.iter().zip(call).flat_map(|((_, frame), (_, indices))| indices.iter().map(move |&i| (frame, i)));
    let embedded: Vec<_> = boxes.zip(results).filter(|(_, result)| result.row().is_some()).collect();
    embedded
        .into_par_iter()
        .try_for_each(|((frame, index), _)| frame.iter().try_for_each(|frame| crops.save(&rows[index], frame)))
}

/// The frames that have boxes, in rising order and in groups of about `call_len` boxes.
fn calls(rows: &[Row], call_len: usize) -> Vec<Vec<Wanted>> {
    let mut by_frame = BTreeMap::<_, Vec<_>>::new();
    rows.iter().enumerate().for_each(|(index, row)| by_frame.entry(row.place.frame).or_default().push(index));
    let mut calls: Vec<Vec<Wanted>> = Vec::new();
    for wanted in by_frame {
        let boxes = |call: &[Wanted]| call.iter().map(|(_, indices)| indices.len()).sum::<usize>();
        match calls.last_mut() {
            Some(call) if call.len() < MOST_FRAMES_PER_CALL && boxes(call) + wanted.1.len() <= call_len => {
                call.push(wanted)
            }
            _ => calls.push(vec![wanted]),
        }
    }
    calls
}

/// A frame, and the boxes to embed from it.
pub struct Shot<'a> {
    pub picture: &'a Result<RgbImage>,
    pub places: Vec<Place>,
    pub domain: Option<&'a str>,
}

/// A result for each place of each shot.
pub fn embed_shots(engine: &mut Engine, shots: &[Shot]) -> Result<Vec<Embedded>> {
    let boxes_of = |shot: &Shot| {
        let size = shot.picture.as_ref().map(RgbImage::dimensions).unwrap_or_default();
        shot.places.iter().map(|place| place.bounding_box(size)).collect()
    };
    let boxes: Vec<Vec<_>> = shots.iter().map(boxes_of).collect();
    let mut frames = Vec::new();
    for (Shot { picture, domain, .. }, boxes) in shots.iter().zip(&boxes) {
        if let Ok(picture) = picture {
            frames.push(domain.iter().copied().fold(Frame::new(as_image(picture)?, boxes), Frame::in_domain));
        }
    }
    let embeddings = engine.embed_frames(&frames)?;
    let (mut rows, mut results) = (Embedded::all(&embeddings), Vec::new());
    for Shot { picture, places, .. } in shots {
        match picture {
            Ok(_) => results.extend(rows.by_ref().take(places.len())),
            Err(cause) => results.extend(places.iter().map(|_| Embedded::Failed(cause.to_string()))),
        }
    }
    Ok(results)
}
