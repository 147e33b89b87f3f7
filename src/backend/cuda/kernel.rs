//! Binds each kind of step to its kernel: uploads its constants once, then describes a launch for any batch.

use bytemuck::{Pod, Zeroable};

use super::context::{Address, Context, Kernel, Launch};
use super::conv::PackedConv;
use super::slice;
use super::{cfd, transformer};
use crate::error::Result;
use crate::model::graph::{Affine, Shape, Window};
use crate::plan::{Operator, Step};

const THREADS: usize = 256;

pub(crate) fn prepare(context: &mut Context, step: &Step) -> Result<Kernel> {
    let (from, to) = (step.inputs[0].shape, step.output.shape);
    Ok(match &step.operator {
        Operator::Conv(conv) => {
            let packed = PackedConv::new(context, conv, &step.inputs, to)?;
            Box::new(move |bound| packed.launch(bound.batch, bound.inputs, bound.output))
        }
        &Operator::MaxPool(window) => max_pool(window, from, to),
        Operator::Csbn(norm) => cfd::csbn(context, norm, from)?,
        Operator::Split { excitations, cin } => cfd::split(context, excitations, cin)?,
        Operator::Cin => cfd::cin(from),
        Operator::Normalise => cfd::normalise(from),
        Operator::PixelSummary => cfd::pixel_summary(from),
        Operator::SpatialMask { gate, is_complement } => cfd::spatial_mask(context, gate, *is_complement, from)?,
        &Operator::Gem { exponent } => gem(exponent, from),
        Operator::Tokens { offsets } => transformer::tokens(context, offsets, to)?,
        Operator::LayerNorm { affine, epsilon } => transformer::layer_norm(context, affine, *epsilon, to)?,
        Operator::Attention => transformer::attention(to),
        &Operator::ClassToken { as_vector } => transformer::class_token(from, as_vector),
        Operator::Route(router) => transformer::route(context, router, from.channels)?,
        Operator::Embedding { neck } => embedding(context, neck)?,
    })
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

fn gem(exponent: f32, from: Shape) -> Kernel {
    #[repr(C)]
    #[derive(Clone, Copy, Pod, Zeroable)]
    struct Arguments {
        input: Address,
        output: Address,
        size: slice::MapSize,
        exponent: f32,
        root: f32,
    }
    Box::new(move |bound| {
        let (input, output) = (bound.inputs[0], bound.output);
        let arguments = Arguments { input, output, size: from.into(), exponent, root: exponent.recip() };
        slice::reduction("gem", from, bound.batch, arguments)
    })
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
