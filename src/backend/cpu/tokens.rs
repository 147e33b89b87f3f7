//! A transformer's token-by-token operators.

use super::isa::Isa;
use super::math::sum_of;
use super::rewrite::for_each_pixel;
use crate::model::graph::{Affine, Tokens};

pub(super) fn assemble(tokens: &Tokens, channels: usize, domain_row: usize, patches: &[f32], output: &mut [f32]) {
    output.copy_from_slice(&tokens.offsets);
    output[tokens.offsets.len() - patches.len()..].iter_mut().zip(patches).for_each(|(value, patch)| *value += patch);
    for token in output.chunks_mut(channels).take(tokens.offset_tokens) {
        token
            .iter_mut()
            .zip(&tokens.domain_offsets[domain_row * channels..])
            .for_each(|(value, offset)| *value += offset);
    }
}

pub(super) fn select(tokens: &[usize], input: &[f32], output: &mut [f32]) {
    let channels = output.len() / tokens.len();
    for (target, token) in output.chunks_mut(channels).zip(tokens) {
        target.copy_from_slice(&input[token * channels..][..channels]);
    }
}

/// The variance is taken about the mean, so an outlier costs no precision.
pub(super) fn layer_norm(isa: Isa, affine: &Affine, epsilon: f32, input: &[f32], output: &mut [f32]) {
    for_each_pixel(
        isa,
        output,
        affine.bias.len(),
        #[inline(always)]
        |_, offset, token| {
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
