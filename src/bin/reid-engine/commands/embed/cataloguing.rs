//! Gives rows their camera, time and track, and with `--per-track` keeps only a few of each track's.

use std::collections::BTreeMap;
use std::num::NonZeroUsize;
use std::time::SystemTime;

use anyhow::Result;
use reid_engine::{Details, FileStamp, Views};

use crate::inputs::boxes::check_name;
use crate::record::{Embedded, Origin, Sink};
use crate::terminal::note;
use crate::time::Timing;
use reid_engine::source::{self, Place};

/// A track has ended, and its rows are written, after this many frames without it.
const LONGEST_GAP: usize = 300;
/// A box that overlaps another by more shows two people, and would be found in searches for both.
const MOST_OVERLAP: f32 = 0.3;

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

/// A row's source, place, time and file.
type Label = (String, Place, Option<SystemTime>, Option<FileStamp>);

struct Track {
    views: Views<Label>,
    /// Whether `views` are of boxes that overlap no other. Until there is one, any box will do.
    is_clear: bool,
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
    /// The boxes of the latest frame, and the rows of those that are tracked.
    frame: Vec<Place>,
    waiting: Vec<(usize, Vec<f32>, Label)>,
    untracked: usize,
}

impl<'a, 'b> Catalogue<'a, 'b> {
    pub fn new(flags: &'a CatalogueFlags, has_details: bool, sink: &'a mut Sink<'b>) -> Self {
        let (stamp, tracks, frame, waiting) = Default::default();
        Self { flags, has_details, sink, stamp, tracks, frame, waiting, untracked: 0 }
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
            self.stamp = (source.into(), FileStamp::of(&source::path_of(source)));
        }
        if let Some(place) = place.filter(|_| self.flags.per_track.is_some()) {
            if self.frame.first().is_some_and(|first| first.frame != place.frame) {
                self.end_frame();
                self.end_tracks(|track| place.frame - track.last_frame > LONGEST_GAP)?;
            }
            self.frame.push(place);
            if let Some(row) = result.row().filter(|_| place.id >= 0) {
                self.waiting.push((self.frame.len() - 1, row.into(), (source.into(), place, time, self.stamp.1)));
                return Ok(());
            }
            self.untracked += usize::from(result.row().is_some());
        }
        self.write((source, place, time, self.stamp.1), None, result)
    }

    fn end_frame(&mut self) {
        let boxes: Vec<_> = self.frame.drain(..).map(|place| place.unscaled_box()).collect();
        let no_views = || Views::new(self.flags.per_track.map_or(0, NonZeroUsize::get));
        for (index, row, label @ (_, Place { id, frame, .. }, time, _)) in self.waiting.drain(..) {
            let is_clear =
                (0..boxes.len()).all(|other| other == index || boxes[other].overlap(boxes[index]) <= MOST_OVERLAP);
            let start = || Track { views: no_views(), is_clear, first_time: time, last_time: time, last_frame: frame };
            let track = self.tracks.entry(id).or_insert_with(start);
            (track.last_time, track.last_frame) = (time, frame);
            if is_clear && !track.is_clear {
                (track.views, track.is_clear) = (no_views(), true);
            }
            if is_clear == track.is_clear {
                track.views.add(&row, label);
            }
        }
    }

    pub fn finish(mut self) -> Result<()> {
        if self.untracked > 0 {
            note(format!(
                "warning: --per-track kept all {} boxes that have no id; `identify` links boxes into tracks",
                self.untracked
            ));
        }
        self.end_frame();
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
