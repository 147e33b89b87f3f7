//! Planning, done once for each engine: graph nodes become fused steps, and their values get places in one arena.

mod arena;
mod integer;
mod levels;
#[cfg(test)]
mod properties;
mod routing;
mod step;

use std::ops::Range;

pub(crate) use self::arena::Arena;
pub(crate) use self::levels::{Levels, ROUNDER, RoundedConv};
pub(crate) use self::step::{Conv, Operator, Router, Step, Value, route, table};
use crate::model::graph::{
    Activation, Cfd, Excitation, IMAGE_CHANNELS, Node, Norm, Op, Product, Shape, SpatialGate, reader_counts,
};

/// Steps in the order that they run.
#[derive(Clone)]
pub(crate) struct Plan {
    pub image: Value,
    pub steps: Vec<Step>,
    /// An image's result is these, one after another.
    pub outputs: Vec<Value>,
}

impl Plan {
    pub fn new(nodes: &[Node]) -> Self {
        let image = Value { index: 0, shape: nodes[0].shape, is_feature_map: true, levels: None };
        let mut planner = Planner { steps: Vec::new(), node: "" };
        let readers = reader_counts(nodes);
        let projections = projections(nodes, &readers);
        // A projection that is merged into its reader has no value of its own, and keeps this placeholder.
        let mut values = vec![image; nodes.len()];
        for (index, node) in nodes.iter().enumerate() {
            planner.node = &node.name;
            let (input, second) = (values[node.input], node.second.map(|second| values[second]));
            values[index] = match &node.op {
                Op::Image => continue,
                Op::Product(_) if projections[index].is_some() => continue,
                Op::Product(product) => {
                    let projection = node.second.and_then(|residual| projections[residual]);
                    let second =
                        node.second.map(|added| values[if projection.is_some() { nodes[added].input } else { added }]);
                    let conv = fused_conv(product, projection, second.is_some());
                    planner.push(Operator::Conv(conv), [input].into_iter().chain(second), node.shape)
                }
                // Version 1 of the format can give a gate its activation only in a node of its own.
                Op::Depthwise(filter)
                    if matches!(nodes[node.input].op, Op::Gate { activation: None, .. })
                        && (readers[node.input], second) == (1, None)
                        && filter.only_activates() =>
                {
                    planner.activate_rescale(input, &filter.activation)
                }
                Op::Depthwise(filter) => {
                    planner.push(Operator::Depthwise(filter.clone()), [input].into_iter().chain(second), node.shape)
                }
                Op::InstanceNorm { norm, .. } if input == image => {
                    let Op::Product(stem) = &nodes[index + 1].op else {
                        unreachable!("a conv follows the image's norm")
                    };
                    let operator = Operator::NormaliseImage { norm: norm.clone(), stem: stem.filter.window };
                    planner.push(operator, [input], node.shape)
                }
                Op::InstanceNorm { norm, activation } => {
                    planner.rescale(Operator::Standardise(norm.clone()), input, second, activation)
                }
                Op::Gate { gate, activation } => {
                    planner.rescale(Operator::Gate(gate.clone()), input, second, activation)
                }
                Op::NonLocal => {
                    // Products associate, so the pixels' affinities never need to exist.
                    let gram =
                        planner.push(Operator::Gram, [input], Shape::rows(node.shape.channels, node.shape.channels));
                    planner.push(Operator::Spread, [input, gram], node.shape)
                }
                Op::Concat => planner.push(Operator::Concat, [input].into_iter().chain(second), node.shape),
                Op::Tokens(tokens) => planner.push(Operator::Tokens(tokens.clone()), [input], node.shape),
                &Op::LayerNorm { ref affine, epsilon } => {
                    planner.push(Operator::LayerNorm { affine: affine.clone(), epsilon }, [input], node.shape)
                }
                &Op::Attention { head_size } => planner.push(Operator::Attention { head_size }, [input], node.shape),
                Op::Select(tokens) => {
                    planner.push(Operator::Select { tokens: tokens.clone(), as_vector: false }, [input], node.shape)
                }
                Op::MaxPool(window) => planner.push(Operator::MaxPool(*window), [input], node.shape),
                Op::Cfd(cfd) if cfd.spatial_gates.is_empty() => planner.folded_cfd(cfd, input),
                Op::Cfd(cfd) => planner.spatial_cfd(cfd, input),
                &Op::Pool(pooling) => {
                    // Only the embedding reads fp32, and it is the last node.
                    let as_vector = nodes[nodes.len() - 1].input == index;
                    planner.push(Operator::Pool { pooling, as_vector }, [input], node.shape)
                }
                Op::Embedding { neck } => {
                    let widen = Operator::Select { tokens: vec![0], as_vector: true };
                    let vector = if input.is_feature_map { planner.push(widen, [input], node.shape) } else { input };
                    planner.push(Operator::Embedding { neck: neck.clone() }, [vector], node.shape)
                }
            };
        }
        Self { image, steps: planner.steps, outputs: vec![values[nodes.len() - 1]] }
    }

