//! Binds each kind of step to its CPU code.

use std::ops::Range;

use super::buffer::with_scratch;
use super::class_attention::ClassAttention;
use super::conv::PackedConv;
use super::direct::DirectConv;
use super::integer::IntegerConv;
use super::isa::Isa;
use super::lora::{self, Lora};
use super::winograd::WinogradConv;
use super::{attention, cfd, concat, depthwise, head, integer, max_pool, non_local, rescale, spatial_mask, tokens};
use crate::plan::{Operator, Plan, Step, Value};

type Run = dyn Fn(&[&[f32]], &mut [f32], usize) + Send + Sync;

/// A step, or a group of steps, that is ready to run on one image.
pub(crate) struct CpuOperator(Box<Run>);

/// About how many times as fast as a plain matrix product a float step runs.
pub(crate) fn float_speed(step: &Step) -> f64 {
    if step.conv().is_some_and(|conv| WinogradConv::suits(conv, step.inputs[0].shape)) { 2.3 } else { 1.0 }
}

/// The steps that run as one operator, in order.
pub(super) fn groups_of(plan: &Plan) -> Vec<Range<usize>> {
    let group_from = |first: usize| {
        (first < plan.steps.len()).then(|| first..first + 1 + usize::from(ClassAttention::suits(plan, first)))
    };
    std::iter::successors(group_from(0), |group| group_from(group.end)).collect()
}

pub(super) fn name_of(group: &[Step]) -> &'static str {
    if let [step] = group { step.operator.name() } else { "class_attention" }
}

impl CpuOperator {
    /// It takes the first step's inputs, and writes the last step's output.
    pub(super) fn for_group(group: &[Step], isa: Isa) -> Self {
        let [linear, attention] = group else { return Self::new(&group[0], isa) };
        let fused = ClassAttention::new(isa, linear, attention);
        Self(Box::new(move |inputs, output, _| fused.run(inputs[0], output)))
    }

