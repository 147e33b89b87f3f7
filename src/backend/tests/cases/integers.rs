//! Layers in 8 bits, and the other operators that can round their output.

use super::{BATCH, Case, Input, Maker, dilated, padded, shape, square};
use crate::container::Tensor;
use crate::model::graph::{Activation, Filter, Shape, Window};
use crate::plan::{Conv, Levels, Operator, Value};

const RECTIFIED: Levels = Levels { step: 0.031, zero: 0 };
const SIGNED: Levels = Levels { step: 0.047, zero: 101 };

/// A map's levels, or `None` for float.
type Storage = Option<Levels>;

impl Maker {
    fn stored(&mut self, shape: Shape, storage: Storage) -> Input {
        let (value, floats) = self.map(shape, 0.0, 3.0);
        let bytes: Vec<_> = (0..BATCH * shape.len()).map(|_| self.random.u8(..)).collect();
        (Value { levels: storage, ..value }, storage.map_or(floats, |levels| levels.values(&bytes)))
    }

    fn integer_conv(
        &mut self,
        sources: &[(Shape, Window, Levels)],
        channels: usize,
        residual: Option<Storage>,
        activation: Option<Activation>,
        output: Storage,
    ) -> &mut Case {
        let to = sources[0].1.slide(sources[0].0, channels).unwrap();
        let mut inputs: Vec<_> = sources.iter().map(|source| self.stored(source.0, Some(source.2))).collect();
        inputs.extend(residual.map(|storage| self.stored(to, storage)));
        let filter = |&(from, window, _): &(Shape, Window, Levels)| {
            let depth = from.channels * window.taps();
            let weights = self.values(channels * depth, 0.0, (depth as f32).sqrt().recip());
            let weight = Tensor::from_values(&[channels, from.channels, window.height, window.width], &weights);
            Filter { weight, window, groups: 1 }
        };
        let (filters, has_residual) = (sources.iter().map(filter).collect(), residual.is_some());
        let label = format!("{:?} to {channels}, {residual:?}, {activation:?}, {output:?}", sources[0].1);
        let conv = Conv { filters, bias: self.values(channels, 0.0, 1.0), has_residual, activation, adapters: None };
        self.add(&label, Operator::IntegerConv(conv), inputs, to);
        let case = self.cases.last_mut().unwrap();
        case.step.output.levels = output;
        case
    }

    pub(super) fn integer_convs(&mut self) {
        let (relu, point) = (Some(Activation::Relu), Window::POINT);
        // K from less than a slab to many turns of the ring; rows and channels that end inside a tile.
        self.integer_conv(&[(shape(1, 1, 16), point, SIGNED)], 8, None, None, None);
        self.integer_conv(&[(shape(15, 9, 80), point, SIGNED)], 144, Some(Some(SIGNED)), None, Some(SIGNED));
        self.integer_conv(&[(shape(7, 7, 64), point, RECTIFIED)], 200, Some(None), None, None);
        self.integer_conv(&[(shape(13, 9, 48), square(3, 1, 1), RECTIFIED)], 80, None, relu.clone(), Some(RECTIFIED));
        self.integer_conv(&[(shape(9, 5, 112), square(3, 2, 1), RECTIFIED)], 16, None, relu.clone(), Some(SIGNED));
        let uneven = padded(dilated(square(3, 1, 0), 2), [2, 0, 1, 3]);
        self.integer_conv(&[(shape(6, 7, 16), uneven, RECTIFIED)], 24, Some(Some(RECTIFIED)), relu.clone(), None);
        self.integer_conv(&[(shape(9, 8, 16), square(4, 2, 0), SIGNED)], 32, Some(None), None, Some(SIGNED));
        // A projection has levels of its own, and starts on a new slab.
        for main in [(shape(5, 3, 48), square(3, 1, 1), RECTIFIED), (shape(5, 3, 16), point, RECTIFIED)] {
            let sources = [main, (shape(9, 6, 80), square(1, 2, 0), SIGNED)];
            self.integer_conv(&sources, 48, None, relu.clone(), Some(RECTIFIED));
        }
        for (index, activation) in self.activations(48).into_iter().enumerate() {
            let output = (index % 4 != 3).then_some(SIGNED);
            self.integer_conv(&[(shape(3, 3, 32), point, SIGNED)], 48, None, Some(activation), output);
        }
        self.whole_sums();
    }

    /// The largest bytes times the largest weights, whose pairs overflow 16 bits. They cancel but for one product, whose
    /// weight is 1, so the output shows the very last bit of a long sum.
    fn whole_sums(&mut self) {
        const DEPTH: usize = 1040;
        let ones = Levels { step: 1.0, zero: 0 };
        let case = self.integer_conv(&[(shape(5, 3, DEPTH), Window::POINT, ones)], 16, None, None, Some(ones));
        let weight_at = |channel: usize, k: usize| match k {
            0..16 => f32::from(k == channel),
            _ => 127.0 * if k < 16 + (DEPTH - 16) / 2 { 1.0 } else { -1.0 },
        };
        let weights: Vec<_> = (0..16 * DEPTH).map(|i| weight_at(i / DEPTH, i % DEPTH)).collect();
        let Operator::IntegerConv(conv) = &mut case.step.operator else { unreachable!() };
        (conv.filters[0].weight, conv.bias) = (Tensor::from_values(&[16, DEPTH, 1, 1], &weights), vec![0.0; 16]);
        case.inputs[0].chunks_mut(DEPTH).for_each(|pixel| pixel[16..].fill(255.0));
    }

    /// A rounded copy of the last case of each operator that can round, and `Round` itself.
    pub(super) fn rounded_outputs(&mut self) {
        for name in ["max_pool", "cin", "layer_norm", "attention"] {
            let Case { step, inputs } = self.cases.iter().rfind(|case| case.step.operator.name() == name).unwrap();
            let mut case = Case { step: step.clone(), inputs: inputs.clone() };
            (case.step.node, case.step.output.levels) = (format!("rounded {}", step.node), Some(SIGNED));
            self.cases.push(case);
        }
        let map = self.map(shape(37, 31, 16), 0.0, 9.0);
        self.add("", Operator::Round, vec![map], shape(37, 31, 16));
        self.cases.last_mut().unwrap().step.output.levels = Some(SIGNED);
    }
}
