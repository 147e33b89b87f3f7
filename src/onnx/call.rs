//! One ONNX node, with its attributes by name.

use rten_onnx::onnx::{AttributeProto, NodeProto};

/// Why a node cannot be lowered. The caller adds the node's name.
pub(super) type Lowered<T> = Result<T, String>;

pub(super) fn require(holds: bool, cause: &str) -> Lowered<()> {
    if holds { Ok(()) } else { Err(cause.into()) }
}

pub(super) fn is_standard(domain: &Option<String>) -> bool {
    matches!(domain.as_deref(), None | Some("" | "ai.onnx"))
}

pub(super) struct Call<'a> {
    pub node: &'a NodeProto,
    pub name: String,
    /// Operators of other domains carry that domain, as `com.microsoft.Gelu` does.
    pub op: String,
}

impl<'a> Call<'a> {
    pub fn new(node: &'a NodeProto, index: usize) -> Self {
        let kind = node.op_type.as_deref().unwrap_or_default();
        let op = if is_standard(&node.domain) {
            kind.into()
        } else {
            format!("{}.{kind}", node.domain.as_deref().unwrap_or_default())
        };
        let name = node.name.clone().filter(|name| !name.is_empty()).unwrap_or_else(|| format!("{op} {index}"));
        Self { node, name, op }
    }

    /// The name of an input, unless it is left out.
    pub fn input(&self, index: usize) -> Option<&'a str> {
        self.node.input.get(index).map(String::as_str).filter(|name| !name.is_empty())
    }

    pub fn attribute(&self, name: &str) -> Option<&'a AttributeProto> {
        self.node.attribute.iter().find(|attribute| attribute.name.as_deref() == Some(name))
    }

    pub fn integer(&self, name: &str, default: i64) -> i64 {
        self.attribute(name).map_or(default, |attribute| attribute.i.unwrap_or(0))
    }

    pub fn float(&self, name: &str, default: f32) -> f32 {
        self.attribute(name).map_or(default, |attribute| attribute.f.unwrap_or(0.0))
    }

    pub fn integers(&self, name: &str) -> Option<&'a [i64]> {
        self.attribute(name).map(|attribute| attribute.ints.as_slice())
    }

    pub fn floats(&self, name: &str) -> &'a [f32] {
        self.attribute(name).map_or(&[], |attribute| &attribute.floats)
    }

    pub fn text(&self, name: &str) -> Option<&'a str> {
        self.attribute(name)?.s.as_deref()
    }
}

/// An axis or index that may count from the end.
pub(super) fn place(index: i64, len: usize) -> Lowered<usize> {
    let place = if index < 0 { index.saturating_add(len as i64) } else { index };
    usize::try_from(place).ok().filter(|&place| place < len).ok_or_else(|| format!("{index} is outside {len} places"))
}

/// Transpose's new order of `rank` axes.
pub(super) fn permutation(call: &Call, rank: usize) -> Lowered<Vec<usize>> {
    let order = call.integers("perm").map_or_else(|| (0..rank as i64).rev().collect(), Vec::from);
    require(order.len() == rank && (0..rank as i64).all(|axis| order.contains(&axis)), "its axes are no permutation")?;
    Ok(order.into_iter().map(|axis| axis as usize).collect())
}
