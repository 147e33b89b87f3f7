//! The scan's register tiles.

use super::{Best, Share};
use crate::backend::cpu::{Kernel, LINE, Vector, prefetch};

/// Every instruction set's tile of queries divides this.
pub(super) const COMMON_QUERIES: usize = 6;
/// Rows that stay in L1 while every query passes them.
const BLOCK_ROWS: usize = 8;
const TILE_ROWS: usize = 4;

/// Scans as many of a share's first rows as make whole blocks, and returns how many.
pub(super) struct Blocks<'a> {
    pub share: &'a Share<'a>,
    pub queries: &'a [&'a [f32]],
    pub best: &'a mut [Best],
}

impl Kernel for Blocks<'_> {
    type Output = usize;

    #[inline(always)]
    unsafe fn run_with<V: Vector>(self) -> usize {
        if !self.share.dimension.is_multiple_of(8) {
            return 0;
        }
        // SAFETY: the caller vouches for the instruction set, and the dimension was checked.
        unsafe {
            match V::TILE.registers() / TILE_ROWS {
                COMMON_QUERIES.. => self.scan::<V, COMMON_QUERIES>(),
                _ => self.scan::<V, { COMMON_QUERIES / 2 }>(),
            }
        }
    }
}

impl Blocks<'_> {
    /// # Safety
    /// As [`estimate`].
    #[inline(always)]
    unsafe fn scan<V: Vector, const Q: usize>(self) -> usize {
        let Self { share, queries, best } = self;
        let block_len = BLOCK_ROWS * share.dimension;
        let (blocks, (tiles, lone)) = (share.values.len() / block_len, queries.as_chunks::<Q>());
        // With many queries the memory would idle while a block is worked on, so each tile fetches some of the next.
        let fetched_per_tile = (block_len / tiles.len().max(1)).next_multiple_of(LINE);
        for block in 0..blocks {
            let (of_tiles, of_lone) = best.as_chunks_mut::<Q>();
            let mut ahead = share.values[(block + 1) * block_len..].chunks(fetched_per_tile.max(LINE));
            for (queries, best) in tiles.iter().zip(of_tiles) {
                ahead.next().unwrap_or_default().chunks(LINE).for_each(|line| prefetch(line.as_ptr()));
                // SAFETY: the caller's promise.
                unsafe { scan_block::<V, Q>(share, block, queries, best) };
            }
            for (query, best) in lone.iter().zip(of_lone) {
                // SAFETY: the caller's promise.
                unsafe { scan_block::<V, 1>(share, block, std::array::from_ref(query), std::array::from_mut(best)) };
            }
        }
        blocks * BLOCK_ROWS
    }
}

/// # Safety
/// As [`estimate`].
#[inline(always)]
unsafe fn scan_block<V: Vector, const Q: usize>(
    share: &Share,
    block: usize,
    queries: &[&[f32]; Q],
    best: &mut [Best; Q],
) {
    for first in (block * BLOCK_ROWS..).step_by(TILE_ROWS).take(BLOCK_ROWS / TILE_ROWS) {
        let rows = &share.values[first * share.dimension..][..TILE_ROWS * share.dimension];
        // SAFETY: the caller's promise.
        let estimates = unsafe { estimate::<V, Q>(rows, queries) };
        for ((estimates, query), best) in estimates.iter().zip(queries).zip(&mut *best) {
            let is_too_low = estimates.map(|estimate| estimate < best.floor);
            if is_too_low != [true; TILE_ROWS] {
                (0..TILE_ROWS).filter(|&row| !is_too_low[row]).for_each(|row| share.score(first + row, query, best));
            }
        }
    }
}

/// Each query's dot products with four rows.
///
/// # Safety
/// The processor must have `V`'s instruction set, and the dimension must be a multiple of 8.
#[inline(always)]
unsafe fn estimate<V: Vector, const Q: usize>(rows: &[f32], queries: &[&[f32]; Q]) -> [[f32; TILE_ROWS]; Q] {
    let dimension = rows.len() / TILE_ROWS;
    assert!(queries.iter().all(|query| query.len() == dimension));
    // SAFETY: every row and query has `dimension` values.
    unsafe {
        let mut sums = [[V::splat(0.0); TILE_ROWS]; Q];
        for vector in 0..dimension / V::LANES {
            accumulate(&mut sums, rows, queries, vector * V::LANES, V::LANES);
        }
        if let left @ 1.. = dimension % V::LANES {
            accumulate(&mut sums, rows, queries, dimension - left, left);
        }
        let mut totals = [[0.0; TILE_ROWS]; Q];
        for (totals, sums) in totals.iter_mut().zip(sums) {
            *totals = V::totals(sums);
        }
        totals
    }
}

/// # Safety
/// Every row and query must have `count` values from `column` on.
#[inline(always)]
unsafe fn accumulate<V: Vector, const Q: usize>(
    sums: &mut [[V; TILE_ROWS]; Q],
    rows: &[f32],
    queries: &[&[f32]; Q],
    column: usize,
    count: usize,
) {
    // SAFETY: the caller's promise.
    unsafe {
        let mut wanted = [V::splat(0.0); Q];
        for (wanted, query) in wanted.iter_mut().zip(queries) {
            *wanted = V::load_up_to(query.as_ptr().add(column), count);
        }
        for row in 0..TILE_ROWS {
            let values = V::load_up_to(rows.as_ptr().add(row * (rows.len() / TILE_ROWS) + column), count);
            for (sums, wanted) in sums.iter_mut().zip(wanted) {
                sums[row] = wanted.mul_add(values, sums[row]);
            }
        }
    }
}
