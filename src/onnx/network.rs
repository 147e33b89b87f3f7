//! The dataflow graph between ONNX and a model file. Its values are feature maps, whatever layout the file gave them.

use super::order::after_needs;
use crate::error::FormatError;
use crate::model::graph::{Affine, Padding, Pooling, Shape, Window};

#[derive(Clone, PartialEq)]
pub(super) enum Activation {
    Relu,
    Relu6,
    /// One slope, or one for each channel.
    Leaky(Vec<f32>),
    Elu(f32),
    Silu,
    HardSwish,
    Gelu,
    GeluTanh,
    QuickGelu,
}

/// Which of a map's values share a mean.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Extent {
    /// Runs of neighbouring channels.
    pub groups: usize,
    pub spans_pixels: bool,
}

impl Extent {
    pub const TOKEN: Self = Self { groups: 1, spans_pixels: false };
    pub const MAP: Self = Self { groups: 1, spans_pixels: true };
}

#[derive(Clone)]
pub(super) enum Kind {
    Image,
    /// Its weight is `[out][in / groups][height][width]`. A linear one is a matrix product over several tokens.
    Conv {
        affine: Affine,
        window: Window,
        groups: usize,
        is_linear: bool,
    },
    /// With weights of one it is only its residual and activation.
    Affine(Affine),
    /// It covers as many leading channels as `affine` has.
    InstanceNorm {
        affine: Affine,
        epsilon: f32,
    },
    /// Any norm whose channels share statistics.
    Norm {
        affine: Affine,
        epsilon: f32,
        extent: Extent,
    },
    MaxPool {
        window: Window,
        ceil: bool,
    },
    AveragePool(Window),
    Pool(Pooling),
    Gate {
        squeeze: Affine,
        hidden: Activation,
        expand: Affine,
        is_hard: bool,
    },
    ContextGate {
        affine: Affine,
        epsilon: f32,
        groups: usize,
    },
    Concat,
    /// Both are `[tokens][channels]`, and the positions cover the prefix too.
    Tokens {
        prefix: Vec<f32>,
        positions: Vec<f32>,
    },
    /// Some of the input's pixels.
    Select(Vec<usize>),
    Attention {
        heads: usize,
    },
    NonLocal,
    /// Any but ReLU. It joins a neighbour only once patterns have had their look at it.
    Activate(Activation),
    Piece(Piece),
}

/// What no back end runs, so that it must become part of a pattern.
#[derive(Clone, PartialEq)]
pub(super) enum Piece {
    /// Some of the input's channels.
    Channels(Vec<usize>),
    /// One input's pixels, then the other's.
    Join,
    Pad {
        padding: Padding,
        fill: f32,
    },
    /// A mean that channels share.
    Mean(Extent),
    /// Pooling over rows or over columns alone.
    PartialPool(Pooling),
    /// The sum of a pixel's channels.
    Total,
    /// The root of that of their squares.
    Length,
    UnitLength,
    Floor(f32),
    Power(f32),
    Sigmoid,
    Tanh,
    Erf,
    IsNan,
    /// The second input of these may be smaller, and is then repeated.
    Add,
    Subtract,
    Multiply,
    Divide,
    Maximum,
    /// Queries times keys. A pixel's channels are each head's score for each key.
    Scores {
        heads: usize,
    },
    /// Over runs of so many channels.
    Softmax(usize),
    /// Scores times values.
    Mix {
        heads: usize,
    },
}

impl Piece {
    /// What it can be a part of, for a message.
    pub fn uses(&self) -> &'static str {
        match self {
            Self::Channels(_) => "IBN or attention, or before a convolution of one group",
            Self::Join => "a rearrangement of one map's tokens",
            Self::Pad { .. } => "the padding of a convolution or pool",
            Self::Mean(_) | Self::Add | Self::Subtract => "a norm",
            Self::PartialPool(_) => "pooling over the whole map",
            Self::Total | Self::Length | Self::UnitLength => "a last L2 normalisation",
            Self::Floor(_) | Self::Power(_) | Self::Divide => "a norm, GELU, GeM or a last L2 normalisation",
            Self::Sigmoid | Self::Multiply => "a channel gate, a norm or a known activation",
            Self::Tanh | Self::Erf => "GELU",
            Self::Maximum => "a leaky ReLU",
            Self::Scores { .. } | Self::Softmax(_) | Self::Mix { .. } | Self::IsNan => {
                "a non-local block, or attention with no mask or bias"
            }
        }
    }
}

impl From<Piece> for Kind {
    fn from(piece: Piece) -> Self {
        Self::Piece(piece)
    }
}

/// It computes activation(kind(inputs) + residual).
#[derive(Clone)]
pub(super) struct Layer {
    /// The ONNX node's name and operator.
    pub name: String,
    pub op: String,
    pub kind: Kind,
    pub inputs: Vec<usize>,
    pub residual: Option<usize>,
    pub activation: Option<Activation>,
    pub shape: Shape,
}

impl Layer {
    /// Whether nothing follows its own operation.
    pub fn is_bare(&self) -> bool {
        self.residual.is_none() && self.activation.is_none()
    }

    /// Whether its own operation changes nothing.
    pub fn is_identity(&self) -> bool {
        self.line() == Some([1.0, 0.0])
    }

    /// The weight and bias of an affine whose channels all have the same.
    pub fn line(&self) -> Option<[f32; 2]> {
        let Kind::Affine(Affine { weight, bias }) = &self.kind else { return None };
        let shared = |values: &[f32]| values.first().copied().filter(|first| values.iter().all(|value| value == first));
        Some([shared(weight)?, shared(bias)?])
    }

    pub fn reads(&self) -> impl Iterator<Item = usize> {
        self.inputs.iter().copied().chain(self.residual)
    }

    /// A bare layer of the same name and shape.
    pub fn recast(&self, kind: impl Into<Kind>, inputs: &[usize]) -> Self {
        let (name, op, kind, inputs) = (self.name.clone(), self.op.clone(), kind.into(), inputs.into());
        Self { name, op, kind, inputs, residual: None, activation: None, shape: self.shape }
    }

    pub fn refusal(&self, cause: &str) -> FormatError {
        FormatError::Node { node: self.name.clone(), cause: format!("{}: {cause}", self.op) }
    }
}

/// Layer 0 is the image. Layers that the output does not depend on stay, so that indices hold.
pub(super) struct Network {
    pub layers: Vec<Layer>,
    pub output: usize,
}

impl Network {
    /// How many of the layers that the output depends on read each layer. The output counts as one reader.
    pub fn reader_counts(&self) -> Vec<usize> {
        let (mut readers, mut unread) = (vec![0; self.layers.len()], vec![self.output]);
        while let Some(layer) = unread.pop() {
            readers[layer] += 1;
            if readers[layer] == 1 {
                unread.extend(self.layers[layer].reads());
            }
        }
        readers
    }

    /// The layers that the output depends on, after the image, in the order that they run.
    pub fn running_order(&self) -> Vec<usize> {
        let readers = self.reader_counts();
        let (readers, layers) = (&readers, &self.layers);
        let mut order = after_needs(layers.len(), |layer| layers[layer].reads().filter(move |_| readers[layer] > 0));
        order.retain(|&layer| layer > 0 && readers[layer] > 0);
        order
    }
}
