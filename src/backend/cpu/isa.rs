//! The instruction set, chosen at run time, and the one place where code is compiled for each.

use std::ffi::OsString;
use std::sync::LazyLock;

#[cfg(target_arch = "aarch64")]
use std::arch::is_aarch64_feature_detected as is_detected;
#[cfg(target_arch = "x86_64")]
use std::arch::is_x86_feature_detected as is_detected;

use super::math::Math;
use super::vector::{self, Dots, Tile, Vector, Word};
use crate::error::{Error, Result};

/// Names an instruction set to use in place of the widest that the processor has.
const OVERRIDE: &str = "REID_CPU_PATH";

/// An instruction set that this processor has.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Isa(Kind);

/// Everything that depends on the set. A row has its names in float and in 8 bits, how many times as fast as its float
/// product that of bytes is, its [`Dots`], and the features that it needs.
macro_rules! sets {
    ($(
        #[cfg($built:meta)]
        $kind:ident: $float:literal, $integer:literal, $speed:literal, $dots:ty, [$($feature:tt),*];
    )*) => {
        #[derive(Clone, Copy, Debug, PartialEq)]
        enum Kind {
            $(#[cfg($built)] $kind,)*
        }

        const KINDS: &[Kind] = &[$(#[cfg($built)] Kind::$kind,)*];

        impl Kind {
            fn is_present(self) -> bool {
                match self {
                    $(#[cfg($built)] Self::$kind => true $(&& is_detected!($feature))*,)*
                }
            }

            fn description(self) -> (&'static str, &'static str, f64, Word, Tile) {
                match self {
                    $(#[cfg($built)] Self::$kind => {
                        ($float, $integer, $speed, <$dots>::WORD, <$dots as Dots>::Vector::TILE)
                    })*
                }
            }

            /// # Safety
            /// As [`DotsKernel::run_with`].
            #[inline(always)]
            unsafe fn run_dots<K: DotsKernel>(self, kernel: K) {
                match self {
                    $(#[cfg($built)] Self::$kind => {
                        $(#[target_feature(enable = $feature)])*
                        #[inline(never)]
                        unsafe fn compiled<K: DotsKernel>(kernel: K) {
                            // SAFETY: the caller's promise.
                            unsafe { kernel.run_with::<$dots>() }
                        }
                        // SAFETY: the caller's promise.
                        unsafe { compiled(kernel) }
                    })*
                }
            }
        }
    };
}

// Fastest first. The speeds on x86 are the lowest that were measured, and those on Arm are estimates.
sets! {
    #[cfg(target_arch = "x86_64")]
    Avx512Vnni: "AVX-512", "AVX-512 VNNI", 3.0, vector::Avx512Vnni,
        ["avx2", "fma", "avx512f", "avx512vl", "avx512bw", "avx512vnni"];
    #[cfg(target_arch = "x86_64")]
    Avx512: "AVX-512", "AVX-512", 1.25, vector::Avx512, ["avx2", "fma", "avx512f", "avx512vl", "avx512bw"];
    #[cfg(target_arch = "x86_64")]
    AvxVnni: "AVX2", "AVX-VNNI", 3.0, vector::AvxVnni, ["avx2", "fma", "avxvnni"];
    #[cfg(target_arch = "x86_64")]
    Avx2: "AVX2", "AVX2", 1.25, vector::Avx2, ["avx2", "fma"];
    #[cfg(target_arch = "aarch64")]
    NeonDot: "NEON", "NEON dot product", 3.0, vector::NeonDot, ["neon", "dotprod"];
    #[cfg(target_arch = "aarch64")]
    Neon: "NEON", "NEON", 0.5, vector::Neon, ["neon"];
    #[cfg(all())]
    Portable: "portable", "portable", 0.3, vector::Portable<8>, [];
    #[cfg(test)]
    WidePortable: "portable, 16 lanes", "portable, 16 lanes", 0.3, vector::Portable<16>, [];
}

impl Isa {
    /// Fastest first.
    pub fn present() -> impl Iterator<Item = Self> {
        KINDS.iter().copied().filter(|kind| kind.is_present()).map(Self)
    }

    /// The sets of this build that the processor lacks.
    #[cfg(test)]
    pub fn absent() -> impl Iterator<Item = &'static str> {
        KINDS.iter().filter(|kind| !kind.is_present()).map(|kind| kind.description().1)
    }

    /// The fastest that the processor has, or the one that the user asked for.
    pub fn choose() -> Result<Self> {
        static WANTED: LazyLock<OsString> = LazyLock::new(|| std::env::var_os(OVERRIDE).unwrap_or_default());
        if WANTED.is_empty() { Ok(Self::fastest()) } else { Self::named(&WANTED.to_string_lossy()) }
    }

    pub fn fastest() -> Self {
        Self::present().next().unwrap_or(Self(Kind::Portable))
    }

    fn named(wanted: &str) -> Result<Self> {
        let key = |name: &str| name.to_lowercase().replace(['-', ' '], "");
        Self::present().find(|isa| key(isa.integer_name()) == key(wanted)).ok_or_else(|| {
            let names: Vec<_> = Self::present().map(|isa| key(isa.integer_name())).collect();
            Error::Device(format!("{OVERRIDE} is {wanted:?}, but this processor runs only {}", names.join(", ")))
        })
    }

    /// Of the instructions for floats, which two sets may share.
    pub fn name(self) -> &'static str {
        self.0.description().0
    }

    pub fn integer_name(self) -> &'static str {
        self.0.description().1
    }

    pub fn integer_speed(self) -> f64 {
        self.0.description().2
    }

    pub(super) fn word(self) -> Word {
        self.0.description().3
    }

    pub(super) fn tile(self) -> Tile {
        self.0.description().4
    }

    /// Compiles `work` for this instruction set. It, and what it calls, must be `#[inline(always)]`.
    #[inline(always)]
    pub(super) fn vectorise<T>(self, work: impl FnOnce() -> T) -> T {
        self.with_math(
            #[inline(always)]
            |_| work(),
        )
    }

    /// As [`Self::vectorise`].
    #[inline(always)]
    pub(super) fn with_math<T>(self, work: impl FnOnce(Math) -> T) -> T {
        struct Loop<F>(F);
        impl<T, F: FnOnce(Math) -> T> Kernel for Loop<F> {
            type Output = T;

            #[inline(always)]
            unsafe fn run_with<V: Vector>(self) -> T {
                (self.0)(Math { has_fused_products: V::HAS_FUSED_PRODUCTS })
            }
        }
        // SAFETY: it has no conditions.
        unsafe { Loop(work).run(self) }
    }
}

