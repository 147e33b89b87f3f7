//! Max-pool.

use super::isa::Isa;
use super::rewrite::for_each_pixel;
use crate::model::graph::{Shape, Window};

pub(super) fn run(isa: Isa, window: Window, from: Shape, to: Shape, input: &[f32], output: &mut [f32]) {
    let covered = |index: usize, kernel: usize, size: usize| {
        let start = index * window.stride;
        start.saturating_sub(window.padding)..size.min(start + kernel - window.padding)
    };
    for_each_pixel(
        isa,
        output,
        to.channels,
        #[inline(always)]
        |offset, best| {
            let pixel = offset / to.channels;
            best.fill(f32::NEG_INFINITY);
            for y in covered(pixel / to.width, window.height, from.height) {
                for x in covered(pixel % to.width, window.width, from.width) {
                    for (best, &value) in best.iter_mut().zip(&input[(y * from.width + x) * from.channels..]) {
                        *best = if (value > *best) | value.is_nan() { value } else { *best };
                    }
                }
            }
        },
    );
}
