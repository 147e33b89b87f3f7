//! Self-attention. A task packs one head's keys and values as panels, then takes its queries a few at a time, so that
//! scores stay in cache.

use std::array::from_fn;

use super::activation::map_chunks;
use super::buffer::{SharedOutput, with_scratch};
use super::gemm::{MAX_DEPTH, ROW_PITCH, Strip};
use super::isa::{Isa, Kernel};
use super::math::{Math, at_least, reduce, sum_of};
use super::team;
use super::vector::{CHANNEL_STEP, MOST_LANES, ROWS};
use crate::model::graph::Shape;

const QUERIES: usize = 4 * ROWS;

/// A token of `input` holds every head's query, then keys, then values.
pub(super) fn run(isa: Isa, shape: Shape, head_size: usize, input: &[f32], output: &mut [f32]) {
    let (tokens, columns) = (shape.pixels(), isa.tile().columns());
    let (scored, padded) = (tokens.next_multiple_of(MOST_LANES), tokens.next_multiple_of(columns));
    assert!(output.len() == shape.len() && padded <= MAX_DEPTH);
    let (output, padded_head) = (SharedOutput::new(output), head_size.next_multiple_of(columns));
    team::for_each_block(shape.channels / head_size, tokens.div_ceil(QUERIES), |head, tasks| {
        let (pitch, queries) = (3 * shape.channels, &input[head * head_size..]);
        with_scratch(QUERIES * ROW_PITCH + 2 * padded * padded_head, |scratch| {
            let (scores, panels) = scratch.split_at_mut(QUERIES * ROW_PITCH);
            let (keys, values) = panels.split_at_mut(padded * head_size);
            let part = |part: usize| Part { values: &queries[part * shape.channels..], pitch, tokens, head_size };
            isa.vectorise(
                #[inline(always)]
                || {
                    part(1).pack_keys(columns, keys);
                    part(2).pack_values(columns, values);
                },
            );
            for first in tasks.map(|task| task * QUERIES) {
                let (rows, queries) = (QUERIES.min(tokens - first), &queries[first * pitch..]);
                for (panel, keys) in keys.chunks(columns * head_size).enumerate() {
                    let (output, width) =
                        (scores[panel * columns..].as_mut_ptr(), columns.min(scored - panel * columns));
                    // SAFETY: `scores` is this thread's, and has QUERIES rows of at least `padded` columns.
                    unsafe {
                        Strip { a_pitch: pitch, ..Strip::plain(queries, keys, output, ROW_PITCH, rows, width) }.run(isa)
                    };
                }
                isa.with_math(
                    #[inline(always)]
                    |math| softmax(math, &mut scores[..rows * ROW_PITCH], tokens),
                );
                for (panel, values) in values[..tokens * padded_head].chunks(tokens * columns).enumerate() {
                    let output = output.at(first * shape.channels + head * head_size + panel * columns);
                    let width = columns.min(head_size - panel * columns);
                    // SAFETY: the length was asserted above, and only this task has these tokens of this head.
                    unsafe { Strip::plain(scores, values, output, shape.channels, rows, width).run(isa) };
                }
            }
        });
    });
}

/// One head's keys or values.
struct Part<'a> {
    values: &'a [f32],
    /// Floats between tokens.
    pitch: usize,
    tokens: usize,
    head_size: usize,
}

impl Part<'_> {
    #[inline(always)]
    fn of(&self, token: usize) -> &[[f32; CHANNEL_STEP]] {
        self.values[token * self.pitch..][..self.head_size].as_chunks().0
    }

    /// Scaled, as `[panel of tokens][head_size][column]`. The last token is repeated to fill any vector.
    #[inline(always)]
    fn pack_keys(&self, columns: usize, packed: &mut [f32]) {
        let scale = (self.head_size as f32).sqrt().recip();
        for first in (0..self.tokens.next_multiple_of(MOST_LANES)).step_by(CHANNEL_STEP) {
            let keys: [_; CHANNEL_STEP] = from_fn(|token| self.of((first + token).min(self.tokens - 1)));
            let panel = &mut packed[first / columns * columns * self.head_size + first % columns..];
            for step in 0..self.head_size / CHANNEL_STEP {
                let square: [_; CHANNEL_STEP] = from_fn(|token| keys[token][step]);
                for channel in 0..CHANNEL_STEP {
                    let row: [_; CHANNEL_STEP] = from_fn(|token| square[token][channel] * scale);
                    panel[(step * CHANNEL_STEP + channel) * columns..][..CHANNEL_STEP].copy_from_slice(&row);
                }
            }
        }
    }

    /// As `[panel of channels][token][column]`.
    #[inline(always)]
    fn pack_values(&self, columns: usize, packed: &mut [f32]) {
        for token in 0..self.tokens {
            for (panel, part) in self.of(token).chunks(columns / CHANNEL_STEP).enumerate() {
                let row = packed[(panel * self.tokens + token) * columns..].as_chunks_mut().0;
                row[..part.len()].copy_from_slice(part);
            }
        }
    }
}

/// Each stage takes every row, so that the rows' long chains overlap.
#[inline(always)]
pub(super) fn softmax(math: Math, scores: &mut [f32], tokens: usize) {
    let (len, mut highest) = (tokens.next_multiple_of(MOST_LANES), [0.0; QUERIES]);
    for row in scores.chunks_exact_mut(ROW_PITCH) {
        row[tokens..len].fill(f32::NEG_INFINITY);
    }
    for (row, highest) in scores.chunks_exact(ROW_PITCH).zip(&mut highest) {
        *highest = reduce(&row[..len], f32::NEG_INFINITY, |score| score, at_least);
    }
    for (row, highest) in scores.chunks_exact_mut(ROW_PITCH).zip(highest) {
        map_chunks::<MOST_LANES>(
            &mut row[..len],
            #[inline(always)]
            |score| math.decay(score - highest),
        );
    }
    for row in scores.chunks_exact_mut(ROW_PITCH) {
        let scale = sum_of(&row[..len], |weight| weight).recip();
        map_chunks::<MOST_LANES>(&mut row[..len], |weight| weight * scale);
    }
}
