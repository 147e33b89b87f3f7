//! The parallel loop of operators that write a map one pixel at a time.

use super::isa::Isa;
use super::math::Math;
use super::team;
use super::vector::MOST_LANES;

/// Values in one task of a pass that rewrites a map.
const TASK_VALUES: usize = 16_384;

/// A loop over fewer values than this spends most of its time starting and ending.
const LONG_ROW: usize = 256;

/// The length of enough whole pixels to make a long loop of whole vectors.
pub(super) fn long_row(channels: usize) -> usize {
    LONG_ROW.next_multiple_of(channels * (MOST_LANES >> channels.trailing_zeros().min(MOST_LANES.ilog2())))
}

/// Calls `write(math, offset, pixel)` for every pixel of `output`, in parallel and vectorised. If `channels` is a
/// [`long_row`], the last may be shorter.
#[inline(always)]
pub(super) fn for_each_pixel(
    isa: Isa,
    output: &mut [f32],
    channels: usize,
    write: impl Fn(Math, usize, &mut [f32]) + Sync,
) {
    let task_len = TASK_VALUES.next_multiple_of(channels);
    team::for_each(output.chunks_mut(task_len).enumerate(), |(task, pixels)| {
        isa.with_math(
            #[inline(always)]
            |math| {
                for (index, pixel) in pixels.chunks_mut(channels).enumerate() {
                    write(math, task * task_len + index * channels, pixel);
                }
            },
        );
    });
}
