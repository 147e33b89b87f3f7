//! Norms, gates, pools and the other passes over a map.

use super::{Maker, dilated, oblong, padded, shape, square};
use crate::model::graph::{Activation, Depthwise, Excitation, Gate, InstanceNorm, Pooling, Shape, SpatialGate, Window};
use crate::plan::{Operator, table};

impl Maker {
    fn excitation(&mut self, c: usize, hidden: usize, reach: f32) -> Excitation {
        let (squeeze, expand) = (self.affine(hidden * c, hidden, reach), self.affine(hidden * c, c, 0.5));
        Excitation { squeeze, expand, activation: Activation::Relu, is_hard: false }
    }

    pub(super) fn per_channel(&mut self, map: Shape) {
        let c = map.channels;
        let (moments, split) = (Shape::rows(table::MOMENT_ROWS, c), Shape::rows(table::SPLIT_ROWS, c));
        // The last mean is large beside its deviation, where raw sums of squares lose everything.
        for (norm, (centre, reach)) in self.norms(c).into_iter().zip([(0.0, 3.0), (0.0, 300.0), (250.0, 2.0)]) {
            let inputs = vec![self.map(map, centre, reach)];
            self.add(&format!("about {centre}±{reach}"), Operator::Csbn(norm), inputs, moments);
        }
        let [_, per_instance, folded] = self.norms(c);
        for (cin, splits, hidden) in [(per_instance, 2, c.div_ceil(16)), (folded, 1, c.min(37))] {
            let reach = 2.0 / (c as f32).sqrt();
            let excitation = |_| self.excitation(c, hidden, reach);
            let operator = Operator::Split { excitations: (0..splits).map(excitation).collect(), cin };
            let inputs = vec![self.table(moments, 1.0, 1.0)];
            self.add(&format!("{splits} times"), operator, inputs, split);
        }
        for reach in [3.0, 1000.0] {
            let (x, first) = (self.map(map, 0.0, reach), self.table(moments, 0.0, 2.0));
            let (second, residual) = (self.table(split, 0.0, 2.0), self.map(map, 0.0, reach));
            self.add("", Operator::Cin, vec![x.clone(), first.clone(), second], map);
            self.add("alone", Operator::Normalise, vec![x.clone(), first.clone()], map);
            self.add("with a residual", Operator::Normalise, vec![x, first, residual], map);
        }
        for (exponent, centre, reach) in
            [(3.0, 0.0, 0.0), (3.0, 50.0, 0.0), (3.0, 1000.0, 0.0), (2.7, 0.0, 60.0), (3.0, -5.0, 1.0)]
        {
            let inputs = vec![self.map(map, centre, reach)];
            self.add(
                &format!("about {centre}±{reach}"),
                Operator::Pool { pooling: Pooling::Gem { exponent }, as_vector: true },
                inputs,
                Shape::rows(1, c),
            );
        }
        let (neck, inputs) = (self.affine(c, c, 2.0), vec![self.table(Shape::rows(1, c), 0.0, 500.0)]);
        self.add("", Operator::Embedding { neck }, inputs, Shape::rows(1, c));
    }

