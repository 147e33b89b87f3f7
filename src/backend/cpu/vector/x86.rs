//! AVX2 with FMA, which has 16 registers, and AVX-512, which has 32.

use std::arch::x86_64::*;

use bytemuck::cast;

use super::{Dots, Tile, Vector, Word};

#[derive(Clone, Copy)]
pub(crate) struct Avx2(__m256);

#[derive(Clone, Copy)]
pub(crate) struct Avx512(__m512);

/// What the two do alike, under other names.
macro_rules! methods {
    ($splat:ident, $load:ident, $store:ident, $max:ident, $($name:ident($($operand:ident),*) = $instruction:ident),*) => {
        #[inline(always)]
        unsafe fn splat(value: f32) -> Self {
            // SAFETY: the trait's contract.
            Self(unsafe { $splat(value) })
        }

        #[inline(always)]
        unsafe fn load(source: *const f32) -> Self {
            // SAFETY: the trait's contract.
            Self(unsafe { $load(source) })
        }

        #[inline(always)]
        unsafe fn store(self, target: *mut f32) {
            // SAFETY: the trait's contract.
            unsafe { $store(target, self.0) }
        }

        #[inline(always)]
        fn at_least(self, floor: Self) -> Self {
            // SAFETY: `self` was made. The instruction returns its second operand when that is NaN.
            Self(unsafe { $max(floor.0, self.0) })
        }

        $(
            #[inline(always)]
            fn $name(self, $($operand: Self),*) -> Self {
                // SAFETY: `self` was made.
                Self(unsafe { $instruction(self.0, $($operand.0),*) })
            }
        )*
    };
}

impl Vector for Avx2 {
    const TILE: Tile = Tile { vectors: 2, lanes: 8 };

    methods! {
        _mm256_set1_ps, _mm256_loadu_ps, _mm256_storeu_ps, _mm256_max_ps,
        add(other) = _mm256_add_ps, sub(other) = _mm256_sub_ps, mul(other) = _mm256_mul_ps,
        mul_add(factor, addend) = _mm256_fmadd_ps, max(floor) = _mm256_max_ps, min(ceiling) = _mm256_min_ps
    }

    #[inline(always)]
    fn convert_integers(self) -> Self {
        // SAFETY: `self` was made.
        Self(unsafe { _mm256_cvtepi32_ps(_mm256_castps_si256(self.0)) })
    }

    #[inline(always)]
    unsafe fn load_bytes(source: *const u8, _channels: usize) -> Self {
        // SAFETY: the trait's contract.
        Self(unsafe { _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(_mm_loadl_epi64(source.cast()))) })
    }

    #[inline(always)]
    unsafe fn store_low_bytes(self, target: *mut u8) {
        // SAFETY: the trait's contract.
        unsafe {
            let halves = _mm256_shuffle_epi8(_mm256_castps_si256(self.0), _mm256_set1_epi32(0x0c08_0400));
            let joined = _mm_unpacklo_epi32(_mm256_castsi256_si128(halves), _mm256_extracti128_si256::<1>(halves));
            _mm_storel_epi64(target.cast(), joined);
        }
    }

    #[inline(always)]
    fn totals([a, b, c, d]: [Self; 4]) -> [f32; 4] {
        // SAFETY: the vectors were made.
        cast(unsafe {
            let halves = _mm256_hadd_ps(_mm256_hadd_ps(a.0, b.0), _mm256_hadd_ps(c.0, d.0));
            _mm_add_ps(_mm256_castps256_ps128(halves), _mm256_extractf128_ps::<1>(halves))
        })
    }
}

impl Avx512 {
    #[inline(always)]
    fn mask(channels: usize) -> __mmask16 {
        if channels < Self::LANES { 0x00ff } else { 0xffff }
    }

    #[inline(always)]
    fn halves_added(self) -> Avx2 {
        // SAFETY: `self` was made, and `Isa` takes AVX-512 only together with AVX2.
        unsafe {
            let upper = _mm256_castpd_ps(_mm512_extractf64x4_pd::<1>(_mm512_castps_pd(self.0)));
            Avx2(_mm256_add_ps(_mm512_castps512_ps256(self.0), upper))
        }
    }
}

impl Vector for Avx512 {
    const TILE: Tile = Tile { vectors: 4, lanes: 16 };

    methods! {
        _mm512_set1_ps, _mm512_loadu_ps, _mm512_storeu_ps, _mm512_max_ps,
        add(other) = _mm512_add_ps, sub(other) = _mm512_sub_ps, mul(other) = _mm512_mul_ps,
        mul_add(factor, addend) = _mm512_fmadd_ps, max(floor) = _mm512_max_ps, min(ceiling) = _mm512_min_ps
    }

    #[inline(always)]
    fn convert_integers(self) -> Self {
        // SAFETY: `self` was made.
        Self(unsafe { _mm512_cvtepi32_ps(_mm512_castps_si512(self.0)) })
    }

    #[inline(always)]
    unsafe fn load_bytes(source: *const u8, channels: usize) -> Self {
        // SAFETY: the trait's contract. Bytes outside the mask are not read.
        Self(unsafe {
            _mm512_cvtepi32_ps(_mm512_cvtepu8_epi32(_mm_maskz_loadu_epi8(Self::mask(channels), source.cast())))
        })
    }

    #[inline(always)]
    unsafe fn store_low_bytes(self, target: *mut u8) {
        // SAFETY: the trait's contract.
        unsafe { _mm_storeu_si128(target.cast(), _mm512_cvtepi32_epi8(_mm512_castps_si512(self.0))) }
    }

    #[inline(always)]
    unsafe fn load_up_to(source: *const f32, channels: usize) -> Self {
        // SAFETY: the trait's contract. Lanes outside the mask are not read.
        Self(unsafe { _mm512_maskz_loadu_ps(Self::mask(channels), source) })
    }

    #[inline(always)]
    unsafe fn store_up_to(self, target: *mut f32, channels: usize) {
        // SAFETY: the trait's contract. Lanes outside the mask are not written.
        unsafe { _mm512_mask_storeu_ps(target, Self::mask(channels), self.0) }
    }

    #[inline(always)]
    fn totals([a, b, c, d]: [Self; 4]) -> [f32; 4] {
        Avx2::totals([a.halves_added(), b.halves_added(), c.halves_added(), d.halves_added()])
    }
}

pub(crate) struct AvxVnni;
pub(crate) struct Avx512Vnni;

macro_rules! dots {
    ($name:ty, $vector:ident, $word:ident, |$sums:ident, $map:ident, $weights:ident| $dots:expr) => {
        impl Dots for $name {
            type Vector = $vector;
            const WORD: Word = Word::$word;

            #[inline(always)]
            unsafe fn add_dots(sums: $vector, map: $vector, weights: $vector) -> $vector {
                let ($sums, $map, $weights) = (cast(sums.0), cast(map.0), cast(weights.0));
                // SAFETY: the trait's contract.
                $vector(cast(unsafe { $dots }))
            }
        }
    };
}

dots!(Avx2, Avx2, Shorts, |sums, map, weights| _mm256_add_epi32(sums, _mm256_madd_epi16(map, weights)));
dots!(Avx512, Avx512, Shorts, |sums, map, weights| _mm512_add_epi32(sums, _mm512_madd_epi16(map, weights)));
dots!(AvxVnni, Avx2, Bytes, |sums, map, weights| _mm256_dpbusd_avx_epi32(sums, map, weights));
dots!(Avx512Vnni, Avx512, Bytes, |sums, map, weights| _mm512_dpbusd_epi32(sums, map, weights));
