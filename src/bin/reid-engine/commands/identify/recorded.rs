//! `identify` on recordings: embeds everything, measures a threshold if there is none, and decides with all tracks in view.

use std::collections::HashMap;
use std::rc::Rc;
use std::time::SystemTime;

use anyhow::{Context, Result};
use reid_engine::{Engine, Identities, IdentityOptions, Strangers, Visit};

use super::people_file::PeopleFile;
use super::report::{Report, shown_id};
use super::{Arguments, obey, sighting};
use crate::inputs::boxes::{Boxes, Camera};
use crate::pipeline::{Spool, embed_boxes};
use crate::record::Embedded;
use crate::terminal::note;
use reid_engine::source::Place;

/// Any track that is linked by its boxes has ended after this many frames without one.
const MOST_EMPTY_FRAMES: usize = 16;

/// A box, and what became of it.
pub struct Entry {
    pub place: Place,
    /// Its embedding, if it has one, is in the spool. There is no result if `--every` passed over it.
    result: Option<Embedded>,
    /// The file that its pixels came from, if it was embedded.
    pub source: Option<Rc<str>>,
    pub time: SystemTime,
    track: i64,
    /// An index into the camera's visits.
    pub visit: Option<usize>,
    is_suppressed: bool,
}

/// One camera's boxes, in the order of their frames.
pub struct Recording {
    pub name: String,
    pub entries: Vec<Entry>,
    pub visits: Vec<Visit>,
    spool: Spool,
}

impl Recording {
    /// Says too whether anything failed.
    fn embed(
        arguments: &Arguments,
        camera: &Camera,
        boxes: Boxes,
        engine: &mut Engine,
        start: SystemTime,
    ) -> Result<(Self, bool)> {
        let blank = |place| Entry {
            place,
            result: None,
            source: None,
            time: start,
            track: -1,
            visit: None,
            is_suppressed: false,
        };
        let mut entries: Vec<_> = boxes.rows().iter().map(|row| blank(row.place)).collect();
        let (footage, mut due) =
            (boxes.footage(&camera.video)?, entries.iter_mut().zip(boxes.are_due()).filter(|(_, is_due)| *is_due));
        let (rate, mut source) = (footage.frame_rate(), Rc::<str>::from(""));
        let mut spool = Spool::new(engine.model().dimension())?;
        let (tally, is_damaged) = embed_boxes(
            &boxes.sampled(),
            engine,
            footage,
            camera.domain.as_deref(),
            None,
            None,
            &mut |origin, result| {
                let (entry, _) = due.next().context("the engine returned too many rows")?;
                if *source != *origin.source {
                    source = origin.source.into();
                }
                entry.source = result.row().map(|_| source.clone());
                entry.result = Some(spool.keep(result)?);
                Ok(())
            },
        )?;
        // A mistyped frame number must not move the clock on by years, and so have everyone forgotten.
        let is_read = |entry: &&Entry| entry.result.as_ref().is_some_and(|result| result.error().is_none());
        let last_frame =
            entries.iter().rfind(is_read).map_or(0, |entry| entry.place.frame + arguments.box_flags.every());
        for entry in &mut entries {
            let frames = entry.place.frame.min(last_frame).saturating_sub(arguments.box_flags.first_frame());
            entry.time = arguments.timing.time_of(start, frames, rate)?;
        }
        Ok((Self { name: camera.name.clone(), entries, visits: Vec::new(), spool }, tally.failed > 0 || is_damaged))
    }

    /// Gives `take` each frame that has boxes, with their results.
    fn replay(&mut self, mut take: impl FnMut(&mut [Entry], &[Option<Embedded>]) -> Result<()>) -> Result<()> {
        let mut refill = self.spool.replay()?;
        for frame in self.entries.chunk_by_mut(|a, b| a.place.frame == b.place.frame) {
            let results = frame.iter().map(|entry| entry.result.as_ref().map(&mut refill).transpose());
            let results = results.collect::<Result<Vec<_>>>()?;
            take(frame, &results)?;
        }
        Ok(())
    }

