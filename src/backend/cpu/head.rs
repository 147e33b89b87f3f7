//! Global pooling, the neck and L2 normalisation.

use super::isa::Isa;
use super::math::at_least;
use super::max_pool::largest;
use super::statistics::means;
use super::team;
use crate::model::graph::{Affine, GEM_FLOOR, Pooling};

const TASK_CHANNELS: usize = 256;

pub(super) fn pool(isa: Isa, pooling: Pooling, input: &[f32], output: &mut [f32]) {
    match pooling {
        Pooling::Gem { exponent } => gem(isa, exponent, input, output),
        Pooling::Mean => output.copy_from_slice(&means(isa, input, output.len())),
        Pooling::Max => isa.vectorise(
            #[inline(always)]
            || largest(input, output),
        ),
    }
}

fn gem(isa: Isa, exponent: f32, input: &[f32], output: &mut [f32]) {
    let channels = output.len();
    let pixels = (input.len() / channels) as f32;
    team::for_each(output.chunks_mut(TASK_CHANNELS).enumerate(), |(task, sums)| {
        sums.fill(0.0);
        isa.with_math(
            #[inline(always)]
            |math| {
                for pixel in input[task * TASK_CHANNELS..].chunks(channels) {
                    for (sum, &x) in sums.iter_mut().zip(pixel) {
                        // 0 * x is NaN for an overflow of either sign, which the floor would hide.
                        *sum += math.power(at_least(x, GEM_FLOOR), exponent) + 0.0 * x;
                    }
                }
            },
        );
        sums.iter_mut().for_each(|sum| *sum = (*sum / pixels).powf(exponent.recip()));
    });
}

pub(super) fn embedding(neck: &Affine, input: &[f32], output: &mut [f32]) {
    for (c, value) in output.iter_mut().enumerate() {
        *value = neck.weight[c] * input[c] + neck.bias[c];
    }
    let length = output.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>().sqrt() as f32;
    output.iter_mut().for_each(|value| *value /= length);
}
