//! The registers of each instruction set, as the convolutions use them.

use super::isa::{Isa, Kind, at_least};

pub(super) const LANES: usize = 8;

/// Eight floats. Every method needs its implementation's instruction set, and loads and stores need eight valid floats.
pub(super) trait Vector: Copy {
    unsafe fn splat(value: f32) -> Self;
    unsafe fn load(source: *const f32) -> Self;
    unsafe fn store(self, target: *mut f32);
    unsafe fn add(self, other: Self) -> Self;
    unsafe fn mul_add(self, factor: Self, addend: Self) -> Self;
    unsafe fn at_least(self, floor: f32) -> Self;
    unsafe fn prefetch(_address: *const f32) {}

    /// output[at..] = max(self + residual[at..], floor)
    #[inline(always)]
    unsafe fn finish(self, residual: Option<&[f32]>, floor: f32, output: *mut f32, at: usize) {
        // SAFETY: the trait's contract.
        unsafe {
            let sum = match residual {
                Some(residual) => self.add(Self::load(residual.as_ptr().add(at))),
                None => self,
            };
            sum.at_least(floor).store(output.add(at));
        }
    }
}

/// # Safety
/// As [`Vector::load`], for `VECTORS` in a row.
#[inline(always)]
pub(super) unsafe fn load<V: Vector, const VECTORS: usize>(source: *const f32) -> [V; VECTORS] {
    // SAFETY: the caller's promise.
    unsafe {
        let mut vectors = [V::splat(0.0); VECTORS];
        for (index, vector) in vectors.iter_mut().enumerate() {
            *vector = V::load(source.add(index * LANES));
        }
        vectors
    }
}

/// An inner loop that is written once for the registers of every instruction set.
pub(super) trait Kernel {
    /// Must be `#[inline(always)]`, as must what it calls.
    ///
    /// # Safety
    /// The processor must have `V`'s instruction set, and the implementation's own conditions must hold.
    unsafe fn run_with<V: Vector>(&self);

    /// # Safety
    /// The implementation's own conditions must hold.
    unsafe fn run(&self, isa: Isa) {
        #[cfg(target_arch = "x86_64")]
        #[target_feature(enable = "avx2,fma")]
        unsafe fn with_avx2(kernel: &(impl Kernel + ?Sized)) {
            // SAFETY: as `run`.
            unsafe { kernel.run_with::<std::arch::x86_64::__m256>() }
        }
        // SAFETY: the caller vouches for the kernel, and `Isa` for the instruction set.
        unsafe {
            match isa.kind() {
                Kind::Portable => self.run_with::<[f32; LANES]>(),
                #[cfg(target_arch = "x86_64")]
                Kind::Avx2 => with_avx2(self),
                #[cfg(target_arch = "aarch64")]
                Kind::Neon => self.run_with::<std::arch::aarch64::float32x4x2_t>(),
            }
        }
    }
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

    use super::Vector;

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

#[cfg(target_arch = "aarch64")]
mod neon {
    use std::arch::aarch64::*;

    use super::Vector;

    impl Vector for float32x4x2_t {
        #[inline(always)]
        unsafe fn splat(value: f32) -> Self {
            // SAFETY: the trait's contract.
            unsafe { Self(vdupq_n_f32(value), vdupq_n_f32(value)) }
        }

        #[inline(always)]
        unsafe fn load(source: *const f32) -> Self {
            // SAFETY: the trait's contract.
            unsafe { Self(vld1q_f32(source), vld1q_f32(source.add(4))) }
        }

        #[inline(always)]
        unsafe fn store(self, target: *mut f32) {
            // SAFETY: the trait's contract.
            unsafe {
                vst1q_f32(target, self.0);
                vst1q_f32(target.add(4), self.1);
            }
        }

        #[inline(always)]
        unsafe fn add(self, other: Self) -> Self {
            // SAFETY: the trait's contract.
            unsafe { Self(vaddq_f32(self.0, other.0), vaddq_f32(self.1, other.1)) }
        }

        #[inline(always)]
        unsafe fn mul_add(self, factor: Self, addend: Self) -> Self {
            // SAFETY: the trait's contract.
            unsafe { Self(vfmaq_f32(addend.0, factor.0, self.0), vfmaq_f32(addend.1, factor.1, self.1)) }
        }

        #[inline(always)]
        unsafe fn at_least(self, floor: f32) -> Self {
            // SAFETY: the trait's contract. The instruction keeps a NaN.
            unsafe { Self(vmaxq_f32(self.0, vdupq_n_f32(floor)), vmaxq_f32(self.1, vdupq_n_f32(floor))) }
        }

        #[inline(always)]
        unsafe fn prefetch(address: *const f32) {
            // SAFETY: a prefetch never faults.
            unsafe {
                std::arch::asm!("prfm pldl2keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags))
            }
        }
    }
}
