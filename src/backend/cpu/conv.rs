//! Convolution as a blocked matrix product, with bias, residual and activation applied while the sums are at hand.
//!
//! For each stretch of K, a thread copies the windows of a block of output pixels into a scratch that stays in L2,
//! unless they are the input's own pixels. It then draws panels of weights, which were packed in the order that they are
//! read.

use std::ops::Range;

use super::activation::{Block, Epilogue};
use super::buffer::{AlignedBuffer, SharedOutput, with_scratch};
use super::cache::L2_BYTES;
use super::gemm::{self, ROW_PITCH, Strip};
use super::grid::{Grid, LEAST_BLOCK_ROWS};
use super::isa::{Isa, Kernel};
use super::vector::CHANNEL_STEP;
use crate::model::graph::{Activation, Filter, Shape, Window};

/// Rows that fill two fifths of L2. The rest is for weights and outputs on their way through.
fn most_block_rows() -> usize {
    (*L2_BYTES * 2 / 5 / (ROW_PITCH * size_of::<f32>()) / LEAST_BLOCK_ROWS).clamp(2, 8) * LEAST_BLOCK_ROWS
}

pub(super) struct PackedConv {
    isa: Isa,
    passes: Vec<Pass>,
    /// Each pass's weights in turn, as `[panel][k][column]`.
    weights: AlignedBuffer,
    /// Padded to whole panels.
    bias: Vec<f32>,
    epilogue: Epilogue,
    output: Shape,
}

/// A stretch of one filter's K, which is ordered (ky, kx, channel).
struct Pass {
    input: usize,
    shape: Shape,
    window: Window,
    k: Range<usize>,
    weights_start: usize,
    columns: usize,
}

impl PackedConv {
    /// `inputs` has the shape that each filter reads. None has groups.
    pub fn new(
        isa: Isa,
        filters: &[Filter],
        inputs: &[Shape],
        bias: &[f32],
        activation: Option<&Activation>,
        output: Shape,
    ) -> Self {
        let columns = isa.tile().columns();
        let padded_channels = output.channels.next_multiple_of(columns);
        let depth_of = |filter: &Filter| filter.weight.len() / output.channels;
        let mut weights = AlignedBuffer::zeroed(filters.iter().map(depth_of).sum::<usize>() * padded_channels);
        let (mut passes, mut weights_start) = (Vec::new(), 0);
        for (input, filter) in filters.iter().enumerate() {
            let (depth, values) = (depth_of(filter), AlignedBuffer::values_of(&filter.weight));
            for k in gemm::passes(depth) {
                let pass = Pass { input, shape: inputs[input], window: filter.window, k, weights_start, columns };
                weights_start += pass.k.len() * padded_channels;
                pass.pack(&values, depth, &mut weights[pass.weights_start..weights_start]);
                passes.push(pass);
            }
        }
        let mut bias = bias.to_vec();
        bias.resize(padded_channels, 0.0);
        Self { isa, passes, weights, bias, epilogue: Epilogue::new(activation), output }
    }

    pub fn run(&self, inputs: &[&[f32]], residual: Option<&[f32]>, output: &mut [f32]) {
        assert!(output.len() == self.output.len() && residual.is_none_or(|residual| residual.len() == output.len()));
        let (pixels, output) = (self.output.pixels(), SharedOutput::new(output));
        let prefers_bands = self.output.channels > 2 * pixels && self.passes[0].window == Window::POINT;
        let grid = Grid::new(pixels, most_block_rows(), self.bias.len() / self.passes[0].columns, prefers_bands);
        for (index, pass) in self.passes.iter().enumerate() {
            grid.for_each(|rows, panels| {
                let (input, band) = (inputs[pass.input], panels.band.clone());
                let multiply = |windows: &[f32], a_pitch: usize| {
                    for panel in panels {
                        let after_last = self.passes.get(index + 1).unwrap_or(pass).panel(band.start);
                        let upcoming = if panel + 1 < band.end { pass.panel(panel + 1) } else { after_last };
                        let strip = self.strip(index, windows, rows.clone(), panel, residual, &output);
                        let channels = panel * pass.columns..panel * pass.columns + strip.columns;
                        let block = Block { corner: strip.output, pitch: strip.pitch, pixels: strip.rows, channels };
                        // SAFETY: the lengths were asserted above, and no other thread has this panel of these rows.
                        unsafe {
                            Strip { a_pitch, upcoming: Some(self.weights[upcoming].as_ptr()), ..strip }.run(self.isa);
                            if index + 1 == self.passes.len() {
                                self.epilogue.finish_block(self.isa, block);
                            }
                        }
                    }
                };
                if pass.reads_in_place() {
                    return multiply(&input[rows.start * pass.shape.channels + pass.k.start..], pass.shape.channels);
                }
                with_scratch(grid.block_rows * ROW_PITCH, |windows| {
                    self.isa.vectorise(
                        #[inline(always)]
                        || pass.gather(input, self.output.width, rows.clone(), windows),
                    );
                    multiply(windows, ROW_PITCH);
                });
            });
        }
    }

