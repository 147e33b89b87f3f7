//! Softmax, and the operators that are attention whole. Those become the same pieces as exporters write.

use super::{Map, Translator};
use crate::onnx::call::{Call, Lowered, place, require};
use crate::onnx::constant::Constant;
use crate::onnx::layout::{self, Role, plain};
use crate::onnx::network::{Kind, Piece};

/// From this opset on, Softmax covers one axis, and not all from that one on.
const SOFTMAX_OF_ONE_AXIS: i64 = 13;
const HEADS_FIRST: [usize; 4] = [0, 2, 1, 3];

impl Translator<'_> {
    pub(super) fn softmax(&mut self, call: &Call, x: &Map) -> Lowered<Map> {
        let (is_of_one, rank) = (self.opset >= SOFTMAX_OF_ONE_AXIS, x.layout.rank());
        let axis = place(call.integer("axis", if is_of_one { -1 } else { 1 }), rank)?;
        let covered = layout::joined(x.layout.axes[axis..if is_of_one { axis + 1 } else { rank }].concat());
        let length = layout::count(&covered, Role::Channel);
        require(covered == plain(Role::Channel, length), "it is supported only over the keys of attention")?;
        self.apply(call, Piece::Softmax(length), x)
    }

    /// where(isnan(p), 0, p) is for rows that a mask hides altogether, and there are no masks here.
    pub(super) fn guarded_softmax(&mut self, call: &Call) -> Lowered<Map> {
        let is_guard = |(test, x): &(Map, Map)| {
            let (test, softmax) = (&self.layers[test.layer], &self.layers[x.layer]);
            let kinds = (&test.kind, &softmax.kind);
            matches!(kinds, (Kind::Piece(Piece::IsNan), Kind::Piece(Piece::Softmax(_)))) && test.inputs == [x.layer]
        };
        let guarded = self.map(call, 0).ok().zip(self.map(call, 2).ok()).filter(is_guard);
        guarded.map(|(_, x)| x).ok_or_else(|| "it is supported only as a guard against NaN after a softmax".into())
    }

    pub(super) fn standard_attention(&mut self, call: &Call, queries: &Map) -> Lowered<Map> {
        require_plain(call, 3)?;
        let all = [queries.clone(), self.map(call, 1)?, self.map(call, 2)?];
        match queries.layout.rank() {
            4 => self.attend(call, all),
            _ => self.attend_by_heads(call, all, call.integer("q_num_heads", 0)),
        }
    }

    pub(super) fn multi_head_attention(&mut self, call: &Call, queries: &Map) -> Lowered<Map> {
        require_plain(call, 4)?;
        let mut all = [queries.clone(), self.map(call, 1)?, self.map(call, 2)?];
        if let Some(biases) = self.optional(call, 3)? {
            let mut rest = &biases.values[..];
            for x in &mut all {
                let bias = rest.split_off(..x.shape.channels).ok_or("its bias is too short")?;
                *x = self.plus(call, x, &Constant::floats(vec![bias.len()], bias))?;
            }
        }
        self.attend_by_heads(call, all, call.integer("num_heads", 0))
    }

    /// It holds the weights of the queries, keys and values.
    pub(super) fn projecting_attention(&mut self, call: &Call, x: &Map) -> Lowered<Map> {
        require_plain(call, 3)?;
        let all = self.linear(call, x, &self.constant(call, 1)?, self.optional(call, 2)?)?;
        let third = all.shape.channels / 3;
        let is_even = call.integers("qkv_hidden_sizes").unwrap_or_default().iter().all(|&size| size == third as i64);
        require(is_even && 3 * third == all.shape.channels, "its queries, keys and values must be of one width")?;
        let last = all.layout.rank() - 1;
        let mut part = |index| self.pick(call, &all, last, &Vec::from_iter(index * third..(index + 1) * third));
        let parts = [part(0)?, part(1)?, part(2)?];
        self.attend_by_heads(call, parts, call.integer("num_heads", 0))
    }

    /// On `[batch, tokens, channels]`.
    fn attend_by_heads(&mut self, call: &Call, [q, k, v]: [Map; 3], heads: i64) -> Lowered<Map> {
        let by_heads = |x: &Map| match (&x.layout.sizes()[..], usize::try_from(heads)) {
            (&[batch, tokens, channels], Ok(heads @ 1..)) if channels % heads == 0 => {
                Ok(x.laid(x.layout.reshaped(&[batch, tokens, heads, channels / heads])?.transposed(&HEADS_FIRST)))
            }
            (sizes, _) => {
                Lowered::Err(format!("its input {sizes:?} is not [batch, tokens, channels] of {heads} heads"))
            }
        };
        let mixed = self.attend(call, [by_heads(&q)?, by_heads(&k)?, by_heads(&v)?])?;
        let (by_tokens, sizes) = (mixed.layout.transposed(&HEADS_FIRST), mixed.layout.sizes());
        Ok(mixed.laid(by_tokens.reshaped(&[sizes[0], sizes[2], sizes[1] * sizes[3]])?))
    }

    /// On `[batch, heads, tokens, channels]`.
    fn attend(&mut self, call: &Call, [queries, keys, values]: [Map; 3]) -> Lowered<Map> {
        // ONNX Runtime writes the usual scale as 0.
        let given = Some(call.float("scale", 0.0)).filter(|&scale| scale != 0.0);
        let scale = given.unwrap_or((queries.layout.sizes()[3] as f32).sqrt().recip());
        let scores = self.product(call, &queries, &keys.turned())?;
        let scaled = self.line(call, &scores, scale, 0.0)?;
        let weights = self.apply(call, Piece::Softmax(keys.shape.pixels()), &scaled)?;
        self.product(call, &weights, &values)
    }
}

/// Inputs after the first `inputs` are masks and caches.
fn require_plain(call: &Call, inputs: usize) -> Lowered<()> {
    let is_plain = (inputs..call.node.input.len()).all(|index| call.input(index).is_none())
        && ["is_causal", "unidirectional", "do_rotary"].iter().all(|name| call.integer(name, 0) == 0)
        && call.float("softcap", 0.0) == 0.0;
    require(is_plain, "masks, biases, caches, rotary positions and capped scores are not supported")
}
