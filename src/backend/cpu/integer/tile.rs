//! The inner loop in 8 bits: a few pixels against one panel of weights, summed and rounded in registers.

use crate::backend::cpu::isa::DotsKernel;
use crate::backend::cpu::vector::{Dots, ROWS, Vector, load, prefetch, unrolled};
use crate::plan::{Levels, ROUNDER};

/// The offset of a tap that lies outside its map.
pub(super) const PADDING: u32 = u32::MAX;
/// Rows at the head of a panel: what its sums start from, their scales and their shifts.
pub(super) const HEAD_ROWS: usize = 3;

/// What one filter reads, in words.
pub(super) struct Source<'a> {
    pub map: &'a [f32],
    /// One pixel of it.
    pub padding: &'a [f32],
    /// `[tile][tap]`, from the strip's first tile on: where each of the tile's pixels reads.
    pub offsets: &'a [[u32; ROWS]],
    pub taps: usize,
}

/// The corner of a block of a map.
#[derive(Clone, Copy)]
pub(super) struct Corner {
    pub address: *mut u8,
    /// Values between pixels.
    pub pitch: usize,
    /// None for floats.
    pub levels: Option<Levels>,
}

/// output = max(sums * scales + shifts + residual, floor), for `rows` pixels of `columns` channels. The GPU does the same
/// operations in the same order.
pub(super) struct Strip<'a> {
    pub sources: &'a [Source<'a>],
    /// The head, and then `[filter][tap][word]`, in rows of a whole panel's columns.
    pub panel: &'a [f32],
    pub residual: Option<Corner>,
    pub output: Corner,
    pub rows: usize,
    pub columns: usize,
    pub floor: f32,
    /// The next panel, which is fetched meanwhile. Any address will do.
    pub upcoming: *const f32,
}

impl DotsKernel for &Strip<'_> {
    /// # Safety
    /// Every offset but [`PADDING`] must start a pixel of its map. `output` and `residual` must be valid for the rows and
    /// columns, which fill whole vectors if `output` is bytes, and no other thread may use those parts of `output`.
    #[inline(always)]
    unsafe fn run_with<D: Dots>(self) {
        let depth: usize = self.sources.iter().map(|source| source.taps * source.padding.len()).sum();
        assert_eq!(self.panel.len(), (HEAD_ROWS + depth) * D::Vector::TILE.columns());
        // SAFETY: the caller vouches for the maps, and the assertion for the panel.
        unsafe {
            match const { D::Vector::TILE.vectors } {
                2 => self.by_tile::<D, 2>(),
                4 => self.by_tile::<D, 4>(),
                vectors => unreachable!("no tile has {vectors} vectors"),
            }
        }
    }
}