/// An inner loop that is written once for the registers of every instruction set.
pub(crate) trait Kernel: Sized {
    type Output;

    /// Must be `#[inline(always)]`, as must what it calls.
    ///
    /// # Safety
    /// The processor must have `V`'s instruction set, and the implementation's own conditions must hold.
    unsafe fn run_with<V: Vector>(self) -> Self::Output;

    /// # Safety
    /// The implementation's own conditions must hold.
    #[inline(always)]
    unsafe fn run(self, isa: Isa) -> Self::Output {
        macro_rules! compiled {
            ($vector:ty $(, $features:literal)?) => {{
                $(#[target_feature(enable = $features)])?
                #[inline(never)]
                unsafe fn compiled<K: Kernel>(kernel: K) -> K::Output {
                    // SAFETY: as `run`.
                    unsafe { kernel.run_with::<$vector>() }
                }
                // SAFETY: the caller vouches for the kernel, and `Isa` for the instruction set.
                unsafe { compiled(self) }
            }};
        }
        // Sets that differ only in their dots share one copy.
        match isa.0 {
            #[cfg(target_arch = "x86_64")]
            Kind::Avx512Vnni | Kind::Avx512 => compiled!(vector::Avx512, "avx2,fma,avx512f,avx512vl,avx512bw"),
            #[cfg(target_arch = "x86_64")]
            Kind::AvxVnni | Kind::Avx2 => compiled!(vector::Avx2, "avx2,fma"),
            #[cfg(target_arch = "aarch64")]
            Kind::NeonDot | Kind::Neon => compiled!(vector::Neon),
            Kind::Portable => compiled!(vector::Portable<8>),
            #[cfg(test)]
            Kind::WidePortable => compiled!(vector::Portable<16>),
        }
    }
}

/// A [`Kernel`] that multiplies bytes too.
pub(super) trait DotsKernel: Sized {
    /// # Safety
    /// As [`Kernel::run_with`].
    unsafe fn run_with<D: Dots>(self);

    /// # Safety
    /// As [`Kernel::run`].
    #[inline(always)]
    unsafe fn run(self, isa: Isa) {
        // SAFETY: the caller vouches for the kernel, and `Isa` for the instruction set.
        unsafe { isa.0.run_dots(self) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_chooses_its_set_or_is_refused() {
        for isa in Isa::present() {
            for name in [isa.integer_name().to_owned(), isa.integer_name().to_lowercase().replace(['-', ' '], "")] {
                assert_eq!(Isa::named(&name).unwrap(), isa);
            }
        }
        for name in Isa::absent().chain(["sse9"]) {
            let message = Isa::named(name).unwrap_err().to_string();
            assert!(message.contains(OVERRIDE) && message.contains(name) && message.contains("portable"), "{message}");
        }
    }
}
