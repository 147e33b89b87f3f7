//! The instructions that multiply bytes, and the register tile that is written over them.

/// Rows of a tile.
pub(super) const ROWS: usize = 6;

/// A way to multiply bytes. Each gives exactly the same sums.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Dots {
    Portable,
    /// Bytes are widened to 16 bits first, because AVX2's product of bytes saturates.
    #[cfg(target_arch = "x86_64")]
    Avx2,
    #[cfg(target_arch = "x86_64")]
    AvxVnni,
    #[cfg(target_arch = "x86_64")]
    Avx512Vnni,
    #[cfg(target_arch = "aarch64")]
    NeonDot,
}

/// What a word of 32 bits holds of K.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Word {
    Bytes,
    /// The map's bytes are lowered by 128, since the instruction takes both operands signed.
    SignedBytes,
    Shorts,
}

impl Word {
    pub fn depth(self) -> usize {
        if self == Self::Shorts { 2 } else { 4 }
    }
}

impl Dots {
    /// Each that is built for this architecture, slowest first, and whether the processor has it.
    pub fn all() -> Vec<(Self, bool)> {
        #[cfg(target_arch = "x86_64")]
        let native = {
            let has_avx2 = is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma");
            let has_wide = is_x86_feature_detected!("avx512f") && is_x86_feature_detected!("avx512vnni");
            [
                (Self::Avx2, has_avx2),
                (Self::AvxVnni, has_avx2 && is_x86_feature_detected!("avxvnni")),
                (Self::Avx512Vnni, has_avx2 && has_wide),
            ]
        };
        #[cfg(target_arch = "aarch64")]
        let native = [(Self::NeonDot, std::arch::is_aarch64_feature_detected!("dotprod"))];
        #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
        let native = [];
        [(Self::Portable, true)].into_iter().chain(native).collect()
    }

    pub fn name(self) -> &'static str {
        self.description().0
    }

    /// About how many times as fast as the float product it is. Only AVX2's was measured; those with a dot product of
    /// bytes are set below its peak of 4.
    pub fn speed(self) -> f64 {
        self.description().1
    }

    fn description(self) -> (&'static str, f64) {
        match self {
            Self::Portable => ("portable", 0.3),
            #[cfg(target_arch = "x86_64")]
            Self::Avx2 => ("AVX2", 1.25),
            #[cfg(target_arch = "x86_64")]
            Self::AvxVnni => ("AVX-VNNI", 3.0),
            #[cfg(target_arch = "x86_64")]
            Self::Avx512Vnni => ("AVX-512 VNNI", 3.0),
            #[cfg(target_arch = "aarch64")]
            Self::NeonDot => ("NEON dot product", 3.0),
        }
    }

    /// Hands `user` this way's word and tile.
    ///
    /// # Safety
    /// The processor must have it.
    pub(super) unsafe fn lend<U: TileUser>(self, user: U) -> U::Output {
        match self {
            Self::Portable => user.take::<16>(Word::Shorts, multiply::<Plain, 2, 16>),
            #[cfg(target_arch = "x86_64")]
            Self::Avx2 => user.take(Word::Shorts, x86::with_avx2),
            #[cfg(target_arch = "x86_64")]
            Self::AvxVnni => user.take(Word::Bytes, x86::with_avx_vnni),
            #[cfg(target_arch = "x86_64")]
            Self::Avx512Vnni => user.take(Word::Bytes, x86::with_avx512_vnni),
            #[cfg(target_arch = "aarch64")]
            Self::NeonDot => user.take(Word::SignedBytes, neon::with_dot),
        }
    }
}

/// Writes the sums of [`ROWS`] rows of A, which lie one after another, with a panel that is `[word][COLUMNS]`. The third
/// argument is what each column's sums start from. It is unsafe only in needing its instructions.
pub(super) type Tile<const COLUMNS: usize> =
    unsafe fn(&[u32], &[[u32; COLUMNS]], &[i32; COLUMNS], &mut [[i32; COLUMNS]; ROWS]);

pub(super) trait TileUser {
    type Output;

    fn take<const COLUMNS: usize>(self, word: Word, tile: Tile<COLUMNS>) -> Self::Output;
}

/// A vector of words. Its methods need its instructions, and pointers to as many words as it has.
trait Words: Copy {
    unsafe fn load(words: *const u32) -> Self;
    unsafe fn splat(word: u32) -> Self;
    /// Adds to each sum the dot product of its words of `a` and `w`.
    unsafe fn add_dots(self, a: Self, w: Self) -> Self;
}

