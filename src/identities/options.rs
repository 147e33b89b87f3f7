//! How long people are remembered, and when a track is given to one.

use std::time::Duration;

use crate::error::{Error, Result};

const MAX_EVIDENCE: usize = 1000;
const MAX_PEOPLE: usize = 1_000_000;

/// The settings of [`Identities`](crate::Identities). Start from `default()`.
#[derive(Clone, Debug)]
#[must_use]
pub struct IdentityOptions {
    pub(super) threshold: Option<f32>,
    pub(super) evidence: usize,
    pub(super) forget_after: Duration,
    pub(super) max_people: usize,
    pub(super) track_timeout: Duration,
    pub(super) hindsight: bool,
}

impl Default for IdentityOptions {
    fn default() -> Self {
        Self {
            threshold: None,
            evidence: 10,
            forget_after: Duration::from_secs(24 * 60 * 60),
            max_people: 10_000,
            track_timeout: Duration::from_secs(5),
            hindsight: false,
        }
    }
}

impl IdentityOptions {
    /// The similarity that one pair of different people in a thousand reaches, as `reid-engine eval` reports it.
    ///
    /// By default it is the mean of those that a centred model's [cameras](crate::Camera::threshold) store. Failing that,
    /// it is measured from tracks that are in one frame together, and until it has been, no two tracks are joined.
    pub fn threshold(self, threshold: f32) -> Self {
        Self { threshold: Some(threshold), ..self }
    }

    /// How many embeddings a track needs before it is matched with a known person; 10 by default.
    ///
    /// It becomes a new person after three times as many, and is split after twice as many that show someone else.
    pub fn evidence(self, evidence: usize) -> Self {
        Self { evidence, ..self }
    }

    /// A person who has not been seen for this long is forgotten; one day by default. Their id is never used again.
    pub fn forget_after(self, forget_after: Duration) -> Self {
        Self { forget_after, ..self }
    }

    /// Past this many people, those who were seen longest ago are forgotten; 10,000 by default.
    pub fn max_people(self, max_people: usize) -> Self {
        Self { max_people, ..self }
    }

    /// A track ends when its camera has gone on for this long without it; five seconds by default.
    pub fn track_timeout(self, track_timeout: Duration) -> Self {
        Self { track_timeout, ..self }
    }

    /// Whether no track is given a person until [`settle`](crate::Identities::settle), which sees them all at once. That
    /// is more often right, and suits recorded video. It is off by default.
    pub fn hindsight(self, hindsight: bool) -> Self {
        Self { hindsight, ..self }
    }

    pub(super) fn check(&self) -> Result<()> {
        let refuse = |cause| Err(Error::InvalidInput(cause));
        if let Some(threshold) = self.threshold.filter(|threshold| !(-1.0..=1.0).contains(threshold)) {
            return refuse(format!("the threshold is {threshold}, but must be from -1 to 1"));
        }
        for (what, value, most) in
            [("evidence", self.evidence, MAX_EVIDENCE), ("number of people", self.max_people, MAX_PEOPLE)]
        {
            if !(1..=most).contains(&value) {
                return refuse(format!("the {what} is {value}, but must be from 1 to {most}"));
            }
        }
        Ok(())
    }
}
