//! One lasting id for each person, across returns and cameras.

mod file;
mod grouping;
mod linking;
mod naming;
mod options;
mod people;
mod track;

use std::collections::{HashMap, HashSet, VecDeque};
use std::time::SystemTime;

use self::linking::Motion;
pub use self::options::IdentityOptions;
use self::people::People;
use self::track::Track;
use crate::centre::holds_uncentred;
use crate::engine::{BoundingBox, Rejection};
use crate::error::{Error, Result};
use crate::model::Model;
use crate::policy::Policy;
use crate::similarity::is_unit;
use crate::strangers::Strangers;

const MAX_CAMERAS: usize = 4096;
const MAX_SIGHTINGS: usize = 4096;
/// Of one camera. Past it, those that have gone longest unseen end early.
const MOST_TRACKS: usize = 2 * MAX_SIGHTINGS;
/// The most visits that wait to be settled, or to be taken.
const MAX_VISITS: usize = 50_000;
/// A threshold from fewer pairs of tracks would be that of a few people, however many frames they shared.
const LEAST_TRACK_PAIRS: usize = 10;

/// One person in one frame.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Sighting<'a> {
    track: i64,
    area: Option<BoundingBox>,
    embedding: Option<&'a [f32]>,
    is_suppressed: bool,
}

impl<'a> Sighting<'a> {
    /// The tracker's id, or -1 if there is none. Without an embedding it only says that the track goes on.
    pub fn of_track(track: i64) -> Self {
        Self { track, area: None, embedding: None, is_suppressed: false }
    }

    /// With a row of [`Embeddings`](crate::Embeddings), or the reason that there is none.
    pub fn embedded(self, row: Result<&'a [f32], Rejection>) -> Self {
        Self { embedding: row.ok(), is_suppressed: row == Err(Rejection::Suppressed), ..self }
    }

    /// With its box. That links it to earlier sightings if it has no id, and makes a measured threshold truer.
    pub fn at(self, area: BoundingBox) -> Self {
        Self { area: Some(area), ..self }
    }
}

/// Whom a sighting shows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Identity {
    /// The tracker's id. A sighting that had none gets its track's from -2 downwards.
    pub track: i64,
    /// The person's id, from 1. There is none while the track has too little evidence, or if it is suppressed.
    pub person: Option<u64>,
    /// Whether it shows someone whom the policy forgets.
    pub is_suppressed: bool,
}

/// A track that has ended, or the part of one that showed one person.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Visit {
    /// The camera's name.
    pub camera: String,
    /// As in [`Identity`].
    pub track: i64,
    /// The time of its first sighting.
    pub first: SystemTime,
    /// The time of its last.
    pub last: SystemTime,
    /// There is none if it had no embedding, or is suppressed.
    pub person: Option<u64>,
    /// Whether it shows someone whom the policy forgets.
    pub is_suppressed: bool,
}

/// Counts since [`Identities`] was made or loaded.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize)]
#[non_exhaustive]
pub struct IdentityStatistics {
    /// The people who are remembered now.
    pub people: usize,
    /// The tracks that go on now.
    pub tracks: usize,
    /// The people who were given a new id.
    pub new_people: u64,
    /// The visits that were given the id of an earlier one.
    pub returns: u64,
    /// The times that a track began to show someone else.
    pub splits: u64,
}

#[derive(Debug)]
struct Feed {
    name: String,
    frame: u64,
    latest: SystemTime,
    tracks: Vec<Track>,
    last_linked_id: i64,
}

