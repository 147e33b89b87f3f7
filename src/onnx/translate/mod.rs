//! Walks ONNX's nodes. Those on constants are evaluated, and those on pictures become layers, or only a new layout.

mod activations;
mod arithmetic;
mod attention;
mod moves;
mod operators;
mod products;
mod spread;
mod statistics;
mod windows;

use std::collections::HashMap;
use std::rc::Rc;

use rten_onnx::onnx::NodeProto;

use super::budget::Budget;
use super::call::{Call, Lowered, require};
use super::constant::Constant;
use super::ends::Input;
use super::fold;
use super::layout::{self, Layout, Role};
use super::network::{Kind, Layer, Network};
use super::order::after_needs;
use crate::error::FormatError;
use crate::model::InputSpec;
use crate::model::graph::Shape;

const MAX_NODES: usize = 1 << 16;
const MAX_SIZE: usize = 1 << 16;

/// A layer's output, as ONNX sees it.
#[derive(Clone, PartialEq)]
struct Map {
    layer: usize,
    shape: Shape,
    layout: Layout,
}

impl Map {
    fn laid(&self, layout: Layout) -> Self {
        Self { layout, ..*self }
    }
}

#[derive(Clone)]
enum Value {
    Constant(Constant),
    Map(Map),
    /// A node's name, and why it cannot be run. That is an error only if the output depends on it.
    Refused(Rc<[String; 2]>),
}

pub(super) struct Translator<'a> {
    values: HashMap<String, Value>,
    layers: Vec<Layer>,
    opset: i64,
    pub budget: &'a mut Budget,
}

impl<'a> Translator<'a> {
    /// A file that leaves its batch open is read as it runs on one image.
    pub fn new(input: &Input, spec: &InputSpec, opset: i64, budget: &'a mut Budget) -> Self {
        let shape = Shape { height: spec.height, width: spec.width, channels: 3 };
        let (name, op, inputs) = ("image".into(), String::new(), Vec::new());
        let image = Layer { name, op, kind: Kind::Image, inputs, residual: None, activation: None, shape };
        let order = if input.has_channels_last { [0, 2, 3, 1] } else { [0, 1, 2, 3] };
        let layout = Layout::channels_first(input.batch.unwrap_or(1), shape).transposed(&order);
        let values = HashMap::from([(input.name.into(), Value::Map(Map { layer: 0, shape, layout }))]);
        Self { values, layers: vec![image], opset, budget }
    }

    pub fn define(&mut self, name: &str, constant: Constant) {
        self.values.insert(name.into(), Value::Constant(constant));
    }

    pub fn translate(mut self, nodes: &[NodeProto], output: &str) -> Result<Network, FormatError> {
        for index in self.running_order(nodes) {
            let call = Call::new(&nodes[index], index);
            let refused = |cause| [call.name.clone(), format!("{}: {cause}", call.op)];
            let outputs = self.outputs_of(&call);
            if self.values.len().max(self.layers.len()) > MAX_NODES {
                return Err(error(&refused(format!("the graph is past the limit of {MAX_NODES} values or layers"))));
            }
            let (outputs, rest) = match outputs {
                Ok(outputs) => (outputs, refused("only its first output is supported".into())),
                Err(cause) if self.budget.is_overdrawn() => return Err(error(&refused(cause))),
                Err(cause) => (Vec::new(), refused(cause)),
            };
            let rest = self.refusal_before(&call).unwrap_or_else(|| Value::Refused(rest.into()));
            let named = call.node.output.iter().cloned().zip(outputs.into_iter().chain(std::iter::repeat(rest)));
            self.values.extend(named.filter(|(name, _)| !name.is_empty()));
        }
        match self.values.get(output) {
            Some(Value::Refused(refused)) => Err(error(refused)),
            Some(Value::Map(map)) if is_one_vector_each(map) => Ok(Network { output: map.layer, layers: self.layers }),
            _ => Err(FormatError::Onnx(format!("its output {output:?} is not one vector for each image"))),
        }
    }

    /// ONNX asks for nodes in order, but tools that add casts to a graph often put them last.
    fn running_order(&self, nodes: &[NodeProto]) -> Vec<usize> {
        let outputs =
            nodes.iter().enumerate().rev().flat_map(|(index, node)| node.output.iter().zip(std::iter::repeat(index)));
        let makers: HashMap<_, _> =
            outputs.filter(|(name, _)| !name.is_empty() && !self.values.contains_key(*name)).collect();
        after_needs(nodes.len(), |index| nodes[index].input.iter().filter_map(|name| makers.get(name).copied()))
    }

    fn refusal_before(&self, call: &Call) -> Option<Value> {
        let mut inputs = call.node.input.iter().filter_map(|name| self.values.get(name));
        inputs.find(|value| matches!(value, Value::Refused(_))).cloned()
    }

