//! The CFD module in its folded form: CSBN's moments, the splits on channel means, and one pass that writes.

use rayon::prelude::*;

use super::isa::{Isa, at_least, dot, sigmoid};
use super::rewrite::for_each_pixel;
use crate::model::graph::{Affine, Excitation, NORM_EPSILON, Norm, Statistics};
use crate::plan::table;

/// Channels in one task of a reduction over pixels.
const SLICE: usize = 128;

#[derive(Clone, Copy, Default)]
struct Moments {
    mean: f32,
    variance: f32,
}

/// Some channels of a table's first four rows: (scale * x + shift) * sigmoid(gate_scale * x + gate_shift).
struct GatedAffine<'a>([&'a [f32]; 4]);

impl<'a> GatedAffine<'a> {
    /// Slicing every row to `len` lets the compiler drop bounds checks and vectorise.
    #[inline(always)]
    fn new(table: &'a [f32], pitch: usize, len: usize) -> Self {
        let row = |row: usize| &table[row * pitch..][..len];
        Self([row(table::SCALE), row(table::SHIFT), row(table::GATE_SCALE), row(table::GATE_SHIFT)])
    }

    #[inline(always)]
    fn apply(&self, c: usize, x: f32) -> f32 {
        let [scale, shift, gate_scale, gate_shift] = self.0;
        (scale[c] * x + shift[c]) * sigmoid(gate_scale[c] * x + gate_shift[c])
    }
}

/// The coefficients that apply `norm` to factor * x, given the moments of x.
fn fold_norm(norm: &Norm, domain_row: usize, c: usize, moments: Moments, factor: f32) -> [f32; 4] {
    let mean = factor * moments.mean;
    let (scale, shift) = match &norm.statistics {
        Statistics::Domain(rows) => (rows[domain_row].weight[c], rows[domain_row].bias[c]),
        Statistics::Folded(Affine { weight, bias }) => (weight[c], bias[c]),
        Statistics::Instance(Affine { weight, bias }) => {
            let scale = weight[c] / (factor * factor * moments.variance + NORM_EPSILON).sqrt();
            (scale, bias[c] - scale * mean)
        }
    };
    let (offset, gate_weight) = (norm.centre[c] * mean, norm.gate.weight[c]);
    [scale * factor, scale * offset + shift, gate_weight * factor, gate_weight * offset + norm.gate.bias[c]]
}

fn set_column(table: &mut [f32], pitch: usize, first_row: usize, c: usize, column: &[f32]) {
    column.iter().enumerate().for_each(|(row, &value)| table[(first_row + row) * pitch + c] = value);
}

/// The moments of transform(channel, x) over the pixels. Sums are taken about a pivot near the data, because raw
/// squares cancel when the mean is large.
#[inline(always)]
fn measure(slice: &[f32], pitch: usize, pivots: &[f32], transform: impl Fn(usize, f32) -> f32) -> Vec<Moments> {
    // Summing in stretches keeps fp32's rounding from growing with the number of pixels.
    const STRETCH: usize = 64;
    let (len, pixels) = (pivots.len().min(SLICE), slice.len().div_ceil(pitch) as f64);
    let mut totals = [(0.0f64, 0.0f64); SLICE];
    for stretch in slice.chunks(STRETCH * pitch) {
        let (mut sums, mut squares) = ([0.0; SLICE], [0.0; SLICE]);
        for pixel in stretch.chunks(pitch) {
            let pixel = &pixel[..len];
            for c in 0..len {
                let deviation = transform(c, pixel[c]) - pivots[c];
                sums[c] += deviation;
                squares[c] += deviation * deviation;
            }
        }
        for (total, (sum, square)) in totals.iter_mut().zip(sums.into_iter().zip(squares)) {
            *total = (total.0 + f64::from(sum), total.1 + f64::from(square));
        }
    }
    let moments = |(&pivot, (sum, squares)): (&f32, (f64, f64))| {
        let offset = sum / pixels;
        Moments { mean: pivot + offset as f32, variance: at_least((squares / pixels - offset * offset) as f32, 0.0) }
    };
    pivots.iter().zip(totals).map(moments).collect()
}

pub(super) fn csbn(isa: Isa, norm: &Norm, domain_row: usize, input: &[f32], moments: &mut [f32]) {
    let channels = norm.centre.len();
    let measure_slice = |first: usize| {
        isa.vectorise(
            #[inline(always)]
            || slice_moments(norm, domain_row, input, first),
        )
    };
    let slices: Vec<_> = (0..channels).into_par_iter().step_by(SLICE).map(measure_slice).collect();
    for (row, values) in moments.chunks_mut(channels).enumerate() {
        for (values, slice) in values.chunks_mut(SLICE).zip(&slices) {
            values.copy_from_slice(&slice[row * SLICE..][..values.len()]);
        }
    }
}

