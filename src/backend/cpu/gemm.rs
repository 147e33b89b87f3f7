//! The register tile of the matrix product: up to 6 rows of A against a packed panel of 16 output channels.

use std::ops::Range;

use super::buffer::LINE;
use super::isa::{Isa, Kind, at_least};

pub(super) const TILE_ROWS: usize = 6;
pub(super) const PANEL: usize = 16;
/// The most K in one pass: a panel of it stays in L1.
pub(super) const MAX_DEPTH: usize = 288;
/// Floats between packed rows of A. An odd number of lines keeps the rows in different cache sets.
pub(super) const ROW_PITCH: usize = MAX_DEPTH + LINE;
const LANES: usize = 8;

/// Cuts K into nearly equal stretches of at most `MAX_DEPTH`.
pub(super) fn passes(depth: usize) -> Vec<Range<usize>> {
    let len = depth.div_ceil(depth.div_ceil(MAX_DEPTH)).next_multiple_of(LINE);
    (0..depth).step_by(len).map(|start| start..depth.min(start + len)).collect()
}

/// output = max(a * panel + bias + addend, floor), for `rows` rows of `columns` (8 or 16) channels.
pub(super) struct Tile<'a> {
    /// Rows are `ROW_PITCH` apart.
    pub a: &'a [f32],
    /// `[depth][PANEL]`
    pub panel: &'a [f32],
    pub bias: &'a [f32; PANEL],
    /// Null, a residual, or `output` itself when it holds the sums of earlier K.
    pub addend: *const f32,
    pub output: *mut f32,
    /// Floats between rows of `addend` and of `output`.
    pub pitch: usize,
    pub rows: usize,
    pub columns: usize,
    pub floor: f32,
    /// Weights to fetch for a later tile, one line for every two steps of K. Any address will do.
    pub upcoming: *const f32,
}

impl<'a> Tile<'a> {
    /// The bare product with a whole panel.
    pub fn plain(a: &'a [f32], panel: &'a [f32], output: *mut f32, pitch: usize, rows: usize) -> Self {
        let (bias, addend, floor) = (&[0.0; PANEL], std::ptr::null(), f32::NEG_INFINITY);
        Self { a, panel, bias, addend, output, pitch, rows, columns: PANEL, floor, upcoming: panel.as_ptr() }
    }

    /// # Safety
    /// `output`, and `addend` unless null, must be valid for the tile's rows and columns, and no other thread may use
    /// those parts of `output`.
    pub unsafe fn run(&self, isa: Isa) {
        assert!(self.panel.len() <= MAX_DEPTH * PANEL && self.a.len() >= self.rows * ROW_PITCH);
        // SAFETY: the caller vouches for the pointers, the assertion for `a`, and `Isa` for the instruction set.
        unsafe {
            match isa.kind() {
                Kind::Portable => self.by_shape::<[f32; LANES]>(),
                #[cfg(target_arch = "x86_64")]
                Kind::Avx2 => avx2::run(self),
            }
        }
    }

    #[inline(always)]
    unsafe fn by_shape<V: Vector>(&self) {
        // SAFETY: as `run`.
        unsafe {
            match self.rows {
                1 => self.by_width::<V, 1>(),
                2 => self.by_width::<V, 2>(),
                3 => self.by_width::<V, 3>(),
                4 => self.by_width::<V, 4>(),
                5 => self.by_width::<V, 5>(),
                _ => self.by_width::<V, TILE_ROWS>(),
            }
        }
    }

    #[inline(always)]
    unsafe fn by_width<V: Vector, const ROWS: usize>(&self) {
        // SAFETY: as `run`.
        unsafe { if self.columns == PANEL { self.multiply::<V, ROWS, 2>() } else { self.multiply::<V, ROWS, 1>() } }
    }

    #[inline(always)]
    unsafe fn multiply<V: Vector, const ROWS: usize, const VECTORS: usize>(&self) {
        // SAFETY: as `run`. Reads of `a` stay within ROWS rows of MAX_DEPTH, and reads of `panel` within its length.
        unsafe {
            let mut sums = [[V::splat(0.0); VECTORS]; ROWS];
            for (row, sums) in sums.iter_mut().enumerate() {
                V::prefetch(self.output.add(row * self.pitch));
                V::prefetch(self.addend.wrapping_add(row * self.pitch));
                for (v, sum) in sums.iter_mut().enumerate() {
                    *sum = V::load(self.bias.as_ptr().add(v * LANES));
                }
            }
            let depth = self.panel.len() / PANEL;
            for quad in 0..depth / 4 {
                V::prefetch(self.upcoming.wrapping_add(2 * quad * LINE));
                V::prefetch(self.upcoming.wrapping_add((2 * quad + 1) * LINE));
                for k in 0..4 {
                    self.accumulate(&mut sums, 4 * quad + k);
                }
            }
            for k in depth / 4 * 4..depth {
                self.accumulate(&mut sums, k);
            }
            for (row, sums) in sums.iter().enumerate() {
                for (v, &sum) in sums.iter().enumerate() {
                    let offset = row * self.pitch + v * LANES;
                    let sum = if self.addend.is_null() { sum } else { sum.add(V::load(self.addend.add(offset))) };
                    sum.at_least(self.floor).store(self.output.add(offset));
                }
            }
        }
    }

