//! Builders for what scales a map by a function of itself.

use super::{Built, Match};
use crate::model::graph::{Affine, Window};
use crate::onnx::network::{Activation, Kind, Layer};

pub(super) fn leaky(found: &mut Match) -> Built {
    match found.number("slope").filter(|&slope| slope <= 1.0) {
        Some(slope) => found.of_x(Kind::Activate(Activation::Leaky(vec![slope]))),
        None => Ok(None),
    }
}

/// Squeeze and excitation.
pub(super) fn excitation(found: &mut Match) -> Built {
    fn matrix(layer: &Layer) -> Option<&Affine> {
        match &layer.kind {
            Kind::Conv { affine, window: window @ Window { height: 1, width: 1, .. }, groups: 1, .. } => {
                (!window.is_padded()).then_some(affine)
            }
            _ => None,
        }
    }
    let both = matrix(found.layer("squeeze")).zip(matrix(found.layer("expand")));
    let both = both.filter(|(_, expand)| expand.bias.len() == found.layer("x").shape.channels);
    let Some((squeeze, mut expand)) = both.map(|(squeeze, expand)| (squeeze.clone(), expand.clone())) else {
        return Ok(None);
    };
    found.budget.spend(squeeze.weight.len())?;
    let hidden = match found.optional("hidden").map(|layer| &layer.kind) {
        Some(Kind::Activate(activation)) => activation.clone(),
        _ => Activation::Relu,
    };
    let is_hard = found.optional("hard").is_some();
    if is_hard {
        // A hard gate adds this again before its ReLU6.
        expand.bias.iter_mut().for_each(|bias| *bias -= 3.0);
    }
    found.of_x(Kind::Gate { squeeze, hidden, expand, is_hard })
}

/// The gate that has a norm of the channels' means in place of two layers.
pub(super) fn context(found: &mut Match) -> Built {
    let Kind::Norm { affine, epsilon, extent } = &found.layer("norm").kind else { return Ok(None) };
    found.of_x(Kind::ContextGate { affine: affine.clone(), epsilon: *epsilon, groups: extent.groups })
}