    /// One pass's products for some rows of one panel.
    fn strip<'a>(
        &'a self,
        pass: usize,
        windows: &'a [f32],
        rows: Range<usize>,
        panel: usize,
        residual: Option<&[f32]>,
        output: &SharedOutput,
    ) -> Strip<'a> {
        let (pitch, columns) = (self.output.channels, self.passes[pass].columns);
        let (offset, weights) = (rows.start * pitch + panel * columns, &self.weights[self.passes[pass].panel(panel)]);
        let width = columns.min(pitch - panel * columns);
        let mut strip = Strip::plain(windows, weights, output.at(offset), pitch, rows.len(), width);
        if pass == 0 {
            (strip.bias, strip.addend) = (&self.bias[panel * columns..], residual.map(|map| map[offset..].as_ptr()));
        } else {
            strip.addend = Some(strip.output);
        }
        if pass + 1 == self.passes.len() {
            strip.floor = self.epilogue.floor;
        }
        strip
    }
}

impl Pass {
    /// Rows that are a large power of two apart would share too few of a cache's sets.
    fn reads_in_place(&self) -> bool {
        self.window == Window::POINT && !self.shape.channels.is_multiple_of(4 * gemm::MAX_DEPTH)
    }

    fn panel(&self, panel: usize) -> Range<usize> {
        let start = self.weights_start + panel * self.k.len() * self.columns;
        start..start + self.k.len() * self.columns
    }

    /// Reorders this pass's share of `[out][in][ky][kx]` weights into panels.
    fn pack(&self, weights: &[f32], depth: usize, packed: &mut [f32]) {
        let (channels, taps) = (self.shape.channels, self.window.taps());
        let sources: Vec<_> = self.k.clone().map(|k| k % channels * taps + k / channels).collect();
        for (panel, filters) in packed.chunks_mut(self.k.len() * self.columns).zip(weights.chunks(self.columns * depth))
        {
            for (lane, filter) in filters.chunks(depth).enumerate() {
                panel
                    .chunks_exact_mut(self.columns)
                    .zip(&sources)
                    .for_each(|(row, &source)| row[lane] = filter[source]);
            }
        }
    }

    /// Copies this pass's share of each output pixel's window, in runs that are contiguous in the input.
    #[inline(always)]
    fn gather(&self, input: &[f32], output_width: usize, pixels: Range<usize>, windows: &mut [f32]) {
        let Window { width, stride, padding, dilation, .. } = self.window;
        let run_taps = if dilation == 1 { width } else { 1 };
        let (run, line) = (run_taps * self.shape.channels, self.shape.width * self.shape.channels);
        for index in self.k.start / run..self.k.end.div_ceil(run) {
            let k = self.k.start.max(index * run)..self.k.end.min((index + 1) * run);
            let (down, across) = (index * run_taps / width * dilation, index * run_taps % width * dilation);
            let (mut x, mut y) = (pixels.start % output_width, pixels.start / output_width);
            for window in windows.chunks_exact_mut(ROW_PITCH).take(pixels.len()) {
                let target = &mut window[k.start - self.k.start..][..k.len()];
                let row = (y * stride + down).wrapping_sub(padding.top());
                let source = if row < self.shape.height { &input[row * line..][..line] } else { &[] };
                let left = (x * stride + across) as isize - padding.left() as isize;
                copy_padded(source, left * self.shape.channels as isize + (k.start - index * run) as isize, target);
                (x, y) = if x + 1 == output_width { (0, y + 1) } else { (x + 1, y) };
            }
        }
    }
}

/// Fills `target` from `source[start..]`, with zeros wherever that lies outside `source`.
#[inline(always)]
fn copy_padded(source: &[f32], start: isize, target: &mut [f32]) {
    if let Some(inside) = source.get(start as usize..).and_then(|rest| rest.get(..target.len())) {
        // A call to memcpy would take longer than these short copies, whose ends may overlap.
        if let (CHANNEL_STEP..=32, Some(last)) = (inside.len(), inside.last_chunk::<CHANNEL_STEP>()) {
            for start in [0, CHANNEL_STEP, 2 * CHANNEL_STEP].map(|start| start.min(inside.len() - CHANNEL_STEP)) {
                target[start..][..CHANNEL_STEP].copy_from_slice(&inside[start..][..CHANNEL_STEP]);
            }
            return target[inside.len() - CHANNEL_STEP..].copy_from_slice(last);
        }
        return target.copy_from_slice(inside);
    }
    target.fill(0.0);
    let source = source.get(start.max(0) as usize..).unwrap_or_default();
    let target = target.get_mut((-start).max(0) as usize..).unwrap_or_default();
    let len = source.len().min(target.len());
    target[..len].copy_from_slice(&source[..len]);
}
