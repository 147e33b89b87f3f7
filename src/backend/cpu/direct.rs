//! Convolution that reads each window where it lies, for layers with too few products a value to repay copying it:
//! stems, narrow 1×1 layers, and grouped layers, whose panels read only their own groups' channels.
//!
//! A thread takes a band of output lines. Only a filter with padding has its lines copied, between zeros.

use std::ops::Range;

use super::activation::{Block, Epilogue};
use super::buffer::{AlignedBuffer, LINE, SharedOutput, with_scratch};
use super::direct_tile::{Panel, Tiles, Windows};
use super::isa::{Isa, Kernel};
use super::team;
use super::vector::{CHANNEL_STEP, Tile};
use crate::model::graph::{Filter, Shape, Window};
use crate::plan::Conv;

/// Every band reads all the weights, so a dense layer's must stay in cache.
const MOST_DENSE_WEIGHTS: usize = 32 * 1024;
/// Products in a task: a few microseconds.
const TASK_PRODUCTS: usize = 128 * 1024;
const LEAST_BAND_PIXELS: usize = 64;
/// Neighbouring bands both copy the lines that they share.
const LEAST_PADDED_LINES: usize = 4;

pub(super) struct DirectConv {
    isa: Isa,
    sources: Vec<Source>,
    panels: Vec<Panel>,
    weights: AlignedBuffer,
    band_lines: usize,
    task_panels: usize,
    epilogue: Epilogue,
    output: Shape,
}

/// One filter's input.
struct Source {
    shape: Shape,
    window: Window,
    /// Floats between pixels, and between lines, in the map that `windows` describes.
    pixel_pitch: usize,
    line_pitch: usize,
    windows: Windows,
    /// Whether each row of a window is one run. With groups or dilation, each tap is.
    has_whole_rows: bool,
}

impl DirectConv {
    pub fn suits(conv: &Conv, from: Shape) -> bool {
        let is_grouped = conv.filters.iter().any(|filter| filter.groups > 1);
        let is_small = conv.filters.iter().map(|filter| filter.weight.len()).sum::<usize>() <= MOST_DENSE_WEIGHTS;
        let is_pointwise = conv.filters.iter().all(|filter| filter.window.taps() == 1);
        conv.adapters.is_none() && (is_grouped || is_small && (is_pointwise || from.channels < CHANNEL_STEP))
    }

    /// `inputs` has the shape that each filter reads.
    pub fn new(isa: Isa, conv: &Conv, inputs: &[Shape], output: Shape) -> Self {
        let pixel_products: usize = conv.filters.iter().map(|filter| filter.weight.len()).sum();
        let band_pixels = (TASK_PRODUCTS / pixel_products).next_power_of_two().max(LEAST_BAND_PIXELS);
        let is_padded = conv.filters.iter().any(|filter| filter.window.is_padded());
        let least_lines = if is_padded { LEAST_PADDED_LINES } else { 1 };
        let band_lines = band_pixels.div_ceil(output.width).max(least_lines).min(output.height);
        let band = Shape { height: band_lines, ..output };
        let sources: Vec<_> =
            conv.filters.iter().zip(inputs).map(|(filter, &from)| Source::new(filter, from, band)).collect();

        let values: Vec<_> = conv.filters.iter().map(|filter| AlignedBuffer::values_of(&filter.weight)).collect();
        let (mut packed, mut panels) = (Vec::new(), Vec::new());
        for channels in panel_channels(&conv.filters, output.channels, isa.tile()) {
            let (start, width) = (packed.len(), channels.len().next_multiple_of(isa.tile().lanes));
            packed.extend(&conv.bias[channels.clone()]);
            packed.resize(start + width, 0.0);
            let spans = (0..sources.len()).map(|index| {
                sources[index].pack(&conv.filters[index], &values[index], channels.clone(), width, &mut packed)
            });
            panels.push(Panel { spans: spans.collect(), channels, weights: start..packed.len() });
        }
        let mut weights = AlignedBuffer::zeroed(packed.len());
        weights.copy_from_slice(&packed);

        let task_panels = (TASK_PRODUCTS * panels.len()).div_ceil(band.pixels() * pixel_products);
        let epilogue = Epilogue::new(conv.activation.as_ref());
        Self { isa, sources, panels, weights, band_lines, task_panels, epilogue, output }
    }

    pub fn run(&self, inputs: &[&[f32]], residual: Option<&[f32]>, output: &mut [f32]) {
        assert!(output.len() == self.output.len() && residual.is_none_or(|residual| residual.len() == output.len()));
        let (Shape { height, width, channels }, output) = (self.output, SharedOutput::new(output));
        let scratch_len = self.sources.iter().map(|source| source.scratch_len(self.band_lines)).sum();
        let tasks = self.panels.len().div_ceil(self.task_panels);
        team::for_each_block(height.div_ceil(self.band_lines), tasks, |band, tasks| {
            let lines = band * self.band_lines..height.min((band + 1) * self.band_lines);
            with_scratch(scratch_len, |mut scratch| {
                let mut sources = Vec::with_capacity(self.sources.len());
                for (source, input) in self.sources.iter().zip(inputs) {
                    let own;
                    (own, scratch) = scratch.split_at_mut(source.scratch_len(lines.len()));
                    sources.push((&source.windows, source.band(input, lines.start, own)));
                }
                let start = lines.start * width * channels;
                for panel in tasks.flat_map(|task| self.panels[task * self.task_panels..].iter().take(self.task_panels))
                {
                    let tiles = Tiles {
                        sources: &sources,
                        panel,
                        weights: &self.weights[panel.weights.clone()],
                        residual: residual.map(|residual| &residual[start..]),
                        output: output.at(start),
                        pitch: channels,
                        pixels: lines.len() * width,
                        floor: self.epilogue.floor,
                    };
                    let (corner, channels) = (output.at(start + panel.channels.start), panel.channels.clone());
                    // SAFETY: `Source::new` lists windows in rising order, the lengths were asserted above, and no other
                    // thread has this panel of this band.
                    unsafe {
                        tiles.run(self.isa);
                        self.epilogue.finish_block(
                            self.isa,
                            Block { corner, pitch: tiles.pitch, pixels: tiles.pixels, channels },
                        );
                    }
                }
            });
        });
    }
}

