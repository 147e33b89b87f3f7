//! The operations that patterns are written in. One layer may be read as several of them.

use crate::model::graph::Pooling;
use crate::onnx::network::{Activation, Kind, Layer, Piece};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Operand {
    Layer(usize),
    Number(f32),
}

pub(super) struct Reading {
    pub name: &'static str,
    /// Whether its two operands may come in either order.
    pub commutes: bool,
    pub operands: fn(&Layer) -> Option<Vec<Operand>>,
}

/// A reading of the bare layers of some kinds. Its operands are their inputs, then any numbers.
macro_rules! bare {
    ($kind:pat $(, $number:expr)*) => {
        |layer| match layer.kind {
            $kind if layer.is_bare() => Some(inputs_and(layer, &[$($number),*])),
            _ => None,
        }
    };
}

pub(super) const READINGS: &[Reading] = &[
    // a·x + b, for numbers a and b
    ordered("line", |layer| Some(inputs_and(layer, &layer.line().filter(|_| layer.is_bare())?))),
    ordered("affine", bare!(Kind::Affine(_))),
    // a·x + y, as (x, a, y)
    ordered("scaled_sum", |layer| {
        let [weight, _] = layer.line().filter(|&[_, bias]| bias == 0.0 && layer.activation.is_none())?;
        Some([inputs_and(layer, &[weight]), vec![Operand::Layer(layer.residual?)]].concat())
    }),
    commuting("add", bare!(Kind::Piece(Piece::Add))),
    ordered("sub", bare!(Kind::Piece(Piece::Subtract))),
    commuting("mul", bare!(Kind::Piece(Piece::Multiply))),
    ordered("div", bare!(Kind::Piece(Piece::Divide))),
    commuting("max", bare!(Kind::Piece(Piece::Maximum))),
    ordered("floor", bare!(Kind::Piece(Piece::Floor(least)), least)),
    ordered("pow", bare!(Kind::Piece(Piece::Power(exponent)), exponent)),
    ordered("sigmoid", bare!(Kind::Piece(Piece::Sigmoid))),
    ordered("tanh", bare!(Kind::Piece(Piece::Tanh))),
    ordered("erf", bare!(Kind::Piece(Piece::Erf))),
    ordered("relu6", bare!(Kind::Activate(Activation::Relu6))),
    ordered("activation", bare!(Kind::Activate(_))),
    ordered("conv", bare!(Kind::Conv { .. })),
    ordered("dense_conv", bare!(Kind::Conv { groups: 1, .. })),
    ordered("rectified_conv", |layer| {
        let is_rectified = layer.residual.is_none() && layer.activation == Some(Activation::Relu);
        (is_rectified && matches!(layer.kind, Kind::Conv { .. })).then(|| inputs_and(layer, &[]))
    }),
    ordered("window", bare!(Kind::Conv { is_linear: false, .. } | Kind::MaxPool { .. } | Kind::AveragePool(_))),
    ordered("pad", bare!(Kind::Piece(Piece::Pad { .. }))),
    ordered("mean", bare!(Kind::Pool(Pooling::Mean) | Kind::Piece(Piece::Mean(_)))),
    // Each channel's mean over the pixels
    ordered("average", bare!(Kind::Pool(Pooling::Mean))),
    ordered("pool", bare!(Kind::Pool(_))),
    ordered("partial_pool", bare!(Kind::Piece(Piece::PartialPool(_)))),
    ordered("total", bare!(Kind::Piece(Piece::Total))),
    ordered("length", bare!(Kind::Piece(Piece::Length))),
    ordered("norm", bare!(Kind::Norm { .. })),
    ordered("instance_norm", bare!(Kind::InstanceNorm { .. })),
    ordered("scores", bare!(Kind::Piece(Piece::Scores { .. }))),
    ordered("softmax", bare!(Kind::Piece(Piece::Softmax(_)))),
    ordered("mix", bare!(Kind::Piece(Piece::Mix { .. }))),
    ordered("tokens", bare!(Kind::Tokens { .. })),
    ordered("channels", bare!(Kind::Piece(Piece::Channels(_)))),
    ordered("select", bare!(Kind::Select(_))),
    ordered("concat", bare!(Kind::Concat)),
    ordered("join", bare!(Kind::Piece(Piece::Join))),
];

const fn ordered(name: &'static str, operands: fn(&Layer) -> Option<Vec<Operand>>) -> Reading {
    Reading { name, commutes: false, operands }
}

const fn commuting(name: &'static str, operands: fn(&Layer) -> Option<Vec<Operand>>) -> Reading {
    Reading { name, commutes: true, operands }
}

fn inputs_and(layer: &Layer, numbers: &[f32]) -> Vec<Operand> {
    layer.inputs.iter().copied().map(Operand::Layer).chain(numbers.iter().copied().map(Operand::Number)).collect()
}
