//! The arithmetic of 8 bits, which both back ends share: the levels of a map, and a layer's rounded weights.

use rayon::prelude::*;

use super::{Conv, Value};

/// Adding it to a small number leaves the nearest integer in the low bits.
pub(crate) const ROUNDER: f32 = 12_582_912.0;
const HIGHEST_WEIGHT: f32 = 127.0;
/// A map that was always zero still needs a step that can be inverted.
const LEAST_STEP: f32 = 1e-12;

/// How an 8-bit map is stored: a byte stands for (byte - zero) * step.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize)]
pub(crate) struct Levels {
    pub step: f32,
    pub zero: u8,
}

impl Levels {
    /// Zero is always one of them, so that what ReLU cuts off stays exact.
    pub fn spanning([low, high]: [f32; 2]) -> Self {
        let (low, high) = (low.min(0.0), high.max(0.0));
        let step = ((high - low) / 255.0).max(LEAST_STEP);
        Self { step, zero: (-low / step).round() as u8 }
    }

    /// The function that gives a value's nearest level. A NaN takes the first.
    #[inline(always)]
    pub fn rounding(self) -> impl Fn(f32) -> u8 + Copy {
        let (inverse, origin) = (self.step.recip(), ROUNDER + f32::from(self.zero));
        #[inline(always)]
        move |value| {
            let level = value.mul_add(inverse, origin);
            // `clamp` would keep a NaN, and `max` takes more instructions.
            let level = if level > ROUNDER { level } else { ROUNDER };
            (if level < ROUNDER + 255.0 { level } else { ROUNDER + 255.0 }).to_bits() as u8
        }
    }

    pub fn round(self, values: &[f32]) -> Vec<u8> {
        values.iter().copied().map(self.rounding()).collect()
    }

    pub fn values(self, levels: &[u8]) -> Vec<f32> {
        levels.iter().map(|&level| (f32::from(level) - f32::from(self.zero)) * self.step).collect()
    }
}

/// A convolution over its inputs' bytes. Before its residual, channel c is `sum * scales[c] + shifts[c]`.
pub(crate) struct RoundedConv {
    /// For each output channel, each filter's weights in turn, ordered (ky, kx, channel).
    pub weights: Vec<i8>,
    pub scales: Vec<f32>,
    pub shifts: Vec<f32>,
}

impl RoundedConv {
    /// Each input's step is folded into its filter, so that a shortcut's products join the same sum.
    pub fn new(conv: &Conv, inputs: &[Value]) -> Self {
        let levels = inputs.iter().map(|input| input.levels.expect("an 8-bit layer's filters read 8-bit maps"));
        let filters: Vec<_> = conv
            .filters
            .iter()
            .zip(levels)
            .map(|(it, levels)| (it.weight.values(), it.window.taps(), levels))
            .collect();
        let channels = conv.bias.len();
        let mut weights = vec![0; filters.iter().map(|filter| filter.0.len()).sum()];
        let depth = weights.len() / channels;
        let round_channel = |(channel, mut row): (usize, &mut [i8])| {
            let own = filters.iter().map(|(all, taps, levels)| {
                (&all[channel * (all.len() / channels)..][..all.len() / channels], *taps, *levels)
            });
            let largest_of = |weights: &[f32]| weights.iter().fold(0.0, |largest: f32, it| largest.max(it.abs()));
            let largest = own.clone().map(|(weights, _, levels)| largest_of(weights) * levels.step).fold(0.0, f32::max);
            let scale = (largest / HIGHEST_WEIGHT).max(f32::MIN_POSITIVE);
            let mut of_zeros = 0;
            for (weights, taps, levels) in own {
                let (rounded, factor) = (row.split_off_mut(..weights.len()).unwrap_or_default(), levels.step / scale);
                for (tap, rounded) in rounded.chunks_mut(weights.len() / taps).enumerate() {
                    let each = rounded.iter_mut().zip(weights[tap..].iter().step_by(taps));
                    each.for_each(|(rounded, weight)| *rounded = (weight * factor + ROUNDER).to_bits() as i8);
                }
                of_zeros += i64::from(levels.zero) * rounded.iter().map(|&weight| i64::from(weight)).sum::<i64>();
            }
            (scale, (f64::from(conv.bias[channel]) - of_zeros as f64 * f64::from(scale)) as f32)
        };
        let (scales, shifts) = weights.par_chunks_mut(depth).enumerate().map(round_channel).unzip();
        Self { weights, scales, shifts }
    }

    /// Each output channel's weights.
    pub fn rows(&self) -> impl Iterator<Item = &[i8]> {
        self.weights.chunks(self.weights.len() / self.scales.len())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn levels_span_their_range_hold_zero_exactly_and_clip_the_rest() {
        for range @ [low, high] in [[0.0, 7.0], [0.5, 7.0], [-0.17, 30.0], [-4.0, 4.0], [-9.0, -1.0]] {
            let levels = Levels::spanning(range);
            let inside = [low, high, 0.0, 0.3 * low + 0.7 * high];
            let stored = levels.values(&levels.round(&inside));
            assert!(inside.iter().zip(&stored).all(|(a, b)| (a - b).abs() <= 0.501 * levels.step), "{range:?}");
            assert_eq!(stored[2], 0.0);
            assert_eq!(levels.round(&[-1e30, f32::NAN, 1e30, f32::INFINITY]), [0, 0, 255, 255]);
        }
        assert_eq!(Levels::spanning([0.0, 0.0]).round(&[0.0, 1.0]), [0, 255]);
    }
}
