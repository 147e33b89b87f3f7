//! Writes fused layers as a model file.

use std::collections::HashSet;

use serde_json::{Value, json};

use super::layer::{Kind, Layer, reader_counts};
use super::preprocessing::Preprocessing;
use crate::error::FormatError;
use crate::model::graph::{Affine, Pooling, Window};
use crate::model::{InputSpec, ModelWriter};

pub(super) fn model_file(
    mut layers: Vec<Layer>,
    mut last: usize,
    label: &str,
    mut input: InputSpec,
    preprocessing: &Preprocessing,
) -> Result<Vec<u8>, FormatError> {
    // The embedding node normalises, and applies a last batch norm in fp32.
    if matches!(layers[last].kind, Kind::UnitLength) {
        last = layers[last].input;
    }
    let mut writer = ModelWriter::default();
    let neck = match &layers[last] {
        layer @ Layer { kind: Kind::Affine(neck), .. } if layer.is_bare() => {
            last = layer.input;
            Some(pair(&mut writer, "neck", neck, &[]))
        }
        _ => None,
    };
    let readers = reader_counts(&layers, last);
    take_in_preprocessing(&mut layers, &readers, &mut input, preprocessing)?;

    let (mut names, mut taken) = (Vec::<String>::new(), HashSet::from(["image".to_owned(), "embedding".to_owned()]));
    for (index, layer) in layers.iter().enumerate() {
        let is_image = matches!(layer.kind, Kind::Image);
        let mut name = if is_image { "image".into() } else { layer.name.clone() };
        if readers[index] > 0 && !is_image {
            while !taken.insert(name.clone()) {
                name += &format!(" {index}");
            }
            let mut node = fields(&mut writer, &name, layer, layers[layer.input].shape.channels)?;
            node["input"] = json!(names[layer.input]);
            if let Some(second) = layer.second {
                node[if matches!(layer.kind, Kind::Concat) { "second" } else { "residual" }] = json!(names[second]);
            }
            if layer.is_rectified {
                node["activation"] = "relu".into();
            }
            writer.node(&name, node);
        }
        names.push(name);
    }
    writer.node("embedding", json!({"op": "embedding", "input": names[last], "neck": neck}));
    writer.finish(label, &input, &[])
}

/// Moves the network's own normalisation of the image into `input`, and its channel order into the first filter.
fn take_in_preprocessing(
    layers: &mut [Layer],
    readers: &[usize],
    input: &mut InputSpec,
    preprocessing: &Preprocessing,
) -> Result<(), FormatError> {
    for index in (1..layers.len()).filter(|&index| readers[index] > 0) {
        let (reads_image, is_bare) = (matches!(layers[layers[index].input].kind, Kind::Image), layers[index].is_bare());
        match &mut layers[index].kind {
            Kind::Affine(affine) if reads_image && is_bare && readers[0] == 1 => {
                if preprocessing.mean.is_none() && preprocessing.std.is_none() {
                    let cause =
                        "it normalises pixels itself, so name a preset (fast-reid does this), or a mean and std";
                    return Err(FormatError::Onnx(cause.into()));
                }
                for (channel, (weight, bias)) in affine.weight.iter().zip(&affine.bias).enumerate() {
                    let colour = if preprocessing.is_bgr { 2 - channel } else { channel };
                    input.std[colour] /= weight;
                    input.mean[colour] -= bias * input.std[colour];
                }
                layers[index].kind = Kind::Image;
            }
            Kind::Conv { affine, window, groups } if reads_image && preprocessing.is_bgr => {
                if *groups != 1 {
                    return Err(FormatError::Onnx("a first convolution in groups cannot take BGR".into()));
                }
                let taps = window.height * window.width;
                for filter in affine.weight.chunks_mut(3 * taps) {
                    let (blue, rest) = filter.split_at_mut(taps);
                    blue.swap_with_slice(&mut rest[taps..]);
                }
            }
            _ => {}
        }
    }
    Ok(())
}

/// `inner` is the weight's shape after its first axis.
fn pair(writer: &mut ModelWriter, name: &str, affine: &Affine, inner: &[usize]) -> Value {
    let outputs = [affine.bias.len()];
    json!({
        "weight": writer.tensor(&format!("{name}.weight"), &[&outputs, inner].concat(), &affine.weight),
        "bias": writer.tensor(&format!("{name}.bias"), &outputs, &affine.bias),
    })
}

fn fields(writer: &mut ModelWriter, name: &str, layer: &Layer, input_channels: usize) -> Result<Value, FormatError> {
    let with = |mut node: Value, more: Value| {
        more.as_object().into_iter().flatten().for_each(|(key, value)| node[key] = value.clone());
        node
    };
    let sliding =
        |op: &str, window: &Window| json!({"op": op, "stride": window.stride, "padding": window.padding.top()});
    Ok(match &layer.kind {
        Kind::Conv { affine, window, groups } => {
            let tensors = pair(writer, name, affine, &[input_channels / groups, window.height, window.width]);
            with(with(sliding("conv", window), tensors), json!({"groups": groups}))
        }
        Kind::Affine(affine) => with(json!({"op": "affine"}), pair(writer, name, affine, &[])),
        Kind::InstanceNorm { affine, epsilon } => {
            with(json!({"op": "instance_norm", "epsilon": epsilon}), pair(writer, name, affine, &[]))
        }
        Kind::MaxPool { window, ceil } => {
            with(sliding("max_pool", window), json!({"kernel": window.height, "ceil": ceil}))
        }
        Kind::AveragePool(window) => with(sliding("average_pool", window), json!({"kernel": window.height})),
        &Kind::Pool(Pooling::Gem { exponent }) => {
            json!({"op": "gem", "p": writer.tensor(&format!("{name}.p"), &[1], &[exponent])})
        }
        Kind::Pool(Pooling::Mean) => json!({"op": "global_pool", "kind": "mean"}),
        Kind::Pool(Pooling::Max) => json!({"op": "global_pool", "kind": "max"}),
        Kind::Gate { squeeze, expand } => json!({
            "op": "gate",
            "fc1": pair(writer, &format!("{name}.fc1"), squeeze, &[input_channels]),
            "fc2": pair(writer, &format!("{name}.fc2"), expand, &[squeeze.bias.len()]),
        }),
        Kind::Concat => json!({"op": "concat"}),
        _ => {
            let cause = format!(
                "{}: it is supported only within a channel gate, IBN, GeM or a last L2 normalisation",
                layer.op
            );
            return Err(FormatError::Node { node: layer.name.clone(), cause });
        }
    })
}
