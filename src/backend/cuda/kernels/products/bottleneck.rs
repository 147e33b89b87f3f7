//! Launches for `bottleneck.cu`, here and in `hopper/`.

use bytemuck::Zeroable;

use super::tiles::Family;
use super::{Rectified, chain, sources};
use crate::backend::cuda::context::{Address, Bindings, CodePath, Context, Variants};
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

/// The channels that the widening convolution's projection reads, or 0 if it has a residual instead.
pub(crate) fn projected(widening: Rectified) -> Option<usize> {
    match widening.conv.filters[1..] {
        [] if widening.conv.has_residual => Some(0),
        [_] if widening.window(1).taps() == 1 => Some(widening.step.inputs[1].shape.channels),
        _ => None,
    }
}

pub(crate) fn tiles(context: &Context, first: Rectified, widening: Rectified) -> Option<Family> {
    let family = Family::bottleneck(context.code_path == CodePath::Hopper, first.channels(), projected(widening)?)?;
    let can_load = !family.is_hopper || hopper::suits(context, &sources(first.conv, first.step));
    (can_load && widening.channels().is_multiple_of(depth(context))).then_some(family)
}

/// The three layers' packed weights in the order that the kernel reads them. A stage has `depth` of K.
pub(crate) fn weight_stream<T: Copy>(
    [mut stream, wide, narrow]: [Vec<T>; 3],
    [narrow_channels, wide_channels]: [usize; 2],
    depth: usize,
) -> Vec<T> {
    let mut narrowing_stages = narrow.chunks(narrow_channels * depth);
    for channel in (0..wide_channels).step_by(depth) {
        for stage in wide.chunks(wide_channels * depth) {
            stream.extend(&stage[channel * depth..][..depth * depth]);
        }
        stream.extend(narrowing_stages.next().unwrap_or_default());
    }
    stream
}

impl BottleneckArgs {
    /// `first` holds the whole stream, of so many halves.
    pub(crate) fn new(mut first: ConvArgs, halves: usize, widening: Rectified, biases: [Address; 2]) -> Self {
        first.weights.slabs = (halves / (first.channels as usize * SLAB)) as i32;
        let shortcut_window = widening.conv.filters.get(1).map_or(Window::POINT, |projection| projection.window);
        Self {
            first,
            projection: ConvSource::of(widening.step.inputs[1], shortcut_window),
            wide_bias: biases[0],
            narrowed_bias: biases[1],
            wide_channels: widening.channels() as i64,
            ..Zeroable::zeroed()
        }
    }

    pub(crate) fn bind(self, bound: &[Bindings]) -> Self {
        // The kernel reads the shortcut as one or the other.
        let shortcut = bound[1].inputs[1];
        Self {
            first: self.first.bind(&bound[0]),
            projection: ConvSource { map: shortcut, ..self.projection },
            residual: shortcut,
            wide: bound[1].output,
            narrowed: bound.get(2).map_or(0, |narrowing| narrowing.output),
            ..self
        }
    }
}

pub(crate) fn prepare(
    context: &mut Context,
    family: Family,
    first: Rectified,
    widening: Rectified,
    narrowing: Option<Rectified>,
) -> Result<Variants> {
    let packed = |layer, operand| chain::weights(context, layer, operand);
    let narrow = narrowing.map(|layer| packed(layer, Operand::Registers)).unwrap_or_default();
    let layers = [packed(first, Operand::Shared), packed(widening, Operand::Registers), narrow];
    let stream = weight_stream(layers, [first.channels(), widening.channels()], depth(context));
    let first = ConvArgs::with_weights(context, first.conv, first.step, &stream, first.channels())?;
    let biases = [context.upload(&widening.conv.bias)?, narrowing.map_or(Ok(0), |it| context.upload(&it.conv.bias))?];
    let constants = BottleneckArgs::new(first, stream.len(), widening, biases);
    let multiprocessors = context.gpu.multiprocessors;
    Ok(Box::new(move |bound| {
        let arguments = constants.bind(bound);
        chain::launches(&family, multiprocessors, &arguments.first, arguments, |rows| {
            let main = tensor_map::windows(&arguments.first.main, bound[0].batch, rows)?;
            Ok(HopperBottleneckArgs { main, chain: arguments })
        })
    }))
}
