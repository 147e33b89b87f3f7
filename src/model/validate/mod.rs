//! Turns the stored graph into a validated one. What passes here cannot take a kernel out of bounds.

mod filters;
mod tokens;

use std::collections::{BTreeMap, HashMap, HashSet};

use super::graph::{
    Activation, Affine, Cfd, Depthwise, Excitation, Gate, IMAGE_CHANNELS, InstanceNorm, Node, Op, Pooling, Shape,
    Statistics, USUAL_HEAD_SIZE, Window, reader_counts,
};
use super::parameters::{Parameters, bad_values};
use super::schema::{self, Domain, InputSpec};
use crate::error::{FormatError, Result};

const MAX_INPUT_SIDE: usize = 2048;
const MAX_NODES: usize = 4096;
const MAX_DOMAINS: usize = 1 << 16;
pub(crate) const MAX_CHANNELS: usize = 4096;
const MAX_NON_LOCAL_WIDTH: usize = 1024;
const MAX_MAP_VALUES: usize = 1 << 26;
/// Kernels move eight channels at a time.
const CHANNEL_MULTIPLE: usize = 8;

pub(crate) fn check_input(input: &InputSpec) -> Result<(), FormatError> {
    let fail = |cause| Err(FormatError::Metadata { key: "input", cause });
    if ![input.height, input.width].iter().all(|side| (1..=MAX_INPUT_SIDE).contains(side)) {
        return fail(format!("{}x{} is not within 1 to {MAX_INPUT_SIDE} a side", input.height, input.width));
    }
    let (scale, shift) = input.scale_and_shift();
    if !scale.iter().all(|&scale| scale > 0.0 && scale.is_finite()) || !shift.iter().all(|shift| shift.is_finite()) {
        return fail("mean must be finite, and std positive".into());
    }
    Ok(())
}

pub(super) fn check_domains(domains: &[Domain]) -> Result<(), FormatError> {
    FormatError::unless_within("domains", domains.len() as u64, MAX_DOMAINS as u64)?;
    let mut seen = HashSet::new();
    match domains.iter().find(|domain| domain.name.is_empty() || !seen.insert(&domain.name)) {
        Some(Domain { name, .. }) => {
            Err(FormatError::Metadata { key: "domains", cause: format!("the name {name:?} is empty or repeated") })
        }
        None => Ok(()),
    }
}

pub(super) fn resolve(
    stored: &[schema::Node],
    adapters: &BTreeMap<String, schema::Adapters>,
    input: &InputSpec,
    parameters: Parameters,
) -> Result<Vec<Node>, FormatError> {
    FormatError::unless_within("nodes", stored.len() as u64, MAX_NODES as u64)?;
    if !matches!(stored.last().map(|node| &node.op), Some(schema::Op::Embedding { .. })) {
        return Err(FormatError::Metadata { key: "graph", cause: "it must end with an embedding".into() });
    }
    let shape = Shape { height: input.height, width: input.width, channels: IMAGE_CHANNELS };
    let image = Node { name: "image".into(), op: Op::Image, input: 0, second: None, shape };
    let mut resolver = Resolver { parameters, nodes: vec![image], indices: HashMap::from([("image", 0)]), current: "" };
    for node in stored {
        resolver.push(node)?;
    }
    for (name, adapters) in adapters {
        let is_linear = stored.iter().any(|node| &node.name == name && matches!(node.op, schema::Op::Linear(_)));
        resolver.attach(name, is_linear, adapters)?;
    }
    let Resolver { nodes, parameters, .. } = resolver;
    if let Some(unread) = reader_counts(&nodes)[..nodes.len() - 1].iter().position(|&readers| readers == 0) {
        return Err(FormatError::Node { node: nodes[unread].name.clone(), cause: "nothing reads it".into() });
    }
    parameters.expect_all_used()?;
    Ok(nodes)
}

/// An operator, and the shape of its output.
type Resolved = Result<(Op, Shape), FormatError>;

struct Resolver<'a> {
    parameters: Parameters<'a>,
    nodes: Vec<Node>,
    indices: HashMap<&'a str, usize>,
    current: &'a str,
}

impl<'a> Resolver<'a> {
    fn fault(&self, cause: impl Into<String>) -> FormatError {
        FormatError::Node { node: self.current.into(), cause: cause.into() }
    }

    fn require(&self, holds: bool, cause: impl Into<String>) -> Result<(), FormatError> {
        if holds { Ok(()) } else { Err(self.fault(cause)) }
    }

