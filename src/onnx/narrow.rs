//! Keeps only the class token from a transformer's last attention on, as the models that we import do.
//!
//! Exporters run the last block on every token, and then drop all but one.

use super::network::{Extent, Kind, Layer, Network};
use crate::model::graph::Shape;

/// What a layer's readers need of it.
#[derive(Clone, Copy, PartialEq)]
enum Need {
    Nothing,
    Token(usize),
    All,
}

pub(super) fn to_needed_token(network: &mut Network) {
    let order = network.running_order();
    let mut needs = vec![Need::Nothing; network.layers.len()];
    needs[network.output] = Need::All;
    for &index in order.iter().rev() {
        let layer = &network.layers[index];
        if !keeps_tokens_apart(layer) {
            needs[index] = Need::All;
        }
        let need = match layer.kind {
            Kind::Select(ref tokens) if tokens.len() == 1 => Need::Token(tokens[0]),
            _ => needs[index],
        };
        for read in layer.reads() {
            needs[read] = if [Need::Nothing, need].contains(&needs[read]) { need } else { Need::All };
        }
    }
    needs[0] = Need::All;

    // A pick from a narrowed layer is that layer.
    let mut standing_for: Vec<_> = (0..network.layers.len()).collect();
    for index in order {
        let layer = &network.layers[index];
        if matches!(layer.kind, Kind::Select(_)) && needs[layer.inputs[0]] != Need::All {
            standing_for[index] = layer.inputs[0];
            continue;
        }
        let (mut inputs, mut residual) = (layer.inputs.clone(), layer.residual);
        for read in inputs.iter_mut().chain(&mut residual) {
            let is_whole = needs[*read] == Need::All;
            *read = standing_for[*read];
            if let (Need::Token(token), true) = (needs[index], is_whole) {
                let whole = &network.layers[*read];
                let shape = Shape::rows(1, whole.shape.channels);
                network.layers.push(Layer { shape, ..whole.recast(Kind::Select(vec![token]), &[*read]) });
                *read = network.layers.len() - 1;
            }
        }
        let layer = &mut network.layers[index];
        (layer.inputs, layer.residual) = (inputs, residual);
        if needs[index] != Need::All {
            layer.shape = Shape::rows(1, layer.shape.channels);
        }
    }
    network.output = standing_for[network.output];
}

fn keeps_tokens_apart(layer: &Layer) -> bool {
    matches!(
        layer.kind,
        Kind::Conv { is_linear: true, .. } | Kind::Norm { extent: Extent::TOKEN, .. } | Kind::Affine(_)
    )
}