/// A [`Tile`].
#[inline(always)]
unsafe fn multiply<V: Words, const VECTORS: usize, const COLUMNS: usize>(
    a: &[u32],
    panel: &[[u32; COLUMNS]],
    start: &[i32; COLUMNS],
    output: &mut [[i32; COLUMNS]; ROWS],
) {
    const { assert!(size_of::<[V; VECTORS]>() == size_of::<[u32; COLUMNS]>()) };
    let pitch = a.len() / ROWS;
    assert!(panel.len() <= pitch);
    // SAFETY: the caller has the instructions. The assertions keep every access within its array.
    unsafe {
        let mut sums = [start.as_ptr().cast::<[V; VECTORS]>().read_unaligned(); ROWS];
        for (k, weights) in panel.iter().enumerate() {
            for (row, sums) in sums.iter_mut().enumerate() {
                let a = V::splat(*a.get_unchecked(row * pitch + k));
                for (v, sum) in sums.iter_mut().enumerate() {
                    *sum = sum.add_dots(a, V::load(weights.as_ptr().add(v * COLUMNS / VECTORS)));
                }
            }
        }
        output.as_mut_ptr().cast::<[[V; VECTORS]; ROWS]>().write_unaligned(sums);
    }
}

#[derive(Clone, Copy)]
#[repr(transparent)]
struct Plain([u32; 8]);

impl Words for Plain {
    #[inline(always)]
    unsafe fn load(words: *const u32) -> Self {
        // SAFETY: the trait's terms.
        unsafe { words.cast::<Self>().read() }
    }

    #[inline(always)]
    unsafe fn splat(word: u32) -> Self {
        Self([word; 8])
    }

    #[inline(always)]
    unsafe fn add_dots(mut self, a: Self, w: Self) -> Self {
        let [a, w] = [a.0, w.0].map(bytemuck::cast::<_, [[i16; 2]; 8]>);
        for i in 0..8 {
            let dot = i32::from(a[i][0]) * i32::from(w[i][0]) + i32::from(a[i][1]) * i32::from(w[i][1]);
            self.0[i] = self.0[i].wrapping_add_signed(dot);
        }
        self
    }
}

/// Defines a vector, and the [`Tile`] of so many of them across.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! tile {
    ($tile:ident, $features:literal, $name:ident($vector:ty) * $vectors:literal, $load:ident, $splat:ident, $dots:expr) => {
        #[derive(Clone, Copy)]
        #[repr(transparent)]
        struct $name($vector);

        impl Words for $name {
            #[inline(always)]
            unsafe fn load(words: *const u32) -> Self {
                // SAFETY: the trait's terms.
                Self(unsafe { $load(words.cast()) })
            }

            #[inline(always)]
            unsafe fn splat(word: u32) -> Self {
                // SAFETY: the trait's terms.
                Self(unsafe { $splat(word as i32) })
            }

            #[inline(always)]
            unsafe fn add_dots(self, a: Self, w: Self) -> Self {
                // SAFETY: the trait's terms.
                Self(unsafe { $dots(self.0, a.0, w.0) })
            }
        }

        #[target_feature(enable = $features)]
        pub(super) unsafe fn $tile(
            a: &[u32],
            panel: &[[u32; size_of::<$vector>() / 4 * $vectors]],
            start: &[i32; size_of::<$vector>() / 4 * $vectors],
            output: &mut [[i32; size_of::<$vector>() / 4 * $vectors]; ROWS],
        ) {
            // SAFETY: this function has the instructions.
            unsafe { multiply::<$name, $vectors, { size_of::<$vector>() / 4 * $vectors }>(a, panel, start, output) }
        }
    };
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;

    use super::{ROWS, Words, multiply};

    #[inline]
    #[target_feature(enable = "avx2")]
    fn add_pairs(sums: __m256i, a: __m256i, w: __m256i) -> __m256i {
        _mm256_add_epi32(sums, _mm256_madd_epi16(a, w))
    }

    tile!(with_avx2, "avx2", Pairs(__m256i) * 2, _mm256_loadu_si256, _mm256_set1_epi32, add_pairs);
    tile!(with_avx_vnni, "avxvnni", Fours(__m256i) * 2, _mm256_loadu_si256, _mm256_set1_epi32, _mm256_dpbusd_avx_epi32);
    tile!(
        with_avx512_vnni,
        "avx512vnni",
        Wide(__m512i) * 4,
        _mm512_loadu_si512,
        _mm512_set1_epi32,
        _mm512_dpbusd_epi32
    );
}

#[cfg(target_arch = "aarch64")]
mod neon {
    use std::arch::aarch64::*;

    use super::{ROWS, Words, multiply};

    /// Its intrinsic is not stable.
    #[inline]
    #[target_feature(enable = "dotprod")]
    fn sdot(mut sums: int32x4_t, a: int32x4_t, w: int32x4_t) -> int32x4_t {
        // SAFETY: it touches only these registers.
        unsafe {
            std::arch::asm!(
                "sdot {0:v}.4s, {1:v}.16b, {2:v}.16b",
                inout(vreg) sums, in(vreg) a, in(vreg) w,
                options(pure, nomem, nostack, preserves_flags),
            );
        }
        sums
    }

    tile!(with_dot, "dotprod", Fours(int32x4_t) * 4, vld1q_s32, vdupq_n_s32, sdot);
}
