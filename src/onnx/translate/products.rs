//! Matrix products: of a map and weights, and the two of attention.

use super::moves::with_axis;
use super::windows::bias;
use super::{Map, Translator};
use crate::model::graph::{Affine, Shape, Window};
use crate::onnx::call::{Call, Lowered, require};
use crate::onnx::constant::Constant;
use crate::onnx::layout::{self, Axis, Layout, Role, plain};
use crate::onnx::network::{Kind, Piece};

/// A map as a stack of matrices.
struct Matrices {
    stack: Layout,
    /// The axis that a product keeps, and the one that it sums over.
    kept: Axis,
    summed: Axis,
}

impl Map {
    /// With its last two axes swapped.
    pub(super) fn turned(&self) -> Self {
        let mut layout = self.layout.of_rank(2);
        let rank = layout.rank();
        layout.axes.swap(rank - 2, rank - 1);
        self.laid(layout)
    }

    fn matrices(&self, rank: usize) -> Matrices {
        let mut axes = self.layout.of_rank(rank).axes;
        let (summed, kept) = (axes.pop().unwrap_or_default(), axes.pop().unwrap_or_default());
        Matrices { stack: Layout { axes }, kept, summed }
    }

    fn pixels(&self) -> Axis {
        plain(Role::Pixel, self.shape.pixels())
    }
}

impl Translator<'_> {
    pub(super) fn gemm(&mut self, call: &Call, x: &Map) -> Lowered<Map> {
        let x = if call.integer("transA", 0) != 0 { &x.turned() } else { x };
        let Ok(residual) = self.map(call, 2) else {
            return self.linear(call, x, &self.constant(call, 1)?, self.optional(call, 2)?);
        };
        require(call.float("beta", 1.0) == 1.0, "a map that it adds cannot be scaled")?;
        let product = self.linear(call, x, &self.constant(call, 1)?, None)?;
        self.between_maps(call, Piece::Add, &product, &residual)
    }

    pub(super) fn fused_gemm(&mut self, call: &Call, x: &Map) -> Lowered<Map> {
        let product = self.gemm(call, x)?;
        let parameter = |name| call.attribute(name).map(|_| call.float(name, 0.0));
        let parameters = ["activation_alpha", "activation_beta"].map(parameter);
        self.function(call, &product, call.text("activation").unwrap_or_default(), parameters)
    }

    /// ONNX Runtime's fused one also transposes and scales.
    pub(super) fn matmul(&mut self, call: &Call) -> Lowered<Map> {
        let operand = |index, side| {
            let mut x = self.map(call, index)?;
            if call.integer(&format!("transBatch{side}"), 0) != 0 && x.layout.rank() > 2 {
                let stack_and_rows = ..x.layout.rank() - 1;
                x.layout.axes[stack_and_rows].rotate_left(1);
            }
            Lowered::Ok(if call.integer(&format!("trans{side}"), 0) != 0 { x.turned() } else { x })
        };
        let (a, b, alpha) = (operand(0, 'A')?, operand(1, 'B'), call.float("alpha", 1.0));
        let Ok(b) = b else {
            // The scale comes first, since it may have been the last step of an activation.
            let a = self.scaled(call, a, alpha)?;
            return self.linear(call, &a, &self.constant(call, 1)?, None);
        };
        let product = self.product(call, &a, &b)?;
        self.scaled(call, product, alpha)
    }

    /// Over the last axis, which holds all channels. If it holds all pixels too, the filter covers the map.
    pub(super) fn linear(
        &mut self,
        call: &Call,
        x: &Map,
        matrix: &Constant,
        given_bias: Option<Constant>,
    ) -> Lowered<Map> {
        let (from, last) = (x.shape, x.layout.rank().checked_sub(1).ok_or("its input has no axes")?);
        let (summed, inputs) = (&x.layout.axes[last], x.layout.sizes()[last]);
        let taps = layout::count(summed, Role::Pixel);
        let fits = layout::count(summed, Role::Channel) == from.channels && inputs == taps * from.channels;
        require(fits && [1, from.pixels()].contains(&taps), "its input's last axis must hold all the channels")?;
        let is_transposed = call.integer("transB", 0) != 0;
        let outputs = match matrix.shape[..] {
            [outputs, columns] if is_transposed && columns == inputs => outputs,
            [rows, outputs] if !is_transposed && rows == inputs => outputs,
            _ => 0,
        };
        require(outputs > 0, &format!("its weight {:?} does not fit {inputs} values", matrix.shape))?;

        let scale = |name| if call.op.ends_with("Gemm") { call.float(name, 1.0) } else { 1.0 };
        let (alpha, beta) = (scale("alpha"), scale("beta"));
        let (channels, pixels) = (layout::places(summed, Role::Channel), layout::places(summed, Role::Pixel));
        let mut weight = vec![0.0; matrix.values.len()];
        for (output, row) in weight.chunks_mut(inputs).enumerate() {
            for (input, (channel, pixel)) in channels.iter().zip(&pixels).enumerate() {
                let source = if is_transposed { output * inputs + input } else { input * outputs + output };
                row[channel * taps + pixel] = alpha * matrix.values[source];
            }
        }
        let affine = Affine { weight, bias: bias(given_bias, outputs)?.into_iter().map(|bias| beta * bias).collect() };
        let (window, shape) = match taps {
            1 => (Window::POINT, Shape { channels: outputs, ..from }),
            _ => (Window { height: from.height, width: from.width, ..Window::POINT }, Shape::rows(1, outputs)),
        };
        let kind = Kind::Conv { affine, window, groups: 1, is_linear: shape.pixels() > 1 };
        self.push(call, kind, &[x], shape, with_axis(&x.layout, last, Role::Channel, outputs))
    }

    /// Of two maps: queries and keys, or scores and values in either order.
    pub(super) fn product(&mut self, call: &Call, a: &Map, b: &Map) -> Lowered<Map> {
        let rank = a.layout.rank().max(b.layout.rank());
        let b = &b.turned();
        let (piece, inputs, shape, layout, is_turned) = if let Some((heads, shape, layout)) = scores(a, b, rank) {
            (Piece::Scores { heads }, [a, b], shape, layout, false)
        } else if let Some((heads, shape, layout)) = mix(a, b, rank) {
            (Piece::Mix { heads }, [a, b], shape, layout, false)
        } else if let Some((heads, shape, layout)) = mix(b, a, rank) {
            (Piece::Mix { heads }, [b, a], shape, layout, true)
        } else {
            return Err(
                "two maps can be multiplied only as queries and keys, or as scores and values, of all pixels".into()
            );
        };
        let product = self.push(call, piece, &inputs, shape, layout)?;
        Ok(if is_turned { product.turned() } else { product })
    }
}

