//! Exact top-k on the CPU.
//!
//! Tiles of fused multiply-adds estimate every score, and the few that could be among the best are worked out again by
//! [`similarity`]. So a ranking does not depend on the processor, the threads or the other queries.

mod tile;

use rayon::prelude::*;

use self::tile::{Blocks, COMMON_QUERIES};
use crate::backend::cpu::{Isa, Kernel};
use crate::similarity::similarity;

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
    // Every set gives the same ranking, so a name that an engine would refuse does no harm here.
    top_with(Isa::choose().unwrap_or_else(|_| Isa::fastest()), parts, is_visible, dimension, queries, count)
}

fn top_with(
    isa: Isa,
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
    for queries in queries.chunks((PASS_FLOATS / dimension).next_multiple_of(COMMON_QUERIES).max(1) * dimension) {
        let queries: Vec<_> = queries.chunks(dimension).collect();
        let of_shares: Vec<_> = shares.par_iter().map(|share| share.scan(isa, &queries, count)).collect();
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
    fn scan(&self, isa: Isa, queries: &[&[f32]], count: usize) -> Vec<Best> {
        let mut best: Vec<_> = queries.iter().map(|query| Best::new(query, count)).collect();
        let rows = self.values.len() / self.dimension;
        // SAFETY: it has no conditions.
        let scanned = unsafe { Blocks { share: self, queries, best: &mut best }.run(isa) };
        for row in scanned..rows {
            queries.iter().zip(&mut best).for_each(|(query, best)| self.score(row, query, best));
        }
        best
    }

    fn score(&self, row: usize, query: &[f32], best: &mut Best) {
        if self.is_visible[self.first + row] {
            best.push((similarity(query, &self.values[row * self.dimension..][..self.dimension]), self.first + row));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_instruction_set_finds_the_rows_that_sorting_finds() {
        let mut random = fastrand::Rng::with_seed(0);
        for dimension in [8, 24, 64, 100] {
            let mut unit_rows = |count: usize| {
                let mut values: Vec<_> = (0..count * dimension).map(|_| random.f32() - 0.5).collect();
                for row in values.chunks_mut(dimension) {
                    let length = similarity(row, row).sqrt();
                    row.iter_mut().for_each(|value| *value /= length);
                }
                values
            };
            let (rows, queries) = (unit_rows(203), unit_rows(17));
            let sorted = |query| {
                let mut scored: Vec<_> = rows.chunks(dimension).map(|row| similarity(query, row)).zip(0..).collect();
                scored.sort_by(best_first);
                scored[..5].to_vec()
            };
            let expected: Vec<_> = queries.chunks(dimension).map(sorted).collect();
            for isa in Isa::present() {
                assert_eq!(
                    top_with(isa, [&rows, &[]], &[true; 203], dimension, &queries, 5),
                    expected,
                    "{}",
                    isa.name()
                );
            }
        }
    }
}
