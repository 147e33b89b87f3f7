//! Instance norm and channel gates. Each measures a line for every channel, and one pass applies it.

use super::activation::Epilogue;
use super::isa::Isa;
use super::math::{Math, at_least};
use super::rewrite::{for_each_pixel, long_row};
use super::statistics::{Moments, excite, means, measure_as_it_is};
use crate::model::graph::{Activation, Gate, IMAGE_CHANNELS, InstanceNorm};
use crate::plan::table;

pub(super) fn standardise(isa: Isa, norm: &InstanceNorm, input: &[f32], lines: &mut [f32]) {
    let (scales, shifts) = lines.split_at_mut(lines.len() / table::LINE_ROWS);
    scales.fill(1.0);
    shifts.fill(0.0);
    let mut moments = measure_as_it_is(isa, input, scales.len());
    if norm.is_across_channels {
        let shared = Moments::pooled(moments.iter().copied());
        moments.fill(shared);
    }
    for (c, moments) in moments.iter().enumerate().take(norm.affine.bias.len()) {
        (scales[c], shifts[c]) = moments.line(norm.affine.weight[c], norm.affine.bias[c], norm.epsilon);
    }
}

pub(super) fn normalise_image(isa: Isa, norm: &InstanceNorm, image: &[f32], output: &mut [f32]) {
    let mut lines = [0.0; table::LINE_ROWS * IMAGE_CHANNELS];
    standardise(isa, norm, image, &mut lines);
    apply(isa, None, &[image, &lines], output);
}

pub(super) fn gate(isa: Isa, gate: &Gate, input: &[f32], lines: &mut [f32]) {
    let (scales, shifts) = lines.split_at_mut(lines.len() / table::LINE_ROWS);
    let means = means(isa, input, scales.len());
    match gate {
        Gate::Excitation(excitation) => scales.copy_from_slice(&excite(isa, excitation, &means)),
        Gate::Context { affine, epsilon, groups } => {
            let width = means.len() / groups;
            for (group, first) in means.chunks(width).zip((0..).step_by(width)) {
                let moments = Moments::pooled(group.iter().map(|&mean| Moments { mean, variance: 0.0 }));
                let scale = (moments.variance + epsilon).sqrt().recip();
                for c in first..first + width {
                    scales[c] =
                        Math::PLAIN.sigmoid((means[c] - moments.mean) * scale * affine.weight[c] + affine.bias[c]);
                }
            }
        }
    }
    shifts.fill(0.0);
}

pub(super) fn apply(isa: Isa, activation: Option<&Activation>, inputs: &[&[f32]], output: &mut [f32]) {
    let (scales, shifts) = inputs[1].split_at(inputs[1].len() / table::LINE_ROWS);
    let epilogue = Epilogue::new(activation);
    let row = long_row(scales.len());
    let [scales, shifts] = [scales, shifts].map(|line| line.repeat(row / line.len()));
    let nothing = vec![0.0; row];
    for_each_pixel(
        isa,
        output,
        row,
        #[inline(always)]
        |_, offset, pixels| {
            let residual = inputs.get(2).map_or(&nothing[..], |residual| &residual[offset..]);
            let floor = epilogue.floor;
            let terms = inputs[0][offset..].iter().zip(residual).zip(scales.iter().zip(&shifts));
            for (target, ((&x, &residual), (&scale, &shift))) in pixels.iter_mut().zip(terms) {
                *target = at_least(x * scale + shift + residual, floor);
            }
            epilogue.finish(isa, pixels);
        },
    );
}
