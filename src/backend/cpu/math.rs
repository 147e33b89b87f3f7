//! Arithmetic written so that the compiler vectorises it.

use crate::plan::ROUNDER;

/// Unlike `f32::max` this keeps a NaN in `x`, so an overflow reaches the embedding and is reported.
#[inline(always)]
pub(super) fn at_least(x: f32, floor: f32) -> f32 {
    if x < floor { floor } else { x }
}

/// The functions that need polynomials. Inside a kernel it is a constant, so each compiles to one kind of instruction.
#[derive(Clone, Copy)]
pub(super) struct Math {
    /// Without the instruction, `f32::mul_add` is a slow library call.
    pub has_fused_products: bool,
}

impl Math {
    /// Rounds each product, as plain arithmetic does, on any instruction set.
    pub const PLAIN: Self = Self { has_fused_products: false };

    #[inline(always)]
    pub fn mul_add(self, x: f32, factor: f32, addend: f32) -> f32 {
        if self.has_fused_products { x.mul_add(factor, addend) } else { x * factor + addend }
    }

    /// The highest power's coefficient is first.
    #[inline(always)]
    fn polynomial<const TERMS: usize>(self, terms: [f32; TERMS], x: f32) -> f32 {
        let mut sum = terms[0];
        for &term in &terms[1..] {
            sum = self.mul_add(sum, x, term);
        }
        sum
    }

    /// 2^x for x in -126..=127, within 3e-7.
    #[inline(always)]
    fn exp2(self, x: f32) -> f32 {
        // With the bias of 127, the integer that rounding leaves in the low bits is an exponent.
        const BIASED: f32 = ROUNDER + 127.0;
        #[expect(clippy::approx_constant, reason = "a fitted term lies near ln 2")]
        const MINIMAX: [f32; 6] = [1.326_474_2e-3, 9.671_518e-3, 5.550_734e-2, 0.240_222_42, 0.693_147, 1.0];
        let shifted = x + BIASED;
        self.polynomial(MINIMAX, x - (shifted - BIASED)) * f32::from_bits(shifted.to_bits() << 23)
    }

    /// log2 of a positive, normal number.
    #[inline(always)]
    fn log2(self, x: f32) -> f32 {
        // x = 2^exponent * m with m near 1, and ln m = 2 atanh((m - 1) / (m + 1)).
        let exponent = (x.to_bits() as i32).wrapping_sub(std::f32::consts::FRAC_1_SQRT_2.to_bits() as i32) >> 23;
        let mantissa = f32::from_bits(x.to_bits().wrapping_sub((exponent << 23) as u32));
        let z = (mantissa - 1.0) / (mantissa + 1.0);
        let atanh = z * self.polynomial([1.0 / 7.0, 1.0 / 5.0, 1.0 / 3.0, 1.0], z * z);
        self.mul_add(2.0 * std::f32::consts::LOG2_E, atanh, exponent as f32)
    }

    /// x^p for positive x. Past fp32's range it is infinite.
    #[inline(always)]
    pub fn power(self, x: f32, exponent: f32) -> f32 {
        self.exp2((exponent * self.log2(x)).clamp(-126.0, 128.0))
    }

    #[inline(always)]
    pub fn sigmoid(self, x: f32) -> f32 {
        // The clamp keeps results clear of subnormals, which are slow.
        1.0 / (1.0 + self.exp2((-std::f32::consts::LOG2_E * x).clamp(-60.0, 60.0)))
    }

    /// e^x for x at most 0.
    #[inline(always)]
    pub fn decay(self, x: f32) -> f32 {
        self.exp2(at_least(std::f32::consts::LOG2_E * x, -60.0))
    }

    /// GELU with erf, within 1e-6: max(x, 0) - |x| * Q(|x|), where Q is the normal distribution's tail.
    #[inline(always)]
    pub fn gelu(self, x: f32) -> f32 {
        // A minimax fit to log2 Q, which goes on falling beyond the range that it was fitted to.
        const TAIL: [f32; 6] = [-4.898_552_4e-4, 7.211_32e-3, -5.217_819e-2, -0.459_563_55, -1.151_011_8, -1.0];
        self.mul_add(-x.abs(), self.exp2(at_least(self.polynomial(TAIL, x.abs()), -60.0)), at_least(x, 0.0))
    }
}

#[inline(always)]
pub(super) fn hard_sigmoid(x: f32) -> f32 {
    (x * (1.0 / 6.0) + 0.5).clamp(0.0, 1.0)
}

/// Combines each lane's values, and then the lanes by halves. The length is a multiple of 8.
#[inline(always)]
pub(super) fn reduce(values: &[f32], start: f32, term: impl Fn(f32) -> f32, combine: impl Fn(f32, f32) -> f32) -> f32 {
    let (mut lanes, (chunks, rest)) = ([start; 16], values.as_chunks::<16>());
    for chunk in chunks {
        for lane in 0..16 {
            lanes[lane] = combine(lanes[lane], term(chunk[lane]));
        }
    }
    let mut half: [f32; 8] = std::array::from_fn(|lane| combine(lanes[lane], lanes[lane + 8]));
    if let Some(rest) = rest.first_chunk::<8>() {
        half = std::array::from_fn(|lane| combine(half[lane], term(rest[lane])));
    }
    let quarter: [f32; 4] = std::array::from_fn(|lane| combine(half[lane], half[lane + 4]));
    combine(combine(quarter[0], quarter[2]), combine(quarter[1], quarter[3]))
}

/// The length is a multiple of 8.
#[inline(always)]
pub(super) fn sum_of(values: &[f32], term: impl Fn(f32) -> f32) -> f32 {
    reduce(values, 0.0, term, |sum, term| sum + term)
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

/// Adds each row's product with `vector` to its sum.
#[inline(always)]
pub(super) fn add_products(rows: &[f32], vector: &[f32], sums: &mut [f32]) {
    for (sum, row) in sums.iter_mut().zip(rows.chunks_exact(vector.len())) {
        *sum += dot(row, vector);
    }
}

/// Adds each row, times its factor, to `sums`.
#[inline(always)]
pub(super) fn add_weighted_rows(math: Math, rows: &[f32], factors: &[f32], sums: &mut [f32]) {
    for (row, &factor) in rows.chunks_exact(sums.len()).zip(factors) {
        for (sum, &value) in sums.iter_mut().zip(row) {
            *sum = math.mul_add(value, factor, *sum);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn gelu_and_sigmoid_keep_their_bounds_over_the_whole_line() {
        // Simpson's rule, over the normal density.
        let normal_cdf = |x: f64| {
            let density = |i: i32| (-0.5 * (x * f64::from(i) / 2000.0).powi(2)).exp() / std::f64::consts::TAU.sqrt();
            0.5 + (0..1000).map(|i| density(2 * i) + 4.0 * density(2 * i + 1) + density(2 * i + 2)).sum::<f64>() * x
                / 6000.0
        };
        for math in [Math::PLAIN, Math { has_fused_products: true }] {
            for x in (-400..=400).map(|i| f64::from(i) / 32.0) {
                assert!((f64::from(math.gelu(x as f32)) - x * normal_cdf(x)).abs() < 1e-6, "{x}");
                assert!((f64::from(math.sigmoid(x as f32)) - 1.0 / (1.0 + (-x).exp())).abs() < 3e-7, "{x}");
            }
            assert!(math.gelu(1e9) == 1e9 && math.gelu(-1e9).abs() < 1e-6);
            assert!([f32::NAN, f32::INFINITY, f32::NEG_INFINITY].iter().all(|&x| !math.gelu(x).is_finite()));
        }
    }
}
