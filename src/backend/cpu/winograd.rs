//! 3×3 convolution by Winograd's F(4×4, 3×3): 36 products for each 4×4 patch of output, in place of 144.
//!
//! A thread transforms a few patches of the input. For each panel of output channels that it draws, it runs one small
//! matrix product at each of the 36 points, and transforms those sums back with bias, residual and activation.

use std::ops::Range;

use rayon::prelude::*;

use super::activation::{Block, Epilogue};
use super::buffer::{AlignedBuffer, LINE, SharedOutput, with_scratch};
use super::grid::{Grid, Panels};
use super::isa::{Isa, Kernel};
use super::vector::{CHANNEL_STEP, MOST_LANES, Vector};
use super::winograd_product::{BLOCK, Layout, Products, place};
use super::winograd_transform::{self as transform, PATCH, SPAN, TAPS};
use crate::model::graph::{Shape, Window};
use crate::plan::Conv;

const POINTS: usize = SPAN * SPAN;

pub(super) struct WinogradConv {
    isa: Isa,
    layout: Layout,
    /// `[panel][row of points][term][channel][column]`, which is the order that they are read in.
    weights: AlignedBuffer,
    /// One pixel of it.
    padding: Vec<f32>,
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
        let layout = Layout::of(isa.tile());
        let panel_len = SPAN * layout.terms * from.channels * layout.columns;
        let mut weights = AlignedBuffer::zeroed(conv.bias.len().div_ceil(layout.columns) * panel_len);
        let filters = AlignedBuffer::values_of(&conv.filters[0].spread_over(from.channels).weight);
        let panels =
            weights.par_chunks_mut(panel_len).zip(filters.as_chunks().0.par_chunks(layout.columns * from.channels));
        // SAFETY: it has no conditions.
        panels.for_each(|(packed, filters)| unsafe { PackPanel { filters, channels: from.channels, packed }.run(isa) });
        let (padding, epilogue) = (vec![0.0; from.channels], Epilogue::new(conv.activation.as_ref()));
        Self { isa, layout, weights, padding, bias: conv.bias.clone(), epilogue, from }
    }

    pub fn run(&self, inputs: &[&[f32]], output: &mut [f32]) {
        let (patches, panels) = (patches_of(self.from), self.bias.len().div_ceil(self.layout.columns));
        assert!(inputs[0].len() == self.from.len() && output.len() == self.from.pixels() * self.bias.len());
        assert!(inputs[1..].iter().all(|residual| residual.len() == output.len()));
        let output = SharedOutput::new(output);
        Grid::with_blocks(patches, BLOCK, panels).for_each(|patches, panels| {
            with_scratch(POINTS * (self.point_len() + BLOCK * self.layout.columns), |scratch| {
                // SAFETY: the lengths were asserted above, and no other task has these patches and panels.
                unsafe { Patches { conv: self, inputs, output: &output, patches, panels, scratch }.run(self.isa) };
            });
        });
    }

    /// Of a block's values at one point. An odd number of lines keeps the points in different cache sets.
    #[inline(always)]
    fn point_len(&self) -> usize {
        BLOCK * self.from.channels.next_multiple_of(LINE) + LINE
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

    /// Fills `points` as `[point][place]`.
    ///
    /// # Safety
    /// The processor must have `V`'s instruction set.
    #[inline(always)]
    unsafe fn transform_input<V: Vector>(&self, input: &[f32], patches: Range<usize>, points: &mut [f32]) {
        let (channels, point_len) = (self.from.channels, self.point_len());
        assert!(points.len() == POINTS * point_len);
        for (row, patch) in (0..BLOCK).zip(patches) {
            let pixels: [_; POINTS] = self
                .pixels_of::<SPAN, POINTS>(patch, 1)
                .map(|pixel| pixel.map_or(&self.padding[..], |pixel| &input[pixel * channels..][..channels]).as_ptr());
            for channel in (0..channels).step_by(V::LANES) {
                let target = points[place(row, channel)..].as_mut_ptr();
                transform::input(
                    #[inline(always)]
                    // SAFETY: every pixel has the channels.
                    |y, x| unsafe { V::load_up_to(pixels[y * SPAN + x].add(channel), channels - channel) },
                    #[inline(always)]
                    // SAFETY: each point has whole lines for BLOCK patches.
                    |y, x, value| unsafe { value.store(target.add((y * SPAN + x) * point_len)) },
                );
            }
        }
    }

    /// Fills `sums` as `[point][patch][column]`.
    fn multiply(&self, panel: usize, patch_count: usize, points: &[f32], sums: &mut [f32]) {
        let rows = self.weights.chunks(self.layout.terms * self.from.channels * self.layout.columns).skip(panel * SPAN);
        for ((patches, sums), panel) in
            points.chunks(points.len() / SPAN).zip(sums.chunks_mut(sums.len() / SPAN)).zip(rows)
        {
            // SAFETY: it has no conditions.
            unsafe { Products { patches, patch_count, panel, sums }.run(self.isa) };
        }
    }
}

