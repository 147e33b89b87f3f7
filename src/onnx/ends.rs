//! Where pictures enter an ONNX graph, and where embeddings leave it.

use std::collections::HashSet;

use rten_onnx::onnx::{GraphProto, ValueInfoProto};

use crate::error::FormatError;

pub(super) struct Input<'a> {
    pub name: &'a str,
    /// These three are given where the file fixes them.
    pub batch: Option<usize>,
    pub height: Option<usize>,
    pub width: Option<usize>,
    pub has_channels_last: bool,
}

fn name_of(value: &ValueInfoProto) -> &str {
    value.name.as_deref().unwrap_or_default()
}

/// For a message, which a file must not be able to make long.
fn listed<'a>(values: impl IntoIterator<Item = &'a ValueInfoProto>) -> String {
    const MOST: usize = 8;
    let mut names: Vec<_> = values.into_iter().take(MOST + 1).map(|value| format!("{:?}", name_of(value))).collect();
    if let Some(more) = names.get_mut(MOST) {
        *more = "and more".into();
    }
    names.join(", ")
}

pub(super) fn input(graph: &GraphProto) -> Result<Input<'_>, FormatError> {
    // Older exporters list the weights among the inputs.
    let weights: HashSet<_> = graph.initializer.iter().map(|tensor| &tensor.name).collect();
    let inputs: Vec<_> = graph.input.iter().filter(|input| !weights.contains(&input.name)).collect();
    let [input] = inputs[..] else {
        let (count, names) = (inputs.len(), listed(inputs));
        return Err(FormatError::Onnx(format!("it has {count} inputs ({names}), but images must be the only one")));
    };
    let shape = input.r#type.as_ref().and_then(|kind| kind.tensor_type.as_ref()?.shape.as_ref());
    let fixed = |size: Option<i64>| size.filter(|size| (1..=1 << 20).contains(size)).map(|size| size as usize);
    let sizes: Vec<_> = shape.iter().flat_map(|shape| &shape.dim).map(|axis| fixed(axis.dim_value)).collect();
    let name = name_of(input);
    match sizes[..] {
        [batch, height, width, Some(3)] if height != Some(3) => {
            Ok(Input { name, batch, height, width, has_channels_last: true })
        }
        [batch, Some(3) | None, height, width] => Ok(Input { name, batch, height, width, has_channels_last: false }),
        _ => Err(FormatError::Onnx(format!(
            "its input {name:?} is neither [batch, 3, height, width] nor [batch, height, width, 3]"
        ))),
    }
}

/// What is `wanted` may be any node's output.
pub(super) fn output<'a>(graph: &'a GraphProto, wanted: Option<&'a str>) -> Result<&'a str, FormatError> {
    let (count, names) = (graph.output.len(), listed(&graph.output));
    match (wanted, graph.output.as_slice()) {
        (None, [only]) => Ok(name_of(only)),
        (None, _) => Err(FormatError::Onnx(format!(
            "it has {count} outputs ({names}), so name the one that is the embedding, as --onnx-output does"
        ))),
        (Some(name), _) if graph.node.iter().flat_map(|node| &node.output).any(|output| output == name) => Ok(name),
        (Some(name), _) => Err(FormatError::Onnx(format!("it has no output {name:?}; it has {names}"))),
    }
}