    fn push(&mut self, stored: &'a schema::Node) -> Result<(), FormatError> {
        self.current = &stored.name;
        if let (1, Some(newer)) = (self.parameters.version(), stored.needs_version_2()) {
            return Err(self.fault(format!("{newer} needs format version 2, but the file says that it is version 1")));
        }
        let input = self.input_of(stored)?;
        let from = self.nodes[input].shape;
        let second = stored.op.second().map(|name| self.earlier(name)).transpose()?;
        let (op, shape) = match &stored.op {
            schema::Op::Conv(conv) => self.conv(conv, from)?,
            &schema::Op::MaxPool { kernel, stride, padding, ceil } => {
                let (window, whole) = self.pool_window(kernel, stride, padding, from)?;
                (Op::MaxPool(window), window.slide_over_edge(from).filter(|_| ceil == Some(true)).unwrap_or(whole))
            }
            &schema::Op::AveragePool { kernel, stride, padding } => {
                let (window, shape) = self.pool_window(kernel, stride, padding, from)?;
                (self.average_pool(window, from.channels)?, shape)
            }
            schema::Op::Affine { weight, bias, activation, .. } => {
                let affine = self.affine(weight, bias, from.channels)?;
                let activation = self.activation(activation, from.channels)?;
                (Op::Depthwise(Depthwise { window: Window::POINT, affine, activation }), from)
            }
            &schema::Op::InstanceNorm { ref weight, ref bias, epsilon, across_channels, ref activation, .. } => {
                self.check_epsilon(epsilon)?;
                let is_across_channels = across_channels == Some(true);
                let covered = (is_across_channels || input == 0).then_some(from.channels);
                let weight = self.parameters.tensor(weight, &[covered])?.values();
                self.require(weight.len() <= from.channels, "it has more weights than its input has channels")?;
                let affine = Affine { bias: self.parameters.vector(bias, weight.len())?, weight };
                let norm = InstanceNorm { affine, epsilon, is_across_channels };
                (Op::InstanceNorm { norm, activation: self.activation(activation, from.channels)? }, from)
            }
            schema::Op::Gate { fc1, fc2, hidden_activation, hard, activation, .. } => {
                let usual = self.parameters.excitation(fc1, fc2, from.channels)?;
                let hidden = self.activation(hidden_activation, usual.squeeze.bias.len())?.unwrap_or(Activation::Relu);
                let gate = Gate::Excitation(Excitation { activation: hidden, is_hard: *hard == Some(true), ..usual });
                (Op::Gate { gate, activation: self.activation(activation, from.channels)? }, from)
            }
            &schema::Op::ContextGate { ref weight, ref bias, epsilon, groups, ref activation, .. } => {
                self.check_epsilon(epsilon)?;
                self.check_groups(from.channels, groups)?;
                let gate = Gate::Context { affine: self.affine(weight, bias, from.channels)?, epsilon, groups };
                (Op::Gate { gate, activation: self.activation(activation, from.channels)? }, from)
            }
            schema::Op::NonLocal {} => {
                let fits =
                    from.channels.is_multiple_of(3 * CHANNEL_MULTIPLE) && from.channels <= 3 * MAX_NON_LOCAL_WIDTH;
                self.require(fits, format!("a third of its input's channels must be a multiple of {CHANNEL_MULTIPLE}, up to {MAX_NON_LOCAL_WIDTH}"))?;
                (Op::NonLocal, Shape { channels: from.channels / 3, ..from })
            }
            schema::Op::Concat { second } => {
                let channels = from.channels + self.nodes[self.earlier(second)?].shape.channels;
                self.check_channels(channels)?;
                (Op::Concat, Shape { channels, ..from })
            }
            schema::Op::GlobalPool { kind } => {
                let pooling = match kind {
                    schema::PoolKind::Mean => Pooling::Mean,
                    schema::PoolKind::Max => Pooling::Max,
                };
                (Op::Pool(pooling), Shape::rows(1, from.channels))
            }
            schema::Op::Cfd { csbn, splits, cin } => {
                (self.cfd(csbn.as_ref(), splits, cin.as_ref(), from.channels)?, from)
            }
            schema::Op::Gem { p } => match self.parameters.vector(p, 1)?[0] {
                exponent if exponent > 0.0 => (Op::Pool(Pooling::Gem { exponent }), Shape::rows(1, from.channels)),
                exponent => return Err(bad_values(p, format!("is {exponent}, but GeM's exponent must be positive"))),
            },
            schema::Op::Linear(linear) => self.linear(linear, from)?,
            schema::Op::Tokens(tokens) => self.tokens(tokens, from)?,
            &schema::Op::LayerNorm { ref weight, ref bias, epsilon } => {
                self.check_epsilon(epsilon)?;
                (Op::LayerNorm { affine: self.affine(weight, bias, from.channels)?, epsilon }, from)
            }
            &schema::Op::Attention { heads, head_size } => {
                self.attention(heads, head_size.unwrap_or(USUAL_HEAD_SIZE), from)?
            }
            schema::Op::ClassToken {} => self.select(&[0], from)?,
            schema::Op::Select { tokens } => self.select(tokens, from)?,
            schema::Op::Embedding { neck } => {
                let neck = neck.as_ref().map(|names| self.parameters.affine(names, from.channels)).transpose()?;
                (Op::Embedding { neck: neck.unwrap_or_else(|| Affine::uniform(from.channels, 1.0, 0.0)) }, from)
            }
        };
        if let Some(second) = second {
            let found = self.nodes[second].shape;
            let (role, needed) = match op {
                Op::Concat => ("second input", Shape { channels: found.channels, ..shape }),
                _ => ("residual", shape),
            };
            let fits = self.is_feature_map(second) && found == needed;
            self.require(fits, format!("its {role} must be a feature map of {needed:?}, but is {found:?}"))?;
        }
        self.require(shape.len() <= MAX_MAP_VALUES, format!("its output has more than {MAX_MAP_VALUES} values"))?;
        let is_new = self.indices.insert(&stored.name, self.nodes.len()).is_none();
        self.require(is_new, "an earlier node has the same name")?;
        self.nodes.push(Node { name: stored.name.clone(), op, input, second, shape });
        Ok(())
    }

