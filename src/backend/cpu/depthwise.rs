//! Depthwise convolution, with its bias, residual and ReLU.

use super::isa::Isa;
use super::lanes::{LANES, Lanes};
use super::team;
use crate::model::graph::{Depthwise, Shape, Window};

/// Values in one task, rounded up to whole lines.
const TASK_VALUES: usize = 4096;

pub(super) fn run(isa: Isa, filter: &Depthwise, from: Shape, to: Shape, inputs: &[&[f32]], output: &mut [f32]) {
    let line = to.width * to.channels;
    let (lines, zeros) = (TASK_VALUES.div_ceil(line), vec![0.0; from.width * from.channels]);
    let floor = if filter.is_rectified { 0.0 } else { f32::NEG_INFINITY };
    team::for_each(output.chunks_mut(lines * line).zip((0..).step_by(lines)), |(output, first)| {
        isa.vectorise(
            #[inline(always)]
            || {
                for (output, y) in output.chunks_mut(line).zip(first..) {
                    let row = |ky: usize| {
                        let y = (y * filter.window.stride + ky).wrapping_sub(filter.window.padding);
                        Lanes::all(if y < from.height { &inputs[0][y * zeros.len()..][..zeros.len()] } else { &zeros })
                    };
                    let output: &mut [Lanes] = bytemuck::cast_slice_mut(output);
                    match filter.window {
                        Window { height: 3, width: 3, stride: 1, padding: 1 } => {
                            three_by_three(filter, [row(0), row(1), row(2)], output)
                        }
                        _ => any_window(filter, row, output),
                    }
                    if let Some(residual) = inputs.get(1) {
                        output
                            .iter_mut()
                            .zip(Lanes::all(&residual[y * line..]))
                            .for_each(|(sum, &added)| *sum = *sum + added);
                    }
                    output.iter_mut().for_each(|sum| *sum = sum.at_least(floor));
                }
            },
        );
    });
}

/// Walks along a line with one chunk's weights in registers. Each column is read once, and adds to three outputs.
#[inline(always)]
fn three_by_three(filter: &Depthwise, rows: [&[Lanes]; 3], output: &mut [Lanes]) {
    let (weights, bias, len) = (Lanes::all(&filter.affine.weight), Lanes::all(&filter.affine.bias), output.len());
    let (chunks, top, middle, bottom) = (bias.len(), &rows[0][..len], &rows[1][..len], &rows[2][..len]);
    for (chunk, &bias) in bias.iter().enumerate() {
        let taps: [Lanes; 9] = std::array::from_fn(|tap| weights[tap * chunks + chunk]);
        let (mut behind, mut here, mut at) = (bias, bias, chunk);
        while at < len {
            let (top, middle, bottom) = (top[at], middle[at], bottom[at]);
            if at >= chunks {
                output[at - chunks] = behind + (top * taps[2] + middle * taps[5] + bottom * taps[8]);
            }
            behind = here + (top * taps[1] + middle * taps[4] + bottom * taps[7]);
            here = bias + (top * taps[0] + middle * taps[3] + bottom * taps[6]);
            at += chunks;
        }
        output[at - chunks] = behind;
    }
}

#[inline(always)]
fn any_window<'a>(filter: &Depthwise, row: impl Fn(usize) -> &'a [Lanes], output: &mut [Lanes]) {
    let (Window { width, stride, padding, .. }, chunks) = (filter.window, filter.affine.bias.len() / LANES);
    output.chunks_exact_mut(chunks).for_each(|pixel| pixel.copy_from_slice(Lanes::all(&filter.affine.bias)));
    for (tap, weights) in Lanes::all(&filter.affine.weight).chunks_exact(chunks).enumerate() {
        let row = row(tap / width);
        for (x, pixel) in output.chunks_exact_mut(chunks).enumerate() {
            let Some(source) = (x * stride + tap % width).checked_sub(padding).and_then(|x| row.get(x * chunks..))
            else {
                continue;
            };
            for ((sum, &value), &weight) in pixel.iter_mut().zip(source).zip(weights) {
                *sum = *sum + value * weight;
            }
        }
    }
}
