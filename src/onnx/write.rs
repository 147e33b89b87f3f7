//! Writes a fused network as a model file. A field of a later format version is left out unless it is needed.

use std::collections::HashSet;

use serde_json::{Value, json};

use super::network::{Activation, Extent, Kind, Layer, Network, Piece};
use crate::error::FormatError;
use crate::model::graph::{Affine, Padding, Pooling, USUAL_HEAD_SIZE, Window};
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
        let mut node = fields(&mut writer, &name, layer, network.layers[layer.inputs[0]].shape.channels)?;
        let links = ["input", "second"]
            .into_iter()
            .zip(&layer.inputs)
            .chain(layer.residual.iter().map(|sum| ("residual", sum)));
        links.for_each(|(field, &read)| node[field] = json!(names[read]));
        if let Some(function) = &layer.activation {
            node["activation"] = activation(&mut writer, &name, function);
        }
        names[index] = writer.node(&name, node);
    }
    writer.node("embedding", json!({"op": "embedding", "input": names[network.output], "neck": neck}));
    writer.finish(label, input, &[])
}

/// `inner` is the weight's shape after its first axis.
fn pair(writer: &mut ModelWriter, name: &str, affine: &Affine, inner: &[usize]) -> Value {
    let outputs = [affine.bias.len()];
    json!({
        "weight": writer.tensor(&format!("{name}.weight"), &[&outputs, inner].concat(), &affine.weight),
        "bias": writer.tensor(&format!("{name}.bias"), &outputs, &affine.bias),
    })
}

fn activation(writer: &mut ModelWriter, name: &str, activation: &Activation) -> Value {
    match activation {
        Activation::Relu => json!("relu"),
        Activation::Relu6 => json!("relu6"),
        Activation::Leaky(slopes) if slopes.iter().all(|&slope| slope == slopes[0]) => json!({"leaky_relu": slopes[0]}),
        Activation::Leaky(slopes) => {
            json!({"prelu": writer.tensor(&format!("{name}.slopes"), &[slopes.len()], slopes)})
        }
        Activation::Elu(alpha) => json!({"elu": alpha}),
        Activation::Silu => json!("silu"),
        Activation::HardSwish => json!("hard_swish"),
        Activation::Gelu => json!("gelu"),
        Activation::GeluTanh => json!("gelu_tanh"),
        Activation::QuickGelu => json!("quick_gelu"),
    }
}

fn sliding(op: &str, window: &Window) -> Value {
    let Padding { rows: [top, bottom], columns: [left, right] } = window.padding;
    let padding = if window.padding == Padding::even(top) { json!(top) } else { json!([top, left, bottom, right]) };
    with_if(
        window.dilation > 1,
        json!({"op": op, "stride": window.stride, "padding": padding}),
        json!({"dilation": window.dilation}),
    )
}

fn with(mut node: Value, more: Value) -> Value {
    more.as_object().into_iter().flatten().for_each(|(key, value)| node[key] = value.clone());
    node
}

fn with_if(is_needed: bool, node: Value, more: Value) -> Value {
    if is_needed { with(node, more) } else { node }
}

fn fields(writer: &mut ModelWriter, name: &str, layer: &Layer, input_channels: usize) -> Result<Value, FormatError> {
    let channels = layer.shape.channels;
    let mut norm = |op: &str, affine, epsilon: f32| {
        let epsilon = if epsilon == 0.0 { LEAST_EPSILON } else { epsilon };
        with(json!({"op": op, "epsilon": epsilon}), pair(writer, name, affine, &[]))
    };
    Ok(match &layer.kind {
        Kind::InstanceNorm { affine, epsilon } => norm("instance_norm", affine, *epsilon),
        Kind::Norm { affine, epsilon, extent: Extent::TOKEN } => norm("layer_norm", affine, *epsilon),
        Kind::Norm { affine, epsilon, extent: Extent::MAP } => {
            with(norm("instance_norm", affine, *epsilon), json!({"across_channels": true}))
        }
        Kind::Norm { .. } => return Err(layer.refusal("a norm in groups is supported only within a channel gate")),
        Kind::ContextGate { affine, epsilon, groups } => {
            with(norm("context_gate", affine, *epsilon), json!({"groups": groups}))
        }
        Kind::Conv { affine, is_linear: true, .. } => {
            with(json!({"op": "linear"}), pair(writer, name, affine, &[input_channels]))
        }
        Kind::Conv { affine, window, groups, .. } => {
            let tensors = pair(writer, name, affine, &[input_channels / groups, window.height, window.width]);
            with(with(sliding("conv", window), tensors), json!({"groups": groups}))
        }
        Kind::Affine(affine) => with(json!({"op": "affine"}), pair(writer, name, affine, &[])),
        Kind::MaxPool { window, ceil } => {
            with(sliding("max_pool", window), json!({"kernel": window.height, "ceil": ceil}))
        }
        Kind::AveragePool(window) => with(sliding("average_pool", window), json!({"kernel": window.height})),
        &Kind::Pool(Pooling::Gem { exponent }) => {
            json!({"op": "gem", "p": writer.tensor(&format!("{name}.p"), &[1], &[exponent])})
        }
        Kind::Pool(Pooling::Mean) => json!({"op": "global_pool", "kind": "mean"}),
        Kind::Pool(Pooling::Max) => json!({"op": "global_pool", "kind": "max"}),
        Kind::Gate { squeeze, hidden, expand, is_hard } => {
            let (fc1, fc2) = (format!("{name}.fc1"), format!("{name}.fc2"));
            let gate = json!({
                "op": "gate",
                "fc1": pair(writer, &fc1, squeeze, &[input_channels]),
                "fc2": pair(writer, &fc2, expand, &[squeeze.bias.len()]),
            });
            let activated = json!({"hidden_activation": activation(writer, &fc1, hidden)});
            with_if(*is_hard, with_if(*hidden != Activation::Relu, gate, activated), json!({"hard": true}))
        }
        Kind::Concat => json!({"op": "concat"}),
        Kind::Tokens { prefix, positions } => {
            let mut tensor = |field: &str, shape: &[usize], values| json!({field: writer.tensor(&format!("{name}.{field}"), shape, values)});
            let leading = match prefix.len() / channels {
                0 => json!({}),
                1 => tensor("class_token", &[channels], prefix),
                count => tensor("prefix", &[count, channels], prefix),
            };
            with(
                with(json!({"op": "tokens"}), leading),
                tensor("positions", &[layer.shape.pixels(), channels], positions),
            )
        }
        Kind::Select(tokens) if tokens == &[0] => json!({"op": "class_token"}),
        Kind::Select(tokens) => json!({"op": "select", "tokens": tokens}),
        Kind::Attention { heads } => {
            let size = channels / heads;
            with_if(size != USUAL_HEAD_SIZE, json!({"op": "attention", "heads": heads}), json!({"head_size": size}))
        }
        Kind::NonLocal => json!({"op": "non_local"}),
        Kind::Piece(piece) => return Err(layer.refusal(&format!("it is supported only within {}", piece.uses()))),
        Kind::Image | Kind::Activate(_) => unreachable!("the image is no node, and `fuse` leaves no bare activation"),
    })
}
