//! The launch for `separable.cu`.

use crate::backend::cuda::context::{Context, Launch, Variants};
use crate::backend::cuda::fault::Result;
use crate::backend::cuda::kernels::interface::gemm::CHANNEL_GROUP;
use crate::backend::cuda::kernels::interface::separable::{PATCH_PIXELS, THREADS};
use crate::backend::cuda::kernels::interface::{CHUNK, ConvArgs, SeparableArgs};
use crate::model::graph::{Activation, Depthwise, Shape, Window};
use crate::plan::{Conv, Step};

/// Wider maps would spend most of a patch on the rows around its band.
const MAX_WIDTH: usize = 64;
/// Each group of output channels reads the whole input, which deep layers would feel.
const MAX_DEPTH: usize = 128;
const LEAST_BAND_PIXELS: usize = 64;

pub(crate) fn suits(conv: &Conv, step: &Step, depthwise: &Depthwise, next: &Step) -> bool {
    let ([input], [_]) = (&step.inputs[..], &next.inputs[..]) else { return false };
    let is_applied =
        [&conv.activation, &depthwise.activation].iter().all(|it| Activation::as_floor(it.as_ref()).is_some());
    let Shape { width, channels, .. } = input.shape;
    conv.filters[0].window == Window::POINT
        && depthwise.window == Window::THREE_BY_THREE
        && is_applied
        && channels.is_multiple_of(CHUNK)
        && channels <= MAX_DEPTH
        && width <= MAX_WIDTH
}

/// As tall as a patch allows, unless that leaves multiprocessors idle.
fn band_rows(map: Shape, slices: usize, multiprocessors: usize) -> usize {
    let fewest = map.height.div_ceil(PATCH_PIXELS / map.width - 2);
    let most = (map.pixels() / LEAST_BAND_PIXELS).max(fewest);
    map.height.div_ceil((multiprocessors / slices).clamp(fewest, most))
}

pub(crate) fn prepare(context: &mut Context, conv: &Conv, step: &Step, depthwise: &Depthwise) -> Result<Variants> {
    let (map, multiprocessors) = (step.output.shape, context.gpu.multiprocessors);
    let groups = map.channels.div_ceil(CHANNEL_GROUP);
    let constants = SeparableArgs {
        pointwise: ConvArgs::upload(context, conv, step, groups * CHANNEL_GROUP)?,
        weights: context.upload(&depthwise.affine.weight)?,
        bias: context.upload(&depthwise.affine.bias)?,
        band_rows: 0,
        is_rectified: depthwise.activation.is_some().into(),
    };
    Ok(Box::new(move |bound| {
        let (batch, pointwise) =
            (bound[0].batch, ConvArgs { output: bound[1].output, ..constants.pointwise.bind(&bound[0]) });
        let rows = band_rows(map, groups * batch, multiprocessors);
        let arguments = SeparableArgs { pointwise, band_rows: rows as i32, ..constants };
        Ok(vec![Launch::new("pointwise_depthwise", [map.height.div_ceil(rows), groups, batch], THREADS, arguments)])
    }))
}
