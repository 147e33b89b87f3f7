//! `embed --boxes`: decodes frames while the engine embeds the boxes of the ones before them.

mod cameras;
mod columns;
mod crops;
mod ffmpeg_log;
mod flags;
mod footage;
mod json;
mod numbering;
mod place;
mod plausibility;
mod reorder;
mod resume;
mod rows;
mod sampling;
mod stream;
mod video;

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};
use std::sync::mpsc::sync_channel;

use anyhow::{Context, Result, ensure};
use image::RgbImage;
use rayon::prelude::*;
use reid_engine::{Engine, Frame};

pub use self::cameras::{Camera, check_name, check_stdin};
pub use self::crops::{CropFolder, cut};
pub use self::ffmpeg_log::Findings;
pub use self::flags::{BoxFlags, HEADING};
use self::footage::Decoded;
pub use self::footage::{Footage, is_picture, report_doubts};
use self::json::{JsonBoxes, is_json};
pub use self::place::Place;
use self::reorder::Reorder;
use self::resume::Recalled;
use self::rows::BoxFile;
pub use self::rows::Row;
pub use self::sampling::Sampling;
pub use self::stream::{Item, read as read_stream};
use crate::decode::as_image;
use crate::output::{Origin, Sink};
use crate::pipeline::{Embedded, Journal, Tally, call_len, progress_bar, report_failure};
use crate::source_name;
use crate::table::Text;
use crate::terminal::note;

/// A frame's embeddings are in memory together.
pub const MAX_BOXES_PER_FRAME: usize = 1 << 16;
/// Keeps a call's memory small when frames have few boxes.
const MOST_FRAMES_PER_CALL: usize = 8;

/// A frame's number, and the indices of its rows.
type Wanted = (usize, Vec<usize>);

#[derive(Clone)]
pub struct Boxes {
    path: PathBuf,
    rows: Vec<Row>,
    flags: BoxFlags,
}

/// Its lines that are neither blank nor comments, with their numbers.
fn lines_of(text: &str) -> impl Iterator<Item = (&str, u64)> {
    text.lines().zip(1..).filter(|(text, _)| !text.trim().is_empty() && !text.starts_with('#'))
}

fn read_json(text: Text, flags: &BoxFlags) -> Result<BoxFile> {
    let mut boxes = JsonBoxes::new(flags.box_format, flags.units());
    let mut read =
        |(text, line): (&str, u64)| boxes.read(text).map(|(places, _)| places).with_context(|| format!("line {line}"));
    // A large file of other JSON is refused before it is read.
    lines_of(&text.start).next().map(&mut read).transpose().context("it has no row of a frame and a box")?;
    let (text, mut rows) = (text.whole()?, Vec::new());
    for (text, line) in lines_of(&text) {
        rows.extend(read((text, line))?.into_iter().map(|place| Row { line, place }));
    }
    Ok(BoxFile { rows, has_header: !boxes.has_guessed, lacks_ids: false })
}

fn check_crowding(rows: &[Row]) -> Result<()> {
    let mut boxes_in_frame = HashMap::<_, usize>::new();
    for Row { line, place: Place { frame, .. } } in rows {
        let boxes = *boxes_in_frame.entry(frame).and_modify(|boxes| *boxes += 1).or_insert(1);
        ensure!(
            boxes <= MAX_BOXES_PER_FRAME,
            "line {line}: frame {frame} is past the limit of {MAX_BOXES_PER_FRAME} boxes"
        );
    }
    Ok(())
}

impl Boxes {
    pub fn read(path: &Path, flags: &BoxFlags) -> Result<Self> {
        let rows = Self::wanted_rows(path, flags).with_context(|| path.display().to_string())?;
        Ok(Self { path: path.into(), rows, flags: flags.clone() })
    }

    pub fn rows(&self) -> &[Row] {
        &self.rows
    }

    pub fn by_frame(mut self) -> Self {
        self.rows.sort_by_key(|row| row.place.frame);
        self
    }

    pub fn first(mut self, count: usize) -> Self {
        self.rows.truncate(count);
        self
    }

    /// For each row, whether `--every` has it embedded.
    pub fn are_due(&self) -> Vec<bool> {
        let (mut order, mut sampling) = (Vec::from_iter(0..self.rows.len()), self.flags.sampling());
        order.sort_by_key(|&index| self.rows[index].place.frame);
        let mut are_due = vec![false; order.len()];
        order.into_iter().for_each(|index| are_due[index] = sampling.is_due(&self.rows[index].place));
        are_due
    }

    /// Only the rows that are to be embedded.
    pub fn sampled(mut self) -> Self {
        let mut are_due = self.are_due().into_iter();
        self.rows.retain(|_| are_due.next() == Some(true));
        self
    }

