//! What several operators learn of a map's channels: their moments, and the gates that their means open.

use super::activation;
use super::isa::Isa;
use super::math::{Math, add_products, add_weighted_rows, at_least, hard_sigmoid};
use super::rewrite::long_row;
use super::team;
use crate::model::graph::Excitation;

#[derive(Clone, Copy)]
pub(super) struct Moments {
    pub mean: f32,
    pub variance: f32,
}

impl Moments {
    /// Of the union of sets of one size.
    pub fn pooled(parts: impl Iterator<Item = Self> + Clone) -> Self {
        let count = parts.clone().count() as f64;
        let mean = parts.clone().map(|part| f64::from(part.mean)).sum::<f64>() / count;
        let spread: f64 = parts.map(|part| f64::from(part.variance) + (f64::from(part.mean) - mean).powi(2)).sum();
        Self { mean: mean as f32, variance: (spread / count) as f32 }
    }

    /// The scale and shift that standardise a value, and then apply `weight` and `bias`.
    #[inline(always)]
    pub fn line(self, weight: f32, bias: f32, epsilon: f32) -> (f32, f32) {
        let scale = weight / (self.variance + epsilon).sqrt();
        (scale, bias - scale * self.mean)
    }
}

/// Each channel's mean over the pixels.
pub(super) fn means(isa: Isa, input: &[f32], channels: usize) -> Vec<f32> {
    /// Rows in one task. Summing in stretches also keeps fp32's rounding from growing with the number of pixels.
    const STRETCH: usize = 64;
    let row = long_row(channels);
    let mut partials = vec![0.0; input.len().div_ceil(STRETCH * row) * row];
    team::for_each(input.chunks(STRETCH * row).zip(partials.chunks_mut(row)), |(stretch, sums)| {
        isa.vectorise(
            #[inline(always)]
            || {
                for values in stretch.chunks(row) {
                    sums.iter_mut().zip(values).for_each(|(sum, value)| *sum += value);
                }
            },
        );
    });
    mean_of_rows(isa, &partials, channels, input.len() / channels).into_iter().map(|mean| mean as f32).collect()
}

/// Each column's total, divided by the count of the values that went into it.
fn mean_of_rows(isa: Isa, partials: &[f32], columns: usize, count: usize) -> Vec<f64> {
    let mut totals = vec![0.0; columns];
    isa.vectorise(
        #[inline(always)]
        || {
            for partial in partials.chunks(columns) {
                totals.iter_mut().zip(partial).for_each(|(total, &part)| *total += f64::from(part));
            }
            totals.iter_mut().for_each(|total| *total /= count as f64);
        },
    );
    totals
}

pub(super) fn measure_as_it_is(isa: Isa, input: &[f32], channels: usize) -> Vec<Moments> {
    /// Pixels with fewer channels are measured several at a time, to make a loop of whole vectors.
    const LEAST_ROW: usize = 64;
    let pixels = input.len() / channels;
    let row = channels * LEAST_ROW.div_ceil(channels).next_power_of_two().min(1 << pixels.trailing_zeros());
    let columns = measure(isa, input, &input[input.len() / row / 2 * row..][..row], |_, _| |_, x| x);
    if row == channels {
        return columns;
    }
    (0..channels).map(|c| Moments::pooled(columns[c..].iter().step_by(channels).copied())).collect()
}

/// Each channel's moments of transform(channel, x) over the pixels. Sums are taken about a pivot near the data, because
/// raw squares cancel when the mean is large.
///
/// The transform is made inside the task from the channel count, so that the compiler sees its lengths and vectorises.
pub(super) fn measure<T: Fn(usize, f32) -> f32>(
    isa: Isa,
    input: &[f32],
    pivots: &[f32],
    make_transform: impl Fn(Math, usize) -> T + Sync,
) -> Vec<Moments> {
    // Pixels in one task. Summing in stretches also keeps fp32's rounding from growing with the number of pixels.
    let stretch = (8192 / pivots.len()).clamp(48, 256);
    let (channels, pixels) = (pivots.len(), input.len() / pivots.len());
    let mut partials = vec![0.0; pixels.div_ceil(stretch) * 2 * channels];
    team::for_each(input.chunks(stretch * channels).zip(partials.chunks_mut(2 * channels)), |(pixels, partial)| {
        isa.with_math(
            #[inline(always)]
            |math| add_deviations(pixels, pivots, partial, make_transform(math, pivots.len())),
        );
    });
    let means = mean_of_rows(isa, &partials, 2 * channels, pixels);
    let moments = |((pivot, &offset), spread): ((&f32, &f64), &f64)| Moments {
        mean: pivot + offset as f32,
        variance: at_least((spread - offset * offset) as f32, 0.0),
    };
    pivots.iter().zip(&means).zip(&means[channels..]).map(moments).collect()
}

/// `partial` is each channel's sum, then each channel's sum of squares.
#[inline(always)]
fn add_deviations(pixels: &[f32], pivots: &[f32], partial: &mut [f32], transform: impl Fn(usize, f32) -> f32) {
    let channels = pivots.len();
    let (sums, squares) = partial[..2 * channels].split_at_mut(channels);
    for pixel in pixels.chunks_exact(channels) {
        for c in 0..channels {
            let deviation = transform(c, pixel[c]) - pivots[c];
            sums[c] += deviation;
            squares[c] += deviation * deviation;
        }
    }
}

pub(super) fn excite(isa: Isa, excitation: &Excitation, means: &[f32]) -> Vec<f32> {
    /// Hidden units in one task.
    const UNITS: usize = 16;
    let (Excitation { squeeze, expand, .. }, channels) = (excitation, means.len());
    let mut hidden = squeeze.bias.clone();
    team::for_each(hidden.chunks_mut(UNITS).zip(squeeze.weight.chunks(UNITS * channels)), |(units, rows)| {
        isa.vectorise(
            #[inline(always)]
            || add_products(rows, means, units),
        );
    });
    activation::apply(isa, &excitation.activation, &mut hidden);
    // Each task gives its units' share of every logit.
    let mut shares = vec![0.0; hidden.len().div_ceil(UNITS) * channels];
    let tasks = hidden.chunks(UNITS).zip(expand.weight.chunks(UNITS * channels));
    team::for_each(shares.chunks_mut(channels).zip(tasks), |(share, (units, rows))| {
        isa.vectorise(
            #[inline(always)]
            || add_weighted_rows(Math::PLAIN, rows, units, share),
        );
    });
    let mut logits = expand.bias.clone();
    isa.with_math(
        #[inline(always)]
        |math| {
            for share in shares.chunks(channels) {
                logits.iter_mut().zip(share).for_each(|(logit, part)| *logit += part);
            }
            for logit in &mut logits {
                *logit = if excitation.is_hard { hard_sigmoid(*logit) } else { math.sigmoid(*logit) };
            }
        },
    );
    logits
}
