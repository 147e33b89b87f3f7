//! Launches for `kernels/cfd/`.

use bytemuck::Zeroable;

use super::interface::{
    self, CinArgs, CsbnArgs, Curve, Levels, PixelSummaryArgs, SLICE_CHANNELS, SLICE_MAX_THREADS, SPLIT_THREADS,
    SpatialMaskArgs, SplitArgs, WARP,
};
use super::primitives::{fits_a_block, reduction, rewrite, size};
use crate::backend::cuda::context::{Arguments, Context, Kernel, Launch};
use crate::backend::cuda::fault::Result;
use crate::model::graph::{Excitation, Norm, Shape, SpatialGate, Statistics};

fn upload_norm(context: &mut Context, norm: &Norm) -> Result<interface::Norm> {
    let affines = match &norm.statistics {
        Statistics::Domain(rows) => rows.as_slice(),
        Statistics::Instance(affine) | Statistics::Folded(affine) => std::slice::from_ref(affine),
    };
    let pairs = [&norm.gate].into_iter().chain(affines).flat_map(|affine| [&affine.weight, &affine.bias]);
    let rows: Vec<f32> = [&norm.centre].into_iter().chain(pairs).flatten().copied().collect();
    Ok(interface::Norm {
        parameters: context.upload(&rows)?,
        per_domain: matches!(norm.statistics, Statistics::Domain(_)).into(),
        per_instance: matches!(norm.statistics, Statistics::Instance(_)).into(),
    })
}

/// Each slice of so many channels gets matrices of its own.
pub(super) fn upload_excitation(
    context: &mut Context,
    Excitation { squeeze, expand, activation, is_hard }: &Excitation,
    slice_channels: usize,
) -> Result<interface::Excitation> {
    let channels = expand.bias.len();
    let sliced = |matrix: &[f32]| -> Vec<f32> {
        let of_slice = |first| matrix.chunks(channels).flat_map(move |row| row[first..].iter().take(slice_channels));
        (0..channels).step_by(slice_channels).flat_map(of_slice).copied().collect()
    };
    Ok(interface::Excitation {
        squeeze: context.upload_as_fp16(&sliced(&squeeze.weight))?,
        squeeze_bias: context.upload(&squeeze.bias)?,
        expand: context.upload_as_fp16(&sliced(&expand.weight))?,
        expand_bias: context.upload(&expand.bias)?,
        activation: Curve::upload(context, Some(activation))?,
        hidden: squeeze.bias.len() as i32,
        is_hard: (*is_hard).into(),
    })
}

pub(super) fn csbn(context: &mut Context, norm: &Norm, map: Shape) -> Result<Kernel> {
    let (norm, (pixels, channels)) = (upload_norm(context, norm)?, size(map));
    Ok(Box::new(move |bound| {
        let (input, domain_rows) = (bound.inputs[0], bound.domain_rows);
        let arguments = CsbnArgs { input, domain_rows, moments: bound.output, norm, pixels, channels };
        let wide = reduction("csbn", map, bound.batch, arguments);
        if wide.threads as usize <= SLICE_MAX_THREADS / 2 {
            return wide;
        }
        // A multiprocessor's registers hold one block of the most threads, or two of half as many, which overlap better.
        let threads = if fits_a_block(map) { SLICE_MAX_THREADS / 2 } else { SLICE_MAX_THREADS };
        Launch::new("csbn_narrow", [map.channels.div_ceil(SLICE_CHANNELS / 2), bound.batch, 1], threads, arguments)
    }))
}