/// Panels as wide as the tile, of which the last takes up to half as much again. Narrow groups have narrow panels, which
/// hold fewer zeros.
fn panel_channels(filters: &[Filter], channels: usize, tile: Tile) -> Vec<Range<usize>> {
    assert!(channels.is_multiple_of(CHANNEL_STEP));
    let group_widths =
        filters.iter().filter(|filter| filter.groups > 1).map(|filter| 1 << (channels / filter.groups).ilog2());
    let width = group_widths.fold(tile.columns(), usize::min).max(tile.lanes).max(CHANNEL_STEP);
    let count = ((channels + width / 2 - 1) / width).max(1);
    (0..count).map(|panel| panel * width..if panel + 1 == count { channels } else { (panel + 1) * width }).collect()
}

impl Source {
    fn new(filter: &Filter, shape: Shape, band: Shape) -> Self {
        let Window { height, width, stride, padding, dilation } = filter.window;
        // A panel reads a little of many pixels, which an odd number of lines keeps in different cache sets.
        let is_spaced = filter.window.is_padded() && filter.groups > 1 && shape.channels.is_multiple_of(2 * LINE);
        let pixel_pitch = shape.channels + if is_spaced { LINE } else { 0 };
        let line_pitch = (shape.width + padding.columns.iter().sum::<usize>()) * pixel_pitch;
        let grid = |rows: usize, columns: usize, step: usize| {
            (0..rows * columns).map(|i| step * (i / columns * line_pitch + i % columns * pixel_pitch)).collect()
        };
        let has_whole_rows = filter.groups == 1 && dilation == 1;
        let runs = grid(height, if has_whole_rows { 1 } else { width }, dilation);
        let windows = Windows { origins: grid(band.height, band.width, stride), runs };
        Self { shape, window: filter.window, pixel_pitch, line_pitch, windows, has_whole_rows }
    }

    /// Appends one panel's share of a filter's weights, in rows of `width`. Returns the span of each run that it reads.
    fn pack(
        &self,
        filter: &Filter,
        weights: &[f32],
        outputs: Range<usize>,
        width: usize,
        packed: &mut Vec<f32>,
    ) -> Range<usize> {
        let (taps, groups): (_, Vec<_>) =
            (self.window.taps(), outputs.clone().map(|it| filter.inputs_of(it)).collect());
        let inputs = groups[0].start..groups[groups.len() - 1].end;
        for tap in 0..taps {
            for input in inputs.clone() {
                packed.extend(outputs.clone().zip(&groups).map(|(output, group)| {
                    let place = || (output * group.len() + input - group.start) * taps + tap;
                    if group.contains(&input) { weights[place()] } else { 0.0 }
                }));
                packed.resize(packed.len() + width - outputs.len(), 0.0);
            }
        }
        if self.has_whole_rows { 0..self.window.width * self.shape.channels } else { inputs }
    }

    fn scratch_len(&self, output_lines: usize) -> usize {
        let lines = (output_lines - 1) * self.window.stride + self.window.span(self.window.height);
        if self.window.is_padded() { lines * self.line_pitch } else { 0 }
    }

    /// The map that holds the windows of the band that starts at `first_line` of the output.
    fn band<'a>(&self, input: &'a [f32], first_line: usize, scratch: &'a mut [f32]) -> &'a [f32] {
        let (Window { stride, padding, .. }, Shape { height, width, channels }) = (self.window, self.shape);
        if !self.window.is_padded() {
            return &input[first_line * stride * self.line_pitch..];
        }
        for (target, y) in scratch.chunks_exact_mut(self.line_pitch).zip(first_line * stride..) {
            let Some(y) = y.checked_sub(padding.top()).filter(|&y| y < height) else {
                target.fill(0.0);
                continue;
            };
            let line = &input[y * width * channels..][..width * channels];
            let (left, rest) = target.split_at_mut(padding.left() * self.pixel_pitch);
            let (inside, right) = rest.split_at_mut(width * self.pixel_pitch);
            left.fill(0.0);
            right.fill(0.0);
            if self.pixel_pitch == channels {
                inside.copy_from_slice(line);
            } else {
                let pixels = inside.chunks_exact_mut(self.pixel_pitch).zip(line.chunks_exact(channels));
                pixels.for_each(|(target, pixel)| target[..channels].copy_from_slice(pixel));
            }
        }
        scratch
    }
}
