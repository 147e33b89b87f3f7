//! Winograd's products: at each point, a block of patches against a panel of transformed filters.
//!
//! Transformed filters are four times the size of the layer's own, and 16-lane vectors multiply them faster than memory
//! can deliver them. So there only their columns are transformed beforehand, which halves them. Each row is kept as a
//! polynomial, and evaluated in registers.

use super::buffer::LINE;
use super::isa::Kernel;
use super::vector::{ROWS, Tile, Vector, load, prefetch, unrolled};
use super::winograd_transform::{INNER_POINTS, SPAN, TAPS};

/// Patches in a task. With fewer than this in all, reading four times the weights costs more than the products save.
pub(super) const BLOCK: usize = 2 * ROWS;

/// How a panel's filters are stored.
#[derive(Clone, Copy)]
pub(super) struct Layout {
    pub columns: usize,
    /// Values for each row of points.
    pub terms: usize,
}

impl Layout {
    pub const fn of(tile: Tile) -> Self {
        // A whole block is one tile, so that a polynomial is evaluated once.
        if tile.lanes == LINE {
            Self { columns: 2 * LINE, terms: TAPS }
        } else {
            Self { columns: tile.columns(), terms: SPAN }
        }
    }
}

/// Where a channel of a patch lies among one point's values. A block's patches take turns, a line at a time.
#[inline(always)]
pub(super) const fn place(patch: usize, channel: usize) -> usize {
    (channel / LINE * BLOCK + patch) * LINE + channel % LINE
}

/// The sums at one row of points, for one panel.
pub(super) struct Products<'a> {
    /// `[point][place]`
    pub patches: &'a [f32],
    pub patch_count: usize,
    /// `[term][channel][column]`. What follows it in memory is fetched meanwhile.
    pub panel: &'a [f32],
    /// `[point][patch][column]`
    pub sums: &'a mut [f32],
}

impl Kernel for Products<'_> {
    type Output = ();

    #[inline(always)]
    unsafe fn run_with<V: Vector>(self) {
        let Self { patches, patch_count, panel, sums } = self;
        let Layout { columns, terms } = const { Layout::of(V::TILE) };
        let (term_len, point_len) = (panel.len() / terms, patches.len() / SPAN);
        let depth = term_len / columns;
        assert!(place(BLOCK - 1, depth - 1) < point_len && sums.len() == SPAN * BLOCK * columns);
        for (x, sums) in sums.chunks_exact_mut(BLOCK * columns).enumerate() {
            let term = if terms == SPAN { x } else { x / (SPAN - 1) * (TAPS - 1) };
            let product = Product {
                patches: patches[x * point_len..].as_ptr(),
                weights: panel[term * term_len..].as_ptr(),
                depth,
                sums: sums.as_mut_ptr(),
                upcoming: panel.as_ptr_range().end.wrapping_add(x * panel.len() / SPAN),
            };
            // SAFETY: the caller vouches for the instruction set, and the assertion for the lengths.
            unsafe {
                if const { Layout::of(V::TILE).terms == TAPS } {
                    match INNER_POINTS.get(x.wrapping_sub(1)) {
                        Some(&point) => product.multiply::<V, BLOCK, 2>(0, Some(point)),
                        None => product.multiply::<V, BLOCK, 2>(0, None),
                    }
                    continue;
                }
                for first in (0..patch_count.min(BLOCK)).step_by(ROWS) {
                    match const { V::TILE.vectors } {
                        2 => product.multiply::<V, ROWS, 2>(first, None),
                        _ => product.multiply::<V, ROWS, 4>(first, None),
                    }
                }
            }
        }
    }
}

/// At one point.
struct Product {
    patches: *const f32,
    weights: *const f32,
    depth: usize,
    sums: *mut f32,
    upcoming: *const f32,
}

impl Product {
    /// With a `point`, the weights are the polynomial's value there. Rows that hold no patch give sums that nobody reads.
    ///
    /// # Safety
    /// The processor must have `V`'s instruction set, and the pointers must be as [`Products`] makes them.
    #[inline(always)]
    unsafe fn multiply<V: Vector, const PATCHES: usize, const VECTORS: usize>(&self, first: usize, point: Option<f32>) {
        let columns = VECTORS * V::LANES;
        // Each tile, and each point of a polynomial, fetches half as much as it reads.
        let mut upcoming = self.upcoming.wrapping_add(first / ROWS * self.depth * columns / 2);
        // SAFETY: the caller's promise.
        unsafe {
            let (mut sums, mut weights) = ([[V::splat(0.0); VECTORS]; PATCHES], self.weights);
            let term_len = self.depth * columns;
            for channel in (0..self.depth).step_by(LINE) {
                let values = self.patches.add(place(first, channel));
                // Written out, this loop makes the compiler spill sums.
                for k in 0..LINE.min(self.depth - channel) {
                    prefetch(upcoming);
                    let mut factors = load::<V, VECTORS>(weights, V::LANES);
                    if let Some(point) = point {
                        for (v, factor) in factors.iter_mut().enumerate() {
                            let (linear, square) =
                                (weights.add(term_len + v * V::LANES), weights.add(2 * term_len + v * V::LANES));
                            *factor = factor.plus(point, V::load(linear).plus(point, V::load(square)));
                        }
                    }
                    unrolled!(row in PATCHES => {
                        let value = V::splat(*values.add(row * LINE + k));
                        for (sum, factor) in sums[row].iter_mut().zip(factors) {
                            *sum = value.mul_add(factor, *sum);
                        }
                    });
                    (weights, upcoming) = (weights.add(columns), upcoming.wrapping_add(columns / 2));
                }
            }
            self.sums.add(first * columns).cast::<[[V; VECTORS]; PATCHES]>().write_unaligned(sums);
        }
    }
}
