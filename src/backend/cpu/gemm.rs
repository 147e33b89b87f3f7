//! The heart of the matrix product: rows of A, a register tile at a time, against a packed panel of weights.

use std::ops::Range;

use super::buffer::LINE;
use super::isa::Kernel;
use super::vector::{ROWS, Vector, finish_tile, load, prefetch, unrolled};

/// The most K in one pass. It sets the order of sums, so it is the same on every processor.
pub(super) const MAX_DEPTH: usize = 512;
/// Floats between packed rows of A. An odd number of lines keeps the rows in different cache sets.
pub(super) const ROW_PITCH: usize = MAX_DEPTH + LINE;
/// No tile has more.
const MOST_COLUMNS: usize = 64;
/// Steps of K in one turn of the inner loop.
const UNROLLED: usize = 4;

/// Cuts K into nearly equal stretches of at most `MAX_DEPTH`.
pub(super) fn passes(depth: usize) -> Vec<Range<usize>> {
    let len = depth.div_ceil(depth.div_ceil(MAX_DEPTH)).next_multiple_of(LINE);
    (0..depth).step_by(len).map(|start| start..depth.min(start + len)).collect()
}

/// output = max(a * panel + bias + addend, floor), for `rows` rows of `columns` channels.
#[derive(Clone, Copy)]
pub(super) struct Strip<'a> {
    pub a: &'a [f32],
    /// Floats between rows of `a`.
    pub a_pitch: usize,
    /// `[depth][the tile's columns]`
    pub panel: &'a [f32],
    /// For the tile's columns.
    pub bias: &'a [f32],
    /// A residual, or `output` itself when it holds the sums of earlier K.
    pub addend: Option<*const f32>,
    pub output: *mut f32,
    /// Floats between rows of `addend` and of `output`.
    pub pitch: usize,
    pub rows: usize,
    /// No more than the tile's.
    pub columns: usize,
    pub floor: f32,
    /// The next panel, which is fetched meanwhile. Any address will do.
    pub upcoming: Option<*const f32>,
}

impl<'a> Strip<'a> {
    /// The bare product, of packed rows.
    pub fn plain(a: &'a [f32], panel: &'a [f32], output: *mut f32, pitch: usize, rows: usize, columns: usize) -> Self {
        let (bias, floor) = (&[0.0; MOST_COLUMNS], f32::NEG_INFINITY);
        Self { a, a_pitch: ROW_PITCH, panel, bias, addend: None, output, pitch, rows, columns, floor, upcoming: None }
    }
}

impl Kernel for &Strip<'_> {
    type Output = ();

    /// # Safety
    /// `output` and `addend` must be valid for the strip's rows and columns, and no other thread may use those parts of
    /// `output`.
    #[inline(always)]
    unsafe fn run_with<V: Vector>(self) {
        assert!((self.rows - 1) * self.a_pitch + self.panel.len() / V::TILE.columns() <= self.a.len());
        assert!(self.bias.len() >= V::TILE.columns());
        // SAFETY: the caller vouches for the pointers, and the assertions for the slices.
        unsafe {
            match self.columns.div_ceil(V::LANES) {
                1 if const { V::LANES >= 8 } => self.by_tile::<V, 1>(),
                2 => self.by_tile::<V, 2>(),
                3 if const { V::TILE.vectors == 4 && V::LANES >= 8 } => self.by_tile::<V, 3>(),
                4 if const { V::TILE.vectors == 4 } => self.by_tile::<V, 4>(),
                _ => unreachable!("no tile has {} columns", self.columns),
            }
        }
    }
}

impl Strip<'_> {
    #[inline(always)]
    unsafe fn by_tile<V: Vector, const VECTORS: usize>(&self) {
        let tiles = self.rows.div_ceil(ROWS);
        // The tiles share the fetching of the next panel.
        let fetches = self.upcoming.map_or(0, |_| (UNROLLED * V::TILE.columns() / LINE).div_ceil(tiles));
        let fetched_len = fetches * LINE * (self.panel.len() / V::TILE.columns() / UNROLLED);
        let mut first = 0;
        for tile in 0..tiles {
            let left = self.rows - first;
            // The last two are equal, because a few rows have too few sums to hide a product's latency.
            let rows = if left < 2 * ROWS { left.div_ceil(tiles - tile) } else { ROWS };
            let upcoming = self.upcoming.unwrap_or_default().wrapping_add(tile * fetched_len);
            let fetches = if tile * fetched_len < self.panel.len() { fetches } else { 0 };
            macro_rules! by_rows {
                ($($rows:literal)*) => {
                    match rows {
                        $($rows => {
                            // SAFETY: as `run_with`.
                            unsafe { self.multiply::<V, $rows, VECTORS>(first, upcoming, fetches) }
                        })*
                        _ => unreachable!("no tile has {rows} rows"),
                    }
                };
            }
            by_rows!(1 2 3 4 5 6);
            first += rows;
        }
    }

    /// Each turn of the inner loop fetches `fetches` lines from `upcoming` on.
    #[inline(always)]
    unsafe fn multiply<V: Vector, const HEIGHT: usize, const VECTORS: usize>(
        &self,
        first_row: usize,
        mut upcoming: *const f32,
        fetches: usize,
    ) {
        // SAFETY: as `run_with`. The tile lies inside the strip.
        unsafe {
            let Self { pitch, floor, output, addend, columns, .. } = *self;
            let mut sums = [load::<V, VECTORS>(self.bias.as_ptr(), V::LANES); HEIGHT];
            let (output, addend) = (output.add(first_row * pitch), addend.map(|addend| addend.add(first_row * pitch)));
            for row in 0..HEIGHT {
                for line in 0..(VECTORS * V::LANES).div_ceil(LINE) {
                    prefetch(output.wrapping_add(row * pitch + line * LINE));
                    prefetch(addend.unwrap_or(output).wrapping_add(row * pitch + line * LINE));
                }
            }
            let (mut a, mut weights) = (self.a.as_ptr().add(first_row * self.a_pitch), self.panel.as_ptr());
            let depth = self.panel.len() / V::TILE.columns();
            for _ in 0..depth / UNROLLED {
                for _ in 0..fetches {
                    prefetch(upcoming);
                    upcoming = upcoming.wrapping_add(LINE);
                }
                unrolled!(k in UNROLLED => {
                    accumulate(&mut sums, a.add(k), self.a_pitch, weights.add(k * V::TILE.columns()))
                });
                (a, weights) = (a.add(UNROLLED), weights.add(UNROLLED * V::TILE.columns()));
            }
            for k in 0..depth % UNROLLED {
                accumulate(&mut sums, a.add(k), self.a_pitch, weights.add(k * V::TILE.columns()));
            }
            finish_tile(sums, addend, floor, output, pitch, columns);
        }
    }
}

/// One step of K.
///
/// # Safety
/// `a` must start a column of `HEIGHT` rows, and `weights` a row of a panel.
#[inline(always)]
unsafe fn accumulate<V: Vector, const HEIGHT: usize, const VECTORS: usize>(
    sums: &mut [[V; VECTORS]; HEIGHT],
    a: *const f32,
    a_pitch: usize,
    weights: *const f32,
) {
    // SAFETY: the caller's promise.
    unsafe {
        let factors = load::<V, VECTORS>(weights, V::LANES);
        unrolled!(row in HEIGHT => {
            let a = V::splat(*a.add(row * a_pitch));
            for (sum, factor) in sums[row].iter_mut().zip(factors) {
                *sum = a.mul_add(factor, *sum);
            }
        });
    }
}
