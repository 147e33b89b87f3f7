//! The registers of each instruction set, and the tile of sums that fits in them.

#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;
#[cfg(target_arch = "x86_64")]
mod x86;

#[cfg(target_arch = "aarch64")]
pub(super) use self::neon::{Neon, NeonDot};
pub(super) use self::portable::Portable;
#[cfg(target_arch = "x86_64")]
pub(super) use self::x86::{Avx2, Avx512, Avx512Vnni, AvxVnni};

/// Maps have a multiple of this many channels. So only a wider vector can be partly filled, and then by half.
pub(super) const CHANNEL_STEP: usize = 8;
pub(super) const MOST_LANES: usize = 16;
/// Pixels in a tile. Each takes an address register, of which x86 has few.
pub(super) const ROWS: usize = 6;

/// A loop over a tile's rows or vectors, written out. One that the compiler left rolled would put all the sums in memory.
macro_rules! unrolled {
    ($index:ident in $count:expr => $body:expr) => {
        unrolled!(@each $index, $count, $body, 0 1 2 3 4 5 6 7 8 9 10 11)
    };
    (@each $index:ident, $count:expr, $body:expr, $($value:literal)*) => {{
        const { assert!($count <= 12) };
        $(if const { $value < $count } {
            let $index: usize = $value % $count;
            $body;
        })*
    }};
}
pub(super) use unrolled;

/// The sums that a product keeps in registers: [`ROWS`] rows of so many vectors.
#[derive(Clone, Copy)]
pub(crate) struct Tile {
    pub vectors: usize,
    pub lanes: usize,
}

impl Tile {
    /// Output channels. The weights of so many are packed together, as a panel.
    #[inline(always)]
    pub const fn columns(self) -> usize {
        self.vectors * self.lanes
    }

    #[inline(always)]
    pub const fn registers(self) -> usize {
        ROWS * self.vectors
    }
}

/// A register of floats. Making one needs its instruction set, so what is done with one is safe.
pub(crate) trait Vector: Copy {
    const TILE: Tile;
    const LANES: usize = Self::TILE.lanes;
    const HAS_FUSED_PRODUCTS: bool = true;

    /// # Safety
    /// The processor must have the instruction set.
    unsafe fn splat(value: f32) -> Self;

    /// # Safety
    /// As `splat`, and `source` must be valid for a vector.
    unsafe fn load(source: *const f32) -> Self;

    /// # Safety
    /// `target` must be valid for a vector.
    unsafe fn store(self, target: *mut f32);

    /// Reads no more than `channels`, which is a multiple of [`CHANNEL_STEP`] or of `LANES`. Other lanes are zero.
    ///
    /// # Safety
    /// As `load`, for what it reads.
    #[inline(always)]
    unsafe fn load_up_to(source: *const f32, _channels: usize) -> Self {
        // SAFETY: a vector that is no wider than the step is always full.
        unsafe { Self::load(source) }
    }

    /// # Safety
    /// As `store`, for what it writes.
    #[inline(always)]
    unsafe fn store_up_to(self, target: *mut f32, _channels: usize) {
        // SAFETY: as `load_up_to`.
        unsafe { self.store(target) }
    }

    fn add(self, other: Self) -> Self;
    fn sub(self, other: Self) -> Self;
    fn mul(self, other: Self) -> Self;
    fn mul_add(self, factor: Self, addend: Self) -> Self;
    /// Keeps a NaN in `self`, so an overflow reaches the embedding and is reported.
    fn at_least(self, floor: Self) -> Self;
    /// The larger, or `floor` for a NaN.
    fn max(self, floor: Self) -> Self;
    /// Neither may be a NaN.
    fn min(self, ceiling: Self) -> Self;
    /// The sum of each one's lanes.
    fn totals(vectors: [Self; 4]) -> [f32; 4];

    /// Rounds once, as a GPU does, even where that is slow.
    #[inline(always)]
    fn fused_mul_add(self, factor: Self, addend: Self) -> Self {
        self.mul_add(factor, addend)
    }

    /// The floats nearest to the integers whose bits the lanes hold.
    fn convert_integers(self) -> Self;

    /// A float for each byte, of no more than `channels`.
    ///
    /// # Safety
    /// As `load_up_to`.
    unsafe fn load_bytes(source: *const u8, channels: usize) -> Self;

