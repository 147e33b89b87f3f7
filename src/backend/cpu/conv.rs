//! Convolution as a blocked matrix product, with bias, residual and activation applied while the sums are at hand.
//!
//! A task takes a block of output pixels and channels. For each stretch of K it copies the pixels' windows into a
//! scratch that stays in L2, then sweeps the weights, which were packed in the order that they are read.

use std::cell::RefCell;
use std::ops::Range;

use rayon::prelude::*;

use super::buffer::{AlignedBuffer, SharedOutput};
use super::gemm::{self, PANEL, ROW_PITCH, TILE_ROWS, Tile};
use super::isa::{Isa, gelu};
use crate::model::graph::{Activation, Filter, Shape, Window};

const BLOCK_ROWS: usize = 16 * TILE_ROWS;
/// Enough tasks for a late thread to catch up, and few enough that windows are seldom copied twice.
const TASKS_PER_THREAD: usize = 2;

thread_local! {
    static WINDOWS: RefCell<AlignedBuffer> = RefCell::new(AlignedBuffer::zeroed(BLOCK_ROWS * ROW_PITCH));
}

pub(super) struct PackedConv {
    passes: Vec<Pass>,
    /// Each pass's weights in turn, as `[panel][k][PANEL]`.
    weights: AlignedBuffer,
    bias: Vec<[f32; PANEL]>,
    activation: Option<Activation>,
    output: Shape,
}

/// A stretch of one filter's K, which is ordered (ky, kx, channel).
struct Pass {
    input: usize,
    shape: Shape,
    window: Window,
    k: Range<usize>,
    weights_start: usize,
}

impl PackedConv {
    /// `inputs` has the shape that each filter reads.
    pub fn new(
        filters: &[Filter],
        inputs: &[Shape],
        bias: &[f32],
        activation: Option<Activation>,
        output: Shape,
    ) -> Self {
        let padded_channels = output.channels.next_multiple_of(PANEL);
        let depth_of = |filter: &Filter| filter.weight.len() / output.channels;
        let mut weights = AlignedBuffer::zeroed(filters.iter().map(depth_of).sum::<usize>() * padded_channels);
        let (mut passes, mut weights_start) = (Vec::new(), 0);
        for (input, filter) in filters.iter().enumerate() {
            let (depth, values) = (depth_of(filter), filter.weight.values());
            for k in gemm::passes(depth) {
                let pass = Pass { input, shape: inputs[input], window: filter.window, k, weights_start };
                weights_start += pass.k.len() * padded_channels;
                pass.pack(&values, depth, &mut weights[pass.weights_start..weights_start]);
                passes.push(pass);
            }
        }
        let mut padded_bias = vec![[0.0; PANEL]; padded_channels / PANEL];
        padded_bias.as_flattened_mut()[..output.channels].copy_from_slice(bias);
        Self { passes, weights, bias: padded_bias, activation, output }
    }

    pub fn run(&self, isa: Isa, inputs: &[&[f32]], residual: Option<&[f32]>, output: &mut [f32]) {
        assert!(output.len() == self.output.len() && residual.is_none_or(|residual| residual.len() == output.len()));
        let (pixels, panels) = (self.output.pixels(), self.bias.len());
        let row_blocks = pixels.div_ceil(BLOCK_ROWS);
        let block_rows = pixels.div_ceil(row_blocks).next_multiple_of(TILE_ROWS);
        let threads = rayon::current_num_threads();
        let wanted_tasks = if threads == 1 { 1 } else { TASKS_PER_THREAD * threads };
        let block_panels = panels.div_ceil(wanted_tasks.div_ceil(row_blocks));
        let panel_blocks = panels.div_ceil(block_panels);

        let output = SharedOutput::new(output);
        (0..row_blocks * panel_blocks).into_par_iter().with_max_len(1).for_each(|task| {
            let (first_row, first_panel) = (task % row_blocks * block_rows, task / row_blocks * block_panels);
            let rows = first_row..pixels.min(first_row + block_rows);
            let panels = first_panel..panels.min(first_panel + block_panels);
            WINDOWS.with_borrow_mut(|windows| {
                for (index, pass) in self.passes.iter().enumerate() {
                    isa.vectorise(
                        #[inline(always)]
                        || pass.gather(inputs[pass.input], self.output.width, rows.clone(), windows),
                    );
                    // SAFETY: the lengths were asserted above, and no other task has these rows and panels.
                    unsafe { self.sweep(isa, index, windows, rows.clone(), panels.clone(), residual, &output) };
                }
            });
        });
    }

