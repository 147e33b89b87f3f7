//! The inner loop of direct convolution: a few pixels against one panel of output channels, summed in registers.

use std::ops::Range;

use super::buffer::LINE;
use super::isa::Kernel;
use super::vector::{Vector, finish_tile, load, prefetch};

/// Each row of a tile takes an address register.
const MOST_ROWS: usize = 8;
const WIDE_MAP: usize = 256;

/// Where the windows of a band of output pixels lie in what one filter reads.
pub(super) struct Windows {
    /// The start of each pixel's window.
    pub origins: Vec<usize>,
    /// The start of each contiguous run of values, from a window's origin.
    pub runs: Vec<usize>,
}

/// Output channels that fill up to six vectors.
pub(super) struct Panel {
    pub channels: Range<usize>,
    /// For each filter, the part of every run that these channels read.
    pub spans: Vec<Range<usize>>,
    /// Where the bias lies among the packed weights, followed by `[filter][run][span][channel]`. Channels are
    /// padded to whole vectors.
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

impl Kernel for &Tiles<'_> {
    type Output = ();

    /// # Safety
    /// Origins and runs must rise. `output` and `residual` must be valid for the panel's channels of the band's pixels,
    /// and no other thread may use those parts of `output`.
    #[inline(always)]
    unsafe fn run_with<V: Vector>(self) {
        let mut depth = 0;
        for ((windows, map), span) in self.sources.iter().zip(&self.panel.spans) {
            assert!(windows.origins[self.pixels - 1] + windows.runs[windows.runs.len() - 1] + span.end <= map.len());
            depth += windows.runs.len() * span.len();
        }
        let vectors = self.panel.channels.len().div_ceil(V::LANES);
        assert_eq!(self.weights.len(), (1 + depth) * vectors * V::LANES);
        // SAFETY: the caller vouches for the outputs, and the assertions for the maps and the weights.
        unsafe {
            // As many rows as there are registers for.
            match (vectors, V::TILE.registers()) {
                (1, _) => self.by_tile::<V, MOST_ROWS, 1>(),
                (2, 12) => self.by_tile::<V, 6, 2>(),
                (3, 12) => self.by_tile::<V, 4, 3>(),
                (2, 24) => self.by_tile::<V, MOST_ROWS, 2>(),
                (3, 24) => self.by_tile::<V, MOST_ROWS, 3>(),
                (4, 24) => self.by_tile::<V, 6, 4>(),
                (5, 24) => self.by_tile::<V, 4, 5>(),
                (6, 24) => self.by_tile::<V, 4, 6>(),
                _ => unreachable!("no tile has {vectors} vectors"),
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
            let Self { residual, floor, output, pitch, .. } = *self;
            let corner = first * pitch + self.panel.channels.start;
            // The processor foresees one run of lines, but not a panel's short pieces of a wide map.
            if pitch >= WIDE_MAP {
                for at in (0..ROWS)
                    .flat_map(|row| (0..VECTORS * V::LANES).step_by(LINE).map(move |c| corner + row * pitch + c))
                {
                    prefetch(output.wrapping_add(at));
                    prefetch(residual.map_or(output.cast_const(), <[f32]>::as_ptr).wrapping_add(at));
                }
            }
            let mut weights = self.weights.as_ptr();
            let mut sums = [load::<V, VECTORS>(weights, V::LANES); ROWS];
            for ((windows, map), span) in self.sources.iter().zip(&self.panel.spans) {
                let mut rows = [map.as_ptr(); ROWS];
                for (index, row) in rows.iter_mut().enumerate() {
                    *row = row.add(*windows.origins.get_unchecked(first + index));
                }
                for run in &windows.runs {
                    for k in run + span.start..run + span.end {
                        weights = weights.add(VECTORS * V::LANES);
                        let factors = load::<V, VECTORS>(weights, V::LANES);
                        for (sums, row) in sums.iter_mut().zip(rows) {
                            let value = V::splat(*row.add(k));
                            for (sum, factor) in sums.iter_mut().zip(factors) {
                                *sum = value.mul_add(factor, *sum);
                            }
                        }
                    }
                }
            }
            let residual = residual.map(|residual| residual.as_ptr().add(corner));
            finish_tile(sums, residual, floor, output.add(corner), pitch, self.panel.channels.len());
        }
    }
}