    #[inline(always)]
    unsafe fn accumulate<V: Vector, const ROWS: usize, const VECTORS: usize>(
        &self,
        sums: &mut [[V; VECTORS]; ROWS],
        k: usize,
    ) {
        // SAFETY: as `multiply`, whose `k` is less than the panel's depth.
        unsafe {
            for (row, sums) in sums.iter_mut().enumerate() {
                let a = V::splat(*self.a.as_ptr().add(row * ROW_PITCH + k));
                for (v, sum) in sums.iter_mut().enumerate() {
                    *sum = a.mul_add(V::load(self.panel.as_ptr().add(k * PANEL + v * LANES)), *sum);
                }
            }
        }
    }
}

/// Eight floats. Every method needs its implementation's instruction set, and loads and stores need eight valid floats.
trait Vector: Copy {
    unsafe fn splat(value: f32) -> Self;
    unsafe fn load(source: *const f32) -> Self;
    unsafe fn store(self, target: *mut f32);
    unsafe fn add(self, other: Self) -> Self;
    unsafe fn mul_add(self, factor: Self, addend: Self) -> Self;
    unsafe fn at_least(self, floor: f32) -> Self;
    unsafe fn prefetch(_address: *const f32) {}
}

impl Vector for [f32; LANES] {
    #[inline(always)]
    unsafe fn splat(value: f32) -> Self {
        [value; LANES]
    }

    #[inline(always)]
    unsafe fn load(source: *const f32) -> Self {
        // SAFETY: the trait's contract.
        unsafe { source.cast::<Self>().read() }
    }

    #[inline(always)]
    unsafe fn store(self, target: *mut f32) {
        // SAFETY: the trait's contract.
        unsafe { target.cast::<Self>().write(self) }
    }

    #[inline(always)]
    unsafe fn add(self, other: Self) -> Self {
        std::array::from_fn(|i| self[i] + other[i])
    }

    #[inline(always)]
    unsafe fn mul_add(self, factor: Self, addend: Self) -> Self {
        // `f32::mul_add` is a slow library call where there is no such instruction.
        std::array::from_fn(|i| self[i] * factor[i] + addend[i])
    }

    #[inline(always)]
    unsafe fn at_least(self, floor: f32) -> Self {
        self.map(|x| at_least(x, floor))
    }
}

#[cfg(target_arch = "x86_64")]
mod avx2 {
    use std::arch::x86_64::*;

    use super::{Tile, Vector};

    #[target_feature(enable = "avx2,fma")]
    pub unsafe fn run(tile: &Tile) {
        // SAFETY: as `Tile::run`.
        unsafe { tile.by_shape::<__m256>() }
    }

    impl Vector for __m256 {
        #[inline(always)]
        unsafe fn splat(value: f32) -> Self {
            // SAFETY: the trait's contract.
            unsafe { _mm256_set1_ps(value) }
        }

        #[inline(always)]
        unsafe fn load(source: *const f32) -> Self {
            // SAFETY: the trait's contract.
            unsafe { _mm256_loadu_ps(source) }
        }

        #[inline(always)]
        unsafe fn store(self, target: *mut f32) {
            // SAFETY: the trait's contract.
            unsafe { _mm256_storeu_ps(target, self) }
        }

        #[inline(always)]
        unsafe fn add(self, other: Self) -> Self {
            // SAFETY: the trait's contract.
            unsafe { _mm256_add_ps(self, other) }
        }

        #[inline(always)]
        unsafe fn mul_add(self, factor: Self, addend: Self) -> Self {
            // SAFETY: the trait's contract.
            unsafe { _mm256_fmadd_ps(self, factor, addend) }
        }

        #[inline(always)]
        unsafe fn at_least(self, floor: f32) -> Self {
            // SAFETY: the trait's contract. The instruction returns its second operand when that is NaN.
            unsafe { _mm256_max_ps(_mm256_set1_ps(floor), self) }
        }

        #[inline(always)]
        unsafe fn prefetch(address: *const f32) {
            // SAFETY: a prefetch never faults.
            unsafe { _mm_prefetch::<_MM_HINT_T1>(address.cast()) }
        }
    }
}
