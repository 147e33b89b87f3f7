//! Packs weights for `kernels/conv.cu`, and chooses its tile.

use bytemuck::{Pod, Zeroable};

use super::context::{Address, Context, Launch};
use crate::error::Result;
use crate::model::graph::{Activation, Adapter, Filter, MAX_RANK, Shape, Window};
use crate::plan::{Conv, ExtraInputs, Value};

const THREADS: usize = 128;
/// Columns of K in one stage of the pipeline, and output channels that are permuted together.
const SLAB: usize = 32;
const CHANNEL_GROUP: usize = 32;
const CHUNK: usize = 8;

/// Weights are padded to the widest tile.
const WIDEST: usize = 128;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Tile {
    kernel: &'static str,
    rows: usize,
    columns: usize,
}

const fn tile(kernel: &'static str, rows: usize, columns: usize) -> Tile {
    Tile { kernel, rows, columns }
}

/// Each list has its largest first.
const PLAIN_TILES: &[Tile] = &[
    tile("conv_128x128", 128, 128),
    tile("conv_128x64", 128, 64),
    tile("conv_64x64", 64, 64),
    tile("conv_32x64", 32, 64),
];
const RANK_8_TILES: &[Tile] = &[tile("lora8_64x128", 64, 128), tile("lora8_32x128", 32, 128)];
const RANK_16_TILES: &[Tile] = &[tile("lora16_64x128", 64, 128)];

impl Tile {
    /// Large tiles reuse what they load best, so take the largest that pads no more than the smallest and still gives
    /// every multiprocessor a block.
    fn choose(tiles: &[Self], rows: usize, columns: usize, multiprocessors: usize) -> Self {
        let smallest = tiles[tiles.len() - 1];
        let suits = |tile: &Self| {
            columns.next_multiple_of(tile.columns) == columns.next_multiple_of(smallest.columns)
                && rows.div_ceil(tile.rows) * columns.div_ceil(tile.columns) >= multiprocessors
        };
        tiles.iter().copied().find(suits).unwrap_or(smallest)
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
struct Lora {
    down: Address,
    up: Address,
    routes: Address,
    scales: [f32; 2],
}

impl Lora {
    /// The two down projections as `[slab][adapter][MAX_RANK][SLAB]`, and the up projections side by side as one slab.
    fn upload(context: &mut Context, adapters: &[Adapter; 2], rank: usize, padded_columns: usize) -> Result<Self> {
        let inputs = adapters[0].down.shape[1];
        let (mut down, mut up) =
            (vec![0.0; inputs.next_multiple_of(SLAB) * 2 * MAX_RANK], vec![0.0; padded_columns * SLAB]);
        for (index, adapter) in adapters.iter().enumerate() {
            for (place, weight) in adapter.down.values().into_iter().enumerate() {
                let (row, k) = (index * MAX_RANK + place / inputs, place % inputs);
                down[(k / SLAB * 2 * MAX_RANK + row) * SLAB + k % SLAB] = weight;
            }
            for (channel, weights) in adapter.padded_up(rank).chunks(rank).enumerate() {
                up[packed_row(channel) * SLAB + index * rank..][..rank].copy_from_slice(weights);
            }
        }
        let scales = adapters.each_ref().map(|adapter| adapter.scale);
        Ok(Self { down: context.upload_as_fp16(&down)?, up: context.upload_as_fp16(&up)?, routes: 0, scales })
    }
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Arguments {
    sources: [Source; 2],
    weights: Address,
    padded_columns: u32,
    slabs: u32,
    lora: Lora,
    bias: Address,
    residual: Address,
    output: Address,
    rows: u32,
    channels: u32,
    output_height: Divisor,
    output_width: Divisor,
    activation: u32,
    tiles_across: u32,
}

pub(crate) struct PackedConv {
    arguments: Arguments,
    filters: usize,
    extra: ExtraInputs,
    lora_tiles: &'static [Tile],
    output: Shape,
    multiprocessors: usize,
}

impl PackedConv {
    pub fn new(context: &mut Context, conv: &Conv, inputs: &[Value], output: Shape) -> Result<Self> {
        let padded_columns = output.channels.next_multiple_of(WIDEST);
        let (mut sources, mut weights) = ([Source::zeroed(); 2], Vec::new());
        for ((source, filter), input) in sources.iter_mut().zip(&conv.filters).zip(inputs) {
            *source = pack(filter, input.shape, padded_columns, &mut weights);
        }
        let is_high_rank = conv.adapters.iter().flatten().any(|adapter| adapter.rank() > CHUNK);
        let (rank, lora_tiles) = if is_high_rank { (MAX_RANK, RANK_16_TILES) } else { (CHUNK, RANK_8_TILES) };
        let lora = conv.adapters.as_ref().map(|adapters| Lora::upload(context, adapters, rank, padded_columns));
        let arguments = Arguments {
            lora: lora.unwrap_or(Ok(Lora::zeroed()))?,
            sources,
            weights: context.upload_as_fp16(&weights)?,
            padded_columns: padded_columns as u32,
            slabs: sources[0].slabs + sources[1].slabs,
            bias: context.upload(&conv.bias)?,
            channels: output.channels as u32,
            output_height: Divisor::new(output.height),
            output_width: Divisor::new(output.width),
            activation: match conv.activation {
                None => 0,
                Some(Activation::Relu) => 1,
                Some(Activation::Gelu) => 2,
            },
            ..Arguments::zeroed()
        };
        Ok(Self {
            arguments,
            filters: conv.filters.len(),
            extra: conv.extra_inputs(),
            lora_tiles,
            output,
            multiprocessors: context.gpu.multiprocessors,
        })
    }

    pub fn launch(&self, batch: usize, inputs: &[Address], output: Address) -> Launch {
        let tile =
            Tile::choose(self.tiles(inputs), batch * self.output.pixels(), self.output.channels, self.multiprocessors);
        self.launch_tile(tile, batch, inputs, output)
    }

    /// The kernels that can run it on these inputs.
    pub fn tiles(&self, inputs: &[Address]) -> &'static [Tile] {
        if self.extra.routes(inputs).is_some() { self.lora_tiles } else { PLAIN_TILES }
    }

    pub fn launch_tile(&self, tile: Tile, batch: usize, inputs: &[Address], output: Address) -> Launch {
        let (rows, tiles_across) = (batch * self.output.pixels(), self.output.channels.div_ceil(tile.columns));
        let residual = self.extra.residual(inputs).unwrap_or(0);
        let mut arguments =
            Arguments { residual, output, rows: rows as u32, tiles_across: tiles_across as u32, ..self.arguments };
        arguments.lora.routes = self.extra.routes(inputs).unwrap_or(0);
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
        assert_eq!(Tile::choose(PLAIN_TILES, 64 * 192, 512, 40).kernel, "conv_128x128");
        assert_eq!(Tile::choose(PLAIN_TILES, 64 * 3072, 64, 40).kernel, "conv_128x64");
        assert_eq!(Tile::choose(PLAIN_TILES, 192, 1024, 40).kernel, "conv_64x64");
        assert_eq!(Tile::choose(PLAIN_TILES, 192, 512, 132).kernel, "conv_32x64");
    }
}
