//! Self-attention. A task packs one head's keys and values as panels, then takes its queries a register tile at a time,
//! so that scores never leave L1.

use rayon::prelude::*;

use super::buffer::SharedOutput;
use super::gemm::{MAX_DEPTH, PANEL, ROW_PITCH, TILE_ROWS, Tile};
use super::isa::{Isa, at_least, decay, sum_of};
use crate::model::graph::{HEAD_SIZE, Shape};

const TILE_LEN: usize = TILE_ROWS * ROW_PITCH;

/// A token of `input` holds every head's query, then keys, then values.
pub(super) fn run(isa: Isa, shape: Shape, input: &[f32], output: &mut [f32]) {
    assert_eq!(output.len(), shape.len());
    let output = SharedOutput::new(output);
    (0..shape.channels).into_par_iter().step_by(HEAD_SIZE).with_max_len(1).for_each(|column| {
        let part = |part: usize| {
            input.chunks(3 * shape.channels).map(move |token| &token[part * shape.channels + column..][..HEAD_SIZE])
        };
        let mut head = Head::new(isa, shape.pixels(), part(1), part(2));
        for (tile, queries) in part(0).collect::<Vec<_>>().chunks(TILE_ROWS).enumerate() {
            head.score(queries);
            isa.vectorise(
                #[inline(always)]
                || head.softmax(queries.len()),
            );
            // SAFETY: the length was asserted above, and only this task has the head's columns.
            unsafe { head.mix(queries.len(), output.at(tile * TILE_ROWS * shape.channels + column), shape.channels) };
        }
    });
}

struct Head {
    isa: Isa,
    tokens: usize,
    /// `[panel of keys][HEAD_SIZE][PANEL]`
    keys: Vec<f32>,
    /// `[panel of channels][token][PANEL]`
    values: Vec<f32>,
    queries: [f32; TILE_LEN],
    /// `[pass][row][ROW_PITCH]`, with `MAX_DEPTH` keys in a pass.
    scores: Vec<f32>,
}

impl Head {
    fn new<'a>(
        isa: Isa,
        tokens: usize,
        keys: impl Iterator<Item = &'a [f32]>,
        values: impl Iterator<Item = &'a [f32]>,
    ) -> Self {
        let mut head = Self {
            isa,
            tokens,
            keys: vec![0.0; tokens.next_multiple_of(PANEL) * HEAD_SIZE],
            values: vec![0.0; tokens * HEAD_SIZE],
            queries: [0.0; TILE_LEN],
            scores: vec![0.0; tokens.div_ceil(MAX_DEPTH) * TILE_LEN],
        };
        let scale = (HEAD_SIZE as f32).sqrt().recip();
        for (token, (key, value)) in keys.zip(values).enumerate() {
            let lane = head.keys[token / PANEL * PANEL * HEAD_SIZE + token % PANEL..].iter_mut().step_by(PANEL);
            lane.zip(key).for_each(|(packed, key)| *packed = key * scale);
            for (panel, value) in value.chunks_exact(PANEL).enumerate() {
                head.values[(panel * tokens + token) * PANEL..][..PANEL].copy_from_slice(value);
            }
        }
        head
    }

    fn score(&mut self, queries: &[&[f32]]) {
        for (row, query) in self.queries.chunks_mut(ROW_PITCH).zip(queries) {
            row[..HEAD_SIZE].copy_from_slice(query);
        }
        for (panel, first) in self.keys.chunks(PANEL * HEAD_SIZE).zip((0..).step_by(PANEL)) {
            let output = self.scores[first / MAX_DEPTH * TILE_LEN + first % MAX_DEPTH..].as_mut_ptr();
            // SAFETY: a pass has TILE_ROWS rows of MAX_DEPTH, which is a whole number of panels.
            unsafe { Tile::plain(&self.queries, panel, output, ROW_PITCH, queries.len()).run(self.isa) };
        }
    }

    #[inline(always)]
    fn softmax(&mut self, rows: usize) {
        let padded = self.tokens.next_multiple_of(PANEL);
        for row in 0..rows {
            let stretches = (0..padded).step_by(MAX_DEPTH).map(|first| {
                let start = first / MAX_DEPTH * TILE_LEN + row * ROW_PITCH;
                start..start + MAX_DEPTH.min(padded - first)
            });
            let end = stretches.clone().next_back().map_or(0, |last| last.end);
            self.scores[end - (padded - self.tokens)..end].fill(f32::NEG_INFINITY);

            let mut highest = [f32::NEG_INFINITY; 8];
            for stretch in stretches.clone() {
                for chunk in self.scores[stretch].as_chunks::<8>().0 {
                    for lane in 0..8 {
                        highest[lane] = at_least(highest[lane], chunk[lane]);
                    }
                }
            }
            let (highest, mut total) = (highest.into_iter().fold(f32::NEG_INFINITY, at_least), 0.0);
            for stretch in stretches.clone() {
                for score in &mut self.scores[stretch.clone()] {
                    *score = decay(*score - highest);
                }
                total += sum_of(&self.scores[stretch], |weight| weight);
            }
            for stretch in stretches {
                self.scores[stretch].iter_mut().for_each(|weight| *weight *= total.recip());
            }
        }
    }

    /// # Safety
    /// `output` must be valid for `rows` rows of `HEAD_SIZE`, `pitch` apart, and no other thread may use them.
    unsafe fn mix(&self, rows: usize, output: *mut f32, pitch: usize) {
        for (panel, values) in self.values.chunks(self.tokens * PANEL).enumerate() {
            let output = output.wrapping_add(panel * PANEL);
            for (pass, (weights, values)) in
                self.scores.chunks(TILE_LEN).zip(values.chunks(MAX_DEPTH * PANEL)).enumerate()
            {
                let addend = if pass == 0 { std::ptr::null() } else { output };
                // SAFETY: the caller's promise.
                unsafe { Tile { addend, ..Tile::plain(weights, values, output, pitch, rows) }.run(self.isa) };
            }
        }
    }
}
