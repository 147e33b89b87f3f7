//! Launches for `depthwise.cu`, `non_local.cu` and `concat.cu`.

use bytemuck::{Pod, Zeroable};

use super::chunk_by_chunk;
use crate::backend::cuda::context::{Address, Context, Kernel};
use crate::backend::cuda::slice::{self, MapSize};
use crate::error::Result;
use crate::model::graph::{Depthwise, Shape, Window};

pub(super) fn depthwise(context: &mut Context, filter: &Depthwise, from: Shape, to: Shape) -> Result<Kernel> {
    const ROWS_PER_THREAD: usize = 4;
    #[repr(C)]
    #[derive(Clone, Copy, Pod, Zeroable)]
    struct Arguments {
        input: Address,
        weights: Address,
        bias: Address,
        residual: Address,
        output: Address,
        sizes: [u32; 5],
        window: [u32; 4],
        is_rectified: u32,
    }
    let Window { height, width, stride, padding } = filter.window;
    let constants = Arguments {
        weights: context.upload(&filter.affine.weight)?,
        bias: context.upload(&filter.affine.bias)?,
        sizes: [from.height, from.width, from.channels, to.height, to.width].map(|n| n as u32),
        window: [height, width, stride, padding].map(|n| n as u32),
        is_rectified: filter.is_rectified.into(),
        ..Arguments::zeroed()
    };
    let first_rows = Shape { height: to.height.div_ceil(ROWS_PER_THREAD), ..to };
    Ok(Box::new(move |bound| {
        let [input, residual] = bound.inputs_or_null();
        chunk_by_chunk(
            "depthwise",
            first_rows.len(),
            bound.batch,
            Arguments { input, residual, output: bound.output, ..constants },
        )
    }))
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct NonLocalArguments {
    input: Address,
    gram: Address,
    output: Address,
    size: MapSize,
}

/// `third` is the shape of each of θ, φ and g.
pub(super) fn gram(third: Shape) -> Kernel {
    Box::new(move |bound| {
        let arguments = NonLocalArguments { input: bound.inputs[0], gram: bound.output, output: 0, size: third.into() };
        slice::reduction("gram", third, bound.batch, arguments).with_layers(third.channels)
    })
}

pub(super) fn spread(to: Shape) -> Kernel {
    Box::new(move |bound| {
        let [input, gram] = bound.inputs_or_null();
        chunk_by_chunk(
            "spread",
            to.len(),
            bound.batch,
            NonLocalArguments { input, gram, output: bound.output, size: to.into() },
        )
    })
}

pub(super) fn concat(first: Shape, to: Shape) -> Kernel {
    #[repr(C)]
    #[derive(Clone, Copy, Pod, Zeroable)]
    struct Arguments {
        inputs: [Address; 2],
        output: Address,
        size: MapSize,
        first_channels: u64,
    }
    Box::new(move |bound| {
        let (inputs, first_channels) = (bound.inputs_or_null(), first.channels as u64);
        chunk_by_chunk(
            "concat",
            to.len(),
            bound.batch,
            Arguments { inputs, output: bound.output, size: to.into(), first_channels },
        )
    })
}