/// Gives each of a tracker's tracks a lasting person id. Two tracks that are in one camera together never share one.
///
/// ```
/// # use std::time::{Duration, SystemTime};
/// use reid_engine::{Identities, IdentityOptions, Sighting};
///
/// # fn main() -> reid_engine::Result<()> {
/// # let model = reid_engine::internal::synthetic::narrow_model()?;
/// # let mut embedding = vec![0.0; model.dimension()];
/// # embedding[0] = 1.0;
/// let mut identities = Identities::new(&model, &IdentityOptions::default().threshold(0.6).evidence(1))?;
/// for (camera, track) in [("gate", 7), ("gate", 7), ("gate", 7), ("yard", 3)] {
///     let sighting = Sighting::of_track(track).embedded(Ok(&embedding));
///     println!("{:?}", identities.update(camera, SystemTime::now(), &[sighting])?[0].person);
/// }
/// assert!(identities.settle().iter().all(|visit| visit.person == Some(1)));
/// # Ok(())
/// # }
/// ```
pub struct Identities {
    model: Model,
    fingerprint: String,
    options: IdentityOptions,
    policy: Option<Policy>,
    strangers: Strangers,
    track_pairs: usize,
    /// The latest time that any camera has given.
    clock: Option<SystemTime>,
    feeds: Vec<Feed>,
    people: People,
    /// Tracks that have ended and have no person yet.
    waiting: Vec<Track>,
    visits: VecDeque<Visit>,
    counts: IdentityStatistics,
}

impl Identities {
    /// Starts with nobody, for `model`'s embeddings.
    pub fn new(model: &Model, options: &IdentityOptions) -> Result<Self> {
        options.check()?;
        let (strangers, feeds, waiting, visits, counts) = Default::default();
        Ok(Self {
            model: model.clone(),
            fingerprint: model.fingerprint(),
            options: IdentityOptions { threshold: options.threshold.or(model.match_threshold()), ..options.clone() },
            policy: None,
            strangers,
            track_pairs: 0,
            clock: None,
            feeds,
            people: People { by_id: Default::default(), next_id: 1 },
            waiting,
            visits,
            counts,
        })
    }

    /// The number of values in an embedding.
    pub fn dimension(&self) -> usize {
        self.model.dimension()
    }

    /// The [threshold](IdentityOptions::threshold) in use. There is none while it is still being measured.
    pub fn threshold(&self) -> Option<f32> {
        let measured = || self.strangers.threshold().filter(|_| self.track_pairs >= LEAST_TRACK_PAIRS);
        self.options.threshold.or_else(measured)
    }

    /// What it has done, and how much it holds.
    pub fn statistics(&self) -> IdentityStatistics {
        let tracks = self.feeds.iter().map(|feed| feed.tracks.len()).sum();
        IdentityStatistics { people: self.people.by_id.len(), tracks, ..self.counts }
    }

    /// Forgets the people in `policy`, and from now on gives their tracks no id and keeps nothing of them.
    pub fn hide(&mut self, policy: &Policy) -> Result<()> {
        let shows_them = policy.row_matcher(&self.fingerprint, self.dimension(), None)?;
        let is_theirs = |row: &[f32]| holds_uncentred(self.model.centres(), row, &shows_them);
        self.people.by_id.retain(|_, person| !person.views.directions().any(is_theirs));
        for track in self.feeds.iter_mut().flat_map(|feed| &mut feed.tracks).chain(&mut self.waiting) {
            if track.appearance().is_some_and(|appearance| is_theirs(&appearance)) {
                track.vote.carry();
                track.erase();
            }
        }
        self.policy = Some(policy.clone());
        Ok(())
    }

    /// Takes everyone in one frame of a camera, and says whom each shows. Call it for empty frames too.
    ///
    /// An id that comes twice in a frame counts as none the second time. A time that is earlier than the camera's last
    /// counts as that one. On an error nothing changes.
    pub fn update(&mut self, camera: &str, time: SystemTime, sightings: &[Sighting]) -> Result<Vec<Identity>> {
        let sightings = self.screen(camera, sightings)?;
        let (feed, time) = self.advance(camera, time)?;
        if self.options.threshold.is_none() {
            let rows = sightings.iter().filter_map(|sighting| Some((sighting.area, sighting.embedding?)));
            self.strangers.add_frame(&rows.collect::<Vec<_>>());
        }
        let threshold = self.threshold();
        let seen = self.find_tracks(feed, time, &sightings, threshold);
        for (&index, sighting) in seen.iter().zip(&sightings) {
            self.follow(feed, index, time, sighting, threshold);
        }
        self.name_tracks(feed, &seen, threshold);

        let identity = |(&index, sighting): (&usize, &Sighting)| {
            let track: &Track = &self.feeds[feed].tracks[index];
            let is_suppressed = sighting.is_suppressed || track.vote.forgets_the_rest();
            Identity { track: track.id, person: track.person.filter(|_| !is_suppressed), is_suppressed }
        };
        Ok(seen.iter().zip(&sightings).map(identity).collect())
    }

