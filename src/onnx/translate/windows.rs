//! The operators that slide a window, and the padding before them.

use super::{Map, Translator};
use crate::model::graph::{Affine, Padding, Pooling, Shape, Window};
use crate::onnx::call::{Call, Lowered, place, require};
use crate::onnx::constant::{Constant, check_axes};
use crate::onnx::layout::{self, Layout, Role};
use crate::onnx::network::{Kind, Piece};

const SIZES: std::ops::RangeInclusive<i64> = 0..=1 << 16;

impl Map {
    fn images(&self) -> usize {
        layout::count(&self.layout.runs(), Role::Image)
    }

    fn require_channels_first(&self) -> Lowered<()> {
        let is_whole = self.layout == Layout::channels_first(self.images(), self.shape);
        require(is_whole, "its input was reshaped, and is no longer [batch, channels, height, width]")
    }
}

impl Translator<'_> {
    fn slid(&mut self, call: &Call, kind: Kind, x: &Map, shape: Shape) -> Lowered<Map> {
        self.push(call, kind, &[x], shape, Layout::channels_first(x.images(), shape))
    }

    pub(super) fn conv(&mut self, call: &Call, x: &Map) -> Lowered<Map> {
        let (weight, from) = (self.constant(call, 1)?, x.shape);
        let (&[outputs @ 1..=usize::MAX, inputs @ 1..=usize::MAX, height, width], Ok(groups)) =
            (&weight.shape[..], usize::try_from(call.integer("group", 1)))
        else {
            return Err("only two-dimensional convolutions are supported".into());
        };
        x.require_channels_first()?;
        require(
            inputs.checked_mul(groups) == Some(from.channels),
            &format!("its weight {:?} does not fit {} channels in {groups} groups", weight.shape, from.channels),
        )?;
        let window = window(call, [height, width], from)?;
        let affine = Affine { weight: weight.values.to_vec(), bias: bias(self.optional(call, 2)?, outputs)? };
        self.slid(call, Kind::Conv { affine, window, groups, is_linear: false }, x, slide(window, from, outputs)?)
    }

    pub(super) fn fused_conv(&mut self, call: &Call, x: &Map) -> Lowered<Map> {
        let filtered = self.conv(call, x)?;
        let sum = self.plus_optional(call, &filtered, 3)?;
        let parameters = [0, 1].map(|index| call.floats("activation_params").get(index).copied());
        call.text("activation").map_or(Ok(sum.clone()), |name| self.function(call, &sum, name, parameters))
    }

    pub(super) fn pool(&mut self, call: &Call, x: &Map) -> Lowered<Map> {
        let Some(&[height @ 1..=65536, width @ 1..=65536]) = call.integers("kernel_shape") else {
            return Err("only two-dimensional pooling is supported".into());
        };
        x.require_channels_first()?;
        let (kernel, from) = ([height as usize, width as usize], x.shape);
        let (is_max, ceil) = (call.op == "MaxPool", call.integer("ceil_mode", 0) != 0);
        // Strides mean nothing to a window that covers the map, so they may differ.
        let strides = numbers(call, "strides", 1)?.map(|stride: usize| stride.max(1));
        if kernel == [from.height, from.width] && padding(call, kernel, strides, from)? == Padding::NONE {
            let pooling = if is_max { Pooling::Max } else { Pooling::Mean };
            return self.slid(call, Kind::Pool(pooling), x, Shape::rows(1, from.channels));
        }
        require(height == width, "its kernel must be square, or cover the whole map")?;
        let window = window(call, kernel, from)?;
        require(window.dilation == 1, "only convolutions can be dilated")?;
        let whole = slide(window, from, from.channels)?;
        let shape = window.slide_over_edge(from).filter(|_| ceil).unwrap_or(whole);
        if is_max {
            let window = if ceil || window.padding == Padding::even(window.padding.top()) {
                window
            } else {
                trimmed(window, from, shape)
            };
            return self.slid(call, Kind::MaxPool { window, ceil }, x, shape);
        }
        let has_one_divisor = shape == whole && (!window.is_padded() || call.integer("count_include_pad", 0) != 0);
        require(has_one_divisor, "windows at the edge must be averaged as the others are")?;
        self.slid(call, Kind::AveragePool(window), x, shape)
    }

    pub(super) fn pad(&mut self, call: &Call, x: &Map) -> Lowered<Map> {
        let pads = self.list(call, 1, "pads")?.unwrap_or_default();
        if pads.iter().all(|&pad| pad == 0) {
            return Ok(x.clone());
        }
        require(matches!(call.text("mode"), None | Some("constant")), "only padding with a constant is supported")?;
        let axes = self.list(call, 3, "axes")?.unwrap_or_else(|| (0..x.layout.rank() as i64).collect());
        check_axes(axes.len())?;
        let fits = pads.len() == 2 * axes.len() && pads.iter().all(|pad| SIZES.contains(pad));
        require(fits, "it needs two pads for each axis, none of them negative")?;
        let whole = Layout::channels_first(x.images(), x.shape);
        let order = [[0, 1, 2, 3], [0, 2, 3, 1]].into_iter().find(|order| whole.transposed(order) == x.layout);
        let (order, mut sides) = (order.ok_or("its input was reshaped")?, [[0; 2]; 4]);
        for (index, &axis) in axes.iter().enumerate() {
            sides[order[place(axis, 4)?]] = [pads[index] as usize, pads[axes.len() + index] as usize];
        }
        let [[0, 0], [0, 0], rows, columns] = sides else { return Err("only rows and columns can be padded".into()) };
        let (padding, fill) = (Padding { rows, columns }, self.number(call, 2, "value")?.unwrap_or(0.0));
        let shape = slide(Window { padding, ..Window::POINT }, x.shape, x.shape.channels)?;
        let layout = Layout::channels_first(x.images(), shape).transposed(&order);
        self.push(call, Piece::Pad { padding, fill }, &[x], shape, layout)
    }
}

