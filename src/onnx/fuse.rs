//! Gathers ONNX's small operators into the graph's coarse ones.
//!
//! A rewrite replaces the last layer of its pattern, so layers stay in order. The others are left with no reader.

use super::layer::{Kind, Layer, reader_counts};
use crate::model::graph::{Affine, GEM_FLOOR, Padding, Pooling, Window};

pub(super) fn fuse(mut layers: Vec<Layer>, last: usize) -> Vec<Layer> {
    // The second sweep folds the batch norms that the first took out of IBN layers.
    for _ in 0..2 {
        let readers = reader_counts(&layers, last);
        for index in (1..layers.len()).filter(|&index| readers[index] > 0) {
            let fused = into_producer(&mut layers, &readers, index).or_else(|| gate(&layers, index));
            if let Some(fused) =
                fused.or_else(|| gem(&layers, index)).or_else(|| half_instance_norm(&mut layers, &readers, index))
            {
                layers[index] = fused;
            }
        }
    }
    layers
}

/// A batch norm, residual or ReLU joins the layer before it, if nothing else reads that.
fn into_producer(layers: &mut [Layer], readers: &[usize], index: usize) -> Option<Layer> {
    let Layer { kind: Kind::Affine(after), input, second, is_rectified, .. } = layers[index].clone() else {
        return None;
    };
    let is_identity = after.weight.iter().all(|&weight| weight == 1.0) && after.bias.iter().all(|&bias| bias == 0.0);
    let can_take = |&(producer, residual): &(usize, Option<usize>)| {
        let before = &layers[producer];
        let has_room = readers[producer] == 1
            && !before.is_rectified
            && (before.second.is_none() || is_identity && residual.is_none());
        has_room
            && match &before.kind {
                Kind::Conv { .. } | Kind::Affine(_) => true,
                Kind::InstanceNorm { affine, .. } => is_identity || affine.bias.len() == after.bias.len(),
                Kind::Gate { .. } => is_identity && !is_rectified,
                _ => false,
            }
    };
    // A plain sum can join either of its terms.
    let swapped = second.filter(|_| is_identity).map(|second| (second, Some(input)));
    let (producer, residual) = [(input, second)].into_iter().chain(swapped).find(can_take)?;

    let mut kind = std::mem::replace(&mut layers[producer].kind, Kind::Image);
    if let Kind::Conv { affine, .. } | Kind::Affine(affine) | Kind::InstanceNorm { affine, .. } = &mut kind {
        let depth = affine.weight.len() / affine.bias.len();
        for (c, (weights, bias)) in affine.weight.chunks_mut(depth).zip(&mut affine.bias).enumerate() {
            weights.iter_mut().for_each(|weight| *weight *= after.weight[c]);
            *bias = *bias * after.weight[c] + after.bias[c];
        }
    }
    let before = layers[producer].clone();
    Some(Layer { kind, second: before.second.or(residual), is_rectified, ..before })
}

/// x · sigmoid(expand(relu(squeeze(mean of x))))
fn gate(layers: &[Layer], index: usize) -> Option<Layer> {
    let product @ Layer { kind: Kind::Multiply, second: Some(gates), .. } = &layers[index] else { return None };
    let before = |layer: &Layer| &layers[layer.input];
    let linear = |layer: &Layer, is_rectified: bool| match &layer.kind {
        Kind::Conv { affine, window: Window { height: 1, width: 1, padding: Padding::NONE, .. }, groups: 1 }
            if layer.second.is_none() && layer.is_rectified == is_rectified =>
        {
            Some(affine.clone())
        }
        _ => None,
    };
    let (sigmoid, second) = (&layers[*gates], before(&layers[*gates]));
    let (first, means) = (before(second), before(before(second)));
    let fits = means.input == product.input && sigmoid.shape.channels == product.shape.channels;
    if !(fits && matches!((&sigmoid.kind, &means.kind), (Kind::Sigmoid, Kind::Pool(Pooling::Mean)))) {
        return None;
    }
    let kind = Kind::Gate { squeeze: linear(first, true)?, expand: linear(second, false)? };
    Some(Layer { kind, second: None, ..product.clone() })
}

/// (mean of max(x, 1e-6)^p)^(1/p)
fn gem(layers: &[Layer], index: usize) -> Option<Layer> {
    let before = |layer: &Layer| &layers[layer.input];
    let (root, means) = (&layers[index], before(&layers[index]));
    let (power, floor) = (before(means), before(before(means)));
    match (&root.kind, &means.kind, &power.kind, &floor.kind) {
        (&Kind::Power(inverse), Kind::Pool(Pooling::Mean), &Kind::Power(exponent), &Kind::Floor(least))
            if (inverse * exponent - 1.0).abs() < 1e-3 && (0.0..1.1 * GEM_FLOOR).contains(&least) =>
        {
            Some(Layer { kind: Kind::Pool(Pooling::Gem { exponent }), input: floor.input, ..root.clone() })
        }
        _ => None,
    }
}

/// IBN: the first channels go through an instance norm, and the rest through a batch norm.
fn half_instance_norm(layers: &mut [Layer], readers: &[usize], index: usize) -> Option<Layer> {
    let &Layer { kind: Kind::Concat, input: first, second: Some(rest), shape, .. } = &layers[index] else {
        return None;
    };
    let (norm, batch_norm) = (layers[first].clone(), layers[rest].clone());
    let (Kind::InstanceNorm { .. }, Kind::Affine(affine)) = (&norm.kind, &batch_norm.kind) else { return None };
    let (head, tail) = (&layers[norm.input], &layers[batch_norm.input]);
    let (Kind::Channels(head_channels), Kind::Channels(tail_channels)) = (&head.kind, &tail.kind) else { return None };
    let (source, half) = (head.input, head_channels.end);
    let is_whole =
        (head_channels.start, tail_channels.start, tail.input, layers[source].shape) == (0, half, source, shape);
    if !(is_whole && norm.is_bare() && batch_norm.is_bare() && readers[rest] == 1) {
        return None;
    }
    // The batch norm widens to all channels, and so can fold into the convolution before it.
    let mut widened = Affine::uniform(half, 1.0, 0.0);
    widened.weight.extend(&affine.weight);
    widened.bias.extend(&affine.bias);
    layers[rest] = Layer { kind: Kind::Affine(widened), input: source, shape, ..batch_norm };
    Some(Layer { input: rest, shape, ..norm })
}
