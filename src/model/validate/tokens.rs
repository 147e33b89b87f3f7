//! The nodes that make, mix and pick a transformer's tokens.

use super::{CHANNEL_MULTIPLE, Resolved, Resolver};
use crate::model::graph::{MAX_HEAD_SIZE, Op, Shape, Tokens};
use crate::model::schema;

const MAX_TOKENS: usize = 512;

impl Resolver<'_> {
    pub(super) fn tokens(&mut self, stored: &schema::Tokens, from: Shape) -> Resolved {
        let (positions, channels) = (&stored.positions, from.channels);
        let leading = match (&stored.class_token, &stored.prefix) {
            (Some(_), Some(_)) => return Err(self.fault("it has both a class token and a prefix")),
            (Some(class_token), None) => self.parameters.vector(class_token, channels)?,
            (None, Some(prefix)) => self.parameters.tensor(prefix, &[None, Some(channels)])?.values(),
            (None, None) => Vec::new(),
        };
        let shape = Shape::rows(leading.len() / channels + from.pixels(), channels);
        let table = self.parameters.tensor(positions, &[None, Some(channels)])?;
        let (found, Shape { height, width, .. }, input) = (&table.shape, from, self.nodes[0].shape);
        self.require(
            found[0] == shape.height,
            format!(
                "tensor {positions:?} has shape {found:?}, for {} patches, but a {}x{} input gives {height}x{width} and needs {:?}",
                found[0].saturating_sub(leading.len() / channels), input.height, input.width, [shape.height, channels],
            ),
        )?;
        let mut tokens = Tokens { offsets: table.values(), domain_offsets: Vec::new(), offset_tokens: 0 };
        tokens.offsets.iter_mut().zip(leading).for_each(|(offset, value)| *offset += value);
        if let Some(stored) = &stored.domain_offsets {
            tokens.domain_offsets = self.parameters.domain_offsets(&stored.weight, channels)?;
            tokens.offset_tokens = if stored.class_token_only { 1 } else { shape.height };
        }
        Ok((Op::Tokens(tokens), shape))
    }

    pub(super) fn attention(&self, heads: usize, head_size: usize, from: Shape) -> Resolved {
        self.require(
            head_size.is_multiple_of(CHANNEL_MULTIPLE) && head_size <= MAX_HEAD_SIZE,
            format!(
                "its heads have {head_size} channels; a multiple of {CHANNEL_MULTIPLE} up to {MAX_HEAD_SIZE} is needed"
            ),
        )?;
        self.require(
            heads.checked_mul(3 * head_size) == Some(from.channels),
            format!("its {} channels are not q, k and v of {heads} heads of {head_size}", from.channels),
        )?;
        self.require(from.pixels() <= MAX_TOKENS, format!("it has {} tokens, more than {MAX_TOKENS}", from.pixels()))?;
        Ok((Op::Attention { head_size }, Shape { channels: heads * head_size, ..from }))
    }

    pub(super) fn select(&self, tokens: &[usize], from: Shape) -> Resolved {
        let is_within = tokens.iter().max().is_some_and(|&last| last < from.pixels());
        self.require(is_within, format!("it must select some of its input's tokens, 0 to {}", from.pixels() - 1))?;
        Ok((Op::Select(tokens.into()), Shape::rows(tokens.len(), from.channels)))
    }
}
