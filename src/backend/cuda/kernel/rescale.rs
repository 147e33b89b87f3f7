//! Launches for `rescale.cu`.

use bytemuck::{Pod, Zeroable};

use super::chunk_by_chunk;
use crate::backend::cuda::cfd::DeviceExcitation;
use crate::backend::cuda::context::{Address, Context, Kernel, Launch};
use crate::backend::cuda::slice::{self, MapSize};
use crate::error::Result;
use crate::model::graph::{Excitation, InstanceNorm, Shape};

pub(super) fn standardise(context: &mut Context, norm: &InstanceNorm, map: Shape) -> Result<Kernel> {
    #[repr(C)]
    #[derive(Clone, Copy, Pod, Zeroable)]
    struct Arguments {
        input: Address,
        weight: Address,
        bias: Address,
        lines: Address,
        size: MapSize,
        normalised: u32,
        epsilon: f32,
    }
    let (weight, bias) = (context.upload(&norm.affine.weight)?, context.upload(&norm.affine.bias)?);
    let (normalised, epsilon) = (norm.affine.bias.len() as u32, norm.epsilon);
    Ok(Box::new(move |bound| {
        let arguments = Arguments {
            input: bound.inputs[0],
            weight,
            bias,
            lines: bound.output,
            size: map.into(),
            normalised,
            epsilon,
        };
        slice::reduction("standardise", map, bound.batch, arguments)
    }))
}

pub(super) fn gate(context: &mut Context, excitation: &Excitation, map: Shape) -> Result<Kernel> {
    const THREADS: usize = 512;
    #[repr(C)]
    #[derive(Clone, Copy, Pod, Zeroable)]
    struct Arguments {
        input: Address,
        lines: Address,
        excitation: DeviceExcitation,
        size: MapSize,
    }
    let excitation = DeviceExcitation::upload(context, excitation)?;
    Ok(Box::new(move |bound| {
        let arguments = Arguments { input: bound.inputs[0], lines: bound.output, excitation, size: map.into() };
        Launch::new("gate", [bound.batch, 1, 1], THREADS, arguments)
    }))
}

pub(super) fn apply(is_rectified: bool, map: Shape) -> Kernel {
    #[repr(C)]
    #[derive(Clone, Copy, Pod, Zeroable)]
    struct Arguments {
        inputs: [Address; 3],
        output: Address,
        size: MapSize,
        is_rectified: u64,
    }
    Box::new(move |bound| {
        let (inputs, is_rectified) = (bound.inputs_or_null(), is_rectified.into());
        chunk_by_chunk(
            "rescale",
            map.len(),
            bound.batch,
            Arguments { inputs, output: bound.output, size: map.into(), is_rectified },
        )
    })
}
