//! A network between ONNX and our graph: one layer for each node that works on pictures, in the order that they run.

use std::ops::Range;

use crate::model::graph::{Affine, Pooling, Shape, Window};

#[derive(Clone)]
pub(super) enum Kind {
    Image,
    /// Its weight is `[out][in / groups][height][width]`.
    Conv {
        affine: Affine,
        window: Window,
        groups: usize,
    },
    /// With weights of one it is ONNX's Add or Relu.
    Affine(Affine),
    InstanceNorm {
        affine: Affine,
        epsilon: f32,
    },
    MaxPool {
        window: Window,
        ceil: bool,
    },
    AveragePool(Window),
    Pool(Pooling),
    Gate {
        squeeze: Affine,
        expand: Affine,
    },
    Concat,
    // The rest run only as parts of a pattern.
    Channels(Range<usize>),
    Sigmoid,
    Multiply,
    Floor(f32),
    Power(f32),
    Length,
    UnitLength,
}

#[derive(Clone)]
pub(super) struct Layer {
    /// The ONNX node's name and operator, for messages.
    pub name: String,
    pub op: String,
    pub kind: Kind,
    pub input: usize,
    /// A residual, or the other operand.
    pub second: Option<usize>,
    pub is_rectified: bool,
    pub shape: Shape,
}

impl Layer {
    /// Whether nothing follows its own operation.
    pub fn is_bare(&self) -> bool {
        self.second.is_none() && !self.is_rectified
    }
}

/// How many of the layers that `last` depends on read each layer. The output counts as one reader.
pub(super) fn reader_counts(layers: &[Layer], last: usize) -> Vec<usize> {
    let mut readers = vec![0; layers.len()];
    readers[last] = 1;
    for (index, layer) in layers.iter().enumerate().skip(1).rev() {
        if readers[index] > 0 {
            [layer.input].into_iter().chain(layer.second).for_each(|read| readers[read] += 1);
        }
    }
    readers
}
