//! Arithmetic written so that the compiler vectorises it.

/// Unlike `f32::max` this keeps a NaN in `x`, so an overflow reaches the embedding and is reported.
#[inline(always)]
pub(super) fn at_least(x: f32, floor: f32) -> f32 {
    if x < floor { floor } else { x }
}

/// 2^x for x in -126..=127, within 3e-7.
#[inline(always)]
fn exp2(x: f32) -> f32 {
    // Adding 1.5 * 2^23 leaves the nearest integer in the low bits.
    const ROUNDER: f32 = 12_582_912.0;
    const TAYLOR: [f32; 6] =
        [1.540_353e-4, 1.333_355_8e-3, 9.618_129e-3, 5.550_411e-2, 0.240_226_5, std::f32::consts::LN_2];
    let shifted = x + ROUNDER;
    let fraction = x - (shifted - ROUNDER);
    let power = TAYLOR[1..].iter().fold(TAYLOR[0], |sum, term| sum * fraction + term) * fraction + 1.0;
    power * f32::from_bits(shifted.to_bits().wrapping_add(127) << 23)
}

/// log2 of a positive, normal number.
#[inline(always)]
fn log2(x: f32) -> f32 {
    // x = 2^exponent * m with m near 1, and ln m = 2 atanh((m - 1) / (m + 1)).
    let exponent = (x.to_bits() as i32).wrapping_sub(std::f32::consts::FRAC_1_SQRT_2.to_bits() as i32) >> 23;
    let mantissa = f32::from_bits(x.to_bits().wrapping_sub((exponent << 23) as u32));
    let z = (mantissa - 1.0) / (mantissa + 1.0);
    let atanh = z * [1.0 / 5.0, 1.0 / 3.0, 1.0].iter().fold(1.0 / 7.0, |sum, term| sum * (z * z) + term);
    exponent as f32 + 2.0 * std::f32::consts::LOG2_E * atanh
}

/// x^p for positive x. Past fp32's range it is infinite.
#[inline(always)]
pub(super) fn power(x: f32, exponent: f32) -> f32 {
    exp2((exponent * log2(x)).clamp(-126.0, 128.0))
}

#[inline(always)]
pub(super) fn sigmoid(x: f32) -> f32 {
    // The clamp keeps results clear of subnormals, which are slow.
    1.0 / (1.0 + exp2((-std::f32::consts::LOG2_E * x).clamp(-60.0, 60.0)))
}

#[inline(always)]
pub(super) fn hard_sigmoid(x: f32) -> f32 {
    (x * (1.0 / 6.0) + 0.5).clamp(0.0, 1.0)
}

/// e^x for x at most 0.
#[inline(always)]
pub(super) fn decay(x: f32) -> f32 {
    exp2(at_least(std::f32::consts::LOG2_E * x, -60.0))
}

/// GELU with erf, by Abramowitz and Stegun's formula 7.1.26, which is within 2e-7.
#[inline(always)]
pub(super) fn gelu(x: f32) -> f32 {
    const TERMS: [f32; 4] = [-1.453_152, 1.421_413_8, -0.284_496_72, 0.254_829_6];
    let z = x.abs() * std::f32::consts::FRAC_1_SQRT_2;
    let t = 1.0 / (1.0 + 0.327_591_1 * z);
    let tail = 0.5 * t * TERMS.iter().fold(1.061_405_4, |sum, term| sum * t + term) * decay(-z * z);
    x * if x < 0.0 { tail } else { 1.0 - tail }
}

/// The sum of `term` over `values`, in independent lanes. The length is a multiple of 8.
#[inline(always)]
pub(super) fn sum_of(values: &[f32], term: impl Fn(f32) -> f32) -> f32 {
    let mut lanes = [0.0; 8];
    for chunk in values.as_chunks::<8>().0 {
        for lane in 0..8 {
            lanes[lane] += term(chunk[lane]);
        }
    }
    lanes.iter().sum()
}

/// The lengths are a multiple of 8.
#[inline(always)]
pub(super) fn dot(a: &[f32], b: &[f32]) -> f32 {
    let mut lanes = [0.0; 8];
    for (a, b) in a.as_chunks::<8>().0.iter().zip(b.as_chunks::<8>().0) {
        for lane in 0..8 {
            lanes[lane] += a[lane] * b[lane];
        }
    }
    lanes.iter().sum()
}