/// These two return the count of heads, and the product's shape and layout.
fn scores(queries: &Map, keys: &Map, rank: usize) -> Option<(usize, Shape, Layout)> {
    let (q, k) = (queries.matrices(rank), keys.matrices(rank));
    let (size, count) = (layout::count(&q.summed, Role::Channel), keys.shape.pixels());
    let head = plain(Role::Channel, size);
    let fits = [q.summed, k.summed] == [head.clone(), head]
        && q.stack == k.stack
        && (&q.kept, &k.kept) == (&queries.pixels(), &keys.pixels());
    let (heads, mut layout) = (queries.shape.channels / size, q.stack.rescaled(size, count));
    layout.axes.extend([q.kept, plain(Role::Channel, count)]);
    fits.then_some((heads, Shape { channels: heads * count, ..queries.shape }, layout))
}

fn mix(scores: &Map, values: &Map, rank: usize) -> Option<(usize, Shape, Layout)> {
    let (s, v) = (scores.matrices(rank), values.matrices(rank));
    let (size, count) = (layout::count(&v.kept, Role::Channel), values.shape.pixels());
    let fits = (&s.summed, &v.summed) == (&plain(Role::Channel, count), &values.pixels())
        && (&s.kept, &v.kept) == (&scores.pixels(), &plain(Role::Channel, size))
        && s.stack.rescaled(count, size) == v.stack;
    let mut layout = v.stack;
    layout.axes.extend([s.kept, v.kept]);
    fits.then_some((values.shape.channels / size, Shape { channels: values.shape.channels, ..scores.shape }, layout))
}
