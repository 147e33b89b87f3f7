//! 3×3 convolution by Winograd's F(4×4, 3×3): 36 products for each 4×4 patch of output, in place of 144.
//!
//! A thread transforms a few patches of the input. For each group of output channels that it draws, it runs one small
//! matrix product at each of the 36 points, and transforms those sums back with bias, residual and activation.

use std::ops::Range;

use rayon::prelude::*;

use super::activation::{Block, Epilogue};
use super::buffer::{AlignedBuffer, LINE, SharedOutput, with_scratch};
use super::gemm::{self, COMMON_COLUMNS, COMMON_ROWS, ROW_PITCH, Strip};
use super::isa::{Isa, Kernel};
use super::team::{self, Tasks};
use super::vector::{CHANNEL_STEP, MOST_LANES, Vector};
use super::winograd_transform::{self as transform, PATCH, SPAN};
use crate::model::graph::{Shape, Window};
use crate::plan::Conv;

const POINTS: usize = SPAN * SPAN;
/// Patches in a task. With fewer than this in all, reading four times the weights costs more than the products save.
const BLOCK: usize = COMMON_ROWS;
/// Output channels whose sums are finished together. The pitch of the sums is an odd number of lines.
const GROUP: usize = COMMON_COLUMNS;
const SUMS_PITCH: usize = GROUP + LINE;
const SUMS_LEN: usize = POINTS * BLOCK * SUMS_PITCH;
const POINT_LEN: usize = BLOCK * ROW_PITCH;

pub(super) struct WinogradConv {
    isa: Isa,
    /// `[group][point][pass][panel][k][column]`, which is the order that they are read in.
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
        is_lone_3x3 && is_dense && from.channels.is_multiple_of(CHANNEL_STEP) && patches_of(from) >= BLOCK
    }

    pub fn new(isa: Isa, conv: &Conv, from: Shape) -> Self {
        let passes = gemm::passes(from.channels);
        let mut weights =
            AlignedBuffer::zeroed(POINTS * from.channels * conv.bias.len().next_multiple_of(isa.tile().columns()));
        let filters = AlignedBuffer::values_of(&conv.filters[0].spread_over(from.channels).weight);
        let groups =
            weights.par_chunks_mut(POINTS * from.channels * GROUP).zip(filters.par_chunks(GROUP * from.channels * 9));
        groups.for_each(|(packed, filters)| {
            // SAFETY: it has no conditions.
            unsafe {
                PackGroup { filters: filters.as_chunks().0, channels: from.channels, passes: &passes, packed }.run(isa)
            };
        });
        Self { isa, weights, passes, bias: conv.bias.clone(), epilogue: Epilogue::new(conv.activation.as_ref()), from }
    }

    pub fn run(&self, inputs: &[&[f32]], output: &mut [f32]) {
        let (patches, groups) = (patches_of(self.from), self.bias.len().div_ceil(GROUP));
        assert!(inputs[0].len() == self.from.len() && output.len() == self.from.pixels() * self.bias.len());
        assert!(inputs[1..].iter().all(|residual| residual.len() == output.len()));
        let output = SharedOutput::new(output);
        team::for_each_block(patches.div_ceil(BLOCK), groups, |block, groups| {
            let patches = block * BLOCK..patches.min((block + 1) * BLOCK);
            with_scratch(SUMS_LEN + self.passes.len() * POINTS * POINT_LEN, |scratch| {
                // SAFETY: the lengths were asserted above, and no other task has these patches and groups.
                unsafe { Patches { conv: self, inputs, output: &output, patches, groups, scratch }.run(self.isa) };
            });
        });
    }

    /// The index of each pixel in a square that starts `margin` before a patch's corner, unless it is outside the map.
    #[inline(always)]
    fn pixels_of<const SIDE: usize, const COUNT: usize>(&self, patch: usize, margin: usize) -> [Option<usize>; COUNT] {
        let patches_across = self.from.width.div_ceil(PATCH);
        let (top, left) = (patch / patches_across * PATCH, patch % patches_across * PATCH);
        std::array::from_fn(|i| {
            let (y, x) = ((top + i / SIDE).wrapping_sub(margin), (left + i % SIDE).wrapping_sub(margin));
            (y < self.from.height && x < self.from.width).then(|| y * self.from.width + x)
        })
    }

    fn channels_of(&self, group: usize) -> Range<usize> {
        group * GROUP..self.bias.len().min((group + 1) * GROUP)
    }

    /// Fills `points` as `[pass][point][patch][ROW_PITCH]`.
    ///
    /// # Safety
    /// The processor must have `V`'s instruction set.
    #[inline(always)]
    unsafe fn transform_input<V: Vector>(&self, input: &[f32], patches: Range<usize>, points: &mut [f32]) {
        static PADDING: [f32; gemm::MAX_DEPTH] = [0.0; gemm::MAX_DEPTH];
        for (pass, points) in self.passes.iter().zip(points.chunks_exact_mut(POINTS * POINT_LEN)) {
            for (row, patch) in (0..BLOCK).zip(patches.clone()) {
                let pixels: [_; POINTS] = self.pixels_of::<SPAN, POINTS>(patch, 1).map(|pixel| {
                    pixel
                        .map_or(&PADDING[..pass.len()], |pixel| &input[pixel * self.from.channels..][pass.clone()])
                        .as_ptr()
                });
                for channel in (0..pass.len()).step_by(V::LANES) {
                    let target = points[row * ROW_PITCH + channel..].as_mut_ptr();
                    transform::input(
                        #[inline(always)]
                        // SAFETY: every pixel has the pass's channels.
                        |y, x| unsafe { V::load_up_to(pixels[y * SPAN + x].add(channel), pass.len() - channel) },
                        #[inline(always)]
                        // SAFETY: each point has BLOCK rows, and a row has room for whole vectors.
                        |y, x, value| unsafe { value.store(target.add((y * SPAN + x) * POINT_LEN)) },
                    );
                }
            }
        }
    }

    /// Fills `sums` as `[point][patch][SUMS_PITCH]`.
    fn multiply(&self, group: usize, patches: usize, points: &[f32], sums: &mut [f32]) {
        let (mut weights, columns) =
            (&self.weights[group * POINTS * self.from.channels * GROUP..], self.isa.tile().columns());
        for (point, sums) in sums.chunks_exact_mut(BLOCK * SUMS_PITCH).enumerate() {
            for (index, pass) in self.passes.iter().enumerate() {
                for column in (0..self.channels_of(group).len()).step_by(columns) {
                    let panel;
                    (panel, weights) = weights.split_at(pass.len() * columns);
                    let (a, output) = (&points[(index * POINTS + point) * POINT_LEN..], sums[column..].as_mut_ptr());
                    let strip = Strip {
                        addend: (index > 0).then_some(output),
                        upcoming: Some(weights.as_ptr()),
                        ..Strip::plain(a, panel, output, SUMS_PITCH, patches, columns)
                    };
                    // SAFETY: `sums` is this thread's, and has BLOCK rows of at least GROUP columns.
                    unsafe { strip.run(self.isa) };
                }
            }
        }
    }
}