    /// Ends every track, gives a person to those that have none, and returns the visits that were not
    /// [taken](Self::take_visits) yet. The people stay, and the next footage may have any times.
    pub fn settle(&mut self) -> Vec<Visit> {
        for feed in 0..self.feeds.len() {
            self.end_tracks(feed, |_| true);
        }
        self.name_waiting(self.threshold().or(self.strangers.highest()));
        self.trim_people();
        self.people.clear_presence();
        (self.feeds, self.clock) = Default::default();
        self.take_visits()
    }

    /// The visits that have ended and been decided since the last call. Only the latest 50,000 are kept for it.
    pub fn take_visits(&mut self) -> Vec<Visit> {
        std::mem::take(&mut self.visits).into()
    }

    /// Checks the sightings, and suppresses those that the policy matches.
    fn screen<'a>(&self, camera: &str, sightings: &[Sighting<'a>]) -> Result<Vec<Sighting<'a>>> {
        let refuse = |cause: String| Err(Error::InvalidInput(format!("camera {camera:?}: {cause}")));
        let dimension = self.dimension();
        if sightings.len() > MAX_SIGHTINGS {
            return refuse(format!("a frame has {} people, and the limit is {MAX_SIGHTINGS}", sightings.len()));
        }
        if self.waiting.len() >= MAX_VISITS {
            return refuse(format!("{MAX_VISITS} visits wait to be settled, which is the limit"));
        }
        if let Some(index) = sightings.iter().position(|one| one.embedding.is_some_and(|row| !is_unit(row, dimension)))
        {
            return refuse(format!("row {index} is not a unit-length embedding of {dimension} values"));
        }
        let matcher = self.policy.as_ref().map(|policy| policy.row_matcher(&self.fingerprint, dimension, None));
        let matcher = matcher.transpose()?;
        let own_centre = self.model.centre(Some(camera)).ok().flatten();
        let centres = own_centre.map_or(self.model.centres(), std::slice::from_ref);
        let screen = |&sighting: &Sighting<'a>| match sighting.embedding.zip(matcher.as_ref()) {
            Some((row, matcher)) if holds_uncentred(centres, row, matcher) => {
                sighting.embedded(Err(Rejection::Suppressed))
            }
            _ => sighting,
        };
        Ok(sightings.iter().map(screen).collect())
    }

    /// Moves a camera on to its next frame, and returns its index and the frame's time.
    fn advance(&mut self, camera: &str, time: SystemTime) -> Result<(usize, SystemTime)> {
        let index = self.feeds.iter().position(|feed| feed.name == camera).unwrap_or(self.feeds.len());
        if index == MAX_CAMERAS {
            return Err(Error::InvalidInput(format!("camera {camera:?} is past the limit of {MAX_CAMERAS} cameras")));
        }
        if index == self.feeds.len() {
            self.feeds.push(Feed {
                name: camera.into(),
                frame: 0,
                latest: time,
                tracks: Vec::new(),
                last_linked_id: -1,
            });
        }
        let feed = &mut self.feeds[index];
        (feed.frame, feed.latest) = (feed.frame + 1, feed.latest.max(time));
        let time = feed.latest;
        self.clock = self.clock.max(Some(time));

        let mut last_seen: Vec<_> = feed.tracks.iter().map(|track| track.span.last).collect();
        let crowded_out =
            last_seen.len().checked_sub(MOST_TRACKS).map(|excess| *last_seen.select_nth_unstable(excess).1);
        let timed_out = time.checked_sub(self.options.track_timeout);
        self.end_tracks(index, |track| Some(track.span.last) < timed_out || Some(track.span.last) <= crowded_out);
        if !self.options.hindsight {
            // A camera that has stopped never ends its own tracks.
            let cutoff = self.cutoff();
            (0..self.feeds.len()).for_each(|feed| self.end_tracks(feed, |track| Some(track.span.last) < cutoff));
            self.name_waiting(self.threshold());
        }
        self.trim_people();
        Ok((index, time))
    }

    fn cutoff(&self) -> Option<SystemTime> {
        self.clock?.checked_sub(self.options.forget_after)
    }

    fn trim_people(&mut self) {
        self.people.trim(self.cutoff(), self.options.max_people);
    }

    /// For each sighting, the index of its track, which may be new.
    fn find_tracks(
        &mut self,
        camera: usize,
        time: SystemTime,
        sightings: &[Sighting],
        threshold: Option<f32>,
    ) -> Vec<usize> {
        let Feed { tracks, frame, last_linked_id, .. } = &mut self.feeds[camera];
        let mut ids = HashSet::new();
        let has_id: Vec<_> =
            sightings.iter().map(|sighting| sighting.track >= 0 && ids.insert(sighting.track)).collect();
        let by_id: HashMap<_, _> = tracks.iter().enumerate().map(|(index, track)| (track.id, index)).collect();
        let loose = sightings.iter().zip(&has_id).filter(|(_, has_id)| !**has_id);
        let boxes: Vec<_> = loose.filter_map(|(sighting, _)| Some((sighting.area?, sighting.embedding))).collect();
        let (mut linked, known) = (linking::link(tracks, &boxes, *frame, threshold).into_iter(), tracks.len());

        let find = |(sighting, has_id): (&Sighting, bool)| {
            let area = sighting.area.filter(|_| !has_id);
            let found = if has_id { by_id.get(&sighting.track).copied() } else { area.and_then(|_| linked.next()?) };
            found.unwrap_or_else(|| {
                *last_linked_id -= i64::from(!has_id);
                let mut track = Track::new(if has_id { sighting.track } else { *last_linked_id }, camera, time);
                track.motion = area.map(|area| Motion::new(area, *frame));
                tracks.push(track);
                tracks.len() - 1
            })
        };
        let seen: Vec<_> = sightings.iter().zip(has_id).map(find).collect();
        let pairs_among = |count: usize| count * count.saturating_sub(1) / 2;
        self.track_pairs += pairs_among(seen.len()) - pairs_among(seen.len() - (tracks.len() - known));
        seen
    }

    fn follow(&mut self, feed: usize, index: usize, time: SystemTime, sighting: &Sighting, threshold: Option<f32>) {
        let (frame, window) = (self.feeds[feed].frame, 2 * self.options.evidence);
        let track = &mut self.feeds[feed].tracks[index];
        if sighting.is_suppressed || sighting.embedding.is_some() {
            track.vote.add(sighting.is_suppressed);
        }
        let embedding = sighting.embedding.filter(|_| !track.vote.forgets_the_rest());
        track.see(time, embedding, window);
        if let Some((motion, area)) = track.motion.as_mut().zip(sighting.area) {
            motion.follow(area, frame, embedding);
        }
        if track.vote.forgets_the_rest() {
            // What was learnt from the crops that the policy missed is of the same person.
            track.person.and_then(|id| self.people.by_id.remove(&id));
            track.erase();
        } else if let Some(before) = threshold.and_then(|threshold| track.split(window, threshold)) {
            self.counts.splits += 1;
            self.end(before);
        }
    }
}

/// Views stay out of logs.
impl std::fmt::Debug for Identities {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "Identities({} people)", self.people.by_id.len())
    }
}
