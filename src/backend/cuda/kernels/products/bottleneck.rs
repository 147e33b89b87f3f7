//! Launches for `bottleneck.cu`, here and in `hopper/`.

use bytemuck::Zeroable;

use super::tiles::Family;
use super::{Rectified, chain, sources};
use crate::backend::cuda::context::{CodePath, Context, Variants};
use crate::backend::cuda::fault::Result;
use crate::backend::cuda::kernels::hopper::{self, Operand, tensor_map};
use crate::backend::cuda::kernels::interface::gemm::SLAB;
use crate::backend::cuda::kernels::interface::hopper::DEPTH;
use crate::backend::cuda::kernels::interface::{BottleneckArgs, ConvArgs, ConvSource, HopperBottleneckArgs};
use crate::model::graph::Window;

/// The kernel finishes this many wide channels at a time.
fn depth(context: &Context) -> usize {
    if context.code_path == CodePath::Hopper { DEPTH } else { SLAB }
}

pub(crate) fn tiles(context: &Context, first: Rectified, widening: Rectified) -> Option<Family> {
    let projected = match widening.conv.filters[1..] {
        [] if widening.conv.has_residual => 0,
        [_] if widening.window(1).taps() == 1 => widening.step.inputs[1].shape.channels,
        _ => return None,
    };
    let family = Family::bottleneck(context.code_path == CodePath::Hopper, first.channels(), projected)?;
    let can_load = !family.is_hopper || hopper::suits(context, &sources(first.conv, first.step));
    (can_load && widening.channels().is_multiple_of(depth(context))).then_some(family)
}

/// The weights in the order that the kernel reads them.
fn weight_stream(context: &Context, first: Rectified, widening: Rectified, narrowing: Option<Rectified>) -> Vec<f32> {
    let packed = |layer, operand| chain::weights(context, layer, operand);
    let (mut stream, wide) = (packed(first, Operand::Shared), packed(widening, Operand::Registers));
    let narrow = narrowing.map(|layer| packed(layer, Operand::Registers)).unwrap_or_default();
    let depth = depth(context);
    let mut narrowing_stages = narrow.chunks(first.channels() * depth);
    for channel in (0..widening.channels()).step_by(depth) {
        for stage in wide.chunks(widening.channels() * depth) {
            stream.extend(&stage[channel * depth..][..depth * depth]);
        }
        stream.extend(narrowing_stages.next().unwrap_or_default());
    }
    stream
}

pub(crate) fn prepare(
    context: &mut Context,
    family: Family,
    first: Rectified,
    widening: Rectified,
    narrowing: Option<Rectified>,
) -> Result<Variants> {
    let stream = weight_stream(context, first, widening, narrowing);
    let shortcut_window = widening.conv.filters.get(1).map_or(Window::POINT, |projection| projection.window);
    let mut constants = BottleneckArgs {
        first: ConvArgs::with_weights(context, first.conv, first.step, &stream, first.channels())?,
        projection: ConvSource::new(widening.step.inputs[1].shape, shortcut_window),
        wide_bias: context.upload(&widening.conv.bias)?,
        narrowed_bias: narrowing.map_or(Ok(0), |layer| context.upload(&layer.conv.bias))?,
        wide_channels: widening.channels() as i64,
        ..Zeroable::zeroed()
    };
    constants.first.weights.slabs = (stream.len() / (first.channels() * SLAB)) as i32;
    let multiprocessors = context.gpu.multiprocessors;
    Ok(Box::new(move |bound| {
        // The kernel reads the shortcut as one or the other.
        let shortcut = bound[1].inputs[1];
        let arguments = BottleneckArgs {
            first: constants.first.bind(&bound[0]),
            projection: ConvSource { map: shortcut, ..constants.projection },
            residual: shortcut,
            wide: bound[1].output,
            narrowed: bound.get(2).map_or(0, |narrowing| narrowing.output),
            ..constants
        };
        chain::launches(&family, multiprocessors, &arguments.first, arguments, |rows| {
            let main = tensor_map::windows(&arguments.first.main, bound[0].batch, rows)?;
            Ok(HopperBottleneckArgs { main, chain: arguments })
        })
    }))
}
