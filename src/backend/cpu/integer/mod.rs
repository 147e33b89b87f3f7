//! Convolution in 8 bits.
//!
//! A thread copies the whole windows of a block of output pixels into its scratch, and then draws panels of weights. The
//! sums of a panel become values, and then levels, while they are in L1.

mod dots;

use std::ops::Range;

pub(crate) use self::dots::Dots;
use self::dots::{ROWS, Tile, TileUser, Word};
use super::activation::{Block, Epilogue};
use super::buffer::{AlignedBuffer, LINE, SharedOutput, with_scratch};
use super::isa::{Isa, at_least};
use super::operator::Run;
use super::team;
use crate::model::graph::{Activation, Shape, Window};
use crate::plan::{Conv, Levels, RoundedConv, Step, Value};

const MOST_BLOCK_ROWS: usize = 16 * ROWS;
/// With fewer, the weights are read too often.
const LEAST_BLOCK_ROWS: usize = 4 * ROWS;
/// A block of windows this large stays in L2 beside a panel.
const BLOCK_WORDS: usize = 48 << 10;
/// Every 8-bit map's channels are a multiple of this.
const RUN: usize = 16;

pub(super) fn conv(isa: Isa, conv: &Conv, step: &Step) -> Box<Run> {
    struct Packer<'a>(Isa, &'a Conv, &'a Step);

    impl TileUser for Packer<'_> {
        type Output = Box<Run>;

        fn take<const COLUMNS: usize>(self, word: Word, tile: Tile<COLUMNS>) -> Box<Run> {
            let packed = Packed::new(self.0, self.1, self.2, word, tile);
            Box::new(move |inputs, output, _| packed.run(inputs, output))
        }
    }
    // SAFETY: an `Isa` has only instructions that the processor has.
    unsafe { isa.dots().lend(Packer(isa, conv, step)) }
}

/// Writes a map's levels.
pub(super) fn round(isa: Isa, levels: Levels, map: &[f32], output: &mut [f32]) {
    const TASK: usize = 1 << 14;
    team::for_each(map.chunks(TASK).zip(bytemuck::cast_slice_mut::<_, u8>(output).chunks_mut(TASK)), |(map, bytes)| {
        isa.vectorise(
            #[inline(always)]
            || {
                let round = levels.rounding();
                for (byte, &value) in bytes.iter_mut().zip(map) {
                    *byte = round(value);
                }
            },
        );
    });
}

struct Packed<const COLUMNS: usize> {
    isa: Isa,
    word: Word,
    tile: Tile<COLUMNS>,
    /// Each filter's input and window.
    sources: Vec<(Shape, Window)>,
    /// The words in a row of A.
    depth: usize,
    /// `[panel][word][COLUMNS]`
    weights: AlignedBuffer,
    panels: Vec<Panel<COLUMNS>>,
    residual: Option<Value>,
    epilogue: Epilogue,
    output: Value,
}

#[derive(Clone)]
struct Panel<const COLUMNS: usize> {
    /// What makes up for lowering the map's bytes.
    start: [i32; COLUMNS],
    scales: [f32; COLUMNS],
    shifts: [f32; COLUMNS],
}

impl<const COLUMNS: usize> Packed<COLUMNS> {
    fn new(isa: Isa, conv: &Conv, step: &Step, word: Word, tile: Tile<COLUMNS>) -> Self {
        let (rounded, channels) = (RoundedConv::new(conv, &step.inputs), step.output.shape.channels);
        let depth = rounded.weights.len() / channels / word.depth();
        let empty = Panel { start: [0; COLUMNS], scales: [0.0; COLUMNS], shifts: [0.0; COLUMNS] };
        let mut panels = vec![empty; channels.div_ceil(COLUMNS)];
        let mut weights = AlignedBuffer::zeroed(panels.len() * depth * COLUMNS);
        for (channel, row) in rounded.rows().enumerate() {
            let (panel, column) = (&mut panels[channel / COLUMNS], channel % COLUMNS);
            (panel.scales[column], panel.shifts[column]) = (rounded.scales[channel], rounded.shifts[channel]);
            if word == Word::SignedBytes {
                panel.start[column] = 128 * row.iter().map(|&weight| i32::from(weight)).sum::<i32>();
            }
            let words = weights[channel / COLUMNS * depth * COLUMNS + column..].iter_mut().step_by(COLUMNS);
            for (word, weights) in words.zip(row.chunks(word.depth())) {
                *word = match *weights {
                    [a, b] => bytemuck::cast([a, b].map(i16::from)),
                    _ => bytemuck::pod_read_unaligned(bytemuck::cast_slice(weights)),
                };
            }
        }
        // Slopes are read a whole panel at a time.
        let activation = conv.activation.clone().map(|activation| match activation {
            Activation::Leaky(slopes) => Activation::Leaky(slopes.iter().copied().chain([0.0; COLUMNS]).collect()),
            other => other,
        });
        Self {
            sources: step.inputs.iter().zip(&conv.filters).map(|(input, it)| (input.shape, it.window)).collect(),
            residual: conv.extra_inputs().residual(&step.inputs),
            epilogue: Epilogue::new(activation.as_ref()),
            output: step.output,
            isa,
            word,
            tile,
            depth,
            weights,
            panels,
        }
    }

