//! Launches for the kernels that chain layers through registers: `bottleneck.cu` and `cin_conv.cu`.

use bytemuck::{Pod, Zeroable};

use super::packing::{CHANNEL_GROUP, SLAB, Source, pack};
use super::tiles::{Family, Tile, mma, tile};
use super::{Arguments, Rectified};
use crate::backend::cuda::context::{Address, Context, Launch, Variants};
use crate::error::Result;
use crate::model::graph::Window;

const WARP_ROWS: usize = 16;

/// A kernel's variants of 64 and 128 rows.
macro_rules! family {
    ($kernel:literal, $columns:literal) => {{
        const LARGE: Tile = tile(concat!($kernel, "_128"), 128, $columns, 8);
        const SMALL: Tile = tile(concat!($kernel, "_64"), 64, $columns, 4);
        mma(&[LARGE, SMALL])
    }};
}

fn launches(family: Family, conv: &Arguments, multiprocessors: usize, arguments: impl Pod) -> Vec<Launch> {
    let launch = |tile: Tile| Launch::new(tile.kernel, [tile.count(conv.product()), 1, 1], tile.threads(), arguments);
    family.ranked(conv.product(), multiprocessors).into_iter().map(launch).collect()
}

pub(crate) fn bottleneck_tiles(first: Rectified, widening: Rectified) -> Option<Family> {
    let projected = match widening.conv.filters[1..] {
        [] if widening.conv.has_residual => 0,
        [_] if matches!(widening.window(1), Window { height: 1, width: 1, padding: 0, .. }) => {
            widening.step.inputs[1].shape.channels
        }
        _ => return None,
    };
    let family = match (first.channels(), projected) {
        (64, 0) => family!("bottleneck_64_0", 64),
        (64, 64) => family!("bottleneck_64_64", 64),
        (128, 0) => family!("bottleneck_128_0", 128),
        (128, 256) => family!("bottleneck_128_256", 128),
        _ => return None,
    };
    widening.channels().is_multiple_of(CHANNEL_GROUP).then_some(family)
}

/// The weights in the order that the kernel reads them.
fn weight_stream(first: Rectified, widening: Rectified, narrowing: Option<Rectified>) -> Vec<f32> {
    let packed = |layer: Rectified| pack(layer.conv, &layer.step.inputs, layer.channels());
    let (mut stream, wide, narrow) = (packed(first), packed(widening), narrowing.map(packed).unwrap_or_default());
    let mut narrowing_slabs = narrow.chunks(first.channels() * SLAB);
    for group in (0..widening.channels()).step_by(CHANNEL_GROUP) {
        for slab in wide.chunks(widening.channels() * SLAB) {
            stream.extend(&slab[group * SLAB..][..CHANNEL_GROUP * SLAB]);
        }
        stream.extend(narrowing_slabs.next().unwrap_or_default());
    }
    stream
}

pub(crate) fn bottleneck(
    context: &mut Context,
    family: Family,
    first: Rectified,
    widening: Rectified,
    narrowing: Option<Rectified>,
) -> Result<Variants> {
    #[repr(C)]
    #[derive(Clone, Copy, Pod, Zeroable)]
    struct BottleneckArguments {
        first: Arguments,
        projection: Source,
        residual: Address,
        wide_bias: Address,
        wide: Address,
        narrowed: Address,
        narrowed_bias: Address,
        wide_channels: u64,
    }
    let stream = weight_stream(first, widening, narrowing);
    let shortcut_window = widening.conv.filters.get(1).map_or(Window::POINT, |projection| projection.window);
    let constants = BottleneckArguments {
        first: Arguments::with_weights(context, first.conv, first.step, &stream, first.channels())?,
        projection: Source::new(widening.step.inputs[1].shape, shortcut_window),
        wide_bias: context.upload(&widening.conv.bias)?,
        narrowed_bias: narrowing.map_or(Ok(0), |layer| context.upload(&layer.conv.bias))?,
        wide_channels: widening.channels() as u64,
        ..Zeroable::zeroed()
    };
    let multiprocessors = context.gpu.multiprocessors;
    Ok(Box::new(move |bound| {
        // The kernel reads the shortcut as one or the other.
        let shortcut = bound[1].inputs[1];
        let arguments = BottleneckArguments {
            first: constants.first.bind(&bound[0]),
            projection: Source { map: shortcut, ..constants.projection },
            residual: shortcut,
            wide: bound[1].output,
            narrowed: bound.get(2).map_or(0, |narrowing| narrowing.output),
            ..constants
        };
        Ok(launches(family, &arguments.first, multiprocessors, arguments))
    }))
}

pub(crate) fn cin_conv_tiles(conv: Rectified) -> Option<Family> {
    let family = match conv.channels() {
        128 => family!("cin_conv_128", 128),
        256 => family!("cin_conv_256", 256),
        _ => return None,
    };
    let input = conv.step.inputs[0].shape;
    (input.pixels().is_multiple_of(WARP_ROWS) && input.channels.is_multiple_of(SLAB)).then_some(family)
}

pub(crate) fn cin_conv(
    context: &mut Context,
    family: Family,
    conv: Rectified,
    stores_even_pixels_only: bool,
) -> Result<Variants> {
    #[repr(C)]
    #[derive(Clone, Copy, Pod, Zeroable)]
    struct CinConvArguments {
        conv: Arguments,
        moments: Address,
        split: Address,
        module_output: Address,
        skipped_bits: u64,
    }
    let constants = Arguments::upload(context, conv.conv, conv.step, conv.channels())?;
    let multiprocessors = context.gpu.multiprocessors;
    Ok(Box::new(move |bound| {
        let arguments = CinConvArguments {
            conv: Arguments { output: bound[1].output, ..constants.bind(&bound[0]) },
            moments: bound[0].inputs[1],
            split: bound[0].inputs[2],
            module_output: bound[0].output,
            skipped_bits: stores_even_pixels_only.into(),
        };
        Ok(launches(family, &arguments.conv, multiprocessors, arguments))
    }))
}
