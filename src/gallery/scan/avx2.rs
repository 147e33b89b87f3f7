//! The scan's register tiles, for AVX2 with FMA.

use std::arch::x86_64::*;

use super::{Best, Share, TILE_QUERIES};

/// Rows that stay in L1 while every query passes them.
const BLOCK_ROWS: usize = 8;
const TILE_ROWS: usize = 4;
const LINE: usize = 16;

#[target_feature(enable = "avx2,fma")]
pub(super) fn scan_blocks(share: &Share, queries: &[&[f32]], best: &mut [Best]) -> usize {
    let block_len = BLOCK_ROWS * share.dimension;
    let (blocks, (tiles, lone)) = (share.values.len() / block_len, queries.as_chunks::<TILE_QUERIES>());
    // With many queries the memory would idle while a block is worked on, so each tile fetches some of the next.
    let fetched_per_tile = (block_len / tiles.len().max(1)).next_multiple_of(LINE);
    for block in 0..blocks {
        let (of_tiles, of_lone) = best.as_chunks_mut::<TILE_QUERIES>();
        let mut ahead = share.values[(block + 1) * block_len..].chunks(fetched_per_tile.max(LINE));
        for (queries, best) in tiles.iter().zip(of_tiles) {
            for line in ahead.next().unwrap_or_default().chunks(LINE) {
                _mm_prefetch::<_MM_HINT_T1>(line.as_ptr().cast());
            }
            scan_block(share, block, queries, best);
        }
        for (query, best) in lone.iter().zip(of_lone) {
            scan_block(share, block, std::array::from_ref(query), std::array::from_mut(best));
        }
    }
    blocks * BLOCK_ROWS
}

#[inline]
#[target_feature(enable = "avx2,fma")]
fn scan_block<const Q: usize>(share: &Share, block: usize, queries: &[&[f32]; Q], best: &mut [Best; Q]) {
    for first in (block * BLOCK_ROWS..).step_by(TILE_ROWS).take(BLOCK_ROWS / TILE_ROWS) {
        let estimates = tile(&share.values[first * share.dimension..][..TILE_ROWS * share.dimension], queries);
        for query in 0..Q {
            let passing = _mm_movemask_ps(_mm_cmpnlt_ps(estimates[query], _mm_set1_ps(best[query].floor)));
            if passing != 0 {
                let rows = (0..TILE_ROWS).filter(|row| passing >> row & 1 == 1);
                rows.for_each(|row| share.score(first + row, queries[query], &mut best[query]));
            }
        }
    }
}

/// Each query's dot products with four rows.
#[inline]
#[target_feature(enable = "avx2,fma")]
fn tile<const Q: usize>(rows: &[f32], queries: &[&[f32]; Q]) -> [__m128; Q] {
    let dimension = rows.len() / TILE_ROWS;
    assert!(queries.iter().all(|query| query.len() == dimension));
    let mut sums = [[_mm256_setzero_ps(); TILE_ROWS]; Q];
    for column in (0..dimension / 8).map(|vector| 8 * vector) {
        // SAFETY: every row and query has `dimension` values.
        let load = |values: &[f32], start: usize| unsafe { _mm256_loadu_ps(values.as_ptr().add(start + column)) };
        let mut wanted = [_mm256_setzero_ps(); Q];
        for query in 0..Q {
            wanted[query] = load(queries[query], 0);
        }
        for row in 0..TILE_ROWS {
            let values = load(rows, row * dimension);
            for (sums, wanted) in sums.iter_mut().zip(wanted) {
                sums[row] = _mm256_fmadd_ps(wanted, values, sums[row]);
            }
        }
    }
    let mut totals = [_mm_setzero_ps(); Q];
    for (total, [a, b, c, d]) in totals.iter_mut().zip(sums) {
        let halves = _mm256_hadd_ps(_mm256_hadd_ps(a, b), _mm256_hadd_ps(c, d));
        *total = _mm_add_ps(_mm256_castps256_ps128(halves), _mm256_extractf128_ps::<1>(halves));
    }
    totals
}
