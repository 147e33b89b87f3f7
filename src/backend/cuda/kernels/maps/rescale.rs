//! Launches for `rescale.cu`.

use std::iter::once;

use bytemuck::Zeroable;

use crate::backend::cuda::context::{Address, Bindings, Context, Kernel, Launch, Variants};
use crate::backend::cuda::fault::Result;
use crate::backend::cuda::kernels::cfd::upload_excitation;
use crate::backend::cuda::kernels::interface::{
    ACROSS_THREADS, ContextGate, Curve, GATE_THREADS, GateArgs, GatedStream, MAX_STREAMS, RescaleArgs, StandardiseArgs,
};
use crate::backend::cuda::kernels::primitives::{chunk_by_chunk, reduction, size};
use crate::model::graph::{Activation, Gate, InstanceNorm, Shape};

pub(crate) fn standardise(context: &mut Context, norm: &InstanceNorm, map: Shape) -> Result<Kernel> {
    let (weight, bias) = (context.upload(&norm.affine.weight)?, context.upload(&norm.affine.bias)?);
    let (normalised, epsilon, (pixels, channels)) = (norm.affine.bias.len() as i32, norm.epsilon, size(map));
    let is_across_channels = norm.is_across_channels;
    Ok(Box::new(move |bound| {
        let (input, lines) = (bound.inputs[0], bound.output);
        let arguments = StandardiseArgs { input, weight, bias, lines, pixels, channels, normalised, epsilon };
        if is_across_channels {
            return Launch::new("standardise_across", [bound.batch, 1, 1], ACROSS_THREADS, arguments);
        }
        reduction("standardise", map, bound.batch, arguments)
    }))
}

type Streams = [GatedStream; MAX_STREAMS];

/// From each stream's map and line table.
fn streams(mut used: impl Iterator<Item = [Address; 2]>) -> Streams {
    std::array::from_fn(|_| used.next().map_or(Zeroable::zeroed(), |[input, lines]| GatedStream { input, lines }))
}

impl GateArgs {
    fn upload(context: &mut Context, gates: &[&Gate], map: Shape) -> Result<Self> {
        let (pixels, channels) = size(map);
        let mut all = Self { pixels, channels, ..Self::zeroed() };
        for (index, gate) in gates.iter().enumerate() {
            match gate {
                Gate::Excitation(excitation) => {
                    all.excitations[index] = upload_excitation(context, excitation, map.channels)?
                }
                &&Gate::Context { ref affine, epsilon, groups } => {
                    let (weight, bias) = (context.upload(&affine.weight)?, context.upload(&affine.bias)?);
                    all.contexts[index] =
                        ContextGate { weight, bias, epsilon, group_channels: channels / groups as i32 };
                }
            }
        }
        Ok(all)
    }

    fn launch(self, streams: Streams, count: usize, batch: usize) -> Launch {
        Launch::new("gate", [batch, count, 1], GATE_THREADS, Self { streams, ..self })
    }
}

pub(crate) fn gate(context: &mut Context, gate: &Gate, map: Shape) -> Result<Kernel> {
    let gates = GateArgs::upload(context, &[gate], map)?;
    Ok(Box::new(move |bound| gates.launch(streams(once([bound.inputs[0], bound.output])), 1, bound.batch)))
}

/// `first` is the step that has the residual.
fn sum(streams: Streams, first: &Bindings, output: Address, activation: Curve, map: Shape) -> Launch {
    let ([_, _, residual], (pixels, channels)) = (first.inputs_or_null(), size(map));
    let arguments = RescaleArgs { streams, residual, output, pixels, channels, activation };
    chunk_by_chunk("rescale", map.len(), first.batch, arguments)
}

pub(crate) fn apply(context: &mut Context, activation: Option<&Activation>, map: Shape) -> Result<Kernel> {
    let activation = Curve::upload(context, activation)?;
    Ok(Box::new(move |bound| sum(streams(once(bound.inputs_or_null())), bound, bound.output, activation, map)))
}

/// For gates and rescales by turns, each rescale adding to the one before.
pub(crate) fn gated_sum(context: &mut Context, gates: &[&Gate], map: Shape) -> Result<Variants> {
    let (gates, count) = (GateArgs::upload(context, gates, map)?, gates.len());
    let activation = Curve::upload(context, None)?;
    Ok(Box::new(move |bound| {
        let streams = streams(bound.iter().step_by(2).map(|gate| [gate.inputs[0], gate.output]));
        let adding = sum(streams, &bound[1], bound[2 * count - 1].output, activation, map);
        Ok(vec![gates.launch(streams, count, bound[0].batch).followed_by(adding)])
    }))
}
