//! One track in one camera: what it looks like, and whether it has begun to show someone else.

use std::collections::VecDeque;
use std::time::SystemTime;

use super::linking::Motion;
use crate::policy::TrackVote;
use crate::similarity::{add_scaled, similarity, unit};

/// A track is not split until this many of its embeddings say what it looked like before.
const LEAST_BEFORE_SPLIT: usize = 5;
/// Of the recent embeddings, this share must show someone else.
const SHARE_THAT_DIFFERS: f32 = 0.9;

/// Whether two views are so unlike that they cannot be one person.
///
/// The threshold is where strangers end. One person who turns or is half hidden often falls below it, so this lies half
/// as far again from 1.
pub(super) fn are_unlike(score: f32, threshold: f32) -> bool {
    1.0 - score > 1.5 * (1.0 - threshold)
}

/// A time during which someone was in a camera.
#[derive(Clone, Copy, Debug)]
pub(super) struct Span {
    pub camera: usize,
    pub first: SystemTime,
    pub last: SystemTime,
}

impl Span {
    pub fn meets(&self, other: &Self) -> bool {
        self.camera == other.camera && self.first <= other.last && other.first <= self.last
    }
}

#[derive(Clone, Debug, Default)]
pub(super) struct Sum {
    pub values: Vec<f32>,
    pub count: usize,
}

impl Sum {
    fn add(&mut self, embedding: &[f32]) {
        self.values.resize(embedding.len(), 0.0);
        add_scaled(&mut self.values, 1.0, embedding);
        self.count += 1;
    }

    pub fn direction(&self) -> Option<Vec<f32>> {
        (self.count > 0).then(|| unit(&self.values))
    }
}

#[derive(Debug)]
struct Recent {
    /// When the track was seen with this embedding, and when it was seen before that.
    time: SystemTime,
    time_before: SystemTime,
    embedding: Vec<f32>,
}

#[derive(Debug)]
pub(super) struct Track {
    pub id: i64,
    pub span: Span,
    pub person: Option<u64>,
    /// Only a track that was linked from boxes has one.
    pub motion: Option<Motion>,
    pub vote: TrackVote,
    /// How many embeddings it had when it was last matched in vain.
    pub tried_with: usize,
    /// The latest embeddings are held apart, since they may turn out to show someone else.
    recent: VecDeque<Recent>,
    earlier: Sum,
    /// The part of `earlier` that its person has not been given as a view.
    unshared: Sum,
}

impl Track {
    pub fn new(id: i64, camera: usize, time: SystemTime) -> Self {
        let (vote, recent, earlier, unshared) = Default::default();
        let span = Span { camera, first: time, last: time };
        Self { id, span, person: None, motion: None, vote, tried_with: 0, recent, earlier, unshared }
    }

    pub fn embedding_count(&self) -> usize {
        self.earlier.count + self.recent.len()
    }

    /// Adds a sighting. The last `window` embeddings stay apart.
    pub fn see(&mut self, time: SystemTime, embedding: Option<&[f32]>, window: usize) {
        let time_before = std::mem::replace(&mut self.span.last, time);
        self.recent.extend(embedding.map(|embedding| Recent { time, time_before, embedding: embedding.into() }));
        self.keep_recent(window);
    }

    pub fn keep_recent(&mut self, count: usize) {
        for Recent { embedding, .. } in self.recent.drain(..self.recent.len().saturating_sub(count)) {
            self.earlier.add(&embedding);
            self.unshared.add(&embedding);
        }
    }

    /// Drops all that it has learnt of how the person looks.
    pub fn erase(&mut self) {
        (self.recent, self.earlier, self.unshared, self.person) = Default::default();
    }

    /// If the last `window` embeddings show someone else, this becomes that person's track, and the part before them is
    /// returned.
    pub fn split(&mut self, window: usize, threshold: f32) -> Option<Self> {
        let start = self.recent.front().filter(|_| self.recent.len() == window)?;
        // Two parts that share a moment could not be told apart by their times.
        if self.earlier.count < LEAST_BEFORE_SPLIT || start.time_before == start.time {
            return None;
        }
        let before = self.earlier.direction()?;
        let differs = |embedding: &[f32]| are_unlike(similarity(&before, embedding), threshold);
        let differing = || self.recent.iter().filter(|recent| differs(&recent.embedding)).count();
        let has_changed = differs(&start.embedding)
            && differing() as f32 >= SHARE_THAT_DIFFERS * window as f32
            && differs(&self.with_recent(Sum::default()).direction()?);
        if !has_changed {
            return None;
        }
        let mut after = Self::new(self.id, self.span.camera, start.time);
        (after.span.last, self.span.last) = (self.span.last, start.time_before);
        (after.recent, after.motion) = (std::mem::take(&mut self.recent), self.motion.take());
        Some(std::mem::replace(self, after))
    }

    fn with_recent(&self, mut sum: Sum) -> Sum {
        self.recent.iter().for_each(|recent| sum.add(&recent.embedding));
        sum
    }

    /// The direction of all its embeddings.
    pub fn appearance(&self) -> Option<Vec<f32>> {
        self.with_recent(self.earlier.clone()).direction()
    }

    /// The embeddings that its person has not been given yet, as one view, if there are at least `least` of them.
    pub fn take_view(&mut self, least: usize) -> Option<Vec<f32>> {
        if self.unshared.count < least { None } else { std::mem::take(&mut self.unshared).direction() }
    }
}