    fn run(&self, inputs: &[&[f32]], output: &mut [f32]) {
        assert_eq!(output.len(), super::words_of(self.output));
        // An odd number of lines keeps the rows in different cache sets.
        let (pixels, pitch) = (self.output.shape.pixels(), self.depth.next_multiple_of(LINE) | LINE);
        let most_rows = (BLOCK_WORDS / pitch / ROWS * ROWS).clamp(LEAST_BLOCK_ROWS, MOST_BLOCK_ROWS);
        let blocks = pixels.div_ceil(most_rows).max(team::size().min(pixels / (2 * LEAST_BLOCK_ROWS)));
        let block_rows = pixels.div_ceil(blocks).next_multiple_of(ROWS);
        let (output, weights) = (SharedOutput::new(output), bytemuck::cast_slice(&self.weights).as_chunks().0);
        team::for_each_block(pixels.div_ceil(block_rows), self.panels.len(), |block, panels| {
            let rows = block * block_rows..pixels.min((block + 1) * block_rows);
            with_scratch(block_rows * (pitch + COLUMNS), |scratch| {
                let (windows, sums) = scratch.split_at_mut(block_rows * pitch);
                let windows: &mut [u32] = bytemuck::cast_slice_mut(windows);
                self.isa.vectorise(
                    #[inline(always)]
                    || self.gather(inputs, rows.clone(), windows, pitch),
                );
                for panel in panels {
                    let tiles = bytemuck::cast_slice_mut(sums).as_chunks_mut().0.as_chunks_mut().0;
                    let weights = &weights[panel * self.depth..][..self.depth];
                    // Rows past the block's end hold whatever was left there, and their sums are dropped.
                    for (sums, a) in tiles.iter_mut().zip(windows.chunks(ROWS * pitch)).take(rows.len().div_ceil(ROWS))
                    {
                        // SAFETY: it is the tile of instructions that the processor has.
                        unsafe { (self.tile)(a, weights, &self.panels[panel].start, sums) };
                    }
                    let (sums, residual) = (&mut sums.as_chunks_mut().0[..rows.len()], inputs[inputs.len() - 1]);
                    self.isa.vectorise(
                        #[inline(always)]
                        // SAFETY: the length was asserted above, and no other thread has this panel of these rows.
                        || unsafe { self.finish(panel, rows.start, sums, residual, &output) },
                    );
                }
            });
        });
    }

    #[inline(always)]
    fn gather(&self, inputs: &[&[f32]], pixels: Range<usize>, windows: &mut [u32], pitch: usize) {
        let (width, lowered) = (self.output.shape.width, if self.word == Word::SignedBytes { 0x80 } else { 0 });
        for (pixel, mut row) in pixels.zip(windows.chunks_mut(pitch)) {
            for (&(from, window), input) in self.sources.iter().zip(inputs) {
                let (map, words) = (bytemuck::cast_slice::<_, u8>(input), from.channels / self.word.depth());
                let top = (pixel / width * window.stride).wrapping_sub(window.padding.top());
                let left = (pixel % width * window.stride).wrapping_sub(window.padding.left());
                for ky in 0..window.height {
                    for kx in 0..window.width {
                        let (y, x) = (top.wrapping_add(ky * window.dilation), left.wrapping_add(kx * window.dilation));
                        let target = row.split_off_mut(..words).unwrap_or_default();
                        if y >= from.height || x >= from.width {
                            target.fill(u32::from_ne_bytes([lowered; 4]));
                            continue;
                        }
                        let runs = map[(y * from.width + x) * from.channels..][..from.channels].as_chunks::<RUN>().0;
                        if self.word == Word::Shorts {
                            convert(runs, bytemuck::cast_slice_mut(target), u16::from);
                        } else {
                            convert(runs, bytemuck::cast_slice_mut(target), |byte| byte ^ lowered);
                        }
                    }
                }
            }
        }
    }