    fn earlier(&self, name: &str) -> Result<usize, FormatError> {
        self.indices.get(name).copied().ok_or_else(|| self.fault(format!("{name:?} is not an earlier node")))
    }

    /// The image itself, or its norm.
    fn is_image(&self, node: usize) -> bool {
        self.nodes[node].shape.channels == IMAGE_CHANNELS
    }

    fn is_feature_map(&self, node: usize) -> bool {
        !self.is_image(node) && !matches!(self.nodes[node].op, Op::Embedding { .. })
    }

    fn input_of(&self, stored: &schema::Node) -> Result<usize, FormatError> {
        let input = self.earlier(&stored.input)?;
        match stored.op {
            schema::Op::InstanceNorm { residual: None, activation: None, .. } if self.nodes.len() == 1 => Ok(()),
            _ if self.is_image(self.nodes.len() - 1) => self.require(
                matches!(stored.op, schema::Op::Conv(_)) && input == self.nodes.len() - 1,
                "the first node must be a conv, or a bare instance norm that a conv then reads",
            ),
            schema::Op::Embedding { .. } => {
                let is_embedding = matches!(self.nodes[input].op, Op::Embedding { .. });
                self.require(self.nodes[input].shape.pixels() == 1 && !is_embedding, "its input must be pooled")
            }
            _ => self.require(self.is_feature_map(input), format!("its input {:?} is not a feature map", stored.input)),
        }?;
        Ok(input)
    }

    fn affine(&mut self, weight: &str, bias: &str, channels: usize) -> Result<Affine, FormatError> {
        self.parameters.affine(&schema::Affine { weight: weight.into(), bias: bias.into() }, channels)
    }

    fn check_groups(&self, channels: usize, groups: usize) -> Result<(), FormatError> {
        self.require(channels.is_multiple_of(groups), format!("its channels do not make {groups} equal groups"))
    }

    fn check_channels(&self, channels: usize) -> Result<(), FormatError> {
        self.require(
            channels.is_multiple_of(CHANNEL_MULTIPLE) && channels <= MAX_CHANNELS,
            format!(
                "it has {channels} output channels; a multiple of {CHANNEL_MULTIPLE} up to {MAX_CHANNELS} is needed"
            ),
        )
    }

    fn check_epsilon(&self, epsilon: f32) -> Result<(), FormatError> {
        self.require(epsilon > 0.0 && epsilon.is_finite(), "its epsilon must be positive")
    }

    fn attach(&mut self, name: &'a str, is_linear: bool, names: &schema::Adapters) -> Result<(), FormatError> {
        self.current = name;
        self.require(is_linear, "it has adapters, but is not a linear node")?;
        let node = self.earlier(name)?;
        if let Op::Product(product) = &mut self.nodes[node].op {
            let (outputs, inputs) = (product.filter.weight.shape[0], product.filter.weight.shape[1]);
            let [retain, forget] =
                [&names.retain, &names.forget].map(|names| self.parameters.adapter(names, inputs, outputs));
            product.adapters = Some([retain?, forget?]);
        }
        Ok(())
    }

    fn cfd(
        &mut self,
        csbn: Option<&schema::Norm>,
        splits: &[schema::Split],
        cin: Option<&schema::Norm>,
        channels: usize,
    ) -> Result<Op, FormatError> {
        self.require(matches!(splits.len(), 1 | 2), "it must have one split or two")?;
        let spatial: Vec<_> = splits.iter().filter_map(|split| split.spatial.as_ref()).collect();
        self.require(spatial.is_empty() || spatial.len() == splits.len(), "only one of its splits is spatial")?;
        let parameters = &mut self.parameters;
        let cfd = Cfd {
            csbn: parameters.norm(csbn, channels)?,
            splits: splits
                .iter()
                .map(|split| parameters.excitation(&split.fc1, &split.fc2, channels))
                .collect::<Result<_, _>>()?,
            spatial_gates: spatial.iter().map(|names| parameters.spatial_gate(names)).collect::<Result<_, _>>()?,
            cin: parameters.norm(cin, channels)?,
        };
        self.require(!matches!(cfd.cin.statistics, Statistics::Domain(_)), "only `csbn` can have domain statistics")?;
        Ok(Op::Cfd(Box::new(cfd)))
    }
}
