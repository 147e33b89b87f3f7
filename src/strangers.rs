//! Finds a match threshold with no labels, from people who are in one frame together.

use crate::engine::BoundingBox;
use crate::eval::Histogram;
use crate::similarity::similarity;

/// The share of pairs of different people that reach the threshold.
const FALSE_MATCH_RATE: f64 = 0.001;
/// Nothing would be above a threshold of 1, which two boxes of blank background reach.
const HIGHEST: f32 = 0.9999;
/// The pairs of a crowd grow with its square, and this many boxes give plenty.
const MOST_BOXES_COMPARED: usize = 64;

/// The similarities of people who must be different, because their boxes lie apart in one frame.
#[derive(Clone, Debug, Default)]
pub struct Strangers {
    similarities: Histogram,
    highest: Option<f32>,
}

impl Strangers {
    /// Takes the boxes and embeddings of one frame. A row with no box counts as lying apart from all the others.
    pub fn add_frame(&mut self, rows: &[(Option<BoundingBox>, &[f32])]) {
        let rows = &rows[..rows.len().min(MOST_BOXES_COMPARED)];
        for (index, (area, embedding)) in rows.iter().enumerate() {
            // Boxes that overlap share pixels, and may be one person found twice.
            let is_apart = |other: Option<BoundingBox>| area.zip(other).is_none_or(|(a, b)| a.overlap(b) == 0.0);
            for (_, other) in rows[..index].iter().filter(|(other, _)| is_apart(*other)) {
                let score = similarity(embedding, other).clamp(-1.0, HIGHEST);
                self.similarities.add(score);
                self.highest = Some(self.highest.map_or(score, |highest| highest.max(score)));
            }
        }
    }

    /// How many pairs it has seen.
    pub fn pairs(&self) -> u64 {
        self.similarities.total()
    }

    /// The similarity that one pair in a thousand reaches. There is none until it has seen that many.
    pub fn threshold(&self) -> Option<f32> {
        self.similarities.threshold_for(FALSE_MATCH_RATE).map(|threshold| (threshold as f32).min(HIGHEST))
    }

    /// The highest similarity of any pair. It is the best guess at a threshold while there are too few.
    pub fn highest(&self) -> Option<f32> {
        self.highest
    }
}