impl Strip<'_> {
    #[inline(always)]
    unsafe fn by_tile<D: Dots, const VECTORS: usize>(&self) {
        let (tiles, width) = (self.rows.div_ceil(ROWS), VECTORS * D::Vector::LANES);
        // The tiles share the fetching of the next panel.
        let (mut upcoming, fetch_step) = (self.upcoming, width.div_ceil(tiles));
        // SAFETY: as `run_with`.
        unsafe {
            let rounding = Rounding::new(self.output.levels, self.floor);
            for tile in 0..tiles {
                let mut sums = [load::<D::Vector, VECTORS>(self.panel.as_ptr(), width); ROWS];
                let mut weights = self.panel.as_ptr().add(HEAD_ROWS * width);
                for source in self.sources {
                    for offsets in &source.offsets[tile * source.taps..][..source.taps] {
                        let mut rows = [source.padding.as_ptr(); ROWS];
                        for (row, &offset) in rows.iter_mut().zip(offsets) {
                            let inside = source.map.as_ptr().wrapping_add(offset as usize);
                            *row = std::hint::select_unpredictable(offset == PADDING, *row, inside);
                        }
                        for word in 0..source.padding.len() {
                            prefetch(upcoming);
                            let factors = load::<D::Vector, VECTORS>(weights, width);
                            for (sums, row) in sums.iter_mut().zip(rows) {
                                let value = D::Vector::splat(*row.add(word));
                                for (sum, factor) in sums.iter_mut().zip(factors) {
                                    *sum = D::add_dots(*sum, value, factor);
                                }
                            }
                            (weights, upcoming) = (weights.add(width), upcoming.wrapping_add(fetch_step));
                        }
                    }
                }
                self.finish(tile * ROWS, sums, rounding);
            }
        }
    }

    /// Each stage has a loop of its own, so that no branch is taken for each vector.
    #[inline(always)]
    unsafe fn finish<V: Vector, const VECTORS: usize>(
        &self,
        first: usize,
        mut values: [[V; VECTORS]; ROWS],
        rounding: Rounding<V>,
    ) {
        let (width, last_row, columns) = (VECTORS * V::LANES, self.rows - 1, self.columns);
        macro_rules! each {
            ($pitch:expr, |$value:ident, $column:ident, $at:ident| $work:expr) => {
                unrolled!(v in VECTORS => if v * V::LANES < columns {
                    for row in 0..ROWS {
                        // Rows past the end repeat the last one.
                        let ($value, $column) = (&mut values[row][v], v * V::LANES);
                        let $at = (first + row).min(last_row) * $pitch + $column;
                        $work;
                    }
                })
            };
        }
        // SAFETY: as `run_with`.
        unsafe {
            let (scales, shifts) = (self.panel.as_ptr().add(width), self.panel.as_ptr().add(2 * width));
            for v in 0..VECTORS {
                let (scale, shift) = (V::load(scales.add(v * V::LANES)), V::load(shifts.add(v * V::LANES)));
                for values in &mut values {
                    values[v] = values[v].convert_integers().fused_mul_add(scale, shift);
                }
            }
            match self.residual {
                None => {}
                Some(Corner { address, pitch, levels: None }) => each!(pitch, |value, column, at| {
                    *value = value.add(V::load_up_to(address.cast::<f32>().add(at), columns - column))
                }),
                Some(Corner { address, pitch, levels: Some(Levels { step, zero }) }) => {
                    let (step, zero) = (V::splat(step), V::splat(f32::from(zero)));
                    each!(pitch, |value, column, at| {
                        *value = V::load_bytes(address.add(at), columns - column).sub(zero).fused_mul_add(step, *value)
                    })
                }
            }
            let (Corner { address, pitch, levels }, floor) = (self.output, V::splat(self.floor));
            if levels.is_some() {
                each!(pitch, |value, _column, at| rounding.apply(*value).store_low_bytes(address.add(at)));
            } else {
                each!(pitch, |value, column, at| {
                    value.at_least(floor).store_up_to(address.cast::<f32>().add(at), columns - column)
                });
            }
        }
    }
}

/// [`Levels::rounding`] of a vector, after a floor.
#[derive(Clone, Copy)]
struct Rounding<V> {
    inverse: V,
    origin: V,
    lowest: V,
}

impl<V: Vector> Rounding<V> {
    /// # Safety
    /// As [`Vector::splat`].
    #[inline(always)]
    unsafe fn new(levels: Option<Levels>, floor: f32) -> Self {
        let levels = levels.unwrap_or(Levels { step: 1.0, zero: 0 });
        // SAFETY: the caller's promise.
        unsafe {
            let lowest = V::splat(ROUNDER + f32::from(levels.rounding()(floor)));
            Self { inverse: V::splat(levels.step.recip()), origin: V::splat(ROUNDER + f32::from(levels.zero)), lowest }
        }
    }

    /// Leaves each level in its lane's lowest byte.
    #[inline(always)]
    fn apply(self, values: V) -> V {
        values.fused_mul_add(self.inverse, self.origin).max(self.lowest).min(values.filled(ROUNDER + 255.0))
    }
}
