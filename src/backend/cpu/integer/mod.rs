//! Convolution in 8 bits.
//!
//! A thread takes a block of output pixels, and draws panels of weights. Windows are read where they lie, through a table
//! of offsets. Only instructions that cannot take the map's own bytes need a converted copy of it.

mod tile;

use std::ops::Range;

use self::tile::{Corner, HEAD_ROWS, PADDING, Source, Strip};
use super::activation::{Block, Epilogue};
use super::buffer::{AlignedBuffer, SharedOutput, with_scratch};
use super::cache::L2_BYTES;
use super::grid::{Grid, LEAST_BLOCK_ROWS};
use super::isa::{DotsKernel, Isa};
use super::team;
use super::vector::{MOST_LANES, ROWS, Word};
use crate::model::graph::{Shape, Window};
use crate::plan::{Conv, Levels, RoundedConv, Step, Value};

const MOST_BLOCK_ROWS: usize = 32 * ROWS;
/// Values in one task of a pass over a map.
const TASK_VALUES: usize = 1 << 14;

/// Writes a map's levels.
pub(super) fn round(isa: Isa, levels: Levels, map: &[f32], output: &mut [f32]) {
    convert(isa, map, bytemuck::cast_slice_mut(output), levels.rounding());
}

fn convert<S: Copy + Sync, T: Send>(isa: Isa, source: &[S], target: &mut [T], each: impl Fn(S) -> T + Copy + Sync) {
    team::for_each(source.chunks(TASK_VALUES).zip(target.chunks_mut(TASK_VALUES)), |(source, target)| {
        convert_alone(isa, source, target, each);
    });
}

#[inline(always)]
fn convert_alone<S: Copy, T>(isa: Isa, source: &[S], target: &mut [T], each: impl Fn(S) -> T) {
    isa.vectorise(
        #[inline(always)]
        move || {
            for (target, &value) in target.iter_mut().zip(source) {
                *target = each(value);
            }
        },
    );
}

pub(super) struct IntegerConv {
    isa: Isa,
    windows: Vec<Windows>,
    /// As [`Strip::panel`], one after another.
    panels: AlignedBuffer,
    panel_len: usize,
    residual: Option<Value>,
    epilogue: Epilogue,
    output: Value,
}

/// Where one filter reads.
struct Windows {
    offsets: Vec<[u32; ROWS]>,
    taps: usize,
    padding: Vec<f32>,
    /// The words in its map.
    map_len: usize,
}

impl Windows {
    fn new(word: Word, from: Shape, window: Window, to: Shape) -> Self {
        let (taps, words) = (window.taps(), from.channels / word.depth());
        let offset = |pixel: usize, tap: usize| {
            let y = (pixel / to.width * window.stride + tap / window.width * window.dilation)
                .wrapping_sub(window.padding.top());
            let x = (pixel % to.width * window.stride + tap % window.width * window.dilation)
                .wrapping_sub(window.padding.left());
            if y < from.height && x < from.width { ((y * from.width + x) * words) as u32 } else { PADDING }
        };
        let of_tile = |index: usize| {
            std::array::from_fn(|row| offset((index / taps * ROWS + row).min(to.pixels() - 1), index % taps))
        };
        let zero = f32::from_ne_bytes([if word == Word::SignedBytes { 0x80 } else { 0 }; 4]);
        let offsets = (0..to.pixels().div_ceil(ROWS) * taps).map(of_tile).collect();
        Self { offsets, taps, padding: vec![zero; words], map_len: from.pixels() * words }
    }
}

impl IntegerConv {
    pub fn new(isa: Isa, conv: &Conv, step: &Step) -> Self {
        let (word, columns, to) = (isa.word(), isa.tile().columns(), step.output.shape);
        let rounded = RoundedConv::new(conv, &step.inputs);
        let panel_len = (HEAD_ROWS + rounded.weights.len() / to.channels / word.depth()) * columns;
        let mut panels = AlignedBuffer::zeroed(to.channels.div_ceil(columns) * panel_len);
        for (channel, row) in rounded.rows().enumerate() {
            // This makes up for lowering the map's bytes.
            let lowered = if word == Word::SignedBytes { 128 } else { 0 };
            let start = lowered * row.iter().map(|&weight| i32::from(weight)).sum::<i32>();
            let head: [_; HEAD_ROWS] = [bytemuck::cast(start), rounded.scales[channel], rounded.shifts[channel]];
            let words = row.chunks(word.depth()).map(|weights| match *weights {
                [a, b] => bytemuck::cast([a, b].map(i16::from)),
                _ => bytemuck::pod_read_unaligned(bytemuck::cast_slice(weights)),
            });
            let column = panels[channel / columns * panel_len + channel % columns..].iter_mut().step_by(columns);
            column.zip(head.into_iter().chain(words)).for_each(|(packed, word)| *packed = word);
        }
        let windows =
            step.inputs.iter().zip(&conv.filters).map(|(from, it)| Windows::new(word, from.shape, it.window, to));
        let (residual, epilogue) =
            (conv.extra_inputs().residual(&step.inputs), Epilogue::new(conv.activation.as_ref()));
        Self { isa, windows: windows.collect(), panels, panel_len, residual, epilogue, output: step.output }
    }

