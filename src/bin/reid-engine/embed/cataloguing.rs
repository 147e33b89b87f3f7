//! Gives rows their camera, time and track, and with `--per-track` keeps only a few of each track's.

use std::collections::BTreeMap;
use std::num::NonZeroUsize;
use std::time::SystemTime;

use anyhow::Result;
use reid_engine::{Details, FileStamp, Views};

use crate::boxes::{Place, check_name};
use crate::output::{Origin, Sink};
use crate::pipeline::Embedded;
use crate::source_name;
use crate::terminal::note;
use crate::time::Timing;

/// A track has ended, and its rows are written, after this many frames without it.
const LONGEST_GAP: usize = 300;

#[derive(clap::Args)]
#[command(next_help_heading = "For an archive")]
pub struct CatalogueFlags {
    /// The camera's name, which `search --camera` takes. It is the domain too, if the model has one of that name
    #[arg(long, value_name = "NAME", value_parser = check_name)]
    pub camera: Option<String>,
    #[command(flatten)]
    pub timing: Timing,
    /// Keep this many unlike boxes of each track, 5 by default, in place of all
    #[arg(long, value_name = "N", requires = "boxes", num_args = 0..=1, require_equals = true, default_missing_value = "5")]
    pub per_track: Option<NonZeroUsize>,
}

impl CatalogueFlags {
    pub fn asks_for_details(&self) -> bool {
        self.camera.is_some() || self.timing.start.is_some() || self.per_track.is_some()
    }
}

struct Track {
    /// Each with its source, place, time and file.
    views: Views<(String, Place, Option<SystemTime>, Option<FileStamp>)>,
    first_time: Option<SystemTime>,
    last_time: Option<SystemTime>,
    last_frame: usize,
}

pub struct Catalogue<'a, 'b> {
    flags: &'a CatalogueFlags,
    /// Without them a gallery is of version 1, which every release opens.
    has_details: bool,
    sink: &'a mut Sink<'b>,
    stamp: (String, Option<FileStamp>),
    tracks: BTreeMap<i64, Track>,
    frame: usize,
    untracked: usize,
}

impl<'a, 'b> Catalogue<'a, 'b> {
    pub fn new(flags: &'a CatalogueFlags, has_details: bool, sink: &'a mut Sink<'b>) -> Self {
        Self { flags, has_details, sink, stamp: Default::default(), tracks: BTreeMap::new(), frame: 0, untracked: 0 }
    }

    /// With `--per-track`, rows come in the order of their frames.
    pub fn push(
        &mut self,
        Origin { source, place, .. }: Origin,
        time: Option<SystemTime>,
        result: &Embedded,
    ) -> Result<()> {
        if !self.has_details {
            return (self.sink)(Origin::new(source, place), result);
        }
        if self.stamp.0 != source {
            self.stamp = (source.into(), FileStamp::of(&source_name::to_path(source)));
        }
        let Some(((most, place), row)) = self.flags.per_track.zip(place).zip(result.row()) else {
            return self.write((source, place, time, self.stamp.1), None, result);
        };
        if std::mem::replace(&mut self.frame, place.frame) != place.frame {
            self.end_tracks(|track| place.frame - track.last_frame > LONGEST_GAP)?;
        }
        if place.id < 0 {
            self.untracked += 1;
            return self.write((source, Some(place), time, self.stamp.1), None, result);
        }
        let start = || Track { views: Views::new(most.get()), first_time: time, last_time: time, last_frame: 0 };
        let track = self.tracks.entry(place.id).or_insert_with(start);
        (track.last_time, track.last_frame) = (time, place.frame);
        track.views.add(row, (source.into(), place, time, self.stamp.1));
        Ok(())
    }

    pub fn finish(mut self) -> Result<()> {
        if self.untracked > 0 {
            note(format!(
                "warning: --per-track kept all {} boxes that have no id; `identify` links boxes into tracks",
                self.untracked
            ));
        }
        self.end_tracks(|_| true)
    }

    fn end_tracks(&mut self, has_ended: impl Fn(&Track) -> bool) -> Result<()> {
        let ended: Vec<_> = self.tracks.iter().filter(|(_, track)| has_ended(track)).map(|(&id, _)| id).collect();
        for track in ended.into_iter().filter_map(|id| self.tracks.remove(&id)).collect::<Vec<_>>() {
            let (visit, mut rows) =
                (track.first_time.zip(track.last_time), Vec::from_iter(track.views.into_examples()));
            rows.sort_by_key(|(_, (_, place, ..))| place.frame);
            for (embedding, (source, place, time, file)) in rows {
                let result = Embedded::Row { embedding, matched_policy: false };
                self.write((&source, Some(place), time, file), visit.map(Into::into), &result)?;
            }
        }
        Ok(())
    }

    fn write(
        &mut self,
        (source, place, time, file): (&str, Option<Place>, Option<SystemTime>, Option<FileStamp>),
        visit: Option<[SystemTime; 2]>,
        result: &Embedded,
    ) -> Result<()> {
        let mut details = Details::default();
        (details.camera, details.time, details.visit, details.file) = (self.flags.camera.as_deref(), time, visit, file);
        details.track = place.map(|place| place.id).filter(|&id| id >= 0);
        (self.sink)(Origin { source, place, details }, result)
    }
}
