//! Activations. An inner loop applies a floor as it stores; the other kinds follow it, while its output is in L1.

use super::isa::Isa;
use super::math::{at_least, hard_sigmoid};
use super::vector::{CHANNEL_STEP, MOST_LANES};
use crate::model::graph::Activation;

/// An activation, as those two parts.
pub(super) struct Epilogue {
    pub floor: f32,
    curve: Option<Activation>,
}

/// Some neighbouring channels of some neighbouring pixels.
pub(super) struct Block {
    pub corner: *mut f32,
    /// Floats between pixels.
    pub pitch: usize,
    pub pixels: usize,
    pub channels: std::ops::Range<usize>,
}

impl Epilogue {
    pub fn new(activation: Option<&Activation>) -> Self {
        match Activation::as_floor(activation) {
            Some(floor) => Self { floor, curve: None },
            None => Self { floor: f32::NEG_INFINITY, curve: activation.cloned() },
        }
    }

    pub fn is_only_a_floor(&self) -> bool {
        self.curve.is_none()
    }

    /// Does what the floor left, to whole pixels.
    #[inline(always)]
    pub fn finish(&self, isa: Isa, pixels: &mut [f32]) {
        if let Some(curve) = &self.curve {
            apply(isa, curve, pixels);
        }
    }

    /// Does what the floor left, to a block of a map.
    ///
    /// # Safety
    /// The block must be valid, and no other thread may use it.
    #[inline(always)]
    pub unsafe fn finish_block(&self, isa: Isa, block: Block) {
        if let Some(curve) = &self.curve {
            // SAFETY: the caller's promise.
            unsafe { apply_to_block(isa, curve, block) };
        }
    }
}

/// To whole pixels.
pub(super) fn apply(isa: Isa, activation: &Activation, pixels: &mut [f32]) {
    let pitch = if let Activation::Leaky(slopes) = activation { slopes.len() } else { pixels.len() };
    let block = Block { corner: pixels.as_mut_ptr(), pitch, pixels: pixels.len() / pitch, channels: 0..pitch };
    // SAFETY: the block is the slice.
    unsafe { apply_to_block(isa, activation, block) };
}

/// # Safety
/// As [`Epilogue::finish_block`].
unsafe fn apply_to_block(isa: Isa, activation: &Activation, Block { corner, pitch, pixels, channels }: Block) {
    let (first, len) = (channels.start, channels.len());
    // SAFETY: these are the block's values, and no two rows overlap.
    let rows = (0..pixels).map(move |pixel| unsafe { std::slice::from_raw_parts_mut(corner.add(pixel * pitch), len) });
    isa.with_math(
        #[inline(always)]
        |math| match *activation {
            Activation::Leaky(ref slopes) => {
                for row in rows {
                    for (value, &slope) in row.iter_mut().zip(&slopes[first..]) {
                        *value *= if *value < 0.0 { slope } else { 1.0 };
                    }
                }
            }
            Activation::Relu => map(rows, |x| at_least(x, 0.0)),
            Activation::Relu6 => map(rows, |x| x.clamp(0.0, 6.0)),
            Activation::HardSwish => map(rows, |x| x * hard_sigmoid(x)),
            Activation::Gelu => map(
                rows,
                #[inline(always)]
                |x| math.gelu(x),
            ),
            Activation::Elu { alpha } => map(
                rows,
                #[inline(always)]
                |x| at_least(x, 0.0) + alpha * (math.decay(-at_least(-x, 0.0)) - 1.0),
            ),
            Activation::Swish { linear, cubic } => map(
                rows,
                #[inline(always)]
                |x| x * math.sigmoid(x * (linear + cubic * x * x)),
            ),
        },
    );
}

/// Rows are short, so each goes in whole vectors of the widest sizes that fit.
#[inline(always)]
fn map<'a>(rows: impl Iterator<Item = &'a mut [f32]>, function: impl Fn(f32) -> f32 + Copy) {
    for row in rows {
        let rest = map_chunks::<{ 2 * MOST_LANES }>(row, function);
        let rest = map_chunks::<MOST_LANES>(rest, function);
        let rest = map_chunks::<CHANNEL_STEP>(rest, function);
        map_chunks::<1>(rest, function);
    }
}

/// Returns what is left over.
#[inline(always)]
pub(super) fn map_chunks<const LEN: usize>(values: &mut [f32], function: impl Fn(f32) -> f32) -> &mut [f32] {
    let (chunks, rest) = values.as_chunks_mut::<LEN>();
    for chunk in chunks {
        // Otherwise the compiler vectorises across chunks, with gathers.
        for value in std::hint::black_box(chunk) {
            *value = function(*value);
        }
    }
    rest
}
