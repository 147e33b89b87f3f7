//! What `kernels/primitives/` takes: activations, and grids of a thread for each chunk or a block for each slice.

use std::f32::consts::LOG2_E;

use bytemuck::Zeroable;

use super::interface::{Activation as Kind, CHUNK, Curve, Levels, SLICE_CHANNELS, SLICE_MAX_THREADS};
use crate::backend::cuda::context::{Arguments, Context, Launch};
use crate::backend::cuda::fault::Result;
use crate::model::graph::{Activation, Shape};
use crate::plan::Value;

const THREADS_PER_PIXEL: usize = SLICE_CHANNELS / CHUNK;
/// Enough to pay for loading a thread's coefficients.
const PIXELS_PER_THREAD: usize = 8;

impl Curve {
    pub(super) fn upload(context: &mut Context, activation: Option<&Activation>) -> Result<Self> {
        let of = |kind| Self { kind, ..Self::zeroed() };
        Ok(match activation {
            None => of(Kind::NONE),
            Some(Activation::Relu) => of(Kind::RELU),
            Some(Activation::Gelu) => of(Kind::GELU),
            Some(Activation::Relu6) => of(Kind::RELU6),
            Some(Activation::HardSwish) => of(Kind::HARD_SWISH),
            Some(Activation::Leaky(slopes)) => Self { slopes: context.upload(slopes)?, ..of(Kind::LEAKY) },
            Some(&Activation::Elu { alpha }) => Self { alpha, ..of(Kind::ELU) },
            Some(Activation::Swish { linear, cubic }) => {
                Self { linear: -LOG2_E * linear, cubic: -LOG2_E * cubic, ..of(Kind::SWISH) }
            }
        })
    }
}

impl Levels {
    pub(super) fn of(map: Value) -> Self {
        map.levels.map_or(Self::zeroed(), |levels| Self {
            step: levels.step,
            inverse: levels.step.recip(),
            zero: levels.zero.into(),
            is_rounded: 1,
        })
    }
}

/// A map's pixels and channels, as kernels take them.
pub(super) fn size(map: Shape) -> (i32, i32) {
    (map.pixels() as i32, map.channels as i32)
}

/// A thread for each chunk of one image's `values`.
pub(super) fn chunk_by_chunk(kernel: &'static str, values: usize, batch: usize, arguments: impl Arguments) -> Launch {
    const THREADS: usize = 256;
    Launch::new(kernel, [values.div_ceil(CHUNK * THREADS), batch, 1], THREADS, arguments)
}

/// One block sums all of a slice's pixels. Its size ignores the batch, so that the order of the sum does too.
pub(super) fn reduction(kernel: &'static str, map: Shape, batch: usize, arguments: impl Arguments) -> Launch {
    let threads = (map.pixels() * THREADS_PER_PIXEL).div_ceil(PIXELS_PER_THREAD).next_power_of_two();
    Launch::new(
        kernel,
        [map.channels.div_ceil(SLICE_CHANNELS), batch, 1],
        threads.clamp(64, SLICE_MAX_THREADS),
        arguments,
    )
}

/// Whether a block's registers hold a whole slice of the map.
pub(super) fn fits_a_block(map: Shape) -> bool {
    map.pixels() * THREADS_PER_PIXEL <= SLICE_MAX_THREADS * PIXELS_PER_THREAD
}

/// Several blocks share a slice's pixels.
pub(super) fn rewrite(kernel: &'static str, map: Shape, batch: usize, arguments: impl Arguments) -> Launch {
    const THREADS: usize = 128;
    let shares = map.pixels().div_ceil(THREADS / THREADS_PER_PIXEL * PIXELS_PER_THREAD);
    Launch::new(kernel, [map.channels.div_ceil(SLICE_CHANNELS), batch, shares], THREADS, arguments)
}
