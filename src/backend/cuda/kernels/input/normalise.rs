//! The launch for `normalise.cu`.

use crate::backend::cuda::context::{Kernel, Launch};
use crate::backend::cuda::kernels::interface::{NORMALISE_IMAGE_THREADS, NormaliseImageArgs};
use crate::backend::cuda::kernels::products::Cells;
use crate::model::graph::{InstanceNorm, Shape};

pub(crate) fn normalise(norm: &InstanceNorm, cells: Cells, image: Shape) -> Kernel {
    let constants = NormaliseImageArgs {
        input: 0,
        output: 0,
        weight: std::array::from_fn(|c| norm.affine.weight[c]),
        bias: std::array::from_fn(|c| norm.affine.bias[c]),
        epsilon: norm.epsilon,
        is_across_channels: norm.is_across_channels.into(),
        height: image.height as i32,
        width: image.width as i32,
        padded_width: (cells.width * cells.pixels) as i32,
        quads: cells.channels_per_pixel as i32 / 4,
    };
    Box::new(move |bound| {
        let arguments = NormaliseImageArgs { input: bound.inputs[0], output: bound.output, ..constants };
        Launch::new("normalise_image", [bound.batch, 1, 1], NORMALISE_IMAGE_THREADS, arguments)
    })
}
