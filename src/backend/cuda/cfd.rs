//! Launches for the kernels of a CFD module: `csbn.cu`, `split.cu`, `cin.cu` and `spatial_mask.cu`.

use bytemuck::{Pod, Zeroable};

use super::context::{Address, Context, Kernel, Launch};
use super::slice::{self, MapSize};
use crate::error::Result;
use crate::model::graph::{Excitation, Norm, Shape, SpatialGate, Statistics};

const WARP: usize = 32;
const PIXELS_PER_BLOCK: usize = 8;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct DeviceNorm {
    parameters: Address,
    per_domain: u32,
    per_instance: u32,
}

impl DeviceNorm {
    fn upload(context: &mut Context, norm: &Norm) -> Result<Self> {
        let affines = match &norm.statistics {
            Statistics::Domain(rows) => rows.as_slice(),
            Statistics::Instance(affine) | Statistics::Folded(affine) => std::slice::from_ref(affine),
        };
        let pairs = [&norm.gate].into_iter().chain(affines).flat_map(|affine| [&affine.weight, &affine.bias]);
        let rows: Vec<f32> = [&norm.centre].into_iter().chain(pairs).flatten().copied().collect();
        Ok(Self {
            parameters: context.upload(&rows)?,
            per_domain: matches!(norm.statistics, Statistics::Domain(_)).into(),
            per_instance: matches!(norm.statistics, Statistics::Instance(_)).into(),
        })
    }
}

pub(super) fn csbn(context: &mut Context, norm: &Norm, map: Shape) -> Result<Kernel> {
    #[repr(C)]
    #[derive(Clone, Copy, Pod, Zeroable)]
    struct Arguments {
        input: Address,
        domain_rows: Address,
        moments: Address,
        norm: DeviceNorm,
        size: MapSize,
    }
    let norm = DeviceNorm::upload(context, norm)?;
    Ok(Box::new(move |bound| {
        let (input, domain_rows) = (bound.inputs[0], bound.domain_rows);
        let arguments = Arguments { input, domain_rows, moments: bound.output, norm, size: map.into() };
        slice::csbn(map, bound.batch, arguments)
    }))
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(super) struct DeviceExcitation {
    squeeze: Address,
    squeeze_bias: Address,
    expand: Address,
    expand_bias: Address,
    hidden: u64,
}

impl DeviceExcitation {
    pub fn upload(context: &mut Context, Excitation { squeeze, expand }: &Excitation) -> Result<Self> {
        Ok(Self {
            squeeze: context.upload_as_fp16(&squeeze.weight)?,
            squeeze_bias: context.upload(&squeeze.bias)?,
            expand: context.upload_as_fp16(&expand.weight)?,
            expand_bias: context.upload(&expand.bias)?,
            hidden: squeeze.bias.len() as u64,
        })
    }
}

pub(super) fn split(context: &mut Context, excitations: &[Excitation], cin: &Norm) -> Result<Kernel> {
    #[repr(C)]
    #[derive(Clone, Copy, Pod, Zeroable)]
    struct Arguments {
        moments: Address,
        output: Address,
        excitations: [DeviceExcitation; 2],
        norm: DeviceNorm,
        channels: u32,
        is_split_twice: u32,
    }
    let channels = cin.centre.len();
    let mut constants = Arguments {
        norm: DeviceNorm::upload(context, cin)?,
        channels: channels as u32,
        is_split_twice: (excitations.len() == 2).into(),
        ..Arguments::zeroed()
    };
    for (uploaded, excitation) in constants.excitations.iter_mut().zip(excitations) {
        *uploaded = DeviceExcitation::upload(context, excitation)?;
    }
    Ok(Box::new(move |bound| {
        let arguments = Arguments { moments: bound.inputs[0], output: bound.output, ..constants };
        // Both gates, and at most as many hidden units.
        let shared_bytes = 3 * channels * size_of::<f32>();
        let threads = (2 * channels).next_multiple_of(WARP).min(1024);
        Launch::new("split", [bound.batch, 1, 1], threads, arguments).with_shared_bytes(shared_bytes)
    }))
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct RewriteArguments {
    input: Address,
    moments: Address,
    split: Address,
    residual: Address,
    output: Address,
    size: MapSize,
}

pub(super) fn cin(map: Shape) -> Kernel {
    Box::new(move |bound| {
        let (input, moments, split) = (bound.inputs[0], bound.inputs[1], bound.inputs[2]);
        let arguments = RewriteArguments { input, moments, split, residual: 0, output: bound.output, size: map.into() };
        slice::rewrite("cin", map, bound.batch, arguments)
    })
}

pub(super) fn normalise(map: Shape) -> Kernel {
    Box::new(move |bound| {
        let [input, moments, residual] = bound.inputs_or_null();
        let arguments = RewriteArguments { input, moments, split: 0, residual, output: bound.output, size: map.into() };
        slice::rewrite("normalise", map, bound.batch, arguments)
    })
}

fn warp_per_pixel(kernel: &'static str, map: Shape, batch: usize, arguments: impl Pod) -> Launch {
    Launch::new(kernel, [map.pixels().div_ceil(PIXELS_PER_BLOCK), batch, 1], PIXELS_PER_BLOCK * WARP, arguments)
}

pub(super) fn pixel_summary(map: Shape) -> Kernel {
    #[repr(C)]
    #[derive(Clone, Copy, Pod, Zeroable)]
    struct Arguments {
        input: Address,
        output: Address,
        size: MapSize,
    }
    Box::new(move |bound| {
        let arguments = Arguments { input: bound.inputs[0], output: bound.output, size: map.into() };
        warp_per_pixel("pixel_summary", map, bound.batch, arguments)
    })
}

pub(super) fn spatial_mask(
    context: &mut Context,
    gate: &SpatialGate,
    is_complement: bool,
    map: Shape,
) -> Result<Kernel> {
    #[repr(C)]
    #[derive(Clone, Copy, Pod, Zeroable)]
    struct Arguments {
        inputs: [Address; 3],
        weights: Address,
        output: Address,
        bias: f32,
        shape: [u32; 3],
        is_complement: u64,
    }
    let (weights, bias) = (context.upload(&gate.weight)?, gate.bias);
    Ok(Box::new(move |bound| {
        let arguments = Arguments {
            inputs: std::array::from_fn(|index| bound.inputs[index]),
            weights,
            output: bound.output,
            bias,
            shape: [map.height, map.width, map.channels].map(|n| n as u32),
            is_complement: is_complement.into(),
        };
        warp_per_pixel("spatial_mask", map, bound.batch, arguments)
    }))
}
