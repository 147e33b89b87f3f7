//! Binds each kind of step to its kernel: uploads its constants once, then describes a launch for any batch.

mod fusion;
mod pass;

use bytemuck::{Pod, Zeroable};

pub(crate) use self::pass::Pass;
use super::context::{Address, Bindings, Context, Kernel, Launch, Variants};
use super::{cfd, conv, slice, transformer};
use crate::error::Result;
use crate::model::graph::{Affine, Shape, Window};
use crate::plan::{Operator, Step};

const THREADS: usize = 256;

pub(crate) fn prepare(context: &mut Context, step: &Step) -> Result<Variants> {
    let (from, to) = (step.inputs[0].shape, step.output.shape);
    let only: Kernel = match &step.operator {
        Operator::Conv(product) => return conv::prepare(context, product, step),
        &Operator::MaxPool(window) => max_pool(window, from, to),
        Operator::Csbn(norm) => cfd::csbn(context, norm, from)?,
        Operator::Split { excitations, cin } => cfd::split(context, excitations, cin)?,
        Operator::Cin => cfd::cin(from),
        Operator::Normalise => cfd::normalise(from),
        Operator::PixelSummary => cfd::pixel_summary(from),
        Operator::SpatialMask { gate, is_complement } => cfd::spatial_mask(context, gate, *is_complement, from)?,
        &Operator::Gem { exponent } => Box::new(move |bound| pool("gem", exponent, from, bound, bound.output)),
        Operator::Tokens { offsets } => transformer::tokens(context, offsets, to)?,
        Operator::LayerNorm { affine, epsilon } => transformer::layer_norm(context, affine, *epsilon, to)?,
        Operator::Attention => transformer::attention(to),
        &Operator::ClassToken { as_vector } => transformer::class_token(from, as_vector),
        Operator::Route(router) => transformer::route(context, router, from.channels)?,
        Operator::Embedding { neck } => embedding(context, neck)?,
    };
    Ok(Box::new(move |bound| Ok(vec![only(&bound[0])])))
}

fn max_pool(window: Window, from: Shape, to: Shape) -> Kernel {
    #[repr(C)]
    #[derive(Clone, Copy, Pod, Zeroable)]
    struct Arguments {
        input: Address,
        output: Address,
        input_shape: [u32; 3],
        output_size: [u32; 2],
        kernel_stride_padding: [u32; 3],
    }
    Box::new(move |bound| {
        let arguments = Arguments {
            input: bound.inputs[0],
            output: bound.output,
            input_shape: [from.height, from.width, from.channels].map(|n| n as u32),
            output_size: [to.height, to.width].map(|n| n as u32),
            kernel_stride_padding: [window.height, window.stride, window.padding].map(|n| n as u32),
        };
        Launch::new("max_pool", [to.len().div_ceil(8 * THREADS), bound.batch, 1], THREADS, arguments)
    })
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct GemArguments {
    /// The map, then for `cin_gem` the moment and split tables.
    inputs: [Address; 3],
    output: Address,
    size: slice::MapSize,
    exponent: f32,
    root: f32,
}

fn pool(kernel: &'static str, exponent: f32, from: Shape, first: &Bindings, output: Address) -> Launch {
    let inputs = std::array::from_fn(|index| first.inputs.get(index).copied().unwrap_or(0));
    let arguments = GemArguments { inputs, output, size: from.into(), exponent, root: exponent.recip() };
    slice::reduction(kernel, from, first.batch, arguments)
}

fn cin_gem(exponent: f32, from: Shape) -> Variants {
    Box::new(move |bound| Ok(vec![pool("cin_gem", exponent, from, &bound[0], bound[1].output)]))
}

fn embedding(context: &mut Context, neck: &Affine) -> Result<Kernel> {
    #[repr(C)]
    #[derive(Clone, Copy, Pod, Zeroable)]
    struct Arguments {
        input: Address,
        weight: Address,
        bias: Address,
        output: Address,
        channels: u64,
    }
    let (weight, bias, channels) = (context.upload(&neck.weight)?, context.upload(&neck.bias)?, neck.bias.len() as u64);
    Ok(Box::new(move |bound| {
        let arguments = Arguments { input: bound.inputs[0], weight, bias, output: bound.output, channels };
        Launch::new("embedding", [bound.batch, 1, 1], THREADS, arguments)
    }))
}