    fn wanted_rows(path: &Path, flags: &BoxFlags) -> Result<Vec<Row>> {
        let say = |message: &str| note(format!("{}: {message}", path.display()));
        let text = Text::open(path)?;
        let is_json = lines_of(&text.start).next().is_some_and(|(first, _)| is_json(first));
        let BoxFile { mut rows, has_header, lacks_ids } =
            if is_json { read_json(text, flags) } else { rows::read(text, flags.box_format, flags.units()) }?;
        check_crowding(&rows)?;
        plausibility::check(&rows, !has_header, flags.box_format)?.inspect(|warning| say(warning));
        if lacks_ids {
            say("its header names no id, so every id is -1");
        }
        let listed = rows.len();
        flags.filter(&mut rows)?;
        if listed == 0 {
            say("it has no boxes");
        } else if rows.len() < listed {
            say(&format!("leaving out {} of {listed} boxes for their score or height", listed - rows.len()));
        }
        Ok(rows)
    }

    /// Opens the frames, as far as there are boxes for them.
    pub fn footage(&self, input: &Path) -> Result<Footage> {
        let first_frame = self.flags.first_frame();
        let last_frame = self.rows.iter().map(|row| row.place.frame).max().unwrap_or(first_frame);
        Footage::counting_from(first_frame, input, last_frame)
    }

    /// Gives `sink` a record for each box, in the file's order, and says whether any may have met the wrong pixels.
    /// It is an error if every box fails.
    pub fn embed(
        &self,
        engine: &mut Engine,
        mut footage: Footage,
        domain: Option<&str>,
        journal: Option<&Journal>,
        crops: Option<&CropFolder>,
        sink: &mut Sink,
    ) -> Result<(Tally, bool)> {
        domain.into_iter().try_for_each(|name| engine.model().check_domain(name))?;
        let (calls, progress) = (self.calls(call_len(engine)), progress_bar(|| self.rows.len())?);
        let (mut reorder, mut tally) = (Reorder::new(engine.model().dimension()), Tally::default());
        let mut receive = |index: usize, source: &str, embedded: &Embedded| {
            let Row { line, place } = self.rows[index];
            if let Some(cause) = embedded.error() {
                report_failure(format_args!("{}: line {line}: {source}", self.path.display()), cause);
            }
            tally.count(embedded);
            sink(Origin::new(source, Some(place)), embedded)
        };
        std::thread::scope(|scope| {
            let ((sender, decoded), footage) = (sync_channel(0), &mut footage);
            let numbers = |call: &[Wanted]| call.iter().map(|(number, _)| *number).collect::<Vec<_>>();
            scope.spawn(move || {
                calls.into_iter().all(|mut call| {
                    let recalled =
                        journal.map(|journal| Recalled::take(&mut call, &self.rows, footage, crops, journal));
                    sender.send((footage.read(&numbers(&call)), call, recalled.unwrap_or_default())).is_ok()
                })
            });
            for (frames, call, Recalled { rows, keys }) in decoded {
                for (index, source, row) in rows {
                    progress.suspend(|| reorder.push(index, &source, row, &mut receive))?;
                    progress.inc(1);
                }
                let shots = frames.iter().zip(&call).map(|((_, picture), (_, indices))| Shot {
                    picture,
                    places: indices.iter().map(|&index| self.rows[index].place).collect(),
                    domain,
                });
                let results = embed_shots(engine, &shots.collect::<Vec<_>>())?;
                crops.map_or(Ok(()), |crops| self.save_crops(crops, &frames, &call, &results))?;
                for (key, row) in keys.into_iter().zip(&results) {
                    journal.zip(key).map_or(Ok(()), |(journal, key)| journal.keep(key, row))?;
                }
                let mut results = results.into_iter();
                for ((path, _), (_, indices)) in frames.iter().zip(&call) {
                    let (source, mut rows) = (source_name::of(path), indices.iter().zip(&mut results));
                    progress.suspend(|| {
                        rows.try_for_each(|(&index, row)| reorder.push(index, &source, row, &mut receive))
                    })?;
                    progress.inc(indices.len() as u64);
                }
            }
            anyhow::Ok(())
        })?;
        let is_in_doubt = !self.rows.is_empty() && footage.finish(&self.flags);
        ensure!(tally.failed < tally.inputs || self.rows.is_empty(), "no box could be embedded");
        Ok((tally, is_in_doubt))
    }

    /// A suppressed person's picture is not kept.
    fn save_crops(&self, crops: &CropFolder, frames: &[Decoded], call: &[Wanted], results: &[Embedded]) -> Result<()> {
        let boxes =
            frames.iter().zip(call).flat_map(|((_, frame), (_, indices))| indices.iter().map(move |&i| (frame, i)));
        let embedded: Vec<_> = boxes.zip(results).filter(|(_, result)| result.row().is_some()).collect();
        embedded
            .into_par_iter()
            .try_for_each(|((frame, index), _)| frame.iter().try_for_each(|frame| crops.save(&self.rows[index], frame)))
    }

    /// The frames that have boxes, in rising order and in groups of about `call_len` boxes.
    fn calls(&self, call_len: usize) -> Vec<Vec<Wanted>> {
        let mut by_frame = BTreeMap::<_, Vec<_>>::new();
        self.rows.iter().enumerate().for_each(|(index, row)| by_frame.entry(row.place.frame).or_default().push(index));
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
