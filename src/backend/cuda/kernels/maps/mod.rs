//! Launches for `kernels/maps/`.

pub(crate) mod pool;
pub(crate) mod rescale;

use bytemuck::Zeroable;

use super::interface::{
    ConcatArgs, Curve, DEPTHWISE_ROWS, DepthwiseArgs, EMBEDDING_THREADS, EmbeddingArgs, Levels, NonLocalArgs, RoundArgs,
};
use super::primitives::{chunk_by_chunk, reduction, size};
use crate::backend::cuda::context::{Context, Kernel, Launch};
use crate::backend::cuda::fault::Result;
use crate::model::graph::{Affine, Depthwise, Shape};

pub(super) fn round(map: Shape, levels: Levels) -> Kernel {
    Box::new(move |bound| {
        let arguments = RoundArgs { input: bound.inputs[0], output: bound.output, levels, len: map.len() as i64 };
        chunk_by_chunk("round_map", map.len(), bound.batch, arguments)
    })
}

pub(super) fn depthwise(context: &mut Context, filter: &Depthwise, from: Shape, to: Shape) -> Result<Kernel> {
    let constants = DepthwiseArgs {
        weights: context.upload(&filter.affine.weight)?,
        bias: context.upload(&filter.affine.bias)?,
        height: from.height as i32,
        width: from.width as i32,
        channels: from.channels as i32,
        output_height: to.height as i32,
        output_width: to.width as i32,
        kernel_height: filter.window.height as i32,
        kernel_width: filter.window.width as i32,
        stride: filter.window.stride as i32,
        dilation: filter.window.dilation as i32,
        padding_y: filter.window.padding.top() as i32,
        padding_x: filter.window.padding.left() as i64,
        activation: Curve::upload(context, filter.activation.as_ref())?,
        ..Zeroable::zeroed()
    };
    let first_rows = Shape { height: to.height.div_ceil(DEPTHWISE_ROWS), ..to };
    Ok(Box::new(move |bound| {
        let [input, residual] = bound.inputs_or_null();
        let arguments = DepthwiseArgs { input, residual, output: bound.output, ..constants };
        chunk_by_chunk("depthwise", first_rows.len(), bound.batch, arguments)
    }))
}

/// `third` is the shape of each of θ, φ and g.
pub(super) fn gram(third: Shape) -> Kernel {
    let (pixels, width) = size(third);
    Box::new(move |bound| {
        let arguments = NonLocalArgs { input: bound.inputs[0], gram: bound.output, output: 0, pixels, width };
        reduction("gram", third, bound.batch, arguments).with_layers(third.channels)
    })
}

pub(super) fn spread(to: Shape) -> Kernel {
    Box::new(move |bound| {
        let ([input, gram], (pixels, width)) = (bound.inputs_or_null(), size(to));
        let arguments = NonLocalArgs { input, gram, output: bound.output, pixels, width };
        chunk_by_chunk("spread", to.len(), bound.batch, arguments)
    })
}

pub(super) fn concat(first: Shape, to: Shape) -> Kernel {
    let (first_channels, (pixels, channels)) = (first.channels as i64, size(to));
    Box::new(move |bound| {
        let [first, second] = bound.inputs_or_null();
        let arguments = ConcatArgs { first, second, output: bound.output, pixels, channels, first_channels };
        chunk_by_chunk("concat", to.len(), bound.batch, arguments)
    })
}

pub(super) fn embedding(context: &mut Context, neck: &Affine) -> Result<Kernel> {
    let (weight, bias, channels) = (context.upload(&neck.weight)?, context.upload(&neck.bias)?, neck.bias.len() as i64);
    Ok(Box::new(move |bound| {
        let arguments = EmbeddingArgs { input: bound.inputs[0], weight, bias, output: bound.output, channels };
        Launch::new("embedding", [bound.batch, 1, 1], EMBEDDING_THREADS, arguments)
    }))
}
