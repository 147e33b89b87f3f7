//! Instance norm and channel gates. Each measures a line for every channel, and one pass applies it.

use super::isa::Isa;
use super::lanes::{LANES, Lanes};
use super::rewrite::for_each_pixel;
use super::statistics::{excite, measure_as_it_is};
use crate::model::graph::{Excitation, InstanceNorm};
use crate::plan::table;

pub(super) fn standardise(isa: Isa, norm: &InstanceNorm, input: &[f32], lines: &mut [f32]) {
    let (scales, shifts) = lines.split_at_mut(lines.len() / table::LINE_ROWS);
    scales.fill(1.0);
    shifts.fill(0.0);
    for (c, moments) in measure_as_it_is(isa, input, scales.len()).iter().enumerate().take(norm.affine.bias.len()) {
        scales[c] = norm.affine.weight[c] / (moments.variance + norm.epsilon).sqrt();
        shifts[c] = norm.affine.bias[c] - scales[c] * moments.mean;
    }
}

pub(super) fn gate(isa: Isa, excitation: &Excitation, input: &[f32], lines: &mut [f32]) {
    let (scales, shifts) = lines.split_at_mut(lines.len() / table::LINE_ROWS);
    let means: Vec<_> = measure_as_it_is(isa, input, scales.len()).iter().map(|moments| moments.mean).collect();
    scales.copy_from_slice(&excite(isa, excitation, &means));
    shifts.fill(0.0);
}

pub(super) fn apply(isa: Isa, is_rectified: bool, inputs: &[&[f32]], output: &mut [f32]) {
    let (scales, shifts) = inputs[1].split_at(inputs[1].len() / table::LINE_ROWS);
    let floor = if is_rectified { 0.0 } else { f32::NEG_INFINITY };
    let (scales, shifts, nothing) = (Lanes::all(scales), Lanes::all(shifts), vec![0.0; scales.len()]);
    for_each_pixel(
        isa,
        output,
        nothing.len(),
        #[inline(always)]
        |offset, pixel| {
            let residual = Lanes::all(inputs.get(2).map_or(&nothing, |residual| &residual[offset..]));
            let terms = Lanes::all(&inputs[0][offset..]).iter().zip(residual).zip(scales.iter().zip(shifts));
            for (target, ((&x, &residual), (&scale, &shift))) in pixel.chunks_exact_mut(LANES).zip(terms) {
                (x * scale + shift + residual).at_least(floor).store(target);
            }
        },
    );
}
