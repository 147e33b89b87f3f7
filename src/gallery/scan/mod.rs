//! Exact top-k on the CPU.
//!
//! Tiles of fused multiply-adds estimate every score, and the few that could be among the best are worked out again by
//! [`similarity`]. So a ranking does not depend on the processor, the threads or the other queries.

#[cfg(target_arch = "x86_64")]
mod avx2;

use rayon::prelude::*;

use crate::similarity::similarity;

const TILE_QUERIES: usize = 3;
/// Queries that stay in L2 while every row passes them, in floats.
const PASS_FLOATS: usize = 64 * 1024;
/// Less work than this is not worth waking a thread for.
const LEAST_SHARE_ROWS: usize = 1024;

/// A score and its row.
pub(crate) type Scored = (f32, usize);

/// One query's best rows so far.
struct Best {
    rows: Vec<Scored>,
    count: usize,
    /// No estimate below this can be among the best.
    floor: f32,
    /// The most by which an estimate and `similarity` differ for a unit row.
    rounding: f32,
}

impl Best {
    fn new(query: &[f32], count: usize) -> Self {
        let rounding = 2.0 * query.len() as f32 * f32::EPSILON * similarity(query, query).sqrt();
        Self { rows: Vec::new(), count, floor: f32::NEG_INFINITY, rounding }
    }

    fn push(&mut self, scored: Scored) {
        self.rows.push(scored);
        if self.rows.len() / 2 >= self.count {
            let (_, last, _) = self.rows.select_nth_unstable_by(self.count - 1, best_first);
            self.floor = last.0 - self.rounding;
            self.rows.truncate(self.count);
        }
    }
}

fn best_first(a: &Scored, b: &Scored) -> std::cmp::Ordering {
    b.0.total_cmp(&a.0).then(a.1.cmp(&b.1))
}

/// For each query, its `count` best visible rows, best first. The rows are `parts`, one after another. `count` is not
/// 0.
pub(super) fn top(
    parts: [&[f32]; 2],
    is_visible: &[bool],
    dimension: usize,
    queries: &[f32],
    count: usize,
) -> Vec<Vec<Scored>> {
    let share_rows = is_visible.len().div_ceil(8 * rayon::current_num_threads()).max(LEAST_SHARE_ROWS);
    let (mut shares, mut first) = (Vec::new(), 0);
    for values in parts.iter().flat_map(|part| part.chunks(share_rows * dimension)) {
        shares.push(Share { values, first, dimension, is_visible });
        first += values.len() / dimension;
    }
    let mut found = Vec::new();
    for queries in queries.chunks((PASS_FLOATS / dimension).next_multiple_of(TILE_QUERIES).max(1) * dimension) {
        let queries: Vec<_> = queries.chunks(dimension).collect();
        let of_shares: Vec<_> = shares.par_iter().map(|share| share.scan(&queries, count)).collect();
        found.extend((0..queries.len()).map(|query| {
            let mut rows: Vec<_> = of_shares.iter().flat_map(|best| &best[query].rows).copied().collect();
            rows.sort_unstable_by(best_first);
            rows.truncate(count);
            rows
        }));
    }
    found
}

/// Neighbouring rows that one thread scans.
struct Share<'a> {
    values: &'a [f32],
    first: usize,
    dimension: usize,
    is_visible: &'a [bool],
}

impl Share<'_> {
    fn scan(&self, queries: &[&[f32]], count: usize) -> Vec<Best> {
        let mut best: Vec<_> = queries.iter().map(|query| Best::new(query, count)).collect();
        let rows = self.values.len() / self.dimension;
        for row in self.scan_blocks(queries, &mut best)..rows {
            queries.iter().zip(&mut best).for_each(|(query, best)| self.score(row, query, best));
        }
        best
    }

    fn score(&self, row: usize, query: &[f32], best: &mut Best) {
        if self.is_visible[self.first + row] {
            best.push((similarity(query, &self.values[row * self.dimension..][..self.dimension]), self.first + row));
        }
    }

    /// Scans as many of the first rows as the processor has tiles for, and returns how many.
    #[cfg_attr(not(target_arch = "x86_64"), expect(unused_variables))]
    fn scan_blocks(&self, queries: &[&[f32]], best: &mut [Best]) -> usize {
        #[cfg(target_arch = "x86_64")]
        if self.dimension.is_multiple_of(8) && is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") {
            // SAFETY: the processor has both features.
            return unsafe { avx2::scan_blocks(self, queries, best) };
        }
        0
    }
}
