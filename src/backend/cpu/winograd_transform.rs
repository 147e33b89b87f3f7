//! The three transforms of F(4×4, 3×3), on eight channels at a time.
//!
//! They interpolate at 0, ±A, ±B and infinity. These points lose several times less precision than ±1 and ±2.

use super::lanes::Lanes;

/// The side of a patch of output, and of the input that it needs.
pub(super) const PATCH: usize = 4;
pub(super) const SPAN: usize = PATCH + 2;

const A: f32 = 0.625;
const B: f32 = 1.5;
const AA: f32 = A * A;
const BB: f32 = B * B;

/// Applies a transform of one axis to the columns, then to the rows.
#[inline(always)]
fn on_both_axes<const FROM: usize, const TO: usize>(
    axis: impl Fn([Lanes; FROM]) -> [Lanes; TO],
    read: impl Fn(usize, usize) -> Lanes,
    mut write: impl FnMut(usize, usize, Lanes),
) {
    let mut rows = [[Lanes::default(); FROM]; TO];
    for x in 0..FROM {
        let mut column = [Lanes::default(); FROM];
        for (y, value) in column.iter_mut().enumerate() {
            *value = read(y, x);
        }
        for (row, value) in rows.iter_mut().zip(axis(column)) {
            row[x] = value;
        }
    }
    for (y, &row) in rows.iter().enumerate() {
        for (x, &value) in axis(row).iter().enumerate() {
            write(y, x, value);
        }
    }
}

#[inline(always)]
pub(super) fn input(read: impl Fn(usize, usize) -> Lanes, write: impl FnMut(usize, usize, Lanes)) {
    on_both_axes(
        #[inline(always)]
        |d: [Lanes; SPAN]| {
            let (even_a, odd_a) = (d[4] - d[2] * BB, (d[3] - d[1] * BB) * A);
            let (even_b, odd_b) = (d[4] - d[2] * AA, (d[3] - d[1] * AA) * B);
            let at_zero = d[0] * (AA * BB) - d[2] * (AA + BB) + d[4];
            let at_infinity = d[1] * (AA * BB) - d[3] * (AA + BB) + d[5];
            [at_zero, even_a + odd_a, even_a - odd_a, even_b + odd_b, even_b - odd_b, at_infinity]
        },
        read,
        write,
    );
}

#[inline(always)]
pub(super) fn filter(read: impl Fn(usize, usize) -> Lanes, write: impl FnMut(usize, usize, Lanes)) {
    const AT_A: f32 = 1.0 / (2.0 * AA * (AA - BB));
    const AT_B: f32 = 1.0 / (2.0 * BB * (BB - AA));
    on_both_axes(
        #[inline(always)]
        |g: [Lanes; 3]| {
            let (even_a, odd_a) = ((g[0] + g[2] * AA) * AT_A, g[1] * (A * AT_A));
            let (even_b, odd_b) = ((g[0] + g[2] * BB) * AT_B, g[1] * (B * AT_B));
            [g[0] * (AA * BB).recip(), even_a + odd_a, even_a - odd_a, even_b + odd_b, even_b - odd_b, g[2]]
        },
        read,
        write,
    );
}

#[inline(always)]
pub(super) fn output(read: impl Fn(usize, usize) -> Lanes, write: impl FnMut(usize, usize, Lanes)) {
    on_both_axes(
        #[inline(always)]
        |m: [Lanes; SPAN]| {
            let (even_a, odd_a, even_b, odd_b) = (m[1] + m[2], m[1] - m[2], m[3] + m[4], m[3] - m[4]);
            let last = odd_a * (AA * A) + odd_b * (BB * B) + m[5];
            [m[0] + even_a + even_b, odd_a * A + odd_b * B, even_a * AA + even_b * BB, last]
        },
        read,
        write,
    );
}