    fn follow(&mut self, identities: &mut Identities) -> Result<()> {
        let (name, mut last) = (self.name.clone(), None);
        self.replay(|frame, results| {
            let (number, time) = (frame[0].place.frame, frame[0].time);
            if let Some((last_number, last_time)) = last.replace((number, time)) {
                let mut empty_frames = (last_number + 1..number).take(MOST_EMPTY_FRAMES);
                empty_frames.try_for_each(|_| identities.update(&name, last_time, &[]).map(drop))?;
            }
            let sightings = frame.iter().zip(results).map(|(entry, result)| sighting(&entry.place, result.as_ref()));
            let found = identities.update(&name, time, &sightings.collect::<Vec<_>>())?;
            for (entry, identity) in frame.iter_mut().zip(found) {
                (entry.track, entry.is_suppressed) = (identity.track, identity.is_suppressed);
            }
            Ok(())
        })
    }

    fn take_visits(&mut self, all: &[Visit]) {
        self.visits = all.iter().filter(|visit| visit.camera == self.name).cloned().collect();
        self.visits.sort_by_key(|visit| visit.first);
        let mut by_track = HashMap::<_, Vec<_>>::new();
        self.visits.iter().enumerate().for_each(|(index, visit)| by_track.entry(visit.track).or_default().push(index));
        for entry in &mut self.entries {
            let parts = by_track.get(&entry.track).map_or(&[][..], Vec::as_slice);
            entry.visit = parts[..parts.partition_point(|&part| self.visits[part].first <= entry.time)].last().copied();
            entry.is_suppressed |= entry.visit.is_some_and(|visit| self.visits[visit].is_suppressed);
        }
    }

    /// Where a forgotten person was is left out too.
    pub fn write_to(&self, report: &mut Report) -> Result<()> {
        let has_ids = self.entries.iter().any(|entry| entry.place.id >= 0);
        self.entries.iter().filter(|entry| !entry.is_suppressed).try_for_each(|entry| {
            let place = Place { id: shown_id(entry.track, has_ids), ..entry.place };
            report.add(&self.name, entry.time, place, entry.visit.and_then(|visit| self.visits[visit].person))
        })
    }
}

fn measure_threshold(recordings: &mut [Recording]) -> Result<Option<f32>> {
    let mut strangers = Strangers::default();
    for recording in recordings {
        recording.replay(|frame, results| {
            let rows = frame.iter().zip(results);
            let rows =
                rows.filter_map(|(entry, result)| Some((Some(entry.place.unscaled_box()), result.as_ref()?.row()?)));
            strangers.add_frame(&rows.collect::<Vec<_>>());
            Ok(())
        })?;
    }
    let (pairs, remedy) = (strangers.pairs(), "`adapt --centre` stores one from busier footage, or give --threshold");
    note(match (strangers.threshold(), strangers.highest()) {
        (Some(threshold), _) => {
            format!("measured a threshold of {threshold:.3}, from {pairs} pairs of boxes that lie apart")
        }
        (None, Some(highest)) => format!(
            "warning: the threshold of {highest:.3} is from only {pairs} pairs of boxes that lie apart, so it may join \
             strangers; {remedy}"
        ),
        (None, None) => format!(
            "warning: no two people are in view together, so there is no threshold and nobody is matched; {remedy}"
        ),
    });
    Ok(strangers.threshold().or(strangers.highest()))
}

/// Says too whether anything failed.
pub fn run(
    arguments: &Arguments,
    cameras: &[Camera],
    engine: &mut Engine,
    file: &PeopleFile,
) -> Result<(Identities, bool, Vec<Recording>)> {
    // A bad box file should fail before any video is embedded.
    let boxes = cameras.iter().map(|camera| Ok(Boxes::read(&camera.boxes, &arguments.box_flags)?.by_frame()));
    let start = arguments.timing.start.unwrap_or_else(SystemTime::now);
    let (mut recordings, mut has_faults) = (Vec::new(), false);
    for (camera, boxes) in cameras.iter().zip(boxes.collect::<Result<Vec<_>>>()?) {
        let (recording, has_failed) = Recording::embed(arguments, camera, boxes, engine, start)?;
        recordings.push(recording);
        has_faults |= has_failed;
    }
    let threshold = match arguments.threshold.or(engine.model().match_threshold()) {
        None => measure_threshold(&mut recordings)?,
        known => known,
    };
    let mut identities = file.open(&threshold.into_iter().fold(arguments.options(), IdentityOptions::threshold))?;
    obey(&mut identities, engine)?;
    recordings.iter_mut().try_for_each(|recording| recording.follow(&mut identities))?;
    let visits = identities.settle();
    recordings.iter_mut().for_each(|recording| recording.take_visits(&visits));
    Ok((identities, has_faults, recordings))
}
