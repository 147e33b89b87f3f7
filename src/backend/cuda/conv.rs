//! Packs weights for `kernels/conv.cu`, and chooses its tile.

use bytemuck::{Pod, Zeroable};

use super::context::{Address, Context, Launch};
use crate::error::Result;
use crate::model::graph::{Filter, Shape, Window};
use crate::plan::{Conv, Value};

const THREADS: usize = 128;
/// Columns of K in one stage of the pipeline, and output channels that are permuted together.
const SLAB: usize = 32;
const CHANNEL_GROUP: usize = 32;
const CHUNK: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Tile {
    kernel: &'static str,
    rows: usize,
    columns: usize,
}

/// Largest first.
pub(crate) const TILES: [Tile; 4] = [
    Tile { kernel: "conv_128x128", rows: 128, columns: 128 },
    Tile { kernel: "conv_128x64", rows: 128, columns: 64 },
    Tile { kernel: "conv_64x64", rows: 64, columns: 64 },
    Tile { kernel: "conv_32x64", rows: 32, columns: 64 },
];

impl Tile {
    /// Large tiles reuse what they load best, so take the largest that pads no more than the smallest and still gives
    /// every multiprocessor a block.
    fn choose(rows: usize, columns: usize, multiprocessors: usize) -> Self {
        let smallest = TILES[TILES.len() - 1];
        let suits = |tile: &Self| {
            columns.next_multiple_of(tile.columns) == columns.next_multiple_of(smallest.columns)
                && rows.div_ceil(tile.rows) * columns.div_ceil(tile.columns) >= multiprocessors
        };
        TILES.into_iter().find(suits).unwrap_or(smallest)
    }
}

/// How a convolution's input is stored: in cells of whole 16-byte chunks.
///
/// A cell is normally a pixel. The image has only three channels, so under an even stride two pixels share a cell,
/// which nearly halves the stem's K.
#[derive(Clone, Copy)]
pub(crate) struct Cells {
    pub pixels: usize,
    pub channels_per_pixel: usize,
    /// Cells in a row.
    pub width: usize,
}

impl Cells {
    pub fn new(input: Shape, window: Window) -> Self {
        let pixels = if 2 * input.channels <= CHUNK && window.stride.is_multiple_of(2) { 2 } else { 1 };
        let channels_per_pixel = input.channels.next_multiple_of(CHUNK / pixels);
        Self { pixels, channels_per_pixel, width: input.width.div_ceil(pixels) }
    }

