//! Weights and launches for `kernels/hopper/`.

pub(super) mod tensor_map;

use bytemuck::Zeroable;

use super::interface::gemm::SLAB;
use super::interface::hopper::{DEPTH, LONE_RING_BYTES, PAIRED_RING_BYTES, RING_ALIGNMENT};
use super::interface::{CHUNK, ConvArgs, ConvSource, HopperConvArgs, Lora};
use super::products::packing::packed_row;
use super::products::tiles::{self, Tile};
use crate::backend::cuda::context::{Arguments, CodePath, Context, Launch};
use crate::backend::cuda::fault::Result;
use crate::model::graph::Adapter;

/// The longest stride that TMA takes.
const MAX_STRIDE: i32 = 8;

pub(super) fn suits(context: &Context, sources: &[ConvSource]) -> bool {
    let fills_stages = |source: &ConvSource| source.channels % DEPTH as i32 == 0 && source.stride_y <= MAX_STRIDE;
    let is_dilated = |source: &ConvSource| source.dilation.value > 1;
    context.code_path == CodePath::Hopper && sources.iter().all(fills_stages) && !sources.iter().any(is_dilated)
}

/// Where TMA's swizzle would put a value of a matrix whose rows are `row_len` long.
fn swizzled(index: usize, row_len: usize) -> usize {
    index ^ (index / DEPTH % (row_len / CHUNK) * CHUNK)
}

/// Where a product finds its A.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Operand {
    Shared,
    /// A thread then holds eight neighbouring channels, so K is permuted as output channels are.
    Registers,
}

/// Turns `[slab][columns][SLAB]` into swizzled `[stage][columns][DEPTH]`.
pub(super) fn into_stages(slabs: &[f32], columns: usize, operand: Operand) -> Vec<f32> {
    let mut stages = vec![0.0; slabs.len()];
    for (stage, slabs) in stages.chunks_mut(columns * DEPTH).zip(slabs.chunks(columns * DEPTH)) {
        for (half, slab) in slabs.chunks(columns * SLAB).enumerate() {
            for (index, pair) in slab.as_chunks::<2>().0.iter().enumerate() {
                let (row, k) = (2 * index / SLAB, half * SLAB + 2 * index % SLAB);
                let k = if operand == Operand::Registers { packed_row(k) } else { k };
                stage[swizzled(row * DEPTH + k, DEPTH)..][..2].copy_from_slice(pair);
            }
        }
    }
    stages
}

/// A tile that ends past the last channel copies whatever follows.
pub(super) fn with_spare_rows(mut stages: Vec<f32>) -> Vec<f32> {
    stages.resize(stages.len() + tiles::widest(true) * DEPTH, 0.0);
    stages
}

/// The down projections as `[stage][adapter][rank][DEPTH]`, and the up projections side by side; both swizzled.
pub(super) fn upload_lora(context: &mut Context, adapters: &[Adapter; 2], rank: usize) -> Result<Lora> {
    let (inputs, outputs, width) = (adapters[0].down.shape[1], adapters[0].up.shape[0], 2 * rank);
    let (mut down, mut up) = (vec![0.0; inputs * width], vec![0.0; (outputs + tiles::widest(true)) * width]);
    for (first, adapter) in [0, rank].into_iter().zip(adapters) {
        for (place, weight) in adapter.down.values().into_iter().enumerate() {
            let (row, k) = (first + place / inputs, place % inputs);
            down[swizzled((k / DEPTH * width + row) * DEPTH + k % DEPTH, DEPTH)] = weight;
        }
        for (place, weight) in adapter.padded_up(rank).into_iter().enumerate() {
            up[swizzled(packed_row(place / rank) * width + first + place % rank, width)] = weight;
        }
    }
    Lora::new(context, adapters, &down, &up)
}

pub(super) fn launch(tile: Tile, tiles: usize, multiprocessors: usize, arguments: impl Arguments) -> Launch {
    let (blocks, ring) =
        if tile.is_alone { (multiprocessors, LONE_RING_BYTES) } else { (2 * multiprocessors, PAIRED_RING_BYTES) };
    Launch::new(tile.kernel, [tiles.min(blocks), 1, 1], tile.threads, arguments)
        .with_shared_bytes(ring + RING_ALIGNMENT)
}

pub(super) fn conv(tile: Tile, conv: ConvArgs, batch: usize, multiprocessors: usize) -> Result<Launch> {
    let (product, main) = (conv.product(), tensor_map::windows(&conv.main, batch, tile.rows)?);
    let mut arguments = HopperConvArgs { main, conv, ..Zeroable::zeroed() };
    if conv.shortcut.slabs > 0 {
        arguments.shortcut = tensor_map::windows(&conv.shortcut, batch, tile.rows)?;
    }
    if conv.residual != 0 {
        arguments.residual =
            tensor_map::matrix(conv.residual, [product.columns, product.rows], [tile.columns, tile.rows])?;
    }
    Ok(launch(tile, tile.count(product), multiprocessors, arguments))
}