    /// The lowest byte of each lane's bits.
    ///
    /// # Safety
    /// `target` must be valid for `LANES` bytes.
    unsafe fn store_low_bytes(self, target: *mut u8);

    #[inline(always)]
    fn filled(self, value: f32) -> Self {
        // SAFETY: `self` was made.
        unsafe { Self::splat(value) }
    }

    #[inline(always)]
    fn times(self, factor: f32) -> Self {
        self.mul(self.filled(factor))
    }

    /// self + factor * other
    #[inline(always)]
    fn plus(self, factor: f32, other: Self) -> Self {
        other.mul_add(self.filled(factor), self)
    }

    /// output[at..] = max(self + residual[at..], floor), for no more than `channels`.
    ///
    /// # Safety
    /// Both must be valid for those.
    #[inline(always)]
    unsafe fn finish(self, residual: Option<*const f32>, floor: f32, output: *mut f32, at: usize, channels: usize) {
        // SAFETY: the caller's promise.
        unsafe {
            let sum = match residual {
                Some(residual) => self.add(Self::load_up_to(residual.add(at), channels)),
                None => self,
            };
            sum.at_least(self.filled(floor)).store_up_to(output.add(at), channels);
        }
    }
}

/// What a lane holds of K, in a product of bytes.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Word {
    Bytes,
    /// The map's bytes are lowered by 128, since the instruction takes both operands signed.
    SignedBytes,
    /// Bytes are widened to 16 bits, because x86's older product of bytes saturates.
    Shorts,
}

impl Word {
    pub const fn depth(self) -> usize {
        if matches!(self, Self::Shorts) { 2 } else { 4 }
    }
}

/// A way to multiply bytes in a [`Vector`]'s registers, whose lanes then hold integers. Each gives the same sums.
pub(crate) trait Dots {
    type Vector: Vector;
    const WORD: Word;

    /// Adds to each sum the dot product of its words of `map` and `weights`.
    ///
    /// # Safety
    /// The processor must have the instruction.
    unsafe fn add_dots(sums: Self::Vector, map: Self::Vector, weights: Self::Vector) -> Self::Vector;
}

/// `VECTORS` in a row, each of no more than `channels`.
///
/// # Safety
/// As [`Vector::load_up_to`], for each.
#[inline(always)]
pub(super) unsafe fn load<V: Vector, const VECTORS: usize>(source: *const f32, channels: usize) -> [V; VECTORS] {
    // SAFETY: the caller's promise.
    unsafe {
        let mut vectors = [V::splat(0.0); VECTORS];
        for (index, vector) in vectors.iter_mut().enumerate() {
            *vector = V::load_up_to(source.add(index * V::LANES), channels);
        }
        vectors
    }
}

/// output = max(sums + residual, floor), for rows that are `pitch` apart. `columns` reaches into the last vector.
///
/// # Safety
/// Both must be valid for those rows and columns.
#[inline(always)]
pub(super) unsafe fn finish_tile<V: Vector, const ROWS: usize, const VECTORS: usize>(
    mut sums: [[V; VECTORS]; ROWS],
    residual: Option<*const f32>,
    floor: f32,
    output: *mut f32,
    pitch: usize,
    columns: usize,
) {
    let channels = |v: usize| if v + 1 < VECTORS { V::LANES } else { columns - v * V::LANES };
    // SAFETY: the caller's promise.
    unsafe {
        if let Some(residual) = residual {
            unrolled!(row in ROWS => for (v, sum) in sums[row].iter_mut().enumerate() {
                *sum = sum.add(V::load_up_to(residual.add(row * pitch + v * V::LANES), channels(v)));
            });
        }
        let floor = V::splat(floor);
        unrolled!(row in ROWS => for (v, sum) in sums[row].iter().enumerate() {
            sum.at_least(floor).store_up_to(output.add(row * pitch + v * V::LANES), channels(v));
        });
    }
}

/// Brings a line into L2. Any address will do.
#[inline(always)]
#[cfg_attr(not(any(target_arch = "x86_64", target_arch = "aarch64")), expect(unused_variables))]
pub(crate) fn prefetch(address: *const f32) {
    // SAFETY: a prefetch never faults.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(address.cast());
    }
    // SAFETY: as above.
    #[cfg(target_arch = "aarch64")]
    unsafe {
        std::arch::asm!("prfm pldl2keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
}
