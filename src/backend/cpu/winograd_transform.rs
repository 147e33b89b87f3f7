//! The three transforms of F(4×4, 3×3), on a vector of channels at a time.
//!
//! They interpolate at 0, ±A, ±B and infinity. These points lose several times less precision than ±1 and ±2.

use super::vector::Vector;

/// The side of a patch of output, and of the input that it needs.
pub(super) const PATCH: usize = 4;
pub(super) const TAPS: usize = 3;
pub(super) const SPAN: usize = PATCH + TAPS - 1;

const A: f32 = 0.625;
const B: f32 = 1.5;
const AA: f32 = A * A;
const BB: f32 = B * B;
/// Those between 0 and infinity.
pub(super) const INNER_POINTS: [f32; 4] = [A, -A, B, -B];

/// Applies a transform of one axis to the columns, then to the rows.
#[inline(always)]
fn on_both_axes<V: Vector, const FROM: usize, const TO: usize>(
    axis: impl Fn([V; FROM]) -> [V; TO],
    read: impl Fn(usize, usize) -> V,
    mut write: impl FnMut(usize, usize, V),
) {
    let zero = read(0, 0).filled(0.0);
    let mut rows = [[zero; FROM]; TO];
    for x in 0..FROM {
        let mut column = [zero; FROM];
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
pub(super) fn input<V: Vector>(read: impl Fn(usize, usize) -> V, write: impl FnMut(usize, usize, V)) {
    on_both_axes(
        #[inline(always)]
        |d: [V; SPAN]| {
            let (even_a, odd_a) = (d[4].plus(-BB, d[2]), d[3].plus(-BB, d[1]));
            let (even_b, odd_b) = (d[4].plus(-AA, d[2]), d[3].plus(-AA, d[1]));
            let (at_zero, at_infinity) =
                (even_a.plus(-AA, d[2].plus(-BB, d[0])), d[5].plus(-BB, d[3]).plus(-AA, odd_a));
            [
                at_zero,
                even_a.plus(A, odd_a),
                even_a.plus(-A, odd_a),
                even_b.plus(B, odd_b),
                even_b.plus(-B, odd_b),
                at_infinity,
            ]
        },
        read,
        write,
    );
}

/// One axis of a filter, taken as a polynomial, at each point. [`output`] applies the factors that interpolation needs.
#[inline(always)]
pub(super) fn filter_axis<V: Vector>(g: [V; TAPS]) -> [V; SPAN] {
    let mut values = [g[0], g[0], g[0], g[0], g[0], g[2]];
    for (value, point) in values[1..].iter_mut().zip(INNER_POINTS) {
        *value = g[0].plus(point, g[1].plus(point, g[2]));
    }
    values
}

#[inline(always)]
pub(super) fn output<V: Vector>(read: impl Fn(usize, usize) -> V, write: impl FnMut(usize, usize, V)) {
    const AT_ZERO: f32 = 1.0 / (AA * BB);
    const AT_A: f32 = 1.0 / (2.0 * AA * (AA - BB));
    const AT_B: f32 = 1.0 / (2.0 * BB * (BB - AA));
    on_both_axes(
        #[inline(always)]
        |m: [V; SPAN]| {
            let (even_a, odd_a, even_b, odd_b) = (m[1].add(m[2]), m[1].sub(m[2]), m[3].add(m[4]), m[3].sub(m[4]));
            [
                m[0].times(AT_ZERO).plus(AT_A, even_a).plus(AT_B, even_b),
                odd_a.times(AT_A * A).plus(AT_B * B, odd_b),
                even_a.times(AT_A * AA).plus(AT_B * BB, even_b),
                m[5].plus(AT_A * AA * A, odd_a).plus(AT_B * BB * B, odd_b),
            ]
        },
        read,
        write,
    );
}
