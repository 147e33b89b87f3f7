//! How threads share a product: in blocks of output pixels, and in bands of panels of output channels.

use std::ops::Range;

use super::team::{self, Tasks};
use super::vector::ROWS;

/// With fewer, the weights are read too often.
pub(super) const LEAST_BLOCK_ROWS: usize = 8 * ROWS;

pub(super) struct Grid {
    pixels: usize,
    pub block_rows: usize,
    panels: usize,
    bands: usize,
}

/// The panels that a thread draws from one band of one block.
pub(super) struct Panels<'a> {
    pub band: Range<usize>,
    tasks: Tasks<'a>,
}

impl Iterator for Panels<'_> {
    type Item = usize;

    fn next(&mut self) -> Option<usize> {
        self.tasks.next().map(|task| self.band.start + task).filter(|panel| self.band.contains(panel))
    }
}

impl Grid {
    /// With `prefers_bands`, threads each read all the pixels and a share of the weights, in place of the reverse.
    pub fn new(pixels: usize, most_rows: usize, panels: usize, prefers_bands: bool) -> Self {
        let threads = team::size();
        let least_blocks = if prefers_bands { threads.div_ceil(panels) } else { threads };
        let blocks = pixels.div_ceil(most_rows).max(least_blocks.min(pixels / LEAST_BLOCK_ROWS));
        let block_rows = pixels.div_ceil(blocks).next_multiple_of(ROWS);
        let grid = Self::with_blocks(pixels, block_rows, panels);
        if prefers_bands { Self { bands: threads.min(panels), ..grid } } else { grid }
    }

    /// Threads that must share a block each take a band of it, so that each reads one run of weights.
    pub fn with_blocks(pixels: usize, block_rows: usize, panels: usize) -> Self {
        Self { pixels, block_rows, panels, bands: team::size().div_ceil(pixels.div_ceil(block_rows)).min(panels) }
    }

    /// `work` takes a block's pixels, and must run every panel that it draws.
    pub fn for_each(&self, work: impl Fn(Range<usize>, Panels) + Sync) {
        let Self { pixels, block_rows, panels, bands } = *self;
        let blocks = pixels.div_ceil(block_rows);
        team::for_each_block(bands * blocks, panels.div_ceil(bands), |index, tasks| {
            let (band, first) = (index / blocks, index % blocks * block_rows);
            let band = band * panels / bands..(band + 1) * panels / bands;
            work(first..pixels.min(first + block_rows), Panels { band, tasks });
        });
    }
}
