//! Reductions and norms.

use super::{Map, Translator, Value};
use crate::model::graph::{Affine, Pooling, Shape};
use crate::onnx::call::{Call, Lowered, place, require};
use crate::onnx::constant::{Constant, check_axes};
use crate::onnx::layout::{self, Layout, Role};
use crate::onnx::network::{Extent, Kind, Piece};

const EPSILON: f32 = 1e-5;
/// From this opset on, GroupNormalization has weights for each channel, and not for each group.
const GROUP_NORM_BY_CHANNEL: i64 = 21;

/// How many pixels and neighbouring channels become one number.
#[derive(Clone, Copy, PartialEq)]
struct Covered {
    pixels: usize,
    channels: usize,
}

impl Map {
    fn covered(&self, axes: &[usize]) -> Lowered<Covered> {
        let all = self.layout.axes.iter().enumerate();
        let runs: Vec<_> = all.filter(|(axis, _)| axes.contains(axis)).flat_map(|(_, runs)| runs.clone()).collect();
        let (pixels, channels) = (layout::count(&runs, Role::Pixel), layout::count(&runs, Role::Channel));
        let is_compact = runs.iter().all(|run| match run.role {
            Role::Pixel => true,
            Role::Channel => run.stride * run.size <= channels,
            Role::Image | Role::Repeat => false,
        });
        require(is_compact, &cannot_cover(axes)).map(|()| Covered { pixels, channels })
    }

    fn extent(&self, axes: &[usize]) -> Lowered<Extent> {
        let Covered { pixels, channels } = self.covered(axes)?;
        require([1, self.shape.pixels()].contains(&pixels), &cannot_cover(axes))?;
        Ok(Extent { groups: self.shape.channels / channels, spans_pixels: pixels > 1 })
    }

    fn axes_from(&self, first: usize) -> Vec<usize> {
        (first..self.layout.rank()).collect()
    }
}

fn cannot_cover(axes: &[usize]) -> String {
    format!("it cannot be run over the axes {axes:?}")
}

