//! Builders that take padding, positions and picked channels or tokens into the layer that reads them.

use super::{Built, Match};
use crate::model::graph::{Affine, Padding, Shape};
use crate::onnx::call::require;
use crate::onnx::network::{Activation, Kind, Layer, Piece};

/// What no map's values fall below, since CUDA holds them in fp16.
const LOWEST: f32 = half::f16::MIN.to_f32_const();

/// Class tokens and positions come in any order, and in any number of steps.
pub(super) fn tokens(found: &mut Match) -> Built {
    found.budget.spend(found.root().shape.len())?;
    let (Kind::Tokens { prefix, positions }, Kind::Tokens { prefix: inner_prefix, positions: inner_positions }) =
        (&found.root().kind, &found.layer("inner").kind)
    else {
        return Ok(None);
    };
    let mut positions = positions.clone();
    positions[prefix.len()..].iter_mut().zip(inner_positions).for_each(|(sum, term)| *sum += term);
    found.of_x(Kind::Tokens { prefix: [&prefix[..], inner_prefix].concat(), positions })
}

pub(super) fn padding(found: &mut Match) -> Built {
    let Kind::Piece(Piece::Pad { padding, fill }) = found.layer("pad").kind else { return Ok(None) };
    let (x, mut kind) = (found.layer("x"), found.root().kind.clone());
    let (window, is_harmless) = match &mut kind {
        Kind::Conv { window, .. } | Kind::AveragePool(window) => (window, fill == 0.0),
        Kind::MaxPool { window, ceil } => {
            *ceil = false;
            let is_rectified =
                x.activation == Some(Activation::Relu) || matches!(x.kind, Kind::Activate(Activation::Relu6));
            (window, fill <= LOWEST || fill == 0.0 && is_rectified)
        }
        _ => return Ok(None),
    };
    require(is_harmless, "the Pad before it must fill with 0, or for a max-pool with nothing above its input")?;
    let sum = |a: [usize; 2], b: [usize; 2]| [a[0] + b[0], a[1] + b[1]];
    let Padding { rows, columns } = window.padding;
    window.padding = Padding { rows: sum(rows, padding.rows), columns: sum(columns, padding.columns) };
    let shape = found.root().shape;
    require(window.slide(x.shape, shape.channels) == Some(shape), "it cannot round its size up after a Pad")?;
    found.of_x(kind)
}

/// A filter of some channels becomes one of all, with zeros for the rest.
pub(super) fn widen(found: &mut Match) -> Built {
    let (Shape { channels, .. }, outputs) = (found.layer("x").shape, found.root().shape.channels);
    let Kind::Conv { window, is_linear, .. } = found.root().kind else { return Ok(None) };
    let taps = window.taps();
    found.budget.spend((outputs * channels).saturating_mul(taps))?;
    let (Kind::Conv { affine, .. }, Kind::Piece(Piece::Channels(some))) =
        (&found.root().kind, &found.layer("some").kind)
    else {
        return Ok(None);
    };
    let mut weight = vec![0.0; outputs * channels * taps];
    for (wide, narrow) in weight.chunks_mut(channels * taps).zip(affine.weight.chunks(some.len() * taps)) {
        for (channel, filter) in some.iter().zip(narrow.chunks(taps)) {
            wide[channel * taps..].iter_mut().zip(filter).for_each(|(sum, term)| *sum += term);
        }
    }
    found.of_x(Kind::Conv { affine: Affine { weight, bias: affine.bias.clone() }, window, groups: 1, is_linear })
}

/// A pick from a pick.
pub(super) fn twice(found: &mut Match) -> Built {
    let inner = picks(found.layer("inner"));
    let picked = picks(found.root()).iter().map(|&place| inner[place]).collect();
    found.of_x(like(found.root(), picked))
}

/// Two picks from one map, side by side.
pub(super) fn both(found: &mut Match) -> Built {
    let picked = [picks(found.layer("first")), picks(found.layer("second"))].concat();
    found.budget.spend(2 * picked.len())?;
    found.of_x(like(found.layer("first"), picked))
}

fn picks(layer: &Layer) -> &[usize] {
    match &layer.kind {
        Kind::Piece(Piece::Channels(places)) | Kind::Select(places) => places,
        _ => &[],
    }
}

fn like(pick: &Layer, places: Vec<usize>) -> Kind {
    if matches!(pick.kind, Kind::Select(_)) { Kind::Select(places) } else { Piece::Channels(places).into() }
}
