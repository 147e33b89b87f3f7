//! What a stream of frames has come to: counts, rates and delay.

use std::time::Duration;

/// Counts over a length of time. The difference between two readings gives those of the time between them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    /// The frames that were answered, with boxes or without.
    pub frames: u64,
    /// The boxes that got an embedding.
    pub embedded: u64,
    /// The boxes that showed someone whom the policy forgets.
    pub suppressed: u64,
    /// The boxes that got no embedding for another reason.
    pub failed: u64,
    /// The sum, over the frames, of the time from handing each in to its answer.
    pub total_delay: Duration,
    /// The longest of those times.
    pub longest_delay: Duration,
    /// How long the counting has gone on.
    pub elapsed: Duration,
}

impl Counters {
    /// Counts frames that were answered together, with how many of their boxes were embedded, suppressed and failed.
    pub fn count(&mut self, frames: usize, [embedded, suppressed, failed]: [usize; 3], delay: Duration) {
        self.frames += frames as u64;
        self.embedded += embedded as u64;
        self.suppressed += suppressed as u64;
        self.failed += failed as u64;
        self.total_delay = self.total_delay.saturating_add(delay.saturating_mul(frames as u32));
        self.longest_delay = self.longest_delay.max(delay);
    }

    /// All the boxes that were given to be embedded.
    pub fn boxes(&self) -> u64 {
        self.embedded + self.suppressed + self.failed
    }

    /// The mean rate of frames.
    pub fn frames_per_second(&self) -> f64 {
        self.frames as f64 / self.elapsed.as_secs_f64().max(f64::MIN_POSITIVE)
    }

    /// The mean rate of boxes.
    pub fn boxes_per_second(&self) -> f64 {
        self.boxes() as f64 / self.elapsed.as_secs_f64().max(f64::MIN_POSITIVE)
    }

    /// A frame's mean delay.
    pub fn mean_delay(&self) -> Duration {
        self.total_delay.div_f64(self.frames.max(1) as f64)
    }
}
