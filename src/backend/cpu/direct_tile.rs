//! The inner loop of direct convolution: a few pixels against one panel of output channels, summed in registers.

use std::ops::Range;

use super::vector::{Kernel, LANES, Vector, load};

/// Where the windows of a band of output pixels lie in what one filter reads.
pub(super) struct Windows {
    /// The start of each pixel's window.
    pub origins: Vec<usize>,
    /// The start of each contiguous run of values, from a window's origin.
    pub runs: Vec<usize>,
}

/// 8, 16 or 24 output channels.
pub(super) struct Panel {
    pub channels: Range<usize>,
    /// For each filter, the part of every run that these channels read.
    pub spans: Vec<Range<usize>>,
    /// Where the bias lies among the packed weights, followed by `[filter][run][span][channel]`.
    pub weights: Range<usize>,
}

/// output = max(windows * weights + bias + residual, floor), for one panel of a band.
pub(super) struct Tiles<'a> {
    /// Each filter's windows, and the map that they lie in.
    pub sources: &'a [(&'a Windows, &'a [f32])],
    pub panel: &'a Panel,
    pub weights: &'a [f32],
    /// It and `output` start at the band's first pixel.
    pub residual: Option<&'a [f32]>,
    pub output: *mut f32,
    /// Floats between pixels of `residual` and of `output`.
    pub pitch: usize,
    pub pixels: usize,
    pub floor: f32,
}

impl Kernel for Tiles<'_> {
    /// # Safety
    /// Origins and runs must rise. `output` and `residual` must be valid for the panel's channels of the band's pixels,
    /// and no other thread may use those parts of `output`.
    #[inline(always)]
    unsafe fn run_with<V: Vector>(&self) {
        let mut depth = 0;
        for ((windows, map), span) in self.sources.iter().zip(&self.panel.spans) {
            assert!(windows.origins[self.pixels - 1] + windows.runs[windows.runs.len() - 1] + span.end <= map.len());
            depth += windows.runs.len() * span.len();
        }
        assert_eq!(self.weights.len(), (1 + depth) * self.panel.channels.len());
        // SAFETY: the caller vouches for the outputs, and the assertions for the maps and the weights.
        unsafe {
            match self.panel.channels.len() / LANES {
                1 => self.by_tile::<V, 8, 1>(),
                2 => self.by_tile::<V, 6, 2>(),
                3 => self.by_tile::<V, 4, 3>(),
                _ => unreachable!("a panel has one to three vectors"),
            }
        }
    }
}

impl Tiles<'_> {
    #[inline(always)]
    unsafe fn by_tile<V: Vector, const ROWS: usize, const VECTORS: usize>(&self) {
        // SAFETY: as `run_with`. Every tile lies inside the band.
        unsafe {
            if let Some(last) = self.pixels.checked_sub(ROWS) {
                // The last tile overlaps the one before it, and writes the same values again.
                for first in (0..self.pixels).step_by(ROWS) {
                    self.multiply::<V, ROWS, VECTORS>(first.min(last));
                }
            } else {
                for pixel in 0..self.pixels {
                    self.multiply::<V, 1, VECTORS>(pixel);
                }
            }
        }
    }

    #[inline(always)]
    unsafe fn multiply<V: Vector, const ROWS: usize, const VECTORS: usize>(&self, first: usize) {
        // SAFETY: as `by_tile`.
        unsafe {
            let mut weights = self.weights.as_ptr();
            let mut sums = [load::<V, VECTORS>(weights); ROWS];
            for ((windows, map), span) in self.sources.iter().zip(&self.panel.spans) {
                let mut rows = [map.as_ptr(); ROWS];
                for (index, row) in rows.iter_mut().enumerate() {
                    *row = row.add(*windows.origins.get_unchecked(first + index));
                }
                for run in &windows.runs {
                    for k in run + span.start..run + span.end {
                        weights = weights.add(VECTORS * LANES);
                        let factors = load::<V, VECTORS>(weights);
                        for (sums, row) in sums.iter_mut().zip(rows) {
                            let value = V::splat(*row.add(k));
                            for (sum, factor) in sums.iter_mut().zip(factors) {
                                *sum = value.mul_add(factor, *sum);
                            }
                        }
                    }
                }
            }
            let Self { residual, floor, output, pitch, .. } = *self;
            let corner = first * pitch + self.panel.channels.start;
            for (row, sums) in sums.iter().enumerate() {
                for (v, sum) in sums.iter().enumerate() {
                    sum.finish(residual, floor, output, corner + row * pitch + v * LANES);
                }
            }
        }
    }
}
