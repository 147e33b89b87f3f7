//! The CFD module in its folded form: CSBN's moments, the splits on channel means, and one pass that writes.

use super::isa::Isa;
use super::math::Math;
use super::rewrite::for_each_pixel;
use super::statistics::{Moments, excite, measure, measure_as_it_is};
use crate::model::graph::{Affine, Excitation, NORM_EPSILON, Norm, Statistics};
use crate::plan::table;

/// A table's first four rows: (scale * x + shift) * sigmoid(gate_scale * x + gate_shift).
struct GatedAffine<'a>([&'a [f32]; 4]);

impl<'a> GatedAffine<'a> {
    /// Slicing every row to `len` lets the compiler drop bounds checks and vectorise.
    #[inline(always)]
    fn new(table: &'a [f32], len: usize) -> Self {
        let row = |row: usize| &table[row * len..][..len];
        Self([row(table::SCALE), row(table::SHIFT), row(table::GATE_SCALE), row(table::GATE_SHIFT)])
    }

    #[inline(always)]
    fn apply(&self, math: Math, c: usize, x: f32) -> f32 {
        let [scale, shift, gate_scale, gate_shift] = self.0;
        math.mul_add(scale[c], x, shift[c]) * math.sigmoid(math.mul_add(gate_scale[c], x, gate_shift[c]))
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

pub(super) fn csbn(isa: Isa, norm: &Norm, domain_row: usize, input: &[f32], output: &mut [f32]) {
    let channels = norm.centre.len();
    let before = measure_as_it_is(isa, input, channels);
    for (c, &moments) in before.iter().enumerate() {
        set_column(output, channels, table::SCALE, c, &fold_norm(norm, domain_row, c, moments, 1.0));
        set_column(output, channels, table::INPUT_MEAN, c, &[moments.mean, moments.variance]);
    }

    let folded = GatedAffine::new(output, channels);
    let pivots: Vec<_> =
        before.iter().enumerate().map(|(c, moments)| folded.apply(Math::PLAIN, c, moments.mean)).collect();
    let after = measure(
        isa,
        input,
        &pivots,
        #[inline(always)]
        |math, channels| {
            let folded = GatedAffine::new(output, channels);
            #[inline(always)]
            move |c, x| folded.apply(math, c, x)
        },
    );
    for (c, moments) in after.iter().enumerate() {
        set_column(output, channels, table::OUTPUT_MEAN, c, &[moments.mean, moments.variance]);
    }
}

/// With a = SE1(m(T)) and b = SE2(a * m(T)), CIN's input is a(1 - b) * T, and a * b * T goes round it.
pub(super) fn split(isa: Isa, excitations: &[Excitation], cin: &Norm, moments: &[f32], output: &mut [f32]) {
    let channels = cin.centre.len();
    let [mean, variance] =
        [table::OUTPUT_MEAN, table::OUTPUT_VARIANCE].map(|row| &moments[row * channels..][..channels]);
    let a = excite(isa, &excitations[0], mean);
    let b = match excitations.get(1) {
        Some(second) => excite(isa, second, &a.iter().zip(mean).map(|(a, mean)| a * mean).collect::<Vec<_>>()),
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
        |math, offset, pixel| {
            let len = pixel.len();
            let (first_norm, second_norm) = (GatedAffine::new(moments, len), GatedAffine::new(split, len));
            let (input, bypass) = (&input[offset..][..len], &split[table::BYPASS * len..][..len]);
            // Two short loops overlap better than one long chain through both sigmoids.
            for c in 0..len {
                pixel[c] = first_norm.apply(math, c, input[c]);
            }
            for c in 0..len {
                pixel[c] = second_norm.apply(math, c, pixel[c]) + bypass[c] * pixel[c];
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
        |math, offset, pixel| {
            let len = pixel.len();
            let (norm, input) = (GatedAffine::new(moments, len), &input[offset..][..len]);
            for c in 0..len {
                pixel[c] = norm.apply(math, c, input[c]);
            }
            if let Some(residual) = residual {
                pixel.iter_mut().zip(&residual[offset..]).for_each(|(value, residual)| *value += residual);
            }
        },
    );
}