    /// The plan up to and including one step.
    pub fn through(&self, last_step: usize) -> Self {
        Self {
            image: self.image,
            steps: self.steps[..=last_step].to_vec(),
            outputs: vec![self.steps[last_step].output],
        }
    }

    /// The number of values in one image's result.
    pub fn result_len(&self) -> usize {
        self.outputs.iter().map(|output| output.shape.len()).sum()
    }

    /// Whether a value is a result, or is read by `step` or a later one.
    pub fn is_needed_after(&self, value: Value, step: usize) -> bool {
        self.outputs.contains(&value) || self.steps[step..].iter().any(|reader| reader.inputs.contains(&value))
    }

    /// What a group of steps takes from those before it, then what it leaves for those after it.
    pub fn boundary(&self, group: Range<usize>) -> impl Iterator<Item = Value> {
        let Range { start, end } = group;
        let taken = self.steps[group.clone()].iter().flat_map(|step| step.inputs.iter().copied());
        let left = self.steps[group].iter().map(|step| step.output);
        taken
            .filter(move |value| value.index <= start)
            .chain(left.filter(move |&value| self.is_needed_after(value, end)))
    }

    /// The step whose packed weights this one uses: an earlier one that it repeats, or else itself.
    pub fn owner_of_weights(&self, step: usize) -> usize {
        self.steps[step].repeats.unwrap_or(step)
    }

    /// The steps that need weights packed.
    pub fn owners_of_weights(&self) -> Vec<usize> {
        (0..self.steps.len()).filter(|&step| self.owner_of_weights(step) == step).collect()
    }
}

/// For each node, itself if it is a projection shortcut: a linear convolution read only as one residual.
/// Those run as more K of their reader, which saves writing a map and reading it back. Bands of groups save more.
fn projections<'a>(nodes: &'a [Node], readers: &[usize]) -> Vec<Option<&'a Product>> {
    let mut found = vec![None; nodes.len()];
    for node in nodes {
        if let Op::Product(reader) = &node.op
            && let (Some(shortcut), None) = (node.second, &reader.adapters)
            && let Op::Product(product) = &nodes[shortcut].op
            && let (None, None, None) = (nodes[shortcut].second, &product.activation, &product.adapters)
            && readers[shortcut] == 1
            && nodes[nodes[shortcut].input].shape.channels != IMAGE_CHANNELS
            && !reader.filter.is_banded()
            && !product.filter.is_banded()
        {
            found[shortcut] = Some(&**product);
        }
    }
    found
}

fn fused_conv(product: &Product, projection: Option<&Product>, has_shortcut: bool) -> Conv {
    let parts = || [product].into_iter().chain(projection);
    Conv {
        filters: parts().map(|part| part.filter.clone()).collect(),
        bias: (0..product.bias.len()).map(|channel| parts().map(|part| part.bias[channel]).sum()).collect(),
        has_residual: has_shortcut && projection.is_none(),
        activation: product.activation.clone(),
        adapters: product.adapters.clone(),
    }
}

