//! Launches for `max_pool.cu` and `pool.cu`.

use bytemuck::{Pod, Zeroable};

use super::chunk_by_chunk;
use crate::backend::cuda::context::{Address, Bindings, Kernel, Launch, Variants};
use crate::backend::cuda::slice::{self, MapSize};
use crate::model::graph::{Pooling, Shape, Window};

pub(super) fn max_pool(window: Window, from: Shape, to: Shape) -> Kernel {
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
    #[repr(C)]
    #[derive(Clone, Copy, Pod, Zeroable)]
    struct Arguments {
        /// The map, then for `cin_gem` the moment and split tables.
        inputs: [Address; 3],
        output: Address,
        size: MapSize,
        exponent: f32,
        root: f32,
        is_output_fp16: u64,
    }
    let (inputs, is_output_fp16) = (first.inputs_or_null(), (!as_vector).into());
    let arguments = Arguments { inputs, output, size: from.into(), exponent, root: exponent.recip(), is_output_fp16 };
    slice::reduction(kernel, from, first.batch, arguments)
}

pub(super) fn global(pooling: Pooling, as_vector: bool, from: Shape) -> Kernel {
    let (kernel, exponent) = match pooling {
        Pooling::Gem { exponent } => ("gem", exponent),
        Pooling::Mean => ("mean_pool", 1.0),
        Pooling::Max => ("largest_pool", 1.0),
    };
    Box::new(move |bound| launch(kernel, exponent, as_vector, from, bound, bound.output))
}

pub(super) fn cin_gem(exponent: f32, as_vector: bool, from: Shape) -> Variants {
    Box::new(move |bound| Ok(vec![launch("cin_gem", exponent, as_vector, from, &bound[0], bound[1].output)]))
}
