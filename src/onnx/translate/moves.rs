//! The operators that cut, join and repeat maps.

use super::{Map, Translator, Value};
use crate::model::graph::Shape;
use crate::onnx::call::{Call, Lowered, place, require};
use crate::onnx::constant::{check_axes, element_count};
use crate::onnx::fold::{self, Cut};
use crate::onnx::layout::{self, Layout, Role, plain};
use crate::onnx::network::{Kind, Piece};

const MAX_EXPANDED: usize = 1 << 40;

impl Translator<'_> {
    pub(super) fn expand(&mut self, call: &Call, x: &Map) -> Lowered<Map> {
        let sizes = fold::broadcast_shape(&x.layout.sizes(), &fold::sizes(&self.constant(call, 1)?)?)?;
        let fits = element_count(&sizes).is_some_and(|count| (1..=MAX_EXPANDED).contains(&count));
        require(fits, "its output is empty or too large")?;
        let mut layout = x.layout.of_rank(sizes.len());
        for (axis, size) in layout.axes.iter_mut().zip(sizes).filter(|(axis, _)| axis.is_empty()) {
            *axis = plain(Role::Repeat, size);
        }
        Ok(x.laid(layout))
    }

    pub(super) fn slice(&mut self, call: &Call, x: &Map) -> Lowered<Map> {
        let list = |index, name| self.list(call, index, name);
        let bounds = [list(1, "starts")?, list(2, "ends")?, list(3, "axes")?, list(4, "steps")?];
        fold::slices(&x.layout.sizes(), bounds)?.iter().try_fold(x.clone(), |x, cut| self.cut(call, &x, cut))
    }

    pub(super) fn split(&mut self, call: &Call) -> Lowered<Vec<Value>> {
        let x = self.map(call, 0)?;
        let cuts = fold::split(call, &x.layout.sizes(), self.list(call, 1, "split")?)?;
        cuts.iter().map(|cut| self.cut(call, &x, cut).map(Value::Map)).collect()
    }

    pub(super) fn gather(&mut self, call: &Call, x: &Map) -> Lowered<Map> {
        let (sizes, indices) = (x.layout.sizes(), self.constant(call, 1)?);
        let axis = place(call.integer("axis", 0), sizes.len())?;
        let places = indices.as_integers().into_iter().map(|index| place(index, sizes[axis]));
        let picked = self.pick(call, x, axis, &places.collect::<Lowered<Vec<_>>>()?)?;
        let sizes = [&sizes[..axis], &indices.shape, &sizes[axis + 1..]].concat();
        check_axes(sizes.len())?;
        Ok(picked.laid(picked.layout.reshaped(&sizes)?))
    }

    fn cut(&mut self, call: &Call, x: &Map, cut: &Cut) -> Lowered<Map> {
        if cut.is_whole(&x.layout.sizes()) {
            return Ok(x.clone());
        }
        self.budget.spend(2 * cut.count)?;
        self.pick(call, x, cut.axis, &cut.indices())
    }

    pub(super) fn pick(&mut self, call: &Call, x: &Map, axis: usize, indices: &[usize]) -> Lowered<Map> {
        let (runs, size) = (&x.layout.axes[axis], x.layout.sizes()[axis]);
        if indices.iter().copied().eq(0..size) {
            return Ok(x.clone());
        }
        require(!indices.is_empty(), "its output is empty")?;
        let is_all = |&role: &Role| size > 1 && layout::count(runs, role) == size;
        let role =
            [Role::Channel, Role::Pixel].into_iter().find(is_all).ok_or("only channels or pixels can be picked")?;
        self.budget.spend((layout::count(&x.layout.runs(), role) / size).saturating_mul(size + 2 * indices.len()))?;
        let (kept, layout) = x.layout.pick(axis, role, indices);
        let (shape, kind) = match role {
            Role::Channel => (Shape { channels: kept.len(), ..x.shape }, Piece::Channels(kept).into()),
            _ => (Shape::rows(kept.len(), x.shape.channels), Kind::Select(kept)),
        };
        self.push(call, kind, &[x], shape, layout)
    }

    pub(super) fn concat(&mut self, call: &Call) -> Lowered<Map> {
        let inputs = 0..call.node.input.len();
        let first = inputs.clone().find(|&index| self.map(call, index).is_ok()).unwrap_or(0);
        let mut joined = self.map(call, first)?;
        let axis = place(call.integer("axis", 1), joined.layout.rank())?;
        for index in inputs.skip(first + 1) {
            joined = self.join(call, &joined, &self.map(call, index)?, axis)?;
        }
        (0..first).rev().try_fold(joined, |tokens, index| self.prefix(call, index, &tokens, axis))
    }

    fn join(&mut self, call: &Call, a: &Map, b: &Map, axis: usize) -> Lowered<Map> {
        let is_along = |role, count: fn(Shape) -> usize| {
            let others = |map: &Map| with_axis(&map.layout, axis, role, 1);
            let holds_all = |map: &Map| map.layout.axes.get(axis) == Some(&plain(role, count(map.shape)));
            holds_all(a) && holds_all(b) && others(a) == others(b)
        };
        if is_along(Role::Channel, |shape| shape.channels) {
            let shape = Shape { channels: a.shape.channels + b.shape.channels, ..a.shape };
            return self.push(
                call,
                Kind::Concat,
                &[a, b],
                shape,
                with_axis(&a.layout, axis, Role::Channel, shape.channels),
            );
        }
        require(is_along(Role::Pixel, Shape::pixels), "only the channels or tokens of like maps can be joined")?;
        let shape = Shape::rows(a.shape.pixels() + b.shape.pixels(), a.shape.channels);
        self.push(call, Piece::Join, &[a, b], shape, with_axis(&a.layout, axis, Role::Pixel, shape.height))
    }

    /// Puts a constant input, such as a class token, before the tokens of `x`.
    fn prefix(&mut self, call: &Call, index: usize, x: &Map, axis: usize) -> Lowered<Map> {
        let (constant, Shape { channels, .. }) = (self.constant(call, index)?, x.shape);
        let fits = x.layout.axes[axis] == plain(Role::Pixel, x.shape.pixels())
            && constant.shape.len() == x.layout.rank()
            && !constant.values.is_empty();
        require(fits, "a constant can be joined to a map only as its first tokens")?;
        let of_tokens = |count| (Shape::rows(count, channels), with_axis(&x.layout, axis, Role::Pixel, count));
        let (shape, layout) = of_tokens(constant.shape[axis]);
        let prefix = Map { shape, layout, ..*x }.per_value(&constant, self.budget)?;
        let (shape, layout) = of_tokens(shape.height + x.shape.pixels());
        self.budget.spend(shape.len())?;
        self.push(call, Kind::Tokens { prefix, positions: vec![0.0; shape.len()] }, &[x], shape, layout)
    }
}

pub(super) fn with_axis(layout: &Layout, axis: usize, role: Role, size: usize) -> Layout {
    let mut layout = layout.clone();
    layout.axes[axis] = plain(role, size);
    layout
}