    pub fn run(&self, inputs: &[&[f32]], output: &mut [f32]) {
        let (word, residual) = (self.isa.word(), inputs[inputs.len() - 1]);
        if word == Word::Bytes {
            return self.multiply(inputs, residual, output);
        }
        with_scratch(self.windows.iter().map(|windows| windows.map_len).sum(), |mut scratch| {
            let mut maps = Vec::new();
            for (windows, input) in self.windows.iter().zip(inputs) {
                let (bytes, map) =
                    (bytemuck::cast_slice(input), scratch.split_off_mut(..windows.map_len).unwrap_or_default());
                match word {
                    Word::Shorts => convert(self.isa, bytes, bytemuck::cast_slice_mut(map), <u16 as From<u8>>::from),
                    _ => convert(self.isa, bytes, bytemuck::cast_slice_mut(map), |byte: u8| byte ^ 0x80),
                }
                maps.push(&*map);
            }
            self.multiply(&maps, residual, output);
        });
    }

    /// `residual` is ignored if the layer has none.
    fn multiply(&self, maps: &[&[f32]], residual: &[f32], output: &mut [f32]) {
        assert!(self.windows.iter().zip(maps).all(|(windows, map)| map.len() == windows.map_len));
        assert!(self.residual.is_none_or(|value| residual.len() == super::words_of(value)));
        assert_eq!(output.len(), super::words_of(self.output));
        assert!(self.output.levels.is_none() || self.output.shape.channels.is_multiple_of(MOST_LANES));
        let (pixels, panels) = (self.output.shape.pixels(), self.panels.len() / self.panel_len);
        // A block's pixels stay in a quarter of L2.
        let pixel_bytes: usize = self.windows.iter().map(|windows| size_of_val(&windows.padding[..])).sum();
        let most_rows = (*L2_BYTES / 4 / pixel_bytes).clamp(LEAST_BLOCK_ROWS, MOST_BLOCK_ROWS);
        let output = SharedOutput::new(output);
        Grid::new(pixels, most_rows, panels, self.output.shape.channels > pixels).for_each(|rows, drawn| {
            let sources: Vec<_> = (self.windows.iter().zip(maps))
                .map(|(Windows { offsets, taps, padding, .. }, map)| Source {
                    map,
                    padding,
                    offsets: &offsets[rows.start / ROWS * taps..],
                    taps: *taps,
                })
                .collect();
            let band = drawn.band.clone();
            for panel in drawn {
                let next = if panel + 1 < band.end { panel + 1 } else { band.start };
                // SAFETY: the lengths were asserted above, and no other thread has this panel of these rows.
                unsafe { self.write(&sources, rows.clone(), [panel, next], residual, &output) };
            }
        });
    }

    /// # Safety
    /// `output` and any residual must be whole maps, and no other thread may use this panel of these rows.
    unsafe fn write(
        &self,
        sources: &[Source],
        rows: Range<usize>,
        [panel, next]: [usize; 2],
        residual: &[f32],
        output: &SharedOutput,
    ) {
        let (pitch, width) = (self.output.shape.channels, self.isa.tile().columns());
        let channels = panel * width..pitch.min((panel + 1) * width);
        let corner = |map: *const f32, value: Value| {
            let offset = (rows.start * pitch + channels.start) * value.number_bytes(size_of::<f32>());
            Corner { address: map.cast::<u8>().cast_mut().wrapping_add(offset), pitch, levels: value.levels }
        };
        let (pixels, columns, output) = (rows.len(), channels.len(), corner(output.at(0), self.output));
        let strip = Strip {
            sources,
            panel: &self.panels[panel * self.panel_len..][..self.panel_len],
            residual: self.residual.map(|value| corner(residual.as_ptr(), value)),
            output,
            rows: pixels,
            columns,
            floor: self.epilogue.floor,
            upcoming: self.panels[next * self.panel_len..].as_ptr(),
        };
        // SAFETY: the caller's promise. `Windows::new` made the offsets, and an 8-bit output's channels fill any vector.
        unsafe {
            let Some(levels) = output.levels.filter(|_| !self.epilogue.is_only_a_floor()) else {
                strip.run(self.isa);
                return self
                    .epilogue
                    .finish_block(self.isa, Block { corner: output.address.cast(), pitch, pixels, channels });
            };
            // The activation comes between the sums and their rounding.
            with_scratch(2 * pixels * columns, |scratch| {
                let (values, bytes) = scratch.split_at_mut(pixels * columns);
                let (corner, bytes) = (values.as_mut_ptr(), bytemuck::cast_slice_mut(bytes));
                Strip { output: Corner { address: corner.cast(), pitch: columns, levels: None }, ..strip }
                    .run(self.isa);
                self.epilogue.finish_block(self.isa, Block { corner, pitch: columns, pixels, channels });
                convert_alone(self.isa, values, bytes, levels.rounding());
                for (row, bytes) in bytes.chunks_exact(columns).take(pixels).enumerate() {
                    output.address.add(row * pitch).copy_from_nonoverlapping(bytes.as_ptr(), columns);
                }
            });
        }
    }
}