struct Planner<'a> {
    steps: Vec<Step>,
    node: &'a str,
}

impl Planner<'_> {
    fn push(&mut self, operator: Operator, inputs: impl IntoIterator<Item = Value>, shape: Shape) -> Value {
        let output =
            Value { index: self.steps.len() + 1, shape, is_feature_map: operator.writes_feature_map(), levels: None };
        self.steps.push(Step {
            node: self.node.into(),
            operator,
            inputs: inputs.into_iter().collect(),
            output,
            repeats: None,
        });
        output
    }

    /// `measure` gives the line that each channel goes through.
    fn rescale(
        &mut self,
        measure: Operator,
        map: Value,
        residual: Option<Value>,
        activation: &Option<Activation>,
    ) -> Value {
        let lines = self.push(measure, [map], Shape::rows(table::LINE_ROWS, map.shape.channels));
        self.push(Operator::Rescale(activation.clone()), [map, lines].into_iter().chain(residual), map.shape)
    }

    /// Gives an activation to the step that wrote `map`.
    fn activate_rescale(&mut self, map: Value, activation: &Option<Activation>) -> Value {
        self.steps[map.index - 1].operator = Operator::Rescale(activation.clone());
        map
    }

    fn moments(&mut self, norm: Norm, map: Value) -> Value {
        self.push(Operator::Csbn(norm), [map], Shape::rows(table::MOMENT_ROWS, map.shape.channels))
    }

    fn split(&mut self, excitations: Vec<Excitation>, cin: Norm, moments: Value) -> Value {
        let shape = Shape::rows(table::SPLIT_ROWS, moments.shape.channels);
        self.push(Operator::Split { excitations, cin }, [moments], shape)
    }

    /// Channel masks only rescale T, so the parts of the splits never need to exist.
    fn folded_cfd(&mut self, cfd: &Cfd, input: Value) -> Value {
        let moments = self.moments(cfd.csbn.clone(), input);
        let split = self.split(cfd.splits.clone(), cfd.cin.clone(), moments);
        self.push(Operator::Cin, [input, moments, split], input.shape)
    }

    /// Spatial masks differ from pixel to pixel, so each part is written out.
    fn spatial_cfd(&mut self, cfd: &Cfd, input: Value) -> Value {
        let moments = self.moments(cfd.csbn.clone(), input);
        let calibrated = self.push(Operator::Normalise, [input, moments], input.shape);
        let first = self.mask_inputs(&cfd.splits[0], calibrated, moments);
        let mut relevant = self.mask(&cfd.spatial_gates[0], first, false);
        let mut bypass = None;
        if let (Some(excitation), Some(gate)) = (cfd.splits.get(1), cfd.spatial_gates.get(1)) {
            let moments = self.moments(Norm::identity(input.shape.channels), relevant);
            let second = self.mask_inputs(excitation, relevant, moments);
            bypass = Some(self.mask(gate, second, false));
            relevant = self.mask(gate, second, true);
        }
        let moments = self.moments(cfd.cin.clone(), relevant);
        self.push(Operator::Normalise, [relevant, moments].into_iter().chain(bypass), input.shape)
    }

    fn mask_inputs(&mut self, excitation: &Excitation, map: Value, moments: Value) -> [Value; 3] {
        let channel_gate = self.split(vec![excitation.clone()], Norm::identity(map.shape.channels), moments);
        [map, channel_gate, self.push(Operator::PixelSummary, [map], Shape { channels: 2, ..map.shape })]
    }

    fn mask(&mut self, gate: &SpatialGate, inputs: [Value; 3], is_complement: bool) -> Value {
        self.push(Operator::SpatialMask { gate: gate.clone(), is_complement }, inputs, inputs[0].shape)
    }
}
