//! Sums, differences, products and quotients, value by value.

use super::{Map, Translator, Value};
use crate::model::graph::{Affine, Shape};
use crate::onnx::call::{Call, Lowered, require};
use crate::onnx::constant::Constant;
use crate::onnx::layout::{Layout, Role};
use crate::onnx::network::{Kind, Piece};

impl Translator<'_> {
    pub(super) fn arithmetic(&mut self, call: &Call) -> Lowered<Map> {
        match (call.op.as_str(), self.value(call, 0)?.clone(), self.value(call, 1)?.clone()) {
            ("Add", Value::Map(a), Value::Map(b)) => self.between_maps(call, Piece::Add, &a, &b),
            ("Sub", Value::Map(a), Value::Map(b)) => self.between_maps(call, Piece::Subtract, &a, &b),
            ("Mul", Value::Map(a), Value::Map(b)) if a == b => self.apply(call, Piece::Power(2.0), &a),
            ("Mul", Value::Map(a), Value::Map(b)) => self.between_maps(call, Piece::Multiply, &a, &b),
            (_, Value::Map(a), Value::Map(b)) => self.between_maps(call, Piece::Divide, &a, &b),
            ("Add", Value::Map(x), Value::Constant(term)) | ("Add", Value::Constant(term), Value::Map(x)) => {
                self.plus(call, &x, &term)
            }
            ("Mul", Value::Map(x), Value::Constant(factor)) | ("Mul", Value::Constant(factor), Value::Map(x)) => {
                self.with_constant(call, &x, &factor, |factor| (factor, 0.0))
            }
            ("Sub", Value::Map(x), Value::Constant(term)) => self.with_constant(call, &x, &term, |term| (1.0, -term)),
            ("Sub", Value::Constant(term), Value::Map(x)) => self.with_constant(call, &x, &term, |term| (-1.0, term)),
            (_, Value::Map(x), Value::Constant(divisor)) => {
                self.with_constant(call, &x, &divisor, |divisor| (divisor.recip(), 0.0))
            }
            _ => {
                let (dividend, x) = (self.constant(call, 0)?, self.map(call, 1)?);
                let inverse = self.apply(call, Piece::Power(-1.0), &x)?;
                if *dividend.values == [1.0] {
                    return Ok(inverse.laid(x.layout.of_rank(dividend.shape.len())));
                }
                self.with_constant(call, &inverse, &dividend, |dividend| (dividend, 0.0))
            }
        }
    }

    pub(super) fn sum_of_inputs(&mut self, call: &Call) -> Lowered<Map> {
        (1..call.node.input.len()).try_fold(self.map(call, 0)?, |sum, index| self.plus_optional(call, &sum, index))
    }

    /// Adds an input of either kind, unless it is left out.
    pub(super) fn plus_optional(&mut self, call: &Call, x: &Map, index: usize) -> Lowered<Map> {
        if let Ok(term) = self.map(call, index) {
            return self.between_maps(call, Piece::Add, x, &term);
        }
        self.optional(call, index)?.map_or_else(|| Ok(x.clone()), |term| self.plus(call, x, &term))
    }

    /// A term that differs from pixel to pixel is a transformer's positions.
    pub(super) fn plus(&mut self, call: &Call, x: &Map, term: &Constant) -> Lowered<Map> {
        if x.per_channel(term).is_ok() {
            return self.with_constant(call, x, term, |term| (1.0, term));
        }
        let kind = Kind::Tokens { prefix: Vec::new(), positions: x.per_value(term, self.budget)? };
        self.push(call, kind, &[x], Shape::rows(x.shape.pixels(), x.shape.channels), x.layout.of_rank(term.shape.len()))
    }

    /// `line` gives a channel's weight and bias from its value of the constant.
    fn with_constant(
        &mut self,
        call: &Call,
        x: &Map,
        constant: &Constant,
        line: fn(f32) -> (f32, f32),
    ) -> Lowered<Map> {
        let (weight, bias) = x.per_channel(constant)?.into_iter().map(line).unzip();
        self.push(call, Kind::Affine(Affine { weight, bias }), &[x], x.shape, x.layout.of_rank(constant.shape.len()))
    }

    pub(super) fn between_maps(&mut self, call: &Call, piece: Piece, a: &Map, b: &Map) -> Lowered<Map> {
        let commutes = !matches!(piece, Piece::Subtract | Piece::Divide);
        let (a, b) = if commutes && a.shape.len() < b.shape.len() { (b, a) } else { (a, b) };
        let layout = broadcast(a, b)?;
        let (x, weight, residual) = match piece {
            Piece::Add if a.shape.len() == b.shape.len() => (a, 1.0, b),
            Piece::Subtract if a.shape.len() == b.shape.len() => (b, -1.0, a),
            _ => return self.push(call, piece, &[a, b], a.shape, layout),
        };
        let sum = self.line(call, &x.laid(layout), weight, 0.0)?;
        self.layers[sum.layer].residual = Some(residual.layer);
        Ok(sum)
    }
}

/// The result's layout, if each value of `small` meets its own pixel or all of them, and its own group of channels.
fn broadcast(large: &Map, small: &Map) -> Lowered<Layout> {
    let rank = large.layout.rank().max(small.layout.rank());
    let (layout, group) = (large.layout.of_rank(rank), large.shape.channels / small.shape.channels);
    let other = small.layout.of_rank(rank).rescaled(1, group);
    let axes_fit = layout.axes.iter().zip(&other.axes).zip(layout.sizes().into_iter().zip(other.sizes())).all(
        |((axis, other), (size, other_size))| {
            axis == other || other.is_empty() || size == other_size && other.iter().all(|run| run.role == Role::Repeat)
        },
    );
    let fits = axes_fit
        && group * small.shape.channels == large.shape.channels
        && [1, large.shape.pixels()].contains(&small.shape.pixels());
    let [large, small] = [large, small].map(|map| map.layout.sizes());
    require(fits, &format!("it is not supported between these maps of {large:?} and {small:?}")).map(|()| layout)
}
