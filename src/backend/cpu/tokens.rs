//! A transformer's token-by-token operators.

use super::isa::{Isa, sum_of};
use super::rewrite::for_each_pixel;
use crate::model::graph::Affine;

pub(super) fn assemble(offsets: &[f32], patches: &[f32], output: &mut [f32]) {
    output.copy_from_slice(offsets);
    output[offsets.len() - patches.len()..].iter_mut().zip(patches).for_each(|(value, patch)| *value += patch);
}

/// The variance is taken about the mean, so an outlier costs no precision.
pub(super) fn layer_norm(isa: Isa, affine: &Affine, epsilon: f32, input: &[f32], output: &mut [f32]) {
    for_each_pixel(
        isa,
        output,
        affine.bias.len(),
        #[inline(always)]
        |offset, token| {
            let len = token.len();
            let (input, weight, bias) = (&input[offset..][..len], &affine.weight[..len], &affine.bias[..len]);
            let mean = sum_of(input, |x| x) / len as f32;
            let scale = (sum_of(input, |x| (x - mean) * (x - mean)) / len as f32 + epsilon).sqrt().recip();
            for c in 0..len {
                token[c] = (input[c] - mean) * scale * weight[c] + bias[c];
            }
        },
    );
}