impl Translator<'_> {
    pub(super) fn global_pool(&mut self, call: &Call, x: &Map) -> Lowered<Map> {
        let op = if call.op == "GlobalMaxPool" { "ReduceMax" } else { "ReduceMean" };
        self.reduce_over(call, op, x, &x.axes_from(2), true)
    }

    pub(super) fn reduce(&mut self, call: &Call, x: &Map) -> Lowered<Map> {
        let named = self.list(call, 1, "axes")?.unwrap_or_default();
        check_axes(named.len())?;
        let mut axes = named.into_iter().map(|axis| place(axis, x.layout.rank())).collect::<Lowered<Vec<_>>>()?;
        if axes.is_empty() {
            require(call.integer("noop_with_empty_axes", 0) == 0, &cannot_cover(&axes))?;
            axes = x.axes_from(0);
        }
        self.reduce_over(call, &call.op, x, &axes, call.integer("keepdims", 1) != 0)
    }

    fn reduce_over(&mut self, call: &Call, op: &str, x: &Map, axes: &[usize], keeps_axes: bool) -> Lowered<Map> {
        let (covered, from) = (x.covered(axes)?, x.shape);
        let is_one_token = covered == Covered { pixels: 1, channels: from.channels };
        let pooling = if op == "ReduceMax" { Pooling::Max } else { Pooling::Mean };
        let kind = match op {
            "ReduceL2" if is_one_token => Piece::Length.into(),
            "ReduceSum" if is_one_token => Piece::Total.into(),
            "ReduceL2" => return Err(cannot_cover(axes)),
            _ if covered == Covered { pixels: from.pixels(), channels: 1 } => Kind::Pool(pooling),
            "ReduceMean" | "ReduceMax" if covered.channels == 1 => Piece::PartialPool(pooling).into(),
            "ReduceMean" => Piece::Mean(x.extent(axes)?).into(),
            _ => return Err(cannot_cover(axes)),
        };
        let is_pooled_sum = op == "ReduceSum" && matches!(kind, Kind::Pool(_));
        let shape = match covered.pixels {
            1 => Shape { channels: from.channels / covered.channels, ..from },
            pixels => Shape::rows(from.pixels() / pixels, from.channels / covered.channels),
        };
        let left = x.layout.axes.iter().enumerate().filter(|(axis, _)| keeps_axes || !axes.contains(axis));
        let left = left.map(|(axis, runs)| if axes.contains(&axis) { Vec::new() } else { runs.clone() });
        let layout = Layout { axes: left.collect() }.renumbered(Role::Pixel).renumbered(Role::Channel);
        let reduced = self.push(call, kind, &[x], shape, layout)?;
        if is_pooled_sum { self.line(call, &reduced, covered.pixels as f32, 0.0) } else { Ok(reduced) }
    }

    pub(super) fn unit_length(&mut self, call: &Call, x: &Map) -> Lowered<Map> {
        let extent = x.extent(&[place(call.integer("axis", -1), x.layout.rank())?])?;
        require(call.integer("p", 2) == 2 && extent == Extent::TOKEN, "only the L2 norm of all channels is supported")?;
        self.apply(call, Piece::UnitLength, x)
    }

    pub(super) fn batch_norm(&mut self, call: &Call, x: &Map) -> Lowered<Map> {
        let is_frozen = call.integer("training_mode", 0) == 0 && call.node.output.len() == 1;
        require(is_frozen, "it was exported in training mode")?;
        let vector = |index| x.along_second_axis(&self.constant(call, index)?);
        let (scale, bias, mean, variance) = (vector(1)?, vector(2)?, vector(3)?, vector(4)?);
        let epsilon = call.float("epsilon", EPSILON);
        let weight: Vec<_> =
            scale.iter().zip(variance).map(|(scale, variance)| scale / (variance + epsilon).sqrt()).collect();
        let bias = bias.iter().zip(mean).zip(&weight).map(|((bias, mean), weight)| bias - weight * mean).collect();
        self.apply(call, Kind::Affine(Affine { weight, bias }), x)
    }

    /// PyTorch writes a group norm as this too, between reshapes.
    pub(super) fn instance_norm(&mut self, call: &Call, x: &Map) -> Lowered<Map> {
        let affine = self.weights_along_second_axis(call, x)?;
        self.norm(call, x, &x.axes_from(2), affine)
    }

    pub(super) fn group_norm(&mut self, call: &Call, x: &Map) -> Lowered<Map> {
        let (sizes, groups) = (x.layout.sizes(), usize::try_from(call.integer("num_groups", 0)).unwrap_or(0));
        require(sizes.get(1).is_some_and(|size| size.is_multiple_of(groups)), "its channels do not make equal groups")?;
        let grouped = x.laid(x.layout.reshaped(&[&[sizes[0], groups, sizes[1] / groups], &sizes[2..]].concat())?);
        let affine =
            self.weights_along_second_axis(call, if self.opset < GROUP_NORM_BY_CHANNEL { &grouped } else { x })?;
        Ok(self.norm(call, &grouped, &grouped.axes_from(2), affine)?.laid(x.layout.clone()))
    }

    pub(super) fn layer_norm(&mut self, call: &Call, x: &Map) -> Lowered<Map> {
        self.norm_of_last_axes(call, x, place(call.integer("axis", -1), x.layout.rank())?, 1)
    }

    /// Its fourth output is the sum that it normalises.
    pub(super) fn skip_layer_norm(&mut self, call: &Call) -> Lowered<Vec<Value>> {
        // The bias belongs to the newer term, in whichever place that is. The other may be a constant.
        let layer = |index| self.map(call, index).ok().map(|map| map.layer);
        let newer = usize::from(layer(1) > layer(0));
        let (x, other) = (self.map(call, newer)?, 1 - newer);
        let biased = self.plus_optional(call, &x, 4)?;
        let sum = self.plus_optional(call, &biased, other)?;
        let normalised = self.norm_of_last_axes(call, &sum, place(-1, sum.layout.rank())?, 2)?;
        let statistic =
            Value::Refused([call.name.clone(), format!("{}: its statistics cannot be read", call.op)].into());
        Ok(vec![Value::Map(normalised), statistic.clone(), statistic, Value::Map(sum)])
    }

    /// The input after the weight's is the bias.
    fn norm_of_last_axes(&mut self, call: &Call, x: &Map, first_axis: usize, weight_index: usize) -> Lowered<Map> {
        let bias = self.optional(call, weight_index + 1)?.unwrap_or_else(|| Constant::floats(vec![], &[0.0]));
        let affine =
            Affine { weight: x.per_channel(&self.constant(call, weight_index)?)?, bias: x.per_channel(&bias)? };
        self.norm(call, x, &x.axes_from(first_axis), affine)
    }

    fn weights_along_second_axis(&self, call: &Call, x: &Map) -> Lowered<Affine> {
        let vector = |index| x.along_second_axis(&self.constant(call, index)?);
        Ok(Affine { weight: vector(1)?, bias: vector(2)? })
    }

    fn norm(&mut self, call: &Call, x: &Map, axes: &[usize], affine: Affine) -> Lowered<Map> {
        let epsilon = call.float("epsilon", if call.op.contains("Skip") { 1e-12 } else { EPSILON });
        let kind = match x.covered(axes)? {
            Covered { pixels, channels: 1 } if pixels == x.shape.pixels() => Kind::InstanceNorm { affine, epsilon },
            _ => Kind::Norm { affine, epsilon, extent: x.extent(axes)? },
        };
        self.apply(call, kind, x)
    }
}
