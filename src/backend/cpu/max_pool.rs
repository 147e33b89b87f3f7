//! Max-pool.

use super::isa::Isa;
use super::math::at_least;
use super::team;
use crate::model::graph::{Shape, Window};

/// A line of output at a time: down the window's rows first, which are long runs, and then across.
pub(super) fn run(isa: Isa, window: Window, from: Shape, to: Shape, input: &[f32], output: &mut [f32]) {
    let covered = |index: usize, kernel: usize, before: usize, size: usize| {
        let start = index * window.stride;
        start.saturating_sub(before)..size.min(start + kernel - before)
    };
    let (channels, line) = (to.channels, from.width * to.channels);
    team::for_each(output.chunks_mut(to.width * channels).enumerate(), |(y, output)| {
        isa.vectorise(
            #[inline(always)]
            || {
                let (rows, mut columns) =
                    (covered(y, window.height, window.padding.top(), from.height), vec![0.0; line]);
                largest(&input[rows.start * line..rows.end * line], &mut columns);
                for (x, pixel) in output.chunks_exact_mut(channels).enumerate() {
                    let taps = covered(x, window.width, window.padding.left(), from.width);
                    largest(&columns[taps.start * channels..taps.end * channels], pixel);
                }
            },
        );
    });
}

/// Over the rows of `values`, each as long as `best`. A NaN wins.
#[inline(always)]
pub(super) fn largest(values: &[f32], best: &mut [f32]) {
    best.fill(f32::NEG_INFINITY);
    for row in values.chunks_exact(best.len()) {
        for (best, &value) in best.iter_mut().zip(row) {
            // The product passes a NaN on. A branch would become a masked store, which is slow on AMD.
            *best = at_least(*best, value) + 0.0 * value;
        }
    }
}
