//! 3×3 convolution by Winograd's F(4×4, 3×3): 36 products for each 4×4 patch of output, in place of 144.
//!
//! A thread transforms a few patches of the input. For each group of output channels that it draws, it runs one small
//! matrix product at each of the 36 points, and transforms those sums back with bias, residual and activation.

use std::ops::Range;

use rayon::prelude::*;

use super::activation::{Block, Epilogue};
use super::buffer::{AlignedBuffer, LINE, SharedOutput, with_scratch};
use super::gemm::{self, PANEL, ROW_PITCH, Strip, TILE_ROWS};
use super::isa::Isa;
use super::lanes::{LANES, Lanes};
use super::team;
use super::vector::Kernel;
use super::winograd_transform::{self as transform, PATCH, SPAN};
use crate::model::graph::{Shape, Window};
use crate::plan::Conv;

const POINTS: usize = SPAN * SPAN;
/// Patches in a task. With fewer than this in all, reading four times the weights costs more than the products save.
const BLOCK: usize = 2 * TILE_ROWS;
/// Output channels whose sums are finished together. The pitch of the sums is an odd number of lines.
const GROUP: usize = 4 * PANEL;
const SUMS_PITCH: usize = GROUP + LINE;
const SUMS_LEN: usize = POINTS * BLOCK * SUMS_PITCH;
const POINT_LEN: usize = BLOCK * ROW_PITCH;

pub(super) struct WinogradConv {
    /// `[group][point][pass][panel][k][PANEL]`, which is the order that they are read in.
    weights: AlignedBuffer,
    /// Stretches of the input channels.
    passes: Vec<Range<usize>>,
    bias: Vec<f32>,
    epilogue: Epilogue,
    from: Shape,
}

fn patches_of(shape: Shape) -> usize {
    shape.height.div_ceil(PATCH) * shape.width.div_ceil(PATCH)
}

impl WinogradConv {
    pub fn suits(conv: &Conv, from: Shape) -> bool {
        let is_lone_3x3 = matches!(&conv.filters[..], [filter] if filter.window == Window::THREE_BY_THREE);
        // It multiplies the zeros between groups too, and with more groups that costs more than it saves.
        let is_dense = conv.filters[0].groups <= 2;
        is_lone_3x3 && is_dense && from.channels.is_multiple_of(LANES) && patches_of(from) >= BLOCK
    }

    pub fn new(conv: &Conv, from: Shape, isa: Isa) -> Self {
        let passes = gemm::passes(from.channels);
        let mut weights = AlignedBuffer::zeroed(POINTS * from.channels * conv.bias.len().next_multiple_of(PANEL));
        let filters = AlignedBuffer::values_of(&conv.filters[0].spread_over(from.channels).weight);
        let groups =
            weights.par_chunks_mut(POINTS * from.channels * GROUP).zip(filters.par_chunks(GROUP * from.channels * 9));
        groups.for_each(|(packed, filters)| {
            isa.vectorise(
                #[inline(always)]
                || pack_group(filters.as_chunks().0, from.channels, &passes, packed),
            );
        });
        Self { weights, passes, bias: conv.bias.clone(), epilogue: Epilogue::new(conv.activation.as_ref()), from }
    }

    pub fn run(&self, isa: Isa, inputs: &[&[f32]], output: &mut [f32]) {
        let (patches, groups) = (patches_of(self.from), self.bias.len().div_ceil(GROUP));
        assert_eq!(output.len(), self.from.pixels() * self.bias.len());
        let output = SharedOutput::new(output);
        team::for_each_block(patches.div_ceil(BLOCK), groups, |block, groups| {
            let patches = block * BLOCK..patches.min((block + 1) * BLOCK);
            with_scratch(SUMS_LEN + self.passes.len() * POINTS * POINT_LEN, |scratch| {
                let (sums, points) = scratch.split_at_mut(SUMS_LEN);
                isa.vectorise(
                    #[inline(always)]
                    || {
                        self.transform_input(inputs[0], patches.clone(), points);
                        for group in groups {
                            self.multiply(isa, group, patches.len(), points, sums);
                            // SAFETY: the length was asserted above, and no other task has these patches and group.
                            unsafe { self.finish(isa, group, patches.clone(), sums, inputs.get(1).copied(), &output) };
                        }
                    },
                );
            });
        });
    }

    /// The index of the pixel `offset` from a patch's corner, unless that is outside the map.
    #[inline(always)]
    fn pixel(&self, patch: usize, down: isize, across: isize) -> Option<usize> {
        let patches_across = self.from.width.div_ceil(PATCH);
        let y = (patch / patches_across * PATCH).wrapping_add_signed(down);
        let x = (patch % patches_across * PATCH).wrapping_add_signed(across);
        (y < self.from.height && x < self.from.width).then(|| y * self.from.width + x)
    }

