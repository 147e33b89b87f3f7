//! Every way in which exporters spell out a larger operation. A new spelling is a new row.
//!
//! - `op(a, b)` is a layer and its operands, as `readings.rs` lists them. Layouts are gone by now, so one row serves NCHW,
//!   NHWC and tokens alike. So are chains of constants: `x / 2 + 1` is `line(x, 0.5, 1)`.
//! - A bare name stands for any layer or number, and for the same one wherever it recurs.
//! - `name:` before a term names the layer that it matches, for the row's builder.
//! - `$name` is any of the rows of that `Part`. They share their names with the row that uses them.
//!
//! The first row that matches counts. A new row must match nothing in a file that lowers without it, or that file's
//! fingerprint would change. A row with a `Piece` in it is safe, since those never lower alone.

use super::Meaning::{self, Activates, Builds, Part};
use super::{attention, gates, moves, norms};
use crate::onnx::network::Activation::{Gelu, GeluTanh, HardSwish, QuickGelu, Silu};

#[rustfmt::skip]
pub(super) const PATTERNS: &[(Meaning, &str)] = &[
    // Activations
    (Activates(Silu),           "mul(x, sigmoid(x))"),
    (Activates(QuickGelu),      "mul(x, sigmoid(line(x, 1.702, 0)))"),
    (Part("ramp"),              "relu6(line(x, 1, 3))"),
    (Activates(HardSwish),      "mul(x, line($ramp, 0.1666667, 0))"),
    (Activates(HardSwish),      "mul(line(x, 0.1666667, 0), $ramp)"),
    (Activates(HardSwish),      "line(mul(x, $ramp), 0.1666667, 0)"),
    (Part("erf"),               "erf(line(x, 0.7071068, 0))"),
    (Activates(Gelu),           "mul(x, line($erf, 0.5, 0.5))"),
    (Activates(Gelu),           "mul(line(x, 0.5, 0), line($erf, 1, 1))"),
    (Activates(Gelu),           "line(mul(x, line($erf, 1, 1)), 0.5, 0)"),
    (Part("cube"),              "pow(x, 3)"),
    (Part("cube"),              "mul(x, pow(x, 2))"),
    (Part("tanh"),              "tanh(line(scaled_sum($cube, 0.044715, x), 0.7978846, 0))"),
    (Part("tanh"),              "tanh(mul(line(x, 0.7978846, 0), line(mul(line(x, 0.044715, 0), x), 1, 1)))"),
    (Activates(GeluTanh),       "mul(x, line($tanh, 0.5, 0.5))"),
    (Activates(GeluTanh),       "mul(line(x, 0.5, 0), line($tanh, 1, 1))"),
    (Activates(GeluTanh),       "line(mul(x, line($tanh, 1, 1)), 0.5, 0)"),
    (Builds(gates::leaky),      "max(x, line(x, slope, 0))"),

    // Channel gates
    (Part("hidden"),            "squeeze:rectified_conv(average(x))"),
    (Part("hidden"),            "hidden:activation(squeeze:conv(average(x)))"),
    (Builds(gates::excitation), "mul(x, sigmoid(expand:conv($hidden)))"),
    (Builds(gates::excitation), "mul(x, line(hard:relu6(expand:conv($hidden)), 0.1666667, 0))"),
    (Builds(gates::context),    "mul(x, sigmoid(norm:norm(average(x))))"),

    // Layer, instance and whole-map norms, which differ in what their means cover
    (Part("centred"),           "sub(x, mean:mean(x))"),
    (Part("variance"),          "line(variance:mean(pow($centred, 2)), 1, epsilon)"),
    (Part("inverse"),           "pow($variance, -0.5)"),
    (Part("inverse"),           "pow(pow($variance, 0.5), -1)"),
    (Builds(norms::normalise),  "div($centred, pow($variance, 0.5))"),
    (Builds(norms::normalise),  "mul($centred, $inverse)"),
    (Part("gain"),              "gain:affine($inverse)"),
    (Builds(norms::normalise),  "add(mul(x, $gain), shift:affine(mul(mean:mean(x), $gain)))"),
    (Builds(norms::half),       "concat(norm:instance_norm(head:channels(x)), rest:affine(tail:channels(x)))"),

    // Pooling, and the last normalisation
    (Builds(norms::gem),        "pow(average(pow(floor(x, least), exponent)), inverse)"),
    (Builds(norms::pool),       "second:pool(first:partial_pool(x))"),
    (Part("squares"),           "total(pow(x, 2))"),
    (Part("squares"),           "floor(total(pow(x, 2)), least)"),
    (Builds(norms::unit),       "div(x, length(x))"),
    (Builds(norms::unit),       "div(x, line(length(x), 1, least))"),
    (Builds(norms::unit),       "div(x, pow($squares, 0.5))"),
    (Builds(norms::unit),       "mul(x, pow(pow($squares, 0.5), -1))"),

    // Attention, and the non-local block, which has no softmax
    (Part("scores"),            "scores:scores(queries, keys)"),
    (Part("scores"),            "line(scores:scores(queries, keys), scale, 0)"),
    (Builds(attention::pack),   "mix(softmax:softmax($scores), values)"),
    (Builds(attention::pack),   "mix($scores, values)"),

    // What only moves values about
    (Builds(moves::tokens),     "tokens(inner:tokens(x))"),
    (Builds(moves::padding),    "window(pad:pad(x))"),
    (Builds(moves::widen),      "dense_conv(some:channels(x))"),
    (Builds(moves::twice),      "channels(inner:channels(x))"),
    (Builds(moves::twice),      "select(inner:select(x))"),
    (Builds(moves::both),       "concat(first:channels(x), second:channels(x))"),
    (Builds(moves::both),       "join(first:select(x), second:select(x))"),
];
