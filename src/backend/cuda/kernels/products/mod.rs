//! Launches for `kernels/products/`: the arguments that every convolution takes, and a convolution by itself.

pub(crate) mod bottleneck;
mod chain;
pub(crate) mod cin_conv;
mod grouped;
pub(super) mod packing;
pub(crate) mod peak;
mod rectified;
pub(crate) mod separable;
pub(crate) mod stem;
pub(crate) mod tiles;

use bytemuck::Zeroable;

pub(crate) use self::packing::Cells;
use self::packing::pack;
pub(crate) use self::rectified::Rectified;
use self::tiles::{Family, Product, Tile};
use super::hopper::{self, Operand};
use super::interface::gemm::{CHANNEL_GROUP, SLAB};
use super::interface::{CHUNK, ConvArgs, ConvSource, Curve, Divisor, Lora, Weights};
use crate::backend::cuda::context::{Address, Bindings, Context, Launch, Variants};
use crate::backend::cuda::fault::Result;
use crate::model::graph::{Filter, MAX_RANK};
use crate::plan::{Conv, Step};

impl Divisor {
    fn new(value: usize) -> Self {
        let (value, shift) = (value as u64, value.next_power_of_two().ilog2());
        Self { value: value as i32, multiplier: ((((1 << shift) - value) << 32) / value + 1) as u32, shift }
    }
}

impl ConvArgs {
    /// The parts that do not depend on the batch.
    fn upload(context: &mut Context, conv: &Conv, step: &Step, padded_columns: usize) -> Result<Self> {
        Self::with_weights(context, conv, step, &pack(conv, &step.inputs, padded_columns), padded_columns)
    }

    fn with_weights(
        context: &mut Context,
        conv: &Conv,
        step: &Step,
        packed: &[f32],
        padded_columns: usize,
    ) -> Result<Self> {
        let (packed, bias) = (context.upload_as_fp16(packed)?, context.upload(&conv.bias)?);
        Self::with_uploads(context, conv, step, [packed, bias], padded_columns)
    }

    pub(super) fn with_uploads(
        context: &mut Context,
        conv: &Conv,
        step: &Step,
        [packed, bias]: [Address; 2],
        padded_columns: usize,
    ) -> Result<Self> {
        let ([main, shortcut], output) = (sources(conv, step), step.output.shape);
        let slabs = main.slabs + shortcut.slabs;
        Ok(Self {
            main,
            shortcut,
            weights: Weights { packed, padded_columns: padded_columns as i32, slabs },
            bias,
            channels: output.channels as i32,
            output_height: Divisor::new(output.height),
            output_width: Divisor::new(output.width),
            activation: Curve::upload(context, conv.activation.as_ref())?,
            ..Self::zeroed()
        })
    }

    /// With the filters' inputs, the output and the batch size filled in.
    pub(super) fn bind(mut self, bound: &Bindings) -> Self {
        let sources = [&mut self.main, &mut self.shortcut].into_iter().filter(|source| source.slabs > 0);
        sources.zip(bound.inputs).for_each(|(source, &map)| source.map = map);
        let rows = bound.batch as i32 * self.output_height.value * self.output_width.value;
        Self { output: bound.output, rows, ..self }
    }

    pub(super) fn product(&self) -> Product {
        Product { rows: self.rows as usize, columns: self.channels as usize, depth: self.weights.slabs as usize * SLAB }
    }
}

/// The main filter's, then a shortcut's or zeros.
pub(super) fn sources(conv: &Conv, step: &Step) -> [ConvSource; 2] {
    let source = |index: usize| conv.filters.get(index).map(|filter| ConvSource::of(step.inputs[index], filter.window));
    [0, 1].map(|index| source(index).unwrap_or(ConvSource::zeroed()))
}

fn upload_for_mma(context: &mut Context, conv: &Conv, step: &Step, rank: usize) -> Result<ConvArgs> {
    let columns = step.output.shape.channels.next_multiple_of(tiles::widest(false));
    let lora =
        conv.adapters.as_ref().map_or(Ok(Lora::zeroed()), |adapters| Lora::upload(context, adapters, rank, columns))?;
    Ok(ConvArgs { lora, ..ConvArgs::upload(context, conv, step, columns)? })
}

fn upload_for_hopper(context: &mut Context, conv: &Conv, step: &Step, rank: usize) -> Result<ConvArgs> {
    let columns = step.output.shape.channels.next_multiple_of(CHANNEL_GROUP);
    let weights =
        hopper::with_spare_rows(hopper::into_stages(&pack(conv, &step.inputs, columns), columns, Operand::Shared));
    let lora =
        conv.adapters.as_ref().map_or(Ok(Lora::zeroed()), |adapters| hopper::upload_lora(context, adapters, rank))?;
    Ok(ConvArgs { lora, ..ConvArgs::with_weights(context, conv, step, &weights, columns)? })
}

pub(super) fn prepare(context: &mut Context, conv: &Conv, step: &Step) -> Result<Variants> {
    let (banded, pitch) = (grouped::banded(conv, step), step.inputs[0].shape.channels as i32);
    let (conv, step) = banded.as_ref().map_or((conv, step), |(conv, step)| (conv, step));
    let is_high_rank = conv.adapters.iter().flatten().any(|adapter| adapter.rank() > CHUNK);
    let is_hopper = hopper::suits(context, &sources(conv, step));
    let upload = if is_hopper { upload_for_hopper } else { upload_for_mma };
    let rank = if is_high_rank { MAX_RANK } else { CHUNK };
    let mut constants = upload(context, conv, step, rank)?;
    let mut widest = usize::MAX;
    if banded.is_some() {
        constants.main = ConvSource { band_mask: !(Filter::BAND as i32 - 1), ..constants.main.with_pitch(pitch) };
        widest = Filter::BAND;
    }
    let [plain, adapted] = [0, rank].map(|rank| Family::conv(is_hopper, rank));
    let (extra, gpu) = (conv.extra_inputs(), context.gpu.clone());
    let input_len: usize = step.inputs[..conv.filters.len()].iter().map(|input| input.shape.len()).sum();

    Ok(Box::new(move |bound| {
        let (bound, mut arguments) = (&bound[0], constants.bind(&bound[0]));
        let routes = extra.routes(bound.inputs);
        (arguments.residual, arguments.lora.routes) = (extra.residual(bound.inputs).unwrap_or(0), routes.unwrap_or(0));
        let family = if routes.is_some() { &adapted } else { &plain };
        let product = arguments.product();
        let launch = |tile: Tile| {
            if is_hopper {
                let arguments = ConvArgs { tiles_across: product.columns.div_ceil(tile.columns) as i32, ..arguments };
                return hopper::conv(tile, arguments, bound.batch, gpu.multiprocessors);
            }
            let (grid, tiles_across) = tile.grid(product, bound.batch * input_len, &gpu);
            Ok(Launch::new(tile.kernel, grid, tile.threads, ConvArgs { tiles_across, ..arguments }))
        };
        let tiles = family.ranked(product, gpu.multiprocessors).into_iter();
        tiles.filter(|tile| tile.columns <= widest).map(launch).collect()
    }))
}
