//! Builders for norms and pooling.

use super::{Built, Match};
use crate::model::graph::{Affine, GEM_FLOOR, Pooling};
use crate::onnx::network::{Extent, Kind, Layer, Piece};

pub(super) fn normalise(found: &mut Match) -> Built {
    // A pool's mean is each channel's own.
    let extent = |name| match found.layer(name).kind {
        Kind::Piece(Piece::Mean(extent)) => Some(extent),
        _ => None::<Extent>,
    };
    let affine = |name| match &found.optional(name)?.kind {
        Kind::Affine(affine) => Some(affine),
        _ => None,
    };
    let (Some(epsilon), channels) = (found.number("epsilon"), found.root().shape.channels) else { return Ok(None) };
    let affine = match affine("gain").zip(affine("shift")) {
        None => Affine::uniform(channels, 1.0, 0.0),
        // TensorFlow writes x·g + (b − mean·g), where g is the weight over the deviation.
        Some((gain, shift)) => {
            let fits = gain.bias.len() == channels
                && gain.bias.iter().all(|&bias| bias == 0.0)
                && shift.weight.iter().all(|&weight| weight == -1.0);
            if !fits {
                return Ok(None);
            }
            Affine { weight: gain.weight.clone(), bias: shift.bias.clone() }
        }
    };
    match (extent("mean"), extent("variance")) {
        (None, None) => found.of_x(Kind::InstanceNorm { affine, epsilon }),
        (Some(extent), Some(other)) if extent == other => found.of_x(Kind::Norm { affine, epsilon, extent }),
        _ => Ok(None),
    }
}

/// IBN: the first channels go through an instance norm, and the rest through a batch norm.
pub(super) fn half(found: &mut Match) -> Built {
    let (x, rest, shape) = (found.index("x"), found.index("rest"), found.root().shape);
    let (Kind::Piece(Piece::Channels(head)), Kind::Piece(Piece::Channels(tail)), Kind::Affine(batch_norm)) =
        (&found.layer("head").kind, &found.layer("tail").kind, &found.layers[rest].kind)
    else {
        return Ok(None);
    };
    let is_whole = found.layers[x].shape == shape && head.iter().chain(tail).copied().eq(0..shape.channels);
    if !is_whole || found.readers.get(rest) != Some(&1) {
        return Ok(None);
    }
    // The batch norm widens to all channels, and so can fold into the convolution before it.
    let mut widened = Affine::uniform(head.len(), 1.0, 0.0);
    widened.weight.extend(&batch_norm.weight);
    widened.bias.extend(&batch_norm.bias);
    found.layers[rest] = Layer { shape, ..found.layers[rest].recast(Kind::Affine(widened), &[x]) };
    Ok(Some(Layer { inputs: vec![rest], shape, ..found.layer("norm").clone() }))
}

pub(super) fn gem(found: &mut Match) -> Built {
    match ["exponent", "inverse", "least"].map(|name| found.number(name)) {
        [Some(exponent), Some(inverse), Some(least)]
            if (inverse * exponent - 1.0).abs() < 1e-3 && (0.0..1.1 * GEM_FLOOR).contains(&least) =>
        {
            found.of_x(Kind::Pool(Pooling::Gem { exponent }))
        }
        _ => Ok(None),
    }
}

/// Over one axis, then the other.
pub(super) fn pool(found: &mut Match) -> Built {
    match (&found.layer("first").kind, &found.layer("second").kind) {
        (Kind::Piece(Piece::PartialPool(first)), Kind::Pool(second)) if first == second => {
            found.of_x(Kind::Pool(*first))
        }
        _ => Ok(None),
    }
}

/// What keeps the length from being zero changes no direction, and the embedding is normalised again.
pub(super) fn unit(found: &mut Match) -> Built {
    let is_guard = found.number("least").is_none_or(|least| least >= 0.0);
    if is_guard { found.of_x(Piece::UnitLength) } else { Ok(None) }
}
