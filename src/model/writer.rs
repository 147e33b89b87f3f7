//! Builds a model file in memory.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::schema::{Node, Op};
use super::{Domain, FORMAT, InputSpec};
use crate::container::Tensor;
use crate::error::FormatError;

#[derive(Default)]
pub(crate) struct ModelWriter {
    pub tensors: BTreeMap<String, Tensor>,
    pub nodes: Vec<Node>,
}

impl ModelWriter {
    /// Returns the name.
    pub fn tensor(&mut self, name: &str, shape: &[usize], values: &[f32]) -> String {
        self.tensors.insert(name.into(), Tensor::from_values(shape, values));
        name.into()
    }

    /// Returns the name.
    pub fn node(&mut self, name: &str, input: &str, op: Op) -> String {
        self.nodes.push(Node { name: name.into(), input: input.into(), op });
        name.into()
    }

    pub fn finish(self, architecture: &str, input: &InputSpec, domains: &[Domain]) -> Result<Vec<u8>, FormatError> {
        let is_newer = |node: &Node| node.needs_version_2().is_some();
        let mut metadata = FORMAT.metadata(if self.nodes.iter().any(is_newer) { 2 } else { 1 });
        metadata.insert("architecture".into(), architecture.into());
        // Through text, since `json!` would widen 0.485 to 0.48500001430511475.
        let input = serde_json::to_string(input).and_then(|text| text.parse::<Value>());
        let input = input.map_err(|cause| FormatError::Metadata { key: "input", cause: cause.to_string() })?;
        let described =
            [("input", input), ("domains", json!(domains)), ("graph", self.nodes.iter().map(stored).collect())];
        metadata.extend(described.map(|(key, value)| (key.into(), value.to_string())));
        safetensors::serialize(self.tensors, Some(metadata)).map_err(|cause| FormatError::Container(cause.to_string()))
    }
}

/// An earlier engine refuses a field that it does not know, even a null one. A null `neck` stays, because the fingerprints of
/// ONNX files hash this text.
fn stored(node: &Node) -> Value {
    let mut fields = json!(node);
    fields.as_object_mut().into_iter().for_each(|fields| fields.retain(|key, value| !value.is_null() || key == "neck"));
    fields
}

#[cfg(test)]
mod tests {
    use crate::model::builder::{Builder, Epilogue, Function};
    use crate::model::graph::Window;
    use crate::model::schema::PoolKind;

    #[test]
    fn a_file_has_the_lowest_version_that_holds_its_graph() {
        let version = |activation, dilation| {
            let (mut net, image) = Builder::new((5, 5), 0);
            let (window, epilogue) =
                (Window { dilation, ..Window::THREE_BY_THREE }, Epilogue { residual: None, activation });
            let x = net.conv(&image, 8, window, 1, epilogue);
            let pooled = net.pool(&x, PoolKind::Mean);
            net.finish(&pooled).0.container.version
        };
        assert_eq!([version(Some(Function::Gelu), 1), version(Some(Function::Silu), 1), version(None, 2)], [1, 2, 2]);
    }
}