    /// Turns a panel's sums, whose bits `rows` hold, into output. The GPU does the same operations in the same order.
    ///
    /// # Safety
    /// `output` must be the whole map, and no other thread may use this panel of these rows.
    #[inline(always)]
    unsafe fn finish(
        &self,
        panel: usize,
        first_row: usize,
        rows: &mut [[f32; COLUMNS]],
        residual: &[f32],
        output: &SharedOutput,
    ) {
        let (Panel { scales, shifts, .. }, channels) = (&self.panels[panel], self.output.shape.channels);
        let (first, floor) = (panel * COLUMNS, self.epilogue.floor);
        let (columns, place) = (COLUMNS.min(channels - first), |row: usize| (first_row + row) * channels + first);
        for (index, row) in rows.iter_mut().enumerate() {
            let mut values: [f32; COLUMNS] =
                std::array::from_fn(|c| (row[c].to_bits() as i32 as f32).mul_add(scales[c], shifts[c]));
            match self.residual.map(|residual| residual.levels) {
                None => {}
                Some(None) => {
                    let added: [f32; COLUMNS] = padded(&residual[place(index)..]);
                    values = std::array::from_fn(|c| values[c] + added[c]);
                }
                Some(Some(Levels { step, zero })) => {
                    let added: [u8; COLUMNS] = padded(&bytemuck::cast_slice(residual)[place(index)..]);
                    values = std::array::from_fn(|c| (f32::from(added[c]) - f32::from(zero)).mul_add(step, values[c]));
                }
            }
            *row = std::array::from_fn(|c| at_least(values[c], floor));
        }
        let (corner, pixels) = (rows.as_mut_ptr().cast(), rows.len());
        // SAFETY: the block is `rows`. The stores are of this panel of these rows.
        unsafe {
            let block = Block { corner, pitch: COLUMNS, pixels, channels: first..first + COLUMNS };
            self.epilogue.finish_block(self.isa, block);
            if let Some(round) = self.output.levels.map(Levels::rounding) {
                for (index, row) in rows.iter().enumerate() {
                    let levels: [u8; COLUMNS] = std::array::from_fn(|c| round(row[c]));
                    store(&levels, columns, output.at(0).cast::<u8>().add(place(index)));
                }
            } else {
                rows.iter().enumerate().for_each(|(index, row)| store(row, columns, output.at(place(index))));
            }
        }
    }
}

#[inline(always)]
fn convert<T>(runs: &[[u8; RUN]], target: &mut [T], each: impl Fn(u8) -> T) {
    for (target, run) in target.as_chunks_mut::<RUN>().0.iter_mut().zip(runs) {
        *target = std::array::from_fn(|i| each(run[i]));
    }
}

/// The first values, with zeros if there are too few.
#[inline(always)]
fn padded<T: Copy + Default, const N: usize>(values: &[T]) -> [T; N] {
    values.first_chunk().copied().unwrap_or_else(|| std::array::from_fn(|i| values.get(i).copied().unwrap_or_default()))
}

/// Writes the first `count`. A whole row has a known size, and so needs no call.
///
/// # Safety
/// `target` must be valid for that many.
#[inline(always)]
unsafe fn store<T: Copy, const N: usize>(row: &[T; N], count: usize, target: *mut T) {
    // Inlined, the two copies would merge into one call.
    #[inline(never)]
    unsafe fn store_part<T>(part: &[T], target: *mut T) {
        // SAFETY: the caller's promise.
        unsafe { target.copy_from(part.as_ptr(), part.len()) }
    }
    // SAFETY: the caller's promise.
    unsafe { if count == N { target.cast::<[T; N]>().write(*row) } else { store_part(&row[..count], target) } }
}