/// Some patches, and the panels of their output channels that a thread draws.
struct Patches<'a> {
    conv: &'a WinogradConv,
    inputs: &'a [&'a [f32]],
    output: &'a SharedOutput<'a>,
    patches: Range<usize>,
    panels: Panels<'a>,
    scratch: &'a mut [f32],
}

impl Kernel for Patches<'_> {
    type Output = ();

    /// # Safety
    /// `output`, and any residual, must be the whole map. No other thread may use these panels of these patches.
    #[inline(always)]
    unsafe fn run_with<V: Vector>(self) {
        let Self { conv, inputs, output, patches, panels, scratch } = self;
        let columns = const { Layout::of(V::TILE).columns };
        let ((sums, points), residual) =
            (scratch.split_at_mut(POINTS * BLOCK * columns), inputs.get(1).map(|map| map.as_ptr()));
        // SAFETY: the caller's promise.
        unsafe { conv.transform_input::<V>(inputs[0], patches.clone(), points) };
        for panel in panels {
            conv.multiply(panel, patches.len(), points, sums);
            for (row, patch) in (0..BLOCK).zip(patches.clone()) {
                let (pixels, channels) = (
                    conv.pixels_of::<PATCH, { PATCH * PATCH }>(patch, 0),
                    panel * columns..conv.bias.len().min((panel + 1) * columns),
                );
                for channel in channels.clone().step_by(V::LANES) {
                    let (sums, left) = (sums[row * columns + channel % columns..].as_ptr(), channels.end - channel);
                    // SAFETY: `left` channels of the bias remain.
                    let bias = unsafe { V::load_up_to(conv.bias.as_ptr().add(channel), left) };
                    transform::output(
                        #[inline(always)]
                        // SAFETY: each point has BLOCK rows, and a row has whole vectors.
                        |y, x| unsafe { V::load(sums.add((y * SPAN + x) * BLOCK * columns)) },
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

/// Transforms one panel's `[out][in]` filters.
struct PackPanel<'a> {
    filters: &'a [[f32; TAPS * TAPS]],
    channels: usize,
    packed: &'a mut [f32],
}

impl Kernel for PackPanel<'_> {
    type Output = ();

    #[inline(always)]
    unsafe fn run_with<V: Vector>(self) {
        let (Self { filters, channels, packed }, Layout { columns, terms }) = (self, Layout::of(V::TILE));
        for channel in 0..channels {
            for (vector, filters) in filters.chunks(V::LANES * channels).enumerate() {
                let mut taps = [[0.0; MOST_LANES]; TAPS * TAPS];
                for (lane, filter) in filters[channel..].iter().step_by(channels).enumerate() {
                    taps.iter_mut().zip(filter).for_each(|(tap, &weight)| tap[lane] = weight);
                }
                // SAFETY: the caller vouches for the instruction set, and a tap fills any vector.
                let mut by_column = [[unsafe { V::splat(0.0) }; SPAN]; TAPS];
                for (x, values) in by_column.iter_mut().enumerate() {
                    // SAFETY: as above.
                    *values = transform::filter_axis(unsafe {
                        [
                            V::load(taps[x].as_ptr()),
                            V::load(taps[TAPS + x].as_ptr()),
                            V::load(taps[2 * TAPS + x].as_ptr()),
                        ]
                    });
                }
                for (y, polynomial) in (0..SPAN).map(|y| by_column.map(|values| values[y])).enumerate() {
                    let values = if terms == TAPS { &polynomial[..] } else { &transform::filter_axis(polynomial) };
                    for (term, value) in values.iter().enumerate() {
                        let start = ((y * terms + term) * channels + channel) * columns + vector * V::LANES;
                        // SAFETY: it has a vector's length.
                        unsafe { value.store(packed[start..][..V::LANES].as_mut_ptr()) }
                    }
                }
            }
        }
    }
}
