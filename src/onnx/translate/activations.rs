//! The activations that take more than a name.

use super::{Map, Translator};
use crate::model::graph::Affine;
use crate::onnx::call::{Call, Lowered, require};
use crate::onnx::network::{Activation, Kind, Piece};

/// Exporters write "no limit" as the largest number of the tensor's type.
const NO_LIMIT: f32 = half::f16::MAX.to_f32_const();

impl Translator<'_> {
    pub(super) fn rectify(&mut self, call: &Call, x: &Map) -> Lowered<Map> {
        let map = self.line(call, x, 1.0, 0.0)?;
        self.layers[map.layer].activation = Some(Activation::Relu);
        Ok(map)
    }

    pub(super) fn line(&mut self, call: &Call, x: &Map, weight: f32, bias: f32) -> Lowered<Map> {
        self.apply(call, Kind::Affine(Affine::uniform(x.shape.channels, weight, bias)), x)
    }

    pub(super) fn scaled(&mut self, call: &Call, x: Map, scale: f32) -> Lowered<Map> {
        if scale == 1.0 { Ok(x) } else { self.line(call, &x, scale, 0.0) }
    }

    pub(super) fn clip(&mut self, call: &Call, x: &Map, low: Option<f32>, high: Option<f32>) -> Lowered<Map> {
        match (low, high.filter(|&high| high < NO_LIMIT)) {
            // This only keeps a length from being zero.
            _ if matches!(self.layers[x.layer].kind, Kind::Piece(Piece::Length)) => Ok(x.clone()),
            (Some(0.0), None) => self.rectify(call, x),
            (Some(floor), None) => self.apply(call, Piece::Floor(floor), x),
            (Some(0.0), Some(6.0)) => self.apply(call, Kind::Activate(Activation::Relu6), x),
            (Some(0.0), Some(high)) if high > 0.0 => self.scaled_relu6(call, x, [6.0 / high, 0.0], high / 6.0),
            _ => Err("an upper limit is supported only with a lower one of 0".into()),
        }
    }

    pub(super) fn hard_sigmoid(&mut self, call: &Call, x: &Map, alpha: f32, beta: f32) -> Lowered<Map> {
        self.scaled_relu6(call, x, [6.0 * alpha, 6.0 * beta], 1.0 / 6.0)
    }

    fn scaled_relu6(&mut self, call: &Call, x: &Map, [weight, bias]: [f32; 2], scale: f32) -> Lowered<Map> {
        let stretched = self.line(call, x, weight, bias)?;
        let clipped = self.apply(call, Kind::Activate(Activation::Relu6), &stretched)?;
        self.line(call, &clipped, scale, 0.0)
    }

    /// x · sigmoid(alpha · x), in pieces, since only patterns know which alphas can be run.
    pub(super) fn swish(&mut self, call: &Call, x: &Map, alpha: f32) -> Lowered<Map> {
        let scaled = self.scaled(call, x.clone(), alpha)?;
        let gate = self.apply(call, Piece::Sigmoid, &scaled)?;
        self.push(call, Piece::Multiply, &[x, &gate], x.shape, x.layout.clone())
    }

    pub(super) fn prelu(&mut self, call: &Call, x: &Map) -> Lowered<Map> {
        let slopes = x.per_channel(&self.constant(call, 1)?)?;
        self.apply(call, Kind::Activate(Activation::Leaky(slopes)), x)
    }

    pub(super) fn biased(&mut self, call: &Call, x: &Map, activation: Activation) -> Lowered<Map> {
        let x = self.plus_optional(call, x, 1)?;
        self.apply(call, Kind::Activate(activation), &x)
    }

    /// Max or Min.
    pub(super) fn extremum(&mut self, call: &Call) -> Lowered<Map> {
        require(call.node.input.len() == 2, "it must have two inputs")?;
        let (x, other) = self.map(call, 0).map(|x| (x, 1)).or_else(|_| self.map(call, 1).map(|x| (x, 0)))?;
        let before = &self.layers[x.layer];
        match (call.op.as_str(), self.map(call, other)) {
            ("Max", Ok(y)) => self.between_maps(call, Piece::Maximum, &x, &y),
            ("Max", _) if matches!(before.kind, Kind::Piece(Piece::Length)) => Ok(x),
            ("Max", _) => self.clip(call, &x, Some(self.constant(call, other)?.scalar()?), None),
            // Until layers are fused, a ReLU is one of its own.
            _ if before.activation == Some(Activation::Relu) => {
                let unrectified = Map { layer: before.inputs[0], ..x };
                self.clip(call, &unrectified, Some(0.0), Some(self.constant(call, other)?.scalar()?))
            }
            _ => Err("it is supported only after a ReLU".into()),
        }
    }
}
