//! Gathers small layers into the model file's coarse ones.
//!
//! A rewrite replaces the last layer of its pattern, so that its readers need no change. The others lose their reader.

use super::budget::Budget;
use super::network::{Activation, Extent, Kind, Layer, Network};
use super::patterns;
use crate::error::FormatError;
use crate::model::graph::Affine;

/// A pattern can leave layers that fold, and those can complete another pattern. No exporter nests them this deep.
const MAX_SWEEPS: usize = 8;

pub(super) fn fuse(network: &mut Network, budget: &mut Budget) -> Result<(), FormatError> {
    for sweep in 1..=MAX_SWEEPS {
        // Counts go stale, but a rewrite adds readers only to layers that have one before it, so folding stays safe.
        let (readers, mut has_matched) = (network.reader_counts(), false);
        for index in network.running_order() {
            let layers = &mut network.layers;
            match patterns::rewrite(layers, &readers, index, budget).map_err(|cause| layers[index].refusal(&cause))? {
                Some(layer) => (layers[index], has_matched) = (layer, true),
                None => fold(layers, &readers, index),
            }
        }
        if sweep > 1 && !has_matched {
            break;
        }
    }

    let readers = network.reader_counts();
    for index in network.running_order() {
        let layer = &mut network.layers[index];
        if let Kind::Activate(activation) = &layer.kind {
            layer.activation = Some(activation.clone());
            layer.kind = Kind::Affine(Affine::uniform(layer.shape.channels, 1.0, 0.0));
            fold(&mut network.layers, &readers, index);
        }
    }
    Ok(())
}

/// An affine, residual or activation joins the layer before it, if nothing else reads that.
fn fold(layers: &mut [Layer], readers: &[usize], index: usize) {
    let layer = &layers[index];
    let Kind::Affine(after) = &layer.kind else { return };
    let (input, is_identity) = (layer.inputs[0], layer.is_identity());
    let can_take = |&(producer, residual): &(usize, Option<usize>)| {
        let before = &layers[producer];
        let has_room = readers.get(producer) == Some(&1)
            && before.activation.is_none()
            && (before.residual.is_none() || is_identity && residual.is_none());
        has_room
            && match &before.kind {
                Kind::Conv { .. } | Kind::Affine(_) => true,
                Kind::InstanceNorm { affine, .. } => is_identity || affine.bias.len() == after.bias.len(),
                Kind::Norm { extent, .. } => *extent == Extent::MAP || layer.is_bare(),
                // Fingerprints in use have the ReLU after a gate as a node of its own.
                Kind::Gate { .. } => is_identity && layer.activation != Some(Activation::Relu),
                Kind::ContextGate { .. } => is_identity,
                _ => false,
            }
    };
    // A plain sum can join either of its terms.
    let swapped = layer.residual.filter(|_| is_identity).map(|residual| (residual, Some(input)));
    let Some((producer, residual)) = [(input, layer.residual)].into_iter().chain(swapped).find(can_take) else {
        return;
    };

    let (after, activation) = (after.clone(), layer.activation.clone());
    let mut kind = std::mem::replace(&mut layers[producer].kind, Kind::Image);
    if let Kind::Conv { affine, .. }
    | Kind::Affine(affine)
    | Kind::InstanceNorm { affine, .. }
    | Kind::Norm { affine, .. } = &mut kind
    {
        let depth = affine.weight.len() / affine.bias.len();
        for (c, (weights, bias)) in affine.weight.chunks_mut(depth).zip(&mut affine.bias).enumerate() {
            weights.iter_mut().for_each(|weight| *weight *= after.weight[c]);
            *bias = *bias * after.weight[c] + after.bias[c];
        }
    }
    let before = layers[producer].clone();
    layers[index] = Layer { kind, residual: before.residual.or(residual), activation, ..before };
}
