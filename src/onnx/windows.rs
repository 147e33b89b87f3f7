//! The ONNX operators that have weights or a window, as layers.

use super::call::{Call, Lowered, require};
use super::constant::Constant;
use super::layer::Kind;
use crate::model::graph::{Affine, Pooling, Shape, Window};

fn window(call: &Call, kernel: [usize; 2]) -> Lowered<Window> {
    let same = |name: &str, default: i64| match call.integers(name).unwrap_or(&[default]) {
        all @ [first, ..] if (0..=1 << 16).contains(first) && all.iter().all(|value| value == first) => {
            Ok(*first as usize)
        }
        all => Err(format!("its {name} are {all:?}, but must all be one number")),
    };
    require(matches!(call.text("auto_pad"), None | Some("NOTSET" | "VALID")), "automatic padding is not supported")?;
    require(same("dilations", 1)? == 1, "dilation is not supported")?;
    let window =
        Window { height: kernel[0], width: kernel[1], ..Window::square(1, same("strides", 1)?, same("pads", 0)?) };
    require(window.stride > 0 && !kernel.contains(&0), "its kernel or stride is 0").map(|()| window)
}

fn too_small(from: Shape) -> String {
    format!("its {}x{} input is smaller than its kernel", from.height, from.width)
}

fn bias(given: Option<&Constant>, channels: usize) -> Lowered<Vec<f32>> {
    let values = given.map_or_else(|| vec![0.0; channels], |bias| bias.values.to_vec());
    require(values.len() == channels, "its bias does not have one value for each channel").map(|()| values)
}

pub(super) fn conv(
    call: &Call,
    from: Shape,
    weight: &Constant,
    given_bias: Option<&Constant>,
) -> Lowered<(Kind, Shape)> {
    let (&[outputs @ 1..=usize::MAX, inputs @ 1..=usize::MAX, height, width], Ok(groups)) =
        (&weight.shape[..], usize::try_from(call.integer("group", 1)))
    else {
        return Err("only two-dimensional convolutions are supported".into());
    };
    let fits = inputs.checked_mul(groups) == Some(from.channels);
    require(
        fits,
        &format!("its weight {:?} does not fit {} channels in {groups} groups", weight.shape, from.channels),
    )?;
    let window = window(call, [height, width])?;
    let affine = Affine { weight: weight.values.to_vec(), bias: bias(given_bias, outputs)? };
    Ok((Kind::Conv { affine, window, groups }, window.slide(from, outputs).ok_or_else(|| too_small(from))?))
}

/// Gemm, or MatMul with a constant.
pub(super) fn linear(
    call: &Call,
    from: Shape,
    matrix: &Constant,
    given_bias: Option<&Constant>,
) -> Lowered<(Kind, Shape)> {
    let is_transposed = call.integer("transB", 0) != 0;
    let outputs = match matrix.shape[..] {
        [outputs, inputs] if is_transposed && inputs == from.channels => outputs,
        [inputs, outputs] if !is_transposed && inputs == from.channels => outputs,
        _ => 0,
    };
    require(
        outputs > 0 && call.integer("transA", 0) == 0,
        &format!("its weight {:?} does not fit {} values", matrix.shape, from.channels),
    )?;
    let source = |i: usize| if is_transposed { i } else { i % from.channels * outputs + i / from.channels };
    let (alpha, beta) = (call.float("alpha", 1.0), call.float("beta", 1.0));
    let affine = Affine {
        weight: (0..matrix.values.len()).map(|i| alpha * matrix.values[source(i)]).collect(),
        bias: bias(given_bias, outputs)?.into_iter().map(|bias| beta * bias).collect(),
    };
    Ok((Kind::Conv { affine, window: Window::POINT, groups: 1 }, Shape::rows(1, outputs)))
}

pub(super) fn pool(call: &Call, from: Shape) -> Lowered<(Kind, Shape)> {
    let Some(&[height @ 1..=65536, width @ 1..=65536]) = call.integers("kernel_shape") else {
        return Err("only two-dimensional pooling is supported".into());
    };
    let (kernel, is_max, ceil) =
        ([height as usize, width as usize], call.op == "MaxPool", call.integer("ceil_mode", 0) != 0);
    if kernel == [from.height, from.width] && call.integers("pads").unwrap_or_default().iter().all(|&pad| pad == 0) {
        return Ok((Kind::Pool(if is_max { Pooling::Max } else { Pooling::Mean }), Shape::rows(1, from.channels)));
    }
    require(height == width, "its kernel must be square, or cover the whole map")?;
    let window = window(call, kernel)?;
    let whole = window.slide(from, from.channels).ok_or_else(|| too_small(from))?;
    let shape = window.slide_over_edge(from).filter(|_| ceil).unwrap_or(whole);
    if is_max {
        return Ok((Kind::MaxPool { window, ceil }, shape));
    }
    let has_one_divisor = shape == whole && (!window.is_padded() || call.integer("count_include_pad", 0) != 0);
    require(has_one_divisor, "windows at the edge must be averaged as the others are")
        .map(|()| (Kind::AveragePool(window), shape))
}

/// `vectors` are the scale, bias, mean and variance.
pub(super) fn batch_norm(call: &Call, [scale, bias, mean, variance]: [Vec<f32>; 4]) -> Lowered<Kind> {
    require(call.integer("training_mode", 0) == 0 && call.node.output.len() == 1, "it was exported in training mode")?;
    let epsilon = call.float("epsilon", 1e-5);
    let weight: Vec<_> =
        scale.iter().zip(variance).map(|(scale, variance)| scale / (variance + epsilon).sqrt()).collect();
    let bias = bias.iter().zip(mean).zip(&weight).map(|((bias, mean), weight)| bias - weight * mean).collect();
    Ok(Kind::Affine(Affine { weight, bias }))
}
