//! `--every N`: which boxes are embedded.

use std::collections::HashMap;

use reid_engine::source::Place;

/// Takes boxes in the order of their frames.
pub struct Sampling {
    every: usize,
    frame: usize,
    /// The frame in which each track was last embedded, while that holds it back. Boxes with no id count as one track.
    embedded_in: HashMap<i64, usize>,
}

impl Sampling {
    pub fn new(every: usize) -> Self {
        Self { every, frame: 0, embedded_in: HashMap::new() }
    }

    pub fn is_due(&mut self, &Place { frame, id, .. }: &Place) -> bool {
        if frame != self.frame {
            self.frame = frame;
            self.embedded_in.retain(|_, last| frame.abs_diff(*last) < self.every);
        }
        *self.embedded_in.entry(id.max(-1)).or_insert(frame) == frame
    }
}
