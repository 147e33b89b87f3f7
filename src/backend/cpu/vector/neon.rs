//! NEON, which has 32 registers of four floats.

use std::arch::aarch64::*;

use bytemuck::cast;

use super::{Dots, Tile, Vector, Word};

#[derive(Clone, Copy)]
pub(crate) struct Neon(float32x4_t);

macro_rules! arithmetic {
    ($($name:ident = $instruction:ident),*) => {$(
        #[inline(always)]
        fn $name(self, other: Self) -> Self {
            // SAFETY: `self` was made.
            Self(unsafe { $instruction(self.0, other.0) })
        }
    )*};
}

impl Vector for Neon {
    const TILE: Tile = Tile { vectors: 4, lanes: 4 };

    arithmetic!(
        add = vaddq_f32,
        sub = vsubq_f32,
        mul = vmulq_f32,
        at_least = vmaxq_f32,
        max = vmaxnmq_f32,
        min = vminq_f32
    );

    #[inline(always)]
    fn convert_integers(self) -> Self {
        // SAFETY: `self` was made.
        Self(unsafe { vcvtq_f32_s32(cast(self.0)) })
    }

    #[inline(always)]
    unsafe fn load_bytes(source: *const u8, _channels: usize) -> Self {
        // SAFETY: the trait's contract.
        unsafe {
            let bytes = vreinterpret_u8_u32(vdup_n_u32(source.cast::<u32>().read_unaligned()));
            Self(vcvtq_f32_u32(vmovl_u16(vget_low_u16(vmovl_u8(bytes)))))
        }
    }

    #[inline(always)]
    unsafe fn store_low_bytes(self, target: *mut u8) {
        // SAFETY: the trait's contract.
        unsafe {
            let bytes = vqtbl1_u8(cast(self.0), vcreate_u8(0x0c08_0400));
            target.cast::<u32>().write_unaligned(vget_lane_u32::<0>(vreinterpret_u32_u8(bytes)));
        }
    }

    #[inline(always)]
    unsafe fn splat(value: f32) -> Self {
        // SAFETY: the trait's contract.
        Self(unsafe { vdupq_n_f32(value) })
    }

    #[inline(always)]
    unsafe fn load(source: *const f32) -> Self {
        // SAFETY: the trait's contract.
        Self(unsafe { vld1q_f32(source) })
    }

    #[inline(always)]
    unsafe fn store(self, target: *mut f32) {
        // SAFETY: the trait's contract.
        unsafe { vst1q_f32(target, self.0) }
    }

    #[inline(always)]
    fn mul_add(self, factor: Self, addend: Self) -> Self {
        // SAFETY: `self` was made.
        Self(unsafe { vfmaq_f32(addend.0, factor.0, self.0) })
    }

    #[inline(always)]
    fn totals([a, b, c, d]: [Self; 4]) -> [f32; 4] {
        // SAFETY: the vectors were made.
        cast(unsafe { vpaddq_f32(vpaddq_f32(a.0, b.0), vpaddq_f32(c.0, d.0)) })
    }
}

impl Dots for Neon {
    type Vector = Self;
    const WORD: Word = Word::Shorts;

    #[inline(always)]
    unsafe fn add_dots(sums: Self, map: Self, weights: Self) -> Self {
        let (map, weights) = (cast(map.0), cast(weights.0));
        // SAFETY: the vectors were made.
        Self(cast(unsafe {
            let pairs = vpaddq_s32(vmull_s16(vget_low_s16(map), vget_low_s16(weights)), vmull_high_s16(map, weights));
            vaddq_s32(cast(sums.0), pairs)
        }))
    }
}

pub(crate) struct NeonDot;

impl Dots for NeonDot {
    type Vector = Neon;
    const WORD: Word = Word::SignedBytes;

    /// Its intrinsic is not stable.
    #[inline]
    #[target_feature(enable = "dotprod")]
    unsafe fn add_dots(mut sums: Neon, map: Neon, weights: Neon) -> Neon {
        // SAFETY: it touches only these registers.
        unsafe {
            std::arch::asm!(
                "sdot {0:v}.4s, {1:v}.16b, {2:v}.16b",
                inout(vreg) sums.0, in(vreg) map.0, in(vreg) weights.0,
                options(pure, nomem, nostack, preserves_flags),
            );
        }
        sums
    }
}
