//! Floats that start on a cache line, so that no vector load straddles two.

use std::ops::{Deref, DerefMut};

/// Floats in a cache line.
pub(super) const LINE: usize = 16;

pub(super) struct AlignedBuffer {
    values: Vec<f32>,
    start: usize,
    len: usize,
}

impl AlignedBuffer {
    pub fn zeroed(len: usize) -> Self {
        // Over-allocating plain floats keeps the allocator's lazily zeroed pages.
        let values = vec![0.0; len + LINE];
        let start = values.as_ptr().align_offset(LINE * size_of::<f32>()) % LINE;
        Self { values, start, len }
    }
}

impl Deref for AlignedBuffer {
    type Target = [f32];

    fn deref(&self) -> &[f32] {
        &self.values[self.start..][..self.len]
    }
}

impl DerefMut for AlignedBuffer {
    fn deref_mut(&mut self) -> &mut [f32] {
        &mut self.values[self.start..][..self.len]
    }
}