/// The moment table's columns from channel `first` on, with rows `SLICE` long.
#[inline(always)]
fn slice_moments(norm: &Norm, domain_row: usize, input: &[f32], first: usize) -> Vec<f32> {
    let channels = norm.centre.len();
    let (slice, len) = (&input[first..], SLICE.min(channels - first));
    let mut columns = vec![0.0; table::MOMENT_ROWS * SLICE];

    let middle_pixel = &slice[input.len() / channels / 2 * channels..][..len];
    let before = measure(slice, channels, middle_pixel, |_, x| x);
    for (c, &moments) in before.iter().enumerate() {
        set_column(&mut columns, SLICE, table::SCALE, c, &fold_norm(norm, domain_row, first + c, moments, 1.0));
        set_column(&mut columns, SLICE, table::INPUT_MEAN, c, &[moments.mean, moments.variance]);
    }

    let folded = GatedAffine::new(&columns, SLICE, len);
    let pivots: Vec<_> = before.iter().enumerate().map(|(c, moments)| folded.apply(c, moments.mean)).collect();
    let after = measure(
        slice,
        channels,
        &pivots[..len],
        #[inline(always)]
        |c, x| folded.apply(c, x),
    );
    for (c, moments) in after.iter().enumerate() {
        set_column(&mut columns, SLICE, table::OUTPUT_MEAN, c, &[moments.mean, moments.variance]);
    }
    columns
}

#[inline(always)]
fn excite(excitation: &Excitation, means: &[f32]) -> Vec<f32> {
    let Excitation { squeeze, expand } = excitation;
    let mut logits = expand.bias.clone();
    let weights = squeeze.weight.chunks(means.len()).zip(expand.weight.chunks(means.len()));
    for ((squeeze_row, expand_row), bias) in weights.zip(&squeeze.bias) {
        let hidden = at_least(dot(squeeze_row, means) + bias, 0.0);
        logits.iter_mut().zip(expand_row).for_each(|(logit, weight)| *logit += weight * hidden);
    }
    logits.into_iter().map(sigmoid).collect()
}

/// With a = SE1(m(T)) and b = SE2(a * m(T)), CIN's input is a(1 - b) * T, and a * b * T goes round it.
#[inline(always)]
pub(super) fn split(excitations: &[Excitation], cin: &Norm, moments: &[f32], output: &mut [f32]) {
    let channels = cin.centre.len();
    let [mean, variance] =
        [table::OUTPUT_MEAN, table::OUTPUT_VARIANCE].map(|row| &moments[row * channels..][..channels]);
    let a = excite(&excitations[0], mean);
    let b = match excitations.get(1) {
        Some(second) => excite(second, &a.iter().zip(mean).map(|(a, mean)| a * mean).collect::<Vec<_>>()),
        None => vec![0.0; channels],
    };
    for c in 0..channels {
        let folded = fold_norm(cin, 0, c, Moments { mean: mean[c], variance: variance[c] }, a[c] * (1.0 - b[c]));
        set_column(output, channels, table::SCALE, c, &folded);
        output[table::BYPASS * channels + c] = a[c] * b[c];
    }
}

pub(super) fn cin(isa: Isa, input: &[f32], moments: &[f32], split: &[f32], output: &mut [f32]) {
    for_each_pixel(
        isa,
        output,
        split.len() / table::SPLIT_ROWS,
        #[inline(always)]
        |offset, pixel| {
            let len = pixel.len();
            let (first_norm, second_norm) = (GatedAffine::new(moments, len, len), GatedAffine::new(split, len, len));
            let (input, bypass) = (&input[offset..][..len], &split[table::BYPASS * len..][..len]);
            // Two short loops overlap better than one long chain through both sigmoids.
            for c in 0..len {
                pixel[c] = first_norm.apply(c, input[c]);
            }
            for c in 0..len {
                pixel[c] = second_norm.apply(c, pixel[c]) + bypass[c] * pixel[c];
            }
        },
    );
}

pub(super) fn normalise(isa: Isa, input: &[f32], moments: &[f32], residual: Option<&[f32]>, output: &mut [f32]) {
    for_each_pixel(
        isa,
        output,
        moments.len() / table::MOMENT_ROWS,
        #[inline(always)]
        |offset, pixel| {
            let len = pixel.len();
            let (norm, input) = (GatedAffine::new(moments, len, len), &input[offset..][..len]);
            for c in 0..len {
                pixel[c] = norm.apply(c, input[c]);
            }
            if let Some(residual) = residual {
                pixel.iter_mut().zip(&residual[offset..]).for_each(|(value, residual)| *value += residual);
            }
        },
    );
}