    pub fn channels(self) -> usize {
        self.pixels * self.channels_per_pixel
    }
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Source {
    map: Address,
    height: u32,
    width: u32,
    channels: u32,
    kernel_height: u32,
    kernel_width: u32,
    stride_y: u32,
    stride_x: u32,
    padding_y: u32,
    padding_x: u32,
    slabs: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Divisor {
    value: u32,
    multiplier: u32,
    shift: u32,
}

impl Divisor {
    fn new(value: usize) -> Self {
        let (value, shift) = (value as u64, value.next_power_of_two().ilog2());
        Self { value: value as u32, multiplier: ((((1 << shift) - value) << 32) / value + 1) as u32, shift }
    }
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Arguments {
    sources: [Source; 2],
    weights: Address,
    padded_columns: u32,
    slabs: u32,
    bias: Address,
    residual: Address,
    output: Address,
    rows: u32,
    channels: u32,
    output_height: Divisor,
    output_width: Divisor,
    relu: u32,
    tiles_across: u32,
}

pub(crate) struct PackedConv {
    arguments: Arguments,
    filters: usize,
    output: Shape,
    multiprocessors: usize,
}

impl PackedConv {
    pub fn new(context: &mut Context, conv: &Conv, inputs: &[Value], output: Shape) -> Result<Self> {
        let padded_columns = output.channels.next_multiple_of(TILES[TILES.len() - 1].columns);
        let (mut sources, mut weights) = ([Source::zeroed(); 2], Vec::new());
        for ((source, filter), input) in sources.iter_mut().zip(&conv.filters).zip(inputs) {
            *source = pack(filter, input.shape, padded_columns, &mut weights);
        }
        let arguments = Arguments {
            sources,
            weights: context.upload_as_fp16(&weights)?,
            padded_columns: padded_columns as u32,
            slabs: sources[0].slabs + sources[1].slabs,
            bias: context.upload(&conv.bias)?,
            channels: output.channels as u32,
            output_height: Divisor::new(output.height),
            output_width: Divisor::new(output.width),
            relu: conv.relu.into(),
            ..Arguments::zeroed()
        };
        Ok(Self { arguments, filters: conv.filters.len(), output, multiprocessors: context.gpu.multiprocessors })
    }

    pub fn launch(&self, batch: usize, inputs: &[Address], output: Address) -> Launch {
        let tile = Tile::choose(batch * self.output.pixels(), self.output.channels, self.multiprocessors);
        self.launch_tile(tile, batch, inputs, output)
    }

    /// Whether the packed weights are wide enough for this tile's last block.
    pub fn fits(&self, tile: Tile) -> bool {
        (self.arguments.padded_columns as usize).is_multiple_of(tile.columns)
    }

    pub fn launch_tile(&self, tile: Tile, batch: usize, inputs: &[Address], output: Address) -> Launch {
        assert!(self.fits(tile));
        let (rows, tiles_across) = (batch * self.output.pixels(), self.output.channels.div_ceil(tile.columns));
        let residual = inputs.get(self.filters).copied().unwrap_or(0);
        let mut arguments =
            Arguments { residual, output, rows: rows as u32, tiles_across: tiles_across as u32, ..self.arguments };
        arguments.sources.iter_mut().zip(&inputs[..self.filters]).for_each(|(source, &map)| source.map = map);
        Launch::new(tile.kernel, [rows.div_ceil(tile.rows) * tiles_across, 1, 1], THREADS, arguments)
    }
}

/// The packed row of an output channel. `mma` leaves a thread two neighbouring columns of each eight, so channel
/// 8 * thread + 2 * fragment + i goes to column 8 * fragment + 2 * thread + i.
fn packed_row(channel: usize) -> usize {
    let (thread, fragment) = (channel % CHANNEL_GROUP / CHUNK, channel % CHUNK / 2);
    channel / CHANNEL_GROUP * CHANNEL_GROUP + CHUNK * fragment + 2 * thread + channel % 2
}

/// Appends a filter's slabs to `packed`, as `[slab][padded_columns][SLAB]`, and describes its window in cells.
fn pack(filter: &Filter, input: Shape, padded_columns: usize, packed: &mut Vec<f32>) -> Source {
    let (window, cells) = (filter.window, Cells::new(input, filter.window));
    let padding_x = window.padding.div_ceil(cells.pixels);
    // The window may start one pixel into its first cell.
    let lead = padding_x * cells.pixels - window.padding;
    let kernel_width = (lead + window.width).div_ceil(cells.pixels);
    let slabs = (window.height * kernel_width * cells.channels()).div_ceil(SLAB);

    let place_of = |index: usize| {
        let (kx, ky) = (index % window.width, index / window.width % window.height);
        let pixel = ky * kernel_width * cells.pixels + lead + kx;
        let k = pixel * cells.channels_per_pixel + index / (window.width * window.height);
        k / SLAB * padded_columns * SLAB + k % SLAB
    };
    let places: Vec<_> = (0..input.channels * window.height * window.width).map(place_of).collect();
    let start = packed.len();
    packed.resize(start + slabs * padded_columns * SLAB, 0.0);
    for (channel, weights) in filter.weight.values().chunks(places.len()).enumerate() {
        let row = &mut packed[start + packed_row(channel) * SLAB..];
        places.iter().zip(weights).for_each(|(&place, &weight)| row[place] = weight);
    }
    Source {
        map: 0,
        height: input.height as u32,
        width: cells.width as u32,
        channels: cells.channels() as u32,
        kernel_height: window.height as u32,
        kernel_width: kernel_width as u32,
        stride_y: window.stride as u32,
        stride_x: (window.stride / cells.pixels) as u32,
        padding_y: window.padding as u32,
        padding_x: padding_x as u32,
        slabs: slabs as u32,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tiles_shrink_until_every_multiprocessor_has_work() {
        assert_eq!(Tile::choose(64 * 192, 512, 40).kernel, "conv_128x128");
        assert_eq!(Tile::choose(64 * 3072, 64, 40).kernel, "conv_128x64");
        assert_eq!(Tile::choose(192, 1024, 40).kernel, "conv_64x64");
        assert_eq!(Tile::choose(192, 512, 132).kernel, "conv_32x64");
    }
}
