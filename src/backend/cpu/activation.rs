//! Activations. An inner loop applies a floor as it stores; the other kinds follow it, while its output is in L1.

use super::isa::Isa;
use super::math::{at_least, decay, gelu, hard_sigmoid, sigmoid};
use super::vector::CHANNEL_STEP;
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
    /// Both ends are multiples of 8.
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
    isa.vectorise(
        #[inline(always)]
        || match *activation {
            Activation::Leaky(ref slopes) => {
                for pixel in pixels.chunks_mut(slopes.len()) {
                    leak(pixel, slopes);
                }
            }
            Activation::Relu => map(pixels, |x| at_least(x, 0.0)),
            Activation::Relu6 => map(pixels, |x| x.clamp(0.0, 6.0)),
            Activation::HardSwish => map(pixels, |x| x * hard_sigmoid(x)),
            Activation::Gelu => map(pixels, gelu),
            Activation::Elu { alpha } => map(
                pixels,
                #[inline(always)]
                |x| at_least(x, 0.0) + alpha * (decay(-at_least(-x, 0.0)) - 1.0),
            ),
            Activation::Swish { linear, cubic } => map(
                pixels,
                #[inline(always)]
                |x| x * sigmoid(x * (linear + cubic * x * x)),
            ),
        },
    );
}

#[inline(always)]
fn map(values: &mut [f32], function: impl Fn(f32) -> f32) {
    for value in values {
        *value = function(*value);
    }
}

#[inline(always)]
fn leak(values: &mut [f32], slopes: &[f32]) {
    for (value, &slope) in values.iter_mut().zip(slopes) {
        *value *= if *value < 0.0 { slope } else { 1.0 };
    }
}

/// # Safety
/// As [`Epilogue::finish_block`].
unsafe fn apply_to_block(isa: Isa, activation: &Activation, Block { corner, pitch, pixels, channels }: Block) {
    const GATHERED: usize = 96;
    isa.vectorise(
        #[inline(always)]
        || {
            let mut gathered = [[0.0; CHANNEL_STEP]; GATHERED];
            for (column, first) in channels.clone().step_by(CHANNEL_STEP).enumerate() {
                for start in (0..pixels).step_by(GATHERED) {
                    // Side by side, the values make one long loop.
                    let values = &mut gathered[..GATHERED.min(pixels - start)];
                    let place = |i: usize| {
                        corner.wrapping_add((start + i) * pitch + column * CHANNEL_STEP).cast::<[f32; CHANNEL_STEP]>()
                    };
                    // SAFETY: these are the block's values.
                    values.iter_mut().enumerate().for_each(|(i, lanes)| *lanes = unsafe { place(i).read() });
                    match activation {
                        Activation::Leaky(slopes) => {
                            values.iter_mut().for_each(|lanes| leak(lanes, &slopes[first..][..CHANNEL_STEP]))
                        }
                        _ => apply(isa, activation, values.as_flattened_mut()),
                    }
                    // SAFETY: as above.
                    values.iter().enumerate().for_each(|(i, &lanes)| unsafe { place(i).write(lanes) });
                }
            }
        },
    );
}
