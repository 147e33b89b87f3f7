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
    const ROWS: [usize; 4] = [table::SCALE, table::SHIFT, table::GATE_SCALE, table::GATE_SHIFT];

    /// Slicing every row to `len` lets the compiler drop bounds checks and vectorise.
    #[inline(always)]
    fn new(table: &'a [f32], len: usize) -> Self {
        let row = |index: usize| &table[Self::ROWS[index] * len..][..len];
        Self([row(0), row(1), row(2), row(3)])
    }

    #[inline(always)]
    fn apply(&self, math: Math, c: usize, x: f32) -> f32 {
        let [scale, shift, gate_scale, gate_shift] = self.0;
        math.mul_add(scale[c], x, shift[c]) * math.sigmoid(math.mul_add(gate_scale[c], x, gate_shift[c]))
    }
}

/// Writes the coefficients that apply `norm` to factor * x, given the moments of x.
fn fold_norm(isa: Isa, norm: &Norm, domain_row: usize, moments: [&[f32]; 2], factors: &[f32], table: &mut [f32]) {
    let (Affine { weight, bias }, is_instance) = match &norm.statistics {
        Statistics::Domain(rows) => (&rows[domain_row], false),
        Statistics::Folded(affine) => (affine, false),
        Statistics::Instance(affine) => (affine, true),
    };
    isa.vectorise(
        #[inline(always)]
        || {
            let len = factors.len();
            let [means, variances] = moments.map(|row| &row[..len]);
            let [weight, bias, centre, gate_weight, gate_bias] =
                [weight, bias, &norm.centre, &norm.gate.weight, &norm.gate.bias].map(|row| &row[..len]);
            let [scales, shifts, gate_scales, gate_shifts] = table
                .get_disjoint_mut(GatedAffine::ROWS.map(|row| row * len..(row + 1) * len))
                .expect("the table has these rows");
            for c in 0..len {
                let (factor, mean) = (factors[c], factors[c] * means[c]);
                let scaled = Moments { mean, variance: factor * factor * variances[c] };
                let (scale, shift) =
                    if is_instance { scaled.line(weight[c], bias[c], NORM_EPSILON) } else { (weight[c], bias[c]) };
                let offset = centre[c] * mean;
                (scales[c], shifts[c]) = (scale * factor, scale * offset + shift);
                (gate_scales[c], gate_shifts[c]) = (gate_weight[c] * factor, gate_weight[c] * offset + gate_bias[c]);
            }
        },
    );
}

/// A row of means, and then one of variances.
fn write_moments(moments: &[Moments], rows: &mut [f32]) {
    let (means, variances) = rows.split_at_mut(moments.len());
    for ((mean, variance), moments) in means.iter_mut().zip(variances).zip(moments) {
        (*mean, *variance) = (moments.mean, moments.variance);
    }
}

pub(super) fn csbn(isa: Isa, norm: &Norm, domain_row: usize, input: &[f32], output: &mut [f32]) {
    let channels = norm.centre.len();
    let (coefficients, before) = output.split_at_mut(table::INPUT_MEAN * channels);
    write_moments(&measure_as_it_is(isa, input, channels), before);
    let (means, variances) = before.split_at(channels);
    fold_norm(isa, norm, domain_row, [means, variances], &vec![1.0; channels], coefficients);

    let mut pivots = means.to_vec();
    isa.with_math(
        #[inline(always)]
        |math| {
            let folded = GatedAffine::new(output, pivots.len());
            for (c, pivot) in pivots.iter_mut().enumerate() {
                *pivot = folded.apply(math, c, *pivot);
            }
        },
    );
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
    write_moments(&after, &mut output[table::OUTPUT_MEAN * channels..]);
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
    let factors: Vec<_> = a.iter().zip(&b).map(|(a, b)| a * (1.0 - b)).collect();
    fold_norm(isa, cin, 0, [mean, variance], &factors, output);
    output[table::BYPASS * channels..].iter_mut().zip(a.iter().zip(&b)).for_each(|(bypass, (a, b))| *bypass = a * b);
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
