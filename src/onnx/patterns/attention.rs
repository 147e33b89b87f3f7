//! The builder for attention and non-local blocks, whose queries, keys and values come from one linear layer.

use super::{Built, Match};
use crate::model::graph::{Affine, Shape, Window};
use crate::onnx::call::{Lowered, require};
use crate::onnx::network::{Kind, Layer, Piece};

/// Heads are padded with zeros to a multiple of this.
const HEAD_MULTIPLE: usize = 8;
const ONE_INPUT: &str = "its queries, keys and values must be linear layers of one input";

/// A channel as weight · (a row of a filter) + bias.
struct Row {
    row: usize,
    weight: f32,
    bias: f32,
}

pub(super) fn pack(found: &mut Match) -> Built {
    let (root, keys) = (found.root().shape, found.layer("keys").shape);
    let (&Kind::Piece(Piece::Mix { heads }), &Kind::Piece(Piece::Scores { heads: score_heads })) =
        (&found.root().kind, &found.layer("scores").kind)
    else {
        return Ok(None);
    };
    let softmax = found.optional("softmax").map(|layer| &layer.kind);
    let is_over_keys = softmax
        .map_or(heads == 1, |kind| matches!(kind, Kind::Piece(Piece::Softmax(length)) if *length == keys.pixels()));
    if heads != score_heads || !is_over_keys {
        return Ok(None);
    }
    let value_size = root.channels / heads;
    let size = value_size.max(keys.channels / heads).next_multiple_of(HEAD_MULTIPLE);
    // The queries take whatever scale the operator does not apply itself.
    let (kind, divisor) = match softmax {
        Some(_) => (Kind::Attention { heads }, (size as f32).sqrt()),
        None => (Kind::NonLocal, keys.pixels() as f32),
    };
    let gain = found.number("scale").unwrap_or(1.0) * divisor;

    let [queries, keys, values] = ["queries", "keys", "values"].map(|name| trace(found, found.index(name)));
    let parts = [(queries?, gain), (keys?, 1.0), (values?, 1.0)];
    let first = parts[0].0.0;
    let (window, is_linear, depth) = filter(&found.layers[first])
        .map(|(affine, window, is_linear)| (window, is_linear, affine.weight.len() / affine.bias.len()))?;
    let channels = 3 * heads * size;
    found.budget.spend(channels.saturating_mul(depth))?;
    let mut packed = Affine { weight: Vec::new(), bias: Vec::new() };
    for ((source, rows), gain) in &parts {
        let (affine, own_window, _) = filter(&found.layers[*source])?;
        require(own_window == window && found.layers[*source].inputs == found.layers[first].inputs, ONE_INPUT)?;
        for head in rows.chunks(rows.len() / heads) {
            for Row { row, weight, bias } in head {
                packed.weight.extend(affine.weight[row * depth..][..depth].iter().map(|value| gain * weight * value));
                packed.bias.push(gain * (weight * affine.bias[*row] + bias));
            }
            packed.bias.resize(packed.bias.len() + size - head.len(), 0.0);
            packed.weight.resize(packed.bias.len() * depth, 0.0);
        }
    }

    let first = &found.layers[first];
    let projection = first.recast(Kind::Conv { affine: packed, window, groups: 1, is_linear }, &first.inputs);
    let projection = found.add(Layer { shape: Shape { channels, ..root }, ..projection });
    let mixed = Layer { shape: Shape { channels: heads * size, ..root }, ..found.root().recast(kind, &[projection]) };
    if size == value_size {
        return Ok(Some(mixed));
    }
    let (mixed, unpadded) = (found.add(mixed), (0..heads).flat_map(|head| head * size..head * size + value_size));
    Ok(Some(found.root().recast(Piece::Channels(unpadded.collect()), &[mixed])))
}

fn filter(layer: &Layer) -> Lowered<(&Affine, Window, bool)> {
    match &layer.kind {
        Kind::Conv { affine, window, groups: 1, is_linear } => Ok((affine, *window, *is_linear)),
        _ => Err(ONE_INPUT.into()),
    }
}

/// Follows a layer's channels back through picks and scales, to the layer that made them.
fn trace(found: &mut Match, mut index: usize) -> Lowered<(usize, Vec<Row>)> {
    let mut rows: Vec<_> =
        (0..found.layers[index].shape.channels).map(|row| Row { row, weight: 1.0, bias: 0.0 }).collect();
    loop {
        let layer = &found.layers[index];
        require(layer.is_bare(), ONE_INPUT)?;
        found.budget.spend(rows.len())?;
        match &layer.kind {
            Kind::Piece(Piece::Channels(sources)) => rows.iter_mut().for_each(|row| row.row = sources[row.row]),
            Kind::Affine(affine) => rows.iter_mut().for_each(|Row { row, weight, bias }| {
                *bias += *weight * affine.bias[*row];
                *weight *= affine.weight[*row];
            }),
            _ => return Ok((index, rows)),
        }
        index = layer.inputs[0];
    }
}