/// Some patches, and the groups of their output channels that a thread draws.
struct Patches<'a> {
    conv: &'a WinogradConv,
    inputs: &'a [&'a [f32]],
    output: &'a SharedOutput<'a>,
    patches: Range<usize>,
    groups: Tasks<'a>,
    scratch: &'a mut [f32],
}

impl Kernel for Patches<'_> {
    type Output = ();

    /// # Safety
    /// `output`, and any residual, must be the whole map. No other thread may use these groups of these patches.
    #[inline(always)]
    unsafe fn run_with<V: Vector>(self) {
        let Self { conv, inputs, output, patches, groups, scratch } = self;
        let ((sums, points), residual) = (scratch.split_at_mut(SUMS_LEN), inputs.get(1).map(|map| map.as_ptr()));
        // SAFETY: the caller's promise.
        unsafe { conv.transform_input::<V>(inputs[0], patches.clone(), points) };
        for group in groups {
            conv.multiply(group, patches.len(), points, sums);
            for (row, patch) in (0..BLOCK).zip(patches.clone()) {
                let (pixels, channels) =
                    (conv.pixels_of::<PATCH, { PATCH * PATCH }>(patch, 0), conv.channels_of(group));
                for channel in channels.clone().step_by(V::LANES) {
                    let (sums, left) = (sums[row * SUMS_PITCH + channel % GROUP..].as_ptr(), channels.end - channel);
                    // SAFETY: `left` channels of the bias remain.
                    let bias = unsafe { V::load_up_to(conv.bias.as_ptr().add(channel), left) };
                    transform::output(
                        #[inline(always)]
                        // SAFETY: each point has BLOCK rows, and a row has whole vectors.
                        |y, x| unsafe { V::load(sums.add((y * SPAN + x) * BLOCK * SUMS_PITCH)) },
                        #[inline(always)]
                        |y, x, value| {
                            let Some(pixel) = pixels[y * PATCH + x] else { return };
                            let at = pixel * conv.bias.len() + channel;
                            // SAFETY: the pixel is inside the map, and the channels are the caller's.
                            unsafe { value.add(bias).finish(residual, conv.epilogue.floor, output.at(0), at, left) };
                        },
                    );
                }
                for line in pixels.as_chunks::<PATCH>().0 {
                    let (Some(first), pitch) = (line[0], conv.bias.len()) else { break };
                    let (corner, pixels) = (output.at(first * pitch + channels.start), line.iter().flatten().count());
                    // SAFETY: as above.
                    unsafe {
                        conv.epilogue
                            .finish_block(conv.isa, Block { corner, pitch, pixels, channels: channels.clone() })
                    };
                }
            }
        }
    }
}

/// Transforms one group's `[out][in]` filters into `[point][pass][panel][k][column]`.
struct PackGroup<'a> {
    filters: &'a [[f32; 9]],
    channels: usize,
    passes: &'a [Range<usize>],
    packed: &'a mut [f32],
}

impl Kernel for PackGroup<'_> {
    type Output = ();

    #[inline(always)]
    unsafe fn run_with<V: Vector>(self) {
        let Self { filters, channels, passes, packed } = self;
        let (point_len, columns) = (packed.len() / POINTS, V::TILE.columns());
        for pass in passes {
            for (panel, filters) in filters.chunks(columns * channels).enumerate() {
                for k in 0..pass.len() {
                    let start = pass.start * point_len / channels + (panel * pass.len() + k) * columns;
                    for (vector, filters) in filters.chunks(V::LANES * channels).enumerate() {
                        let mut taps = [[0.0; MOST_LANES]; 9];
                        for (lane, filter) in filters[pass.start + k..].iter().step_by(channels).enumerate() {
                            taps.iter_mut().zip(filter).for_each(|(tap, &weight)| tap[lane] = weight);
                        }
                        transform::filter(
                            #[inline(always)]
                            // SAFETY: the caller vouches for the instruction set, and a tap fills any vector.
                            |y, x| unsafe { V::load(taps[3 * y + x].as_ptr()) },
                            #[inline(always)]
                            |y, x, value| {
                                let target =
                                    &mut packed[(y * SPAN + x) * point_len + start + vector * V::LANES..][..V::LANES];
                                // SAFETY: it has a vector's length.
                                unsafe { value.store(target.as_mut_ptr()) }
                            },
                        );
                    }
                }
            }
        }
    }
}