    pub fn new(step: &Step, isa: Isa) -> Self {
        let (from, to) = (step.inputs[0].shape, step.output.shape);
        let shapes: Vec<_> = step.inputs.iter().map(|input| input.shape).collect();
        let run: Box<Run> = match step.operator.clone() {
            Operator::IntegerConv(conv) => {
                let packed = IntegerConv::new(isa, &conv, step);
                return Self(Box::new(move |inputs, output, _| packed.run(inputs, output)));
            }
            Operator::Round => {
                let levels = step.output.levels.expect("its output is in 8 bits");
                return Self(Box::new(move |inputs, output, _| integer::round(isa, levels, inputs[0], output)));
            }
            Operator::Conv(conv) if WinogradConv::suits(&conv, from) => {
                let packed = WinogradConv::new(isa, &conv, from);
                Box::new(move |inputs, output, _| packed.run(inputs, output))
            }
            Operator::Conv(conv) if DirectConv::suits(&conv, from) => {
                let (packed, extra) = (DirectConv::new(isa, &conv, &shapes, to), conv.extra_inputs());
                Box::new(move |inputs, output, _| packed.run(inputs, extra.residual(inputs), output))
            }
            Operator::Conv(conv) => {
                let packed = PackedConv::new(isa, &conv.filters, &shapes, &conv.bias, conv.activation.as_ref(), to);
                let (extra, lora) =
                    (conv.extra_inputs(), conv.adapters.map(|adapters| Lora::new(isa, &adapters, from, to)));
                Box::new(move |inputs, output, _| {
                    let residual = extra.residual(inputs);
                    let adapted = lora.as_ref().zip(extra.routes(inputs));
                    let addend = adapted.map(|(lora, routes)| lora.term(routes, inputs[0], residual));
                    packed.run(inputs, addend.as_deref().or(residual), output);
                })
            }
            Operator::Tokens(offsets) => {
                Box::new(move |inputs, output, row| tokens::assemble(&offsets, to.channels, row, inputs[0], output))
            }
            Operator::LayerNorm { affine, epsilon } => {
                Box::new(move |inputs, output, _| tokens::layer_norm(isa, &affine, epsilon, inputs[0], output))
            }
            Operator::Attention { head_size } => {
                Box::new(move |inputs, output, _| attention::run(isa, to, head_size, inputs[0], output))
            }
            Operator::Select { tokens, .. } => {
                Box::new(move |inputs, output, _| tokens::select(&tokens, inputs[0], output))
            }
            Operator::NormaliseImage { norm, .. } => {
                Box::new(move |inputs, output, _| rescale::normalise_image(isa, &norm, inputs[0], output))
            }
            Operator::Route(router) => Box::new(move |inputs, output, _| lora::route(isa, &router, inputs[0], output)),
            Operator::MaxPool(window) => {
                Box::new(move |inputs, output, _| max_pool::run(isa, window, from, to, inputs[0], output))
            }
            Operator::Csbn(norm) => Box::new(move |inputs, output, row| cfd::csbn(isa, &norm, row, inputs[0], output)),
            Operator::Split { excitations, cin } => {
                Box::new(move |inputs, output, _| cfd::split(isa, &excitations, &cin, inputs[0], output))
            }
            Operator::Cin => Box::new(move |inputs, output, _| cfd::cin(isa, inputs[0], inputs[1], inputs[2], output)),
            Operator::Normalise => Box::new(move |inputs, output, _| {
                cfd::normalise(isa, inputs[0], inputs[1], inputs.get(2).copied(), output)
            }),
            Operator::PixelSummary => {
                Box::new(move |inputs, output, _| spatial_mask::pixel_summary(isa, from.channels, inputs[0], output))
            }
            Operator::SpatialMask { gate, is_complement } => {
                Box::new(move |inputs, output, _| spatial_mask::apply(isa, &gate, is_complement, from, inputs, output))
            }
            Operator::Depthwise(filter) => {
                Box::new(move |inputs, output, _| depthwise::run(isa, &filter, from, to, inputs, output))
            }
            Operator::Standardise(norm) => {
                Box::new(move |inputs, output, _| rescale::standardise(isa, &norm, inputs[0], output))
            }
            Operator::Gate(gate) => Box::new(move |inputs, output, _| rescale::gate(isa, &gate, inputs[0], output)),
            Operator::Rescale(activation) => {
                Box::new(move |inputs, output, _| rescale::apply(isa, activation.as_ref(), inputs, output))
            }
            Operator::Gram => Box::new(move |inputs, output, _| non_local::gram(isa, to.channels, inputs[0], output)),
            Operator::Spread => {
                Box::new(move |inputs, output, _| non_local::spread(isa, to.channels, inputs[0], inputs[1], output))
            }
            Operator::Concat => {
                Box::new(move |inputs, output, _| concat::run(to.pixels(), inputs[0], inputs[1], output))
            }
            Operator::Pool { pooling, .. } => {
                Box::new(move |inputs, output, _| head::pool(isa, pooling, inputs[0], output))
            }
            Operator::Embedding { neck } => {
                Box::new(move |inputs, output, _| head::embedding(&neck, inputs[0], output))
            }
        };
        let Some(levels) = step.output.levels else { return Self(run) };
        Self(Box::new(move |inputs, output, domain_row| {
            with_scratch(to.len(), |map| {
                run(inputs, map, domain_row);
                integer::round(isa, levels, map, output);
            });
        }))
    }

    /// For checks, which hold every map as the values that it stands for. A float that the step skips is infinite.
    pub fn values(&self, step: &Step, inputs: &[&[f32]], domain_row: usize) -> Vec<f32> {
        let stored = |(value, values): (&Value, &&[f32])| {
            value.levels.map_or_else(|| values.to_vec(), |levels| bytemuck::pod_collect_to_vec(&levels.round(values)))
        };
        let inputs: Vec<_> = step.inputs.iter().zip(inputs).map(stored).collect();
        let mut output = vec![f32::INFINITY; super::words_of(step.output)];
        self.run(&inputs.iter().map(Vec::as_slice).collect::<Vec<_>>(), &mut output, domain_row);
        step.output.levels.map(|levels| levels.values(bytemuck::cast_slice(&output))).unwrap_or(output)
    }

    pub fn run(&self, inputs: &[&[f32]], output: &mut [f32], domain_row: usize) {
        (self.0)(inputs, output, domain_row);
    }
}
