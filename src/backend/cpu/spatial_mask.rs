//! The spatial + channel masks.

use super::isa::Isa;
use super::math::at_least;
use super::rewrite::for_each_pixel;
use crate::model::graph::{SPATIAL_KERNEL, Shape, SpatialGate};
use crate::plan::table;

/// Each pixel's maximum and mean over the channels.
pub(super) fn pixel_summary(isa: Isa, channels: usize, input: &[f32], output: &mut [f32]) {
    for_each_pixel(
        isa,
        output,
        2,
        #[inline(always)]
        |_, offset, summary| {
            let (mut maxima, mut sums) = ([f32::NEG_INFINITY; 8], [0.0; 8]);
            for chunk in input[offset / 2 * channels..][..channels].as_chunks::<8>().0 {
                maxima = std::array::from_fn(|i| at_least(chunk[i], maxima[i]));
                sums = std::array::from_fn(|i| sums[i] + chunk[i]);
            }
            summary[0] = maxima.into_iter().fold(f32::NEG_INFINITY, f32::max);
            summary[1] = sums.iter().sum::<f32>() / channels as f32;
        },
    );
}

/// `inputs` are the map, the split table whose scale is the channel gate, and the pixel summary.
pub(super) fn apply(
    isa: Isa,
    gate: &SpatialGate,
    is_complement: bool,
    shape: Shape,
    inputs: &[&[f32]],
    output: &mut [f32],
) {
    let (input, channel_gates, summary) = (inputs[0], &inputs[1][table::SCALE * shape.channels..], inputs[2]);
    let (of_maximum, of_mean) = gate.weight.split_at(SPATIAL_KERNEL * SPATIAL_KERNEL);
    for_each_pixel(
        isa,
        output,
        shape.channels,
        #[inline(always)]
        |math, offset, pixel| {
            let (row, column) = (offset / shape.channels / shape.width, offset / shape.channels % shape.width);
            let mut logit = gate.bias;
            for tap in 0..of_mean.len() {
                let y = (row + tap / SPATIAL_KERNEL).wrapping_sub(SPATIAL_KERNEL / 2);
                let x = (column + tap % SPATIAL_KERNEL).wrapping_sub(SPATIAL_KERNEL / 2);
                if y < shape.height && x < shape.width {
                    let neighbour = 2 * (y * shape.width + x);
                    logit += of_maximum[tap] * summary[neighbour] + of_mean[tap] * summary[neighbour + 1];
                }
            }
            let (base, slope) = if is_complement { (1.0, -math.sigmoid(logit)) } else { (0.0, math.sigmoid(logit)) };
            for ((value, x), channel_gate) in pixel.iter_mut().zip(&input[offset..]).zip(channel_gates) {
                *value = x * (base + slope * channel_gate);
            }
        },
    );
}