    fn outputs_of(&mut self, call: &Call) -> Lowered<Vec<Value>> {
        let inputs = 0..call.node.input.len();
        let constants = inputs.clone().filter_map(|index| self.constant(call, index).ok());
        self.budget.spend(constants.map(|constant| constant.values.len()).sum())?;
        if call.op == "Shape" {
            let sizes = self.map(call, 0).map(|map| map.layout.sizes());
            let sizes = sizes.or_else(|_| self.constant(call, 0).map(|constant| constant.shape))?;
            let [start, end] = [call.integer("start", 0), call.integer("end", i64::MAX)].map(|bound| Some(vec![bound]));
            let cut = fold::slices(&[sizes.len()], [start, end, None, None])?.remove(0);
            let taken = cut.indices().into_iter().map(|axis| sizes[axis] as i64);
            Ok(vec![Value::Constant(Constant::integers(vec![cut.count], taken))])
        } else if call.op == "CastLike" && self.map(call, 1).is_ok() {
            Ok(vec![self.value(call, 0)?.clone()])
        } else if let Ok(constants) = inputs.map(|index| self.optional(call, index)).collect::<Lowered<Vec<_>>>() {
            let folded = fold::fold(call, &constants.iter().map(Option::as_ref).collect::<Vec<_>>())?;
            self.budget.spend(folded.iter().map(|constant| constant.values.len()).sum())?;
            Ok(folded.into_iter().map(Value::Constant).collect())
        } else {
            self.on_maps(call)
        }
    }

    fn value(&self, call: &Call, index: usize) -> Lowered<&Value> {
        let name = call.input(index).ok_or_else(|| format!("its input {index} is missing"))?;
        self.values.get(name).ok_or_else(|| format!("nothing before it gives its input {name:?}"))
    }

    fn constant(&self, call: &Call, index: usize) -> Lowered<Constant> {
        match self.value(call, index)? {
            Value::Constant(constant) => Ok(constant.clone()),
            _ => Err(format!("its input {index} must be a constant")),
        }
    }

    fn optional(&self, call: &Call, index: usize) -> Lowered<Option<Constant>> {
        call.input(index).map(|_| self.constant(call, index)).transpose()
    }

    fn map(&self, call: &Call, index: usize) -> Lowered<Map> {
        match self.value(call, index)? {
            Value::Map(map) => Ok(map.clone()),
            _ => Err(format!("its input {index} must not be a constant")),
        }
    }

    /// Earlier opsets have as an attribute what later ones have as an input.
    fn list(&self, call: &Call, index: usize, attribute: &str) -> Lowered<Option<Vec<i64>>> {
        let input = self.optional(call, index)?.map(|list| list.as_integers());
        Ok(input.or_else(|| call.integers(attribute).map(Vec::from)))
    }

    /// As [`list`](Self::list), for one number.
    fn number(&self, call: &Call, index: usize, attribute: &str) -> Lowered<Option<f32>> {
        let input = self.optional(call, index)?.map(|number| number.scalar()).transpose()?;
        Ok(input.or_else(|| call.attribute(attribute).map(|_| call.float(attribute, 0.0))))
    }

    fn push(
        &mut self,
        call: &Call,
        kind: impl Into<Kind>,
        inputs: &[&Map],
        shape: Shape,
        layout: Layout,
    ) -> Lowered<Map> {
        require(shape.channels.max(shape.height).max(shape.width) <= MAX_SIZE, "its output is too large")?;
        require(self.layers.len() <= MAX_NODES, "it makes too many layers")?;
        // A layer holds a weight and a bias for each channel, and its node's name.
        self.budget.spend(2 * shape.channels + call.name.len() + size_of::<Layer>())?;
        let (name, op, kind) = (call.name.clone(), call.op.clone(), kind.into());
        let inputs = inputs.iter().map(|map| map.layer).collect();
        self.layers.push(Layer { name, op, kind, inputs, residual: None, activation: None, shape });
        Ok(Map { layer: self.layers.len() - 1, shape, layout })
    }

    /// Adds a layer whose output is laid out as its input is.
    fn apply(&mut self, call: &Call, kind: impl Into<Kind>, x: &Map) -> Lowered<Map> {
        self.push(call, kind, &[x], x.shape, x.layout.clone())
    }
}

fn error([node, cause]: &[String; 2]) -> FormatError {
    FormatError::Node { node: node.clone(), cause: cause.clone() }
}

fn is_one_vector_each(map: &Map) -> bool {
    let of_one_image = map.layout.runs().into_iter().filter(|run| run.role != Role::Image);
    layout::joined(of_one_image) == layout::plain(Role::Channel, map.shape.channels)
}
