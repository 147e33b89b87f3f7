//! A non-local block's two products. A pixel of the input is θ, then φ, then g.

use super::isa::Isa;
use super::math::{Math, add_weighted_rows};
use super::rewrite::for_each_pixel;
use super::team;
use super::vector::CHANNEL_STEP;

#[inline(always)]
fn add_scaled(sums: &mut [f32], factor: f32, values: &[f32]) {
    sums.iter_mut().zip(values).for_each(|(sum, value)| *sum += factor * value);
}

pub(super) fn gram(isa: Isa, width: usize, input: &[f32], output: &mut [f32]) {
    let share = ((3 * width) as f32) / input.len() as f32;
    team::for_each(output.chunks_mut(CHANNEL_STEP * width).zip((0..).step_by(CHANNEL_STEP)), |(rows, first)| {
        rows.fill(0.0);
        isa.vectorise(
            #[inline(always)]
            || {
                for pixel in input.chunks_exact(3 * width) {
                    for (row, phi) in rows.chunks_exact_mut(width).zip(&pixel[width + first..]) {
                        add_scaled(row, share * phi, &pixel[2 * width..]);
                    }
                }
            },
        );
    });
}

pub(super) fn spread(isa: Isa, width: usize, input: &[f32], gram: &[f32], output: &mut [f32]) {
    for_each_pixel(
        isa,
        output,
        width,
        #[inline(always)]
        |_, offset, pixel| {
            pixel.fill(0.0);
            add_weighted_rows(Math::PLAIN, gram, &input[3 * offset..], pixel);
        },
    );
}