    pub(super) fn light_layers(&mut self, map: Shape) {
        let (c, x) = (map.channels, self.map(map, 2.0, 30.0));
        let tall = oblong(5, 2, 3, 1);
        for (window, has_residual) in [
            (square(3, 1, 1), false),
            (square(3, 1, 1), true),
            (square(2, 2, 0), false),
            (Window::POINT, true),
            (tall, false),
            (padded(square(5, 2, 0), [1, 2, 2, 1]), true),
            (dilated(square(3, 1, 3), 3), false),
        ] {
            let Some(to) = window.slide(map, c) else { continue };
            let filter = Depthwise {
                window,
                affine: self.affine(window.height * window.width * c, c, 1.0),
                activation: (!has_residual).then_some(Activation::Relu),
            };
            let inputs = [x.clone()].into_iter().chain(has_residual.then(|| self.map(to, 0.0, 9.0))).collect();
            self.add(&format!("{window:?}"), Operator::Depthwise(filter), inputs, to);
        }

        let lines = Shape::rows(table::LINE_ROWS, c);
        for (normalised, centre, is_across_channels) in [(c, 250.0, false), (c / 2, 0.0, false), (c, 250.0, true)] {
            let (norm, input) = (
                InstanceNorm { affine: self.affine(normalised, normalised, 2.0), epsilon: 1e-3, is_across_channels },
                self.map(map, centre, 2.0),
            );
            self.add(
                &format!("{normalised} channels, across them {is_across_channels}"),
                Operator::Standardise(norm),
                vec![input],
                lines,
            );
        }
        let excitation = self.excitation(c, c.div_ceil(16), 0.3 / (c as f32).sqrt());
        self.add("", Operator::Gate(Gate::Excitation(excitation)), vec![x.clone()], lines);
        for groups in [1, c / 4] {
            let gate = Gate::Context { affine: self.affine(c, c, 2.0), epsilon: 1e-3, groups };
            self.add(&format!("of context in {groups} groups"), Operator::Gate(gate), vec![x.clone()], lines);
        }
        let (line, residual) = (self.table(lines, 0.0, 2.0), self.map(map, 0.0, 9.0));
        self.add("alone", Operator::Rescale(None), vec![x.clone(), line.clone()], map);
        self.add("with a residual", Operator::Rescale(Some(Activation::Relu)), vec![x.clone(), line, residual], map);

        let (second, negative) = (self.map(Shape { channels: 16, ..map }, 0.0, 9.0), self.map(map, -40.0, 30.0));
        self.add("", Operator::Concat, vec![x, second], Shape { channels: c + 16, ..map });
        for (pooling, as_vector) in [(Pooling::Mean, true), (Pooling::Mean, false), (Pooling::Max, false)] {
            self.add(
                &format!("{pooling:?}"),
                Operator::Pool { pooling, as_vector },
                vec![negative.clone()],
                Shape::rows(1, c),
            );
        }
        if c < 200 {
            let (thirds, gram) = (self.map(Shape { channels: 3 * c, ..map }, 0.5, 2.0), Shape::rows(c, c));
            self.add("", Operator::Gram, vec![thirds.clone()], gram);
            let inputs = vec![thirds, self.table(gram, 0.0, 1.0)];
            self.add("", Operator::Spread, inputs, map);
        }
    }

    pub(super) fn activated_light_layers(&mut self, map: Shape) {
        let (c, x, residual) = (map.channels, self.map(map, 1.0, 4.0), self.map(map, 0.0, 3.0));
        let (lines, hidden) = (Shape::rows(table::LINE_ROWS, c), 19);
        for (index, (last, inner)) in self.activations(c).into_iter().zip(self.activations(hidden)).enumerate() {
            let (label, activation) = (format!("with {last:?}"), Some(last));
            let filter = Depthwise {
                window: square(3, 1, 1),
                affine: self.affine(9 * c, c, 1.0),
                activation: activation.clone(),
            };
            self.add(&label, Operator::Depthwise(filter), vec![x.clone(), residual.clone()], map);
            let inputs = vec![x.clone(), self.table(lines, 0.0, 2.0), residual.clone()];
            self.add(&label, Operator::Rescale(activation), inputs, map);
            let excitation =
                Excitation { activation: inner, is_hard: index % 2 == 0, ..self.excitation(c, hidden, 1.0) };
            self.add(&label, Operator::Gate(Gate::Excitation(excitation)), vec![x.clone()], lines);
        }
    }

    /// With two pixels a cell, the last of which is half empty, and with one.
    pub(super) fn image_norms(&mut self) {
        for (image, stride, is_across_channels) in [(shape(64, 37, 3), 2, true), (shape(9, 7, 3), 1, false)] {
            let norm = InstanceNorm { affine: self.affine(3, 3, 2.0), epsilon: 1e-3, is_across_channels };
            let inputs = vec![self.map(image, 40.0, 3.0)];
            self.add("", Operator::NormaliseImage { norm, stem: square(3, stride, 1) }, inputs, image);
        }
    }

    pub(super) fn per_pixel(&mut self, map: Shape) {
        let summary = Shape { channels: 2, ..map };
        let x = self.map(map, -50.0, 60.0);
        for window in [square(3, 2, 1), square(2, 2, 0), square(3, 1, 1), padded(square(3, 2, 0), [0, 1, 1, 0])] {
            if let Some(to) = window.slide(map, map.channels) {
                self.add(&format!("{window:?}"), Operator::MaxPool(window), vec![x.clone()], to);
            }
        }
        if let Some(to) = square(3, 2, 0).slide_over_edge(map) {
            self.add("over the edge", Operator::MaxPool(square(3, 2, 0)), vec![x.clone()], to);
        }
        self.add("", Operator::PixelSummary, vec![x.clone()], summary);
        for is_complement in [false, true] {
            let gate = SpatialGate { weight: self.values(98, 0.0, 0.3), bias: 0.25 };
            let channel_gate = self.table(Shape::rows(table::SPLIT_ROWS, map.channels), 0.5, 0.5);
            let inputs = vec![x.clone(), channel_gate, self.table(summary, 0.0, 2.0)];
            self.add(
                &format!("complement {is_complement}"),
                Operator::SpatialMask { gate, is_complement },
                inputs,
                map,
            );
        }
    }
}
