//! Launches for `max_pool.cu` and `pool.cu`.

use crate::backend::cuda::context::{Address, Bindings, Kernel, Launch, Variants};
use crate::backend::cuda::kernels::interface::{Levels, MaxPoolArgs, PoolArgs};
use crate::backend::cuda::kernels::primitives::{chunk_by_chunk, reduction, size};
use crate::model::graph::{Pooling, Shape, Window};

pub(crate) fn max_pool(window: Window, from: Shape, to: Shape, levels: Levels) -> Kernel {
    Box::new(move |bound| {
        let arguments = MaxPoolArgs {
            input: bound.inputs[0],
            output: bound.output,
            levels,
            height: from.height as i32,
            width: from.width as i32,
            channels: from.channels as i32,
            output_height: to.height as i32,
            output_width: to.width as i32,
            kernel: window.height as i32,
            stride: window.stride as i32,
            padding_y: window.padding.top() as i32,
            padding_x: window.padding.left() as i64,
        };
        chunk_by_chunk("max_pool", to.len(), bound.batch, arguments)
    })
}

fn launch(
    kernel: &'static str,
    exponent: f32,
    as_vector: bool,
    from: Shape,
    first: &Bindings,
    output: Address,
) -> Launch {
    let ([input, moments, split], (pixels, channels)) = (first.inputs_or_null(), size(from));
    let (root, is_output_fp16) = (exponent.recip(), (!as_vector).into());
    let arguments = PoolArgs { input, moments, split, output, pixels, channels, exponent, root, is_output_fp16 };
    reduction(kernel, from, first.batch, arguments)
}

pub(crate) fn global(pooling: Pooling, as_vector: bool, from: Shape) -> Kernel {
    let (kernel, exponent) = match pooling {
        Pooling::Gem { exponent } => ("gem", exponent),
        Pooling::Mean => ("mean_pool", 1.0),
        Pooling::Max => ("largest_pool", 1.0),
    };
    Box::new(move |bound| launch(kernel, exponent, as_vector, from, bound, bound.output))
}

pub(crate) fn cin_gem(exponent: f32, as_vector: bool, from: Shape) -> Variants {
    Box::new(move |bound| Ok(vec![launch("cin_gem", exponent, as_vector, from, &bound[0], bound[1].output)]))
}