pub(super) fn split(context: &mut Context, excitations: &[Excitation], cin: &Norm) -> Result<Kernel> {
    /// One block takes about as long to read more weights than this as two more launches take.
    const MOST_WEIGHTS: usize = 100_000;
    const SPREAD_CHANNELS: usize = 256;
    let (channels, splits) = (cin.centre.len(), excitations.len());
    let weights: usize = excitations.iter().map(|it| it.squeeze.weight.len() + it.expand.weight.len()).sum();
    let slice_channels = if weights > MOST_WEIGHTS { SPREAD_CHANNELS.min(channels) } else { channels };
    let slices = channels.div_ceil(slice_channels);
    let mut constants = SplitArgs {
        norm: upload_norm(context, cin)?,
        channels: channels as i32,
        slice_channels: slice_channels as i32,
        splits: splits as i64,
        ..Zeroable::zeroed()
    };
    let mut most_hidden = 0;
    for (index, excitation) in excitations.iter().enumerate() {
        let hidden = excitation.squeeze.bias.len();
        constants.excitations[index] = upload_excitation(context, excitation, slice_channels)?;
        if slices > 1 {
            constants.squeezed[index] = context.reserve(context.max_batch * slices * hidden * size_of::<f32>())?;
        }
        most_hidden = most_hidden.max(hidden);
    }
    Ok(Box::new(move |bound| {
        let threads = (2 * slice_channels).next_multiple_of(WARP).min(SPLIT_THREADS);
        let phases = |first_phase, last_phase| {
            let mut arguments = constants;
            (arguments.moments, arguments.output) = (bound.inputs[0], bound.output);
            (arguments.first_phase, arguments.last_phase) = (first_phase, last_phase);
            Launch::new("split", [slices, bound.batch, 1], threads, arguments)
                .with_shared_bytes((2 * slice_channels + most_hidden) * size_of::<f32>())
        };
        if slices == 1 {
            return phases(0, splits as i32);
        }
        (1..=splits as i32).fold(phases(0, 0), |earlier, phase| earlier.followed_by(phases(phase, phase)))
    }))
}

pub(super) fn cin(map: Shape, levels: Levels) -> Kernel {
    Box::new(move |bound| {
        let ([input, moments, split], (pixels, channels)) = (bound.inputs_or_null(), size(map));
        let arguments = CinArgs { input, moments, split, residual: 0, output: bound.output, levels, pixels, channels };
        rewrite("cin", map, bound.batch, arguments)
    })
}

pub(super) fn normalise(map: Shape, levels: Levels) -> Kernel {
    Box::new(move |bound| {
        let ([input, moments, residual], (pixels, channels)) = (bound.inputs_or_null(), size(map));
        let arguments = CinArgs { input, moments, split: 0, residual, output: bound.output, levels, pixels, channels };
        rewrite("normalise", map, bound.batch, arguments)
    })
}

fn warp_per_pixel(kernel: &'static str, map: Shape, batch: usize, arguments: impl Arguments) -> Launch {
    const PIXELS_PER_BLOCK: usize = 8;
    Launch::new(kernel, [map.pixels().div_ceil(PIXELS_PER_BLOCK), batch, 1], PIXELS_PER_BLOCK * WARP, arguments)
}

pub(super) fn pixel_summary(map: Shape) -> Kernel {
    let (pixels, channels) = size(map);
    Box::new(move |bound| {
        let arguments = PixelSummaryArgs { input: bound.inputs[0], output: bound.output, pixels, channels };
        warp_per_pixel("pixel_summary", map, bound.batch, arguments)
    })
}

pub(super) fn spatial_mask(
    context: &mut Context,
    gate: &SpatialGate,
    is_complement: bool,
    map: Shape,
) -> Result<Kernel> {
    let constants = SpatialMaskArgs {
        weights: context.upload(&gate.weight)?,
        bias: gate.bias,
        height: map.height as i32,
        width: map.width as i32,
        channels: map.channels as i32,
        is_complement: is_complement.into(),
        ..Zeroable::zeroed()
    };
    Ok(Box::new(move |bound| {
        let [input, split, summary] = bound.inputs_or_null();
        let arguments = SpatialMaskArgs { input, split, summary, output: bound.output, ..constants };
        warp_per_pixel("spatial_mask", map, bound.batch, arguments)
    }))
}
