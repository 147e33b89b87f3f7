//! Writes a fused network as a model file.

use std::collections::HashSet;

use super::network::{Activation, Extent, Kind, Layer, Network, Piece};
use crate::error::FormatError;
use crate::model::graph::{Affine, Pooling};
use crate::model::schema::{self, Op, PoolKind, Tokens};
use crate::model::{InputSpec, ModelWriter};

/// In an fp16 file, the smallest epsilons have become 0.
const LEAST_EPSILON: f32 = 1e-12;

pub(super) fn model_file(mut network: Network, label: &str, input: &InputSpec) -> Result<Vec<u8>, FormatError> {
    // The embedding node normalises, and applies a last batch norm in fp32.
    let mut writer = ModelWriter::default();
    if let Layer { kind: Kind::Piece(Piece::UnitLength), inputs, .. } = &network.layers[network.output] {
        network.output = inputs[0];
    }
    let neck = match &network.layers[network.output] {
        layer @ Layer { kind: Kind::Affine(neck), .. } if layer.is_bare() => {
            network.output = layer.inputs[0];
            Some(pair(&mut writer, "neck", neck, &[]))
        }
        _ => None,
    };

    let mut names = vec!["image".to_owned(); network.layers.len()];
    let mut taken = HashSet::from(["image".to_owned(), "embedding".to_owned()]);
    for index in network.running_order() {
        let layer = &network.layers[index];
        if matches!(layer.kind, Kind::Image) {
            continue;
        }
        let mut name = layer.name.clone();
        while !taken.insert(name.clone()) {
            name += &format!(" {index}");
        }
        let op = operator(&mut writer, &name, layer, network.layers[layer.inputs[0]].shape.channels, &names)?;
        let function = layer.activation.as_ref().map(|function| activation(&mut writer, &name, function));
        let op = op.followed_by(layer.residual.map(|summand| names[summand].clone()), function);
        let op = op.ok_or_else(|| layer.refusal("no sum or activation can be folded into it"))?;
        names[index] = writer.node(&name, &names[layer.inputs[0]], op);
    }
    writer.node("embedding", &names[network.output], Op::Embedding { neck });
    writer.finish(label, input, &[])
}

/// `inner` is the weight's shape after its first axis.
fn pair(writer: &mut ModelWriter, name: &str, affine: &Affine, inner: &[usize]) -> schema::Affine {
    let outputs = [affine.bias.len()];
    schema::Affine {
        weight: writer.tensor(&format!("{name}.weight"), &[&outputs, inner].concat(), &affine.weight),
        bias: writer.tensor(&format!("{name}.bias"), &outputs, &affine.bias),
    }
}

fn activation(writer: &mut ModelWriter, name: &str, activation: &Activation) -> schema::Activation {
    use schema::Activation as Stored;
    match activation {
        Activation::Relu => Stored::Relu,
        Activation::Relu6 => Stored::Relu6,
        Activation::Leaky(slopes) if slopes.iter().all(|&slope| slope == slopes[0]) => Stored::LeakyRelu(slopes[0]),
        Activation::Leaky(slopes) => Stored::Prelu(writer.tensor(&format!("{name}.slopes"), &[slopes.len()], slopes)),
        &Activation::Elu(alpha) => Stored::Elu(alpha),
        Activation::Silu => Stored::Silu,
        Activation::HardSwish => Stored::HardSwish,
        Activation::Gelu => Stored::Gelu,
        Activation::GeluTanh => Stored::GeluTanh,
        Activation::QuickGelu => Stored::QuickGelu,
    }
}

/// `names` are those of the layers' nodes.
fn operator(
    writer: &mut ModelWriter,
    name: &str,
    layer: &Layer,
    input_channels: usize,
    names: &[String],
) -> Result<Op, FormatError> {
    let channels = layer.shape.channels;
    let positive = |&epsilon: &f32| if epsilon == 0.0 { LEAST_EPSILON } else { epsilon };
    let mut own = |affine, inner: &[usize]| pair(writer, name, affine, inner);
    Ok(match &layer.kind {
        Kind::InstanceNorm { affine, epsilon } => Op::instance_norm(own(affine, &[]), positive(epsilon), false),
        Kind::Norm { affine, epsilon, extent: Extent::TOKEN } => Op::layer_norm(own(affine, &[]), positive(epsilon)),
        Kind::Norm { affine, epsilon, extent: Extent::MAP } => {
            Op::instance_norm(own(affine, &[]), positive(epsilon), true)
        }
        Kind::Norm { .. } => return Err(layer.refusal("a norm in groups is supported only within a channel gate")),
        Kind::ContextGate { affine, epsilon, groups } => Op::context_gate(own(affine, &[]), positive(epsilon), *groups),
        Kind::Conv { affine, is_linear: true, .. } => Op::linear(own(affine, &[input_channels])),
        &Kind::Conv { ref affine, window, groups, .. } => {
            Op::conv(own(affine, &[input_channels / groups, window.height, window.width]), window, groups)
        }
        Kind::Affine(affine) => Op::affine(own(affine, &[])),
        &Kind::MaxPool { window, ceil } => Op::max_pool(window, ceil),
        &Kind::AveragePool(window) => Op::average_pool(window),
        &Kind::Pool(Pooling::Gem { exponent }) => Op::Gem { p: writer.tensor(&format!("{name}.p"), &[1], &[exponent]) },
        Kind::Pool(Pooling::Mean) => Op::GlobalPool { kind: PoolKind::Mean },
        Kind::Pool(Pooling::Max) => Op::GlobalPool { kind: PoolKind::Max },
        Kind::Gate { squeeze, hidden, expand, is_hard } => {
            let (fc1, fc2) = (format!("{name}.fc1"), format!("{name}.fc2"));
            let layers =
                [pair(writer, &fc1, squeeze, &[input_channels]), pair(writer, &fc2, expand, &[squeeze.bias.len()])];
            Op::gate(layers, activation(writer, &fc1, hidden), *is_hard)
        }
        Kind::Concat => Op::Concat { second: names[layer.inputs[1]].clone() },
        Kind::Tokens { prefix, positions } => {
            let mut tensor =
                |field: &str, shape: &[usize], values| writer.tensor(&format!("{name}.{field}"), shape, values);
            let leading = prefix.len() / channels;
            Op::Tokens(Tokens {
                class_token: (leading == 1).then(|| tensor("class_token", &[channels], prefix)),
                prefix: (leading > 1).then(|| tensor("prefix", &[leading, channels], prefix)),
                positions: tensor("positions", &[layer.shape.pixels(), channels], positions),
                domain_offsets: None,
            })
        }
        Kind::Select(tokens) if tokens == &[0] => Op::ClassToken {},
        Kind::Select(tokens) => Op::Select { tokens: tokens.clone() },
        &Kind::Attention { heads } => Op::attention(heads, channels / heads),
        Kind::NonLocal => Op::NonLocal {},
        Kind::Piece(piece) => return Err(layer.refusal(&format!("it is supported only within {}", piece.uses()))),
        Kind::Image | Kind::Activate(_) => unreachable!("the image is no node, and `fuse` leaves no bare activation"),
    })
}