    /// Adds one pass's products to a block of the output.
    ///
    /// # Safety
    /// `output` and `residual` must be whole maps, and no other thread may use this block of `output`.
    #[expect(clippy::too_many_arguments, reason = "they are one task's loop state")]
    unsafe fn sweep(
        &self,
        isa: Isa,
        index: usize,
        windows: &[f32],
        rows: Range<usize>,
        panels: Range<usize>,
        residual: Option<&[f32]>,
        output: &SharedOutput,
    ) {
        let (pass, pitch) = (&self.passes[index], self.output.channels);
        let (is_first, is_last) = (index == 0, index + 1 == self.passes.len());
        for panel in panels.clone() {
            let upcoming = match self.passes.get(index + 1) {
                Some(next) if panel + 1 == panels.end => next.panel(panels.start),
                _ => pass.panel(panel + 1),
            };
            for (tile, row) in rows.clone().step_by(TILE_ROWS).enumerate() {
                let offset = row * pitch + panel * PANEL;
                let output = output.at(offset);
                let tile = Tile {
                    a: &windows[tile * TILE_ROWS * ROW_PITCH..],
                    panel: &self.weights[pass.panel(panel)],
                    bias: if is_first { &self.bias[panel] } else { &[0.0; PANEL] },
                    addend: if is_first {
                        residual.map_or(std::ptr::null(), |map| map[offset..].as_ptr())
                    } else {
                        output
                    },
                    output,
                    pitch,
                    rows: TILE_ROWS.min(rows.end - row),
                    columns: PANEL.min(pitch - panel * PANEL),
                    floor: if is_last && self.activation == Some(Activation::Relu) { 0.0 } else { f32::NEG_INFINITY },
                    // A tile fetches half of the next panel.
                    upcoming: self.weights.as_ptr().wrapping_add(upcoming.start + tile % 2 * upcoming.len() / 2),
                };
                // SAFETY: the tile lies inside the caller's block, since channels are a multiple of 8.
                unsafe { tile.run(isa) };
            }
        }
        if is_last && self.activation == Some(Activation::Gelu) {
            let columns = panels.start * PANEL..pitch.min(panels.end * PANEL);
            for row in rows {
                // SAFETY: this stretch of the row is in the caller's block.
                let values =
                    unsafe { std::slice::from_raw_parts_mut(output.at(row * pitch + columns.start), columns.len()) };
                isa.vectorise(
                    #[inline(always)]
                    || {
                        for value in values {
                            *value = gelu(*value);
                        }
                    },
                );
            }
        }
    }
}

impl Pass {
    fn panel(&self, panel: usize) -> Range<usize> {
        let start = self.weights_start + panel * self.k.len() * PANEL;
        start..start + self.k.len() * PANEL
    }

    /// Reorders this pass's share of `[out][in][ky][kx]` weights into panels.
    fn pack(&self, weights: &[f32], depth: usize, packed: &mut [f32]) {
        let (channels, taps) = (self.shape.channels, self.window.height * self.window.width);
        let sources: Vec<_> = self.k.clone().map(|k| k % channels * taps + k / channels).collect();
        for (panel, filters) in packed.chunks_mut(self.k.len() * PANEL).zip(weights.chunks(PANEL * depth)) {
            for (lane, filter) in filters.chunks(depth).enumerate() {
                panel.chunks_exact_mut(PANEL).zip(&sources).for_each(|(row, &source)| row[lane] = filter[source]);
            }
        }
    }

    /// Copies this pass's share of each output pixel's window. One row of a window is contiguous in the input.
    #[inline(always)]
    fn gather(&self, input: &[f32], output_width: usize, pixels: Range<usize>, windows: &mut [f32]) {
        let Window { width, stride, padding, .. } = self.window;
        let (run, line) = (width * self.shape.channels, self.shape.width * self.shape.channels);
        for ky in self.k.start / run..self.k.end.div_ceil(run) {
            let k = self.k.start.max(ky * run)..self.k.end.min((ky + 1) * run);
            for (pixel, window) in pixels.clone().zip(windows.chunks_exact_mut(ROW_PITCH)) {
                let target = &mut window[k.start - self.k.start..][..k.len()];
                let y = (pixel / output_width * stride + ky).wrapping_sub(padding);
                let source = if y < self.shape.height { &input[y * line..][..line] } else { &[] };
                let left = (pixel % output_width * stride) as isize - padding as isize;
                copy_padded(source, left * self.shape.channels as isize + (k.start - ky * run) as isize, target);
            }
        }
    }
}

/// Fills `target` from `source[start..]`, with zeros wherever that lies outside `source`.
#[inline(always)]
fn copy_padded(source: &[f32], start: isize, target: &mut [f32]) {
    if let Some(inside) = source.get(start as usize..).and_then(|rest| rest.get(..target.len())) {
        return target.copy_from_slice(inside);
    }
    target.fill(0.0);
    let source = source.get(start.max(0) as usize..).unwrap_or_default();
    let target = target.get_mut((-start).max(0) as usize..).unwrap_or_default();
    let len = source.len().min(target.len());
    target[..len].copy_from_slice(&source[..len]);
}