    /// Fills `points` as `[pass][point][patch][ROW_PITCH]`.
    #[inline(always)]
    fn transform_input(&self, input: &[f32], patches: Range<usize>, points: &mut [f32]) {
        const PADDING: [f32; gemm::MAX_DEPTH] = [0.0; gemm::MAX_DEPTH];
        for (pass, points) in self.passes.iter().zip(points.chunks_exact_mut(POINTS * POINT_LEN)) {
            for (row, patch) in patches.clone().enumerate() {
                let pixels: [&[[f32; LANES]]; POINTS] = std::array::from_fn(|i| {
                    let pixel = self.pixel(patch, (i / SPAN) as isize - 1, (i % SPAN) as isize - 1);
                    pixel.map_or(&PADDING[..], |pixel| &input[pixel * self.from.channels..][pass.clone()]).as_chunks().0
                });
                for chunk in 0..pass.len() / LANES {
                    let target = &mut points[row * ROW_PITCH + chunk * LANES..][..(POINTS - 1) * POINT_LEN + LANES];
                    transform::input(
                        #[inline(always)]
                        |y, x| Lanes(pixels[y * SPAN + x][chunk]),
                        #[inline(always)]
                        |y, x, value| value.store(&mut target[(y * SPAN + x) * POINT_LEN..]),
                    );
                }
            }
        }
    }

    fn channels_of(&self, group: usize) -> Range<usize> {
        group * GROUP..self.bias.len().min((group + 1) * GROUP)
    }

    /// Fills `sums` as `[point][patch][SUMS_PITCH]`.
    fn multiply(&self, isa: Isa, group: usize, patches: usize, points: &[f32], sums: &mut [f32]) {
        let mut weights = &self.weights[group * POINTS * self.from.channels * GROUP..];
        for (point, sums) in sums.chunks_exact_mut(BLOCK * SUMS_PITCH).enumerate() {
            for (index, pass) in self.passes.iter().enumerate() {
                for column in (0..self.channels_of(group).len()).step_by(PANEL) {
                    let panel;
                    (panel, weights) = weights.split_at(pass.len() * PANEL);
                    let (a, output) = (&points[(index * POINTS + point) * POINT_LEN..], sums[column..].as_mut_ptr());
                    let strip = Strip {
                        addend: if index == 0 { std::ptr::null() } else { output },
                        upcoming: weights.as_ptr(),
                        ..Strip::plain(a, panel, output, SUMS_PITCH, patches)
                    };
                    // SAFETY: `sums` is this thread's, and has BLOCK rows of at least GROUP columns.
                    unsafe { strip.run(isa) };
                }
            }
        }
    }

    /// # Safety
    /// `output` must be the whole map, and no other thread may use this group's channels of these patches.
    #[inline(always)]
    unsafe fn finish(
        &self,
        isa: Isa,
        group: usize,
        patches: Range<usize>,
        sums: &[f32],
        residual: Option<&[f32]>,
        output: &SharedOutput,
    ) {
        for (row, patch) in patches.enumerate() {
            let pixels: [_; PATCH * PATCH] =
                std::array::from_fn(|i| self.pixel(patch, (i / PATCH) as isize, (i % PATCH) as isize));
            for channel in self.channels_of(group).step_by(LANES) {
                let sums = &sums[row * SUMS_PITCH + channel % GROUP..][..(POINTS - 1) * BLOCK * SUMS_PITCH + LANES];
                let bias = Lanes::load(&self.bias[channel..]);
                transform::output(
                    #[inline(always)]
                    |y, x| Lanes::load(&sums[(y * SPAN + x) * BLOCK * SUMS_PITCH..]),
                    #[inline(always)]
                    |y, x, mut value| {
                        let Some(pixel) = pixels[y * PATCH + x] else { return };
                        let offset = pixel * self.bias.len() + channel;
                        if let Some(residual) = residual {
                            value = value + Lanes::load(&residual[offset..]);
                        }
                        let finished = (value + bias).at_least(self.epilogue.floor);
                        // SAFETY: the pixel is inside the map, and the channels are the caller's.
                        unsafe { output.at(offset).cast::<[f32; LANES]>().write(finished.0) };
                    },
                );
            }
            for line in pixels.as_chunks::<PATCH>().0 {
                let (Some(first), channels) = (line[0], self.channels_of(group)) else { break };
                let (corner, pitch) = (output.at(first * self.bias.len() + channels.start), self.bias.len());
                let block = Block { corner, pitch, pixels: line.iter().flatten().count(), channels };
                // SAFETY: as above.
                unsafe { self.epilogue.finish_block(isa, block) };
            }
        }
    }
}

/// Transforms one group's `[out][in]` filters into `[point][pass][panel][k][PANEL]`.
#[inline(always)]
fn pack_group(filters: &[[f32; 9]], channels: usize, passes: &[Range<usize>], packed: &mut [f32]) {
    let point_len = packed.len() / POINTS;
    for pass in passes {
        for (panel, filters) in filters.chunks(PANEL * channels).enumerate() {
            for k in 0..pass.len() {
                let start = pass.start * point_len / channels + (panel * pass.len() + k) * PANEL;
                for (half, filters) in filters.chunks_exact(LANES * channels).enumerate() {
                    let of_lane: [_; LANES] = std::array::from_fn(|lane| filters[lane * channels + pass.start + k]);
                    transform::filter(
                        #[inline(always)]
                        |y, x| Lanes(std::array::from_fn(|lane| of_lane[lane][3 * y + x])),
                        #[inline(always)]
                        |y, x, value| value.store(&mut packed[(y * SPAN + x) * point_len + start + half * LANES..]),
                    );
                }
            }
        }
    }
}
