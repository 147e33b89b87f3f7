//! The arguments that every convolution kernel takes, and the launches of a convolution by itself.

pub(super) mod chain;
mod hopper;
mod packing;
mod rectified;
pub(super) mod stem;
mod tiles;

use bytemuck::{Pod, Zeroable};

pub(crate) use self::packing::Cells;
use self::packing::{CHUNK, Lora, SLAB, Source, pack};
pub(super) use self::rectified::Rectified;
use self::tiles::{Product, Tile};
use super::context::{Address, Bindings, CodePath, Context, Launch, Variants};
use crate::error::Result;
use crate::model::graph::{Activation, MAX_RANK};
use crate::plan::{Conv, Step};

/// Weights are padded to the widest tile that reads them without TMA's bounds.
const WIDEST: usize = 128;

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

impl Arguments {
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
        let (mut sources, output) = ([Source::zeroed(); 2], step.output.shape);
        for ((source, filter), input) in sources.iter_mut().zip(&conv.filters).zip(&step.inputs) {
            *source = Source::new(input.shape, filter.window);
        }
        Ok(Self {
            sources,
            weights: context.upload_as_fp16(packed)?,
            padded_columns: padded_columns as u32,
            slabs: (packed.len() / (padded_columns * SLAB)) as u32,
            bias: context.upload(&conv.bias)?,
            channels: output.channels as u32,
            output_height: Divisor::new(output.height),
            output_width: Divisor::new(output.width),
            activation: match conv.activation {
                None => 0,
                Some(Activation::Relu) => 1,
                Some(Activation::Gelu) => 2,
            },
            ..Self::zeroed()
        })
    }

    /// With the filters' inputs, the output and the batch size filled in.
    fn bind(mut self, bound: &Bindings) -> Self {
        let sources = self.sources.iter_mut().filter(|source| source.slabs > 0);
        sources.zip(bound.inputs).for_each(|(source, &map)| source.map = map);
        let rows = bound.batch as u32 * self.output_height.value * self.output_width.value;
        Self { output: bound.output, rows, ..self }
    }

    fn product(&self) -> Product {
        Product { rows: self.rows as usize, columns: self.channels as usize, depth: self.slabs as usize * SLAB }
    }
}

pub(super) fn prepare(context: &mut Context, conv: &Conv, step: &Step) -> Result<Variants> {
    let padded_columns = step.output.shape.channels.next_multiple_of(WIDEST);
    let mut constants = Arguments::upload(context, conv, step, padded_columns)?;
    let is_high_rank = conv.adapters.iter().flatten().any(|adapter| adapter.rank() > CHUNK);
    if let Some(adapters) = &conv.adapters {
        constants.lora = Lora::upload(context, adapters, if is_high_rank { MAX_RANK } else { CHUNK }, padded_columns)?;
    }
    let suits_hopper = context.code_path == CodePath::Hopper && constants.sources.iter().all(hopper::suits);
    let (extra, multiprocessors) = (conv.extra_inputs(), context.gpu.multiprocessors);

    Ok(Box::new(move |bound| {
        let (bound, mut arguments) = (&bound[0], constants.bind(&bound[0]));
        let routes = extra.routes(bound.inputs);
        (arguments.residual, arguments.lora.routes) = (extra.residual(bound.inputs).unwrap_or(0), routes.unwrap_or(0));
        let (family, is_hopper) = match (routes, suits_hopper) {
            (None, false) => (tiles::PLAIN, false),
            (None, true) => (tiles::HOPPER, true),
            (Some(_), _) if is_high_rank => (tiles::RANK_16, false),
            (Some(_), false) => (tiles::RANK_8, false),
            (Some(_), true) => (tiles::HOPPER_RANK_8, true),
        };
        let product = arguments.product();
        let launch = |tile: Tile| {
            let arguments = Arguments { tiles_across: product.columns.div_ceil(tile.columns) as u32, ..arguments };
            if is_hopper {
                return hopper::launch(tile, &arguments, bound.batch, multiprocessors);
            }
            Ok(Launch::new(tile.kernel, [tile.count(product), 1, 1], tile.threads(), arguments))
        };
        family.ranked(product, multiprocessors).into_iter().map(launch).collect()
    }))
}
