//! Vectors in plain arithmetic. With 16 lanes they have AVX-512's shapes, which tests those on any processor.

use std::array::from_fn;

use super::{Dots, Tile, Vector, Word};
use crate::backend::cpu::math::at_least;

#[derive(Clone, Copy)]
pub(crate) struct Portable<const LANES: usize>([f32; LANES]);

impl<const LANES: usize> Vector for Portable<LANES> {
    const TILE: Tile = Tile { vectors: LANES / 4, lanes: LANES };
    const HAS_FUSED_PRODUCTS: bool = false;

    #[inline(always)]
    unsafe fn splat(value: f32) -> Self {
        Self([value; LANES])
    }

    #[inline(always)]
    unsafe fn load(source: *const f32) -> Self {
        // SAFETY: the trait's contract.
        Self(unsafe { source.cast::<[f32; LANES]>().read() })
    }

    #[inline(always)]
    unsafe fn store(self, target: *mut f32) {
        // SAFETY: the trait's contract.
        unsafe { target.cast::<[f32; LANES]>().write(self.0) }
    }

    #[inline(always)]
    unsafe fn load_up_to(source: *const f32, channels: usize) -> Self {
        let mut lanes = [0.0; LANES];
        // SAFETY: the trait's contract.
        unsafe { source.copy_to_nonoverlapping(lanes.as_mut_ptr(), channels.max(super::CHANNEL_STEP).min(LANES)) };
        Self(lanes)
    }

    #[inline(always)]
    unsafe fn store_up_to(self, target: *mut f32, channels: usize) {
        // SAFETY: the trait's contract.
        unsafe { target.copy_from_nonoverlapping(self.0.as_ptr(), channels.max(super::CHANNEL_STEP).min(LANES)) }
    }

    #[inline(always)]
    fn add(self, other: Self) -> Self {
        Self(from_fn(|i| self.0[i] + other.0[i]))
    }

    #[inline(always)]
    fn sub(self, other: Self) -> Self {
        Self(from_fn(|i| self.0[i] - other.0[i]))
    }

    #[inline(always)]
    fn mul(self, other: Self) -> Self {
        Self(from_fn(|i| self.0[i] * other.0[i]))
    }

    #[inline(always)]
    fn mul_add(self, factor: Self, addend: Self) -> Self {
        // `f32::mul_add` is a slow library call where there is no such instruction.
        self.mul(factor).add(addend)
    }

    #[inline(always)]
    fn at_least(self, floor: Self) -> Self {
        Self(from_fn(|i| at_least(self.0[i], floor.0[i])))
    }

    #[inline(always)]
    fn max(self, floor: Self) -> Self {
        Self(from_fn(|i| self.0[i].max(floor.0[i])))
    }

    #[inline(always)]
    fn min(self, ceiling: Self) -> Self {
        Self(from_fn(|i| self.0[i].min(ceiling.0[i])))
    }

    #[inline(always)]
    fn fused_mul_add(self, factor: Self, addend: Self) -> Self {
        Self(from_fn(|i| self.0[i].mul_add(factor.0[i], addend.0[i])))
    }

    #[inline(always)]
    fn convert_integers(self) -> Self {
        Self(self.0.map(|lane| lane.to_bits() as i32 as f32))
    }

    #[inline(always)]
    unsafe fn load_bytes(source: *const u8, channels: usize) -> Self {
        // SAFETY: the trait's contract.
        Self(from_fn(|i| if i < channels { f32::from(unsafe { *source.add(i) }) } else { 0.0 }))
    }

    #[inline(always)]
    unsafe fn store_low_bytes(self, target: *mut u8) {
        // SAFETY: the trait's contract.
        unsafe { target.cast::<[u8; LANES]>().write(self.0.map(|lane| lane.to_bits() as u8)) }
    }

    #[inline(always)]
    fn totals(vectors: [Self; 4]) -> [f32; 4] {
        vectors.map(|vector| vector.0.iter().sum())
    }
}

impl<const LANES: usize> Dots for Portable<LANES> {
    type Vector = Self;
    const WORD: Word = Word::Shorts;

    #[inline(always)]
    unsafe fn add_dots(sums: Self, map: Self, weights: Self) -> Self {
        Self(from_fn(|i| {
            let [a, w] = [map, weights].map(|words| bytemuck::cast::<_, [i16; 2]>(words.0[i]).map(i32::from));
            f32::from_bits(sums.0[i].to_bits().wrapping_add_signed(a[0] * w[0] + a[1] * w[1]))
        }))
    }
}
