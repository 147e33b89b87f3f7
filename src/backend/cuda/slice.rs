//! Grids for kernels whose blocks each take a slice of one image's channels, as `kernels/reduce.cuh` lays out.

use bytemuck::{Pod, Zeroable};

use super::context::Launch;
use crate::model::graph::Shape;

const CHANNELS: usize = 32;
const MAX_THREADS: usize = 512;
const THREADS_PER_PIXEL: usize = 4;
/// Enough to pay for loading a thread's coefficients.
const PIXELS_PER_THREAD: usize = 8;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(super) struct MapSize {
    pixels: u32,
    channels: u32,
}

impl From<Shape> for MapSize {
    fn from(shape: Shape) -> Self {
        Self { pixels: shape.pixels() as u32, channels: shape.channels as u32 }
    }
}

/// One block sums all of a slice's pixels. Its size ignores the batch, so that the order of the sum does too.
pub(super) fn reduction(kernel: &'static str, map: Shape, batch: usize, arguments: impl Pod) -> Launch {
    let threads =
        (map.pixels() * THREADS_PER_PIXEL).div_ceil(PIXELS_PER_THREAD).next_power_of_two().clamp(64, MAX_THREADS);
    Launch::new(kernel, [map.channels.div_ceil(CHANNELS), batch, 1], threads, arguments)
}

/// A block holds its slice in registers, so a large map is cut into slices of half the width.
pub(super) fn csbn(map: Shape, batch: usize, arguments: impl Pod) -> Launch {
    if map.pixels() * THREADS_PER_PIXEL <= MAX_THREADS * PIXELS_PER_THREAD {
        return reduction("csbn", map, batch, arguments);
    }
    Launch::new("csbn_narrow", [map.channels.div_ceil(CHANNELS / 2), batch, 1], MAX_THREADS, arguments)
}

/// Several blocks share a slice's pixels.
pub(super) fn rewrite(kernel: &'static str, map: Shape, batch: usize, arguments: impl Pod) -> Launch {
    const THREADS: usize = 128;
    let shares = map.pixels().div_ceil(THREADS / THREADS_PER_PIXEL * PIXELS_PER_THREAD);
    Launch::new(kernel, [map.channels.div_ceil(CHANNELS), batch, shares], THREADS, arguments)
}
