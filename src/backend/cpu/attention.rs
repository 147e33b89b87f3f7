//! Self-attention. A task packs one head's keys and values as panels, then takes its queries a few at a time, so that
//! scores stay in cache.

use super::buffer::{SharedOutput, with_scratch};
use super::gemm::{COMMON_ROWS, MAX_DEPTH, ROW_PITCH, Strip};
use super::isa::{Isa, Kernel};
use super::math::{at_least, decay, sum_of};
use super::team;
use super::vector::{CHANNEL_STEP, MOST_LANES};
use crate::model::graph::Shape;

const QUERIES: usize = 2 * COMMON_ROWS;

/// A token of `input` holds every head's query, then keys, then values.
pub(super) fn run(isa: Isa, shape: Shape, head_size: usize, input: &[f32], output: &mut [f32]) {
    let (tokens, columns) = (shape.pixels(), isa.tile().columns());
    let (scored, padded) = (tokens.next_multiple_of(MOST_LANES), tokens.next_multiple_of(columns));
    assert!(output.len() == shape.len() && padded <= MAX_DEPTH);
    let (output, padded_head) = (SharedOutput::new(output), head_size.next_multiple_of(columns));
    team::for_each_block(shape.channels / head_size, tokens.div_ceil(QUERIES), |head, tasks| {
        let part = |part: usize| {
            input
                .chunks(3 * shape.channels)
                .map(move |token| &token[part * shape.channels + head * head_size..][..head_size])
        };
        with_scratch(2 * (QUERIES * ROW_PITCH + padded * padded_head), |scratch| {
            let (rows, panels) = scratch.split_at_mut(2 * QUERIES * ROW_PITCH);
            let ((queries, scores), (keys, values)) =
                (rows.split_at_mut(QUERIES * ROW_PITCH), panels.split_at_mut(padded * head_size));
            pack(part(1).zip(part(2)), tokens, head_size, columns, keys, values);
            for first in tasks.map(|task| task * QUERIES) {
                let rows = QUERIES.min(tokens - first);
                for (row, query) in queries.chunks_mut(ROW_PITCH).zip(part(0).skip(first)) {
                    row[..head_size].copy_from_slice(query);
                }
                for (panel, keys) in keys.chunks(columns * head_size).enumerate() {
                    let (output, width) =
                        (scores[panel * columns..].as_mut_ptr(), columns.min(scored - panel * columns));
                    // SAFETY: `scores` is this thread's, and has QUERIES rows of at least `padded` columns.
                    unsafe { Strip::plain(queries, keys, output, ROW_PITCH, rows, width).run(isa) };
                }
                for row in scores.chunks_mut(ROW_PITCH).take(rows) {
                    row[tokens..scored].fill(f32::NEG_INFINITY);
                    isa.vectorise(
                        #[inline(always)]
                        || softmax(&mut row[..scored]),
                    );
                }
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

/// Scaled keys as `[panel of tokens][head_size][column]`, and values as `[panel of channels][token][column]`.
fn pack<'a>(
    pairs: impl Iterator<Item = (&'a [f32], &'a [f32])>,
    tokens: usize,
    head_size: usize,
    columns: usize,
    keys: &mut [f32],
    values: &mut [f32],
) {
    let scale = (head_size as f32).sqrt().recip();
    keys[tokens / columns * columns * head_size..].fill(0.0);
    for (token, (key, value)) in pairs.enumerate() {
        let panel = keys[token / columns * columns * head_size + token % columns..].iter_mut();
        panel.step_by(columns).zip(key).for_each(|(packed, key)| *packed = key * scale);
        for (panel, part) in value.chunks(columns).enumerate() {
            let row = values[(panel * tokens + token) * columns..].as_chunks_mut::<CHANNEL_STEP>().0;
            row.iter_mut().zip(part.as_chunks().0).for_each(|(packed, step)| *packed = *step);
        }
    }
}

#[inline(always)]
fn softmax(scores: &mut [f32]) {
    let mut highest = [f32::NEG_INFINITY; 8];
    for chunk in scores.as_chunks::<8>().0 {
        for lane in 0..8 {
            highest[lane] = at_least(highest[lane], chunk[lane]);
        }
    }
    let highest = highest.into_iter().fold(f32::NEG_INFINITY, at_least);
    for score in &mut *scores {
        *score = decay(*score - highest);
    }
    let scale = sum_of(scores, |weight| weight).recip();
    for weight in scores {
        *weight *= scale;
    }
}