pub(super) fn bias(given: Option<Constant>, channels: usize) -> Lowered<Vec<f32>> {
    let values = given.map_or_else(|| vec![0.0; channels], |bias| bias.values.to_vec());
    require(values.len() == channels, "its bias does not have one value for each channel").map(|()| values)
}

fn slide(window: Window, from: Shape, channels: usize) -> Lowered<Shape> {
    let too_small = || format!("its {}x{} input is smaller than its kernel", from.height, from.width);
    window.slide(from, channels).ok_or_else(too_small)
}

/// Without the last padding that no window reaches, which opset 9 has in place of a ceil mode.
fn trimmed(window: Window, from: Shape, to: Shape) -> Window {
    let reached = |[before, _]: [usize; 2], size, steps: usize| {
        [before, ((steps - 1) * window.stride + window.height).saturating_sub(before + size)]
    };
    let rows = reached(window.padding.rows, from.height, to.height);
    Window { padding: Padding { rows, columns: reached(window.padding.columns, from.width, to.width) }, ..window }
}

fn numbers<const N: usize>(call: &Call, name: &str, default: usize) -> Lowered<[usize; N]> {
    let Some(all) = call.integers(name) else { return Ok([default; N]) };
    let is_full = all.len() == N || all.first().is_some_and(|first| all.iter().all(|number| number == first));
    let fits = is_full && all.iter().all(|number| SIZES.contains(number));
    require(fits, &format!("its {name} must be {N} numbers from 0 to {}", SIZES.end()))?;
    Ok(std::array::from_fn(|index| all[index % all.len()] as usize))
}

fn window(call: &Call, kernel @ [height, width]: [usize; 2], from: Shape) -> Lowered<Window> {
    let (strides @ [stride, _], dilations) = (numbers(call, "strides", 1)?, numbers::<2>(call, "dilations", 1)?);
    require(strides == [stride; 2], &format!("its strides are {strides:?}, but must be equal"))?;
    require(stride > 0 && !kernel.contains(&0) && !dilations.contains(&0), "its kernel, stride or dilation is 0")?;
    // Along an axis with one tap, dilation means nothing.
    let mut felt = dilations.into_iter().zip(kernel).filter(|&(_, taps)| taps > 1).map(|(dilation, _)| dilation);
    let dilation = felt.next().unwrap_or(1);
    require(felt.all(|other| other == dilation), &format!("its dilations are {dilations:?}, but must be equal"))?;
    let unpadded = Window { height, width, stride, padding: Padding::NONE, dilation };
    Ok(Window { padding: padding(call, kernel.map(|taps| unpadded.span(taps)), strides, from)?, ..unpadded })
}

fn padding(call: &Call, spans: [usize; 2], strides: [usize; 2], from: Shape) -> Lowered<Padding> {
    let same = |axis: usize, size: usize, has_more_before: bool| {
        let total = ((size.div_ceil(strides[axis]) - 1) * strides[axis] + spans[axis]).saturating_sub(size);
        let before = (total + usize::from(has_more_before)) / 2;
        [before, total - before]
    };
    match call.text("auto_pad") {
        None | Some("NOTSET" | "VALID") => {
            let [top, left, bottom, right] = numbers(call, "pads", 0)?;
            Ok(Padding { rows: [top, bottom], columns: [left, right] })
        }
        Some(kind @ ("SAME_UPPER" | "SAME_LOWER")) => {
            let is_lower = kind == "SAME_LOWER";
            Ok(Padding { rows: same(0, from.height, is_lower), columns: same(1, from.width, is_lower) })
        }
        Some(_) => Err("its automatic padding is of no known kind".into()),
    }
}
