//! Launches for `kernels/integer/`. Every GPU runs them on `mma.sync`.

use super::interface::chain::WARP_ROWS;
use super::interface::gemm::CHANNEL_GROUP;
use super::interface::integer::SLAB;
use super::interface::{
    BottleneckArgs, CHUNK, CinConvArgs, ConvArgs, IntegerBottleneckArgs, IntegerCinConvArgs, IntegerConvArgs, Levels,
};
use super::products::packing::packed_row;
use super::products::tiles::{self, Family, Tile};
use super::products::{Rectified, bottleneck, sources};
use crate::backend::cuda::context::{Address, Arguments, Context, Launch, Variants};
use crate::backend::cuda::fault::Result;
use crate::plan::{Conv, RoundedConv, Step};

/// Where A comes from, which decides the order of K.
#[derive(Clone, Copy, PartialEq)]
enum Operand {
    Shared,
    Registers,
}

/// A thread's chunk of eight channels is two registers of A, whose bytes lie 16 apart in K.
fn place_in_registers(k: usize) -> usize {
    let (thread, byte) = (k % CHANNEL_GROUP / CHUNK, k % CHUNK);
    k / CHANNEL_GROUP * CHANNEL_GROUP + byte / 4 * 16 + 4 * thread + byte % 4
}

/// Uploads a layer's lines, and returns them with each filter's slabs in turn, as `[slab][columns][SLAB]`.
fn pack(
    context: &mut Context,
    conv: &Conv,
    step: &Step,
    columns: usize,
    operand: Operand,
) -> Result<(Vec<i8>, Address)> {
    let (rounded, mut places, mut first) = (RoundedConv::new(conv, &step.inputs), Vec::new(), 0);
    for (filter, source) in conv.filters.iter().zip(sources(conv, step)) {
        let all = (first..).take(filter.weight.len() / conv.bias.len());
        let ordered = all.map(|k| if operand == Operand::Registers { place_in_registers(k) } else { k });
        places.extend(ordered.map(|k| k / SLAB * columns * SLAB + k % SLAB));
        first += source.slabs as usize * SLAB;
    }
    let mut packed = vec![0; first * columns];
    for (channel, weights) in rounded.rows().enumerate() {
        let row = &mut packed[packed_row(channel) * SLAB..];
        places.iter().zip(weights).for_each(|(&place, &weight)| row[place] = weight);
    }
    let chunks = rounded.scales.chunks(CHUNK).zip(rounded.shifts.chunks(CHUNK));
    let lines: Vec<_> = chunks.flat_map(|(scales, shifts)| [scales, shifts].concat()).collect();
    Ok((packed, context.upload(&lines)?))
}

fn upload(context: &mut Context, conv: &Conv, step: &Step, columns: usize, operand: Operand) -> Result<ConvArgs> {
    let (weights, lines) = pack(context, conv, step, columns, operand)?;
    let weights = context.upload(&weights)?;
    ConvArgs::with_uploads(context, conv, step, [weights, lines], columns)
}

/// A block of a fused kernel takes some rows and every column.
fn chain_launches(family: &Family, conv: &ConvArgs, arguments: impl Arguments) -> Result<Vec<Launch>> {
    let launch = |tile: &Tile| Launch::new(tile.kernel, [tile.count(conv.product()), 1, 1], tile.threads, arguments);
    Ok(family.tiles.iter().map(launch).collect())
}

pub(super) fn conv(context: &mut Context, conv: &Conv, step: &Step) -> Result<Variants> {
    let columns = step.output.shape.channels.next_multiple_of(tiles::widest(false));
    let (constants, extra) = (upload(context, conv, step, columns, Operand::Shared)?, conv.extra_inputs());
    let output = Levels::of(step.output);
    let residual = extra.residual(&step.inputs).map_or(output, Levels::of);
    let input_halves: usize = step.inputs[..conv.filters.len()].iter().map(|input| input.shape.len() / 2).sum();
    let (family, gpu) = (Family::integer_conv(), context.gpu.clone());
    Ok(Box::new(move |bound| {
        let conv = ConvArgs { residual: extra.residual(bound[0].inputs).unwrap_or(0), ..constants.bind(&bound[0]) };
        let launch = |tile: Tile| {
            let (grid, tiles_across) = tile.grid(conv.product(), bound[0].batch * input_halves, &gpu);
            let conv = ConvArgs { tiles_across, ..conv };
            Launch::new(tile.kernel, grid, tile.threads, IntegerConvArgs { conv, residual, output })
        };
        Ok(family.ranked(conv.product(), gpu.multiprocessors).into_iter().map(launch).collect())
    }))
}

pub(crate) fn bottleneck_tiles(first: Rectified, widening: Rectified) -> Option<Family> {
    let reads_only_bytes = widening.step.inputs.iter().all(|input| input.levels.is_some());
    let suits = reads_only_bytes && widening.channels().is_multiple_of(SLAB);
    Family::integer_bottleneck(first.channels(), bottleneck::projected(widening)?).filter(|_| suits)
}

/// A narrowing convolution must write 8 bits.
pub(crate) fn bottleneck(
    context: &mut Context,
    family: Family,
    first: Rectified,
    widening: Rectified,
    narrowing: Option<Rectified>,
) -> Result<Variants> {
    let mut pack = |layer: Rectified, operand| pack(context, layer.conv, layer.step, layer.channels(), operand);
    let ((start, lines), (wide, wide_lines)) = (pack(first, Operand::Shared)?, pack(widening, Operand::Registers)?);
    let (narrow, narrow_lines) =
        narrowing.map(|layer| pack(layer, Operand::Registers)).transpose()?.unwrap_or_default();
    let stream = bottleneck::weight_stream([start, wide, narrow], [first.channels(), widening.channels()], SLAB);
    let uploads = [context.upload(&stream)?, lines];
    let conv = ConvArgs::with_uploads(context, first.conv, first.step, uploads, first.channels())?;
    let constants = IntegerBottleneckArgs {
        chain: BottleneckArgs::new(conv, stream.len() / 2, widening, [wide_lines, narrow_lines]),
        first: Levels::of(first.step.output),
        residual: Levels::of(widening.step.inputs[1]),
        wide: Levels::of(widening.step.output),
        narrowed: Levels::of(narrowing.unwrap_or(widening).step.output),
    };
    Ok(Box::new(move |bound| {
        let chain = constants.chain.bind(bound);
        chain_launches(&family, &chain.first, IntegerBottleneckArgs { chain, ..constants })
    }))
}

pub(crate) fn cin_conv_tiles(conv: Rectified) -> Option<Family> {
    // The rows of a warp share one image's coefficients.
    let input = conv.step.inputs[0].shape;
    let fills_tiles = input.pixels().is_multiple_of(WARP_ROWS) && input.channels.is_multiple_of(SLAB);
    Family::integer_cin_conv(conv.channels()).filter(|_| fills_tiles && conv.step.output.levels.is_some())
}

pub(crate) fn cin_conv(
    context: &mut Context,
    family: Family,
    conv: Rectified,
    stores_even_pixels_only: bool,
) -> Result<Variants> {
    let mut constants = upload(context, conv.conv, conv.step, conv.channels(), Operand::Registers)?;
    constants.main.channels = conv.step.inputs[0].shape.channels as i32;
    let [module_output, output] = [conv.step.inputs[0], conv.step.output].map(Levels::of);
    Ok(Box::new(move |bound| {
        let fused = CinConvArgs::bind(constants, bound, stores_even_pixels_only);
        chain_launches(&family, &fused.conv, IntegerCinConvArgs { fused, module_output, output })
    }))
}
