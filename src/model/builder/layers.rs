//! The layers and blocks that random networks have in common.

use super::{Builder, DOMAINS, Epilogue, Map, RELU, Spread, square};
use crate::model::graph::{Shape, Window};
use crate::model::schema::{Activation, Affine, DomainOffsets, DomainTensors, Op, PoolKind, Statistics, Tokens};

impl Builder {
    pub fn conv(&mut self, x: &Map, channels: usize, window: Window, groups: usize, epilogue: Epilogue) -> Map {
        let gain = if epilogue.residual.is_some() { self.filters.residual_gain } else { 1.0 };
        let filter = self.scaled_filter(&[channels, x.shape.channels / groups, window.height, window.width], gain);
        let shape = window.slide(x.shape, channels).expect("the window fits the map");
        self.node_with(Op::conv(filter, window, groups), x, shape, epilogue)
    }

    pub fn linear(&mut self, x: &Map, channels: usize, epilogue: Epilogue) -> Map {
        let filter = self.filter(&[channels, x.shape.channels]);
        self.node_with(Op::linear(filter), x, Shape { channels, ..x.shape }, epilogue)
    }

    /// A ResNet's.
    pub fn stem(&mut self, image: &Map, channels: usize) -> Map {
        let x = self.conv(image, channels, square(7, 2, 3), 1, RELU);
        self.halve(&x)
    }

    pub fn halve(&mut self, x: &Map) -> Map {
        let shape = Shape { height: x.shape.height.div_ceil(2), width: x.shape.width.div_ceil(2), ..x.shape };
        self.node(Op::max_pool(square(3, 2, 1), false), x, shape)
    }

    pub fn bottleneck(&mut self, x: &Map, inner: usize, channels: usize, stride: usize) -> Map {
        let reduced = self.conv(x, inner, Window::POINT, 1, RELU);
        let mixed = self.conv(&reduced, inner, square(3, stride, 1), 1, RELU);
        let shortcut = match (stride, channels == x.shape.channels) {
            (1, true) => x.clone(),
            _ => self.conv(x, channels, square(1, stride, 0), 1, Epilogue::default()),
        };
        self.conv(&mixed, channels, Window::POINT, 1, Epilogue { residual: Some(&shortcut), ..RELU })
    }

    /// Any operator that leaves one value for each channel.
    pub fn reduce(&mut self, op: Op, x: &Map) -> Map {
        self.node(op, x, Shape::rows(1, x.shape.channels))
    }

    pub fn pool(&mut self, x: &Map, kind: PoolKind) -> Map {
        self.reduce(Op::GlobalPool { kind }, x)
    }

    pub fn excitation(&mut self, channels: usize, hidden: usize) -> [Affine; 2] {
        [self.filter(&[hidden, channels]), self.filter(&[channels, hidden])]
    }

    pub fn gate(&mut self, x: &Map, hidden: usize, residual: Option<&Map>) -> Map {
        let gate = Op::gate(self.excitation(x.shape.channels, hidden), Activation::Relu, false);
        self.node_with(gate, x, x.shape, Epilogue { residual, activation: None })
    }

    /// CSBN's weight, bias, mean and variance.
    pub fn per_domain(&mut self, channels: usize, spreads: [Spread; 4]) -> Statistics {
        let [weight, bias, mean, variance] = spreads.map(|spread| self.tensor(&[DOMAINS.len(), channels], spread));
        Statistics::Domain(DomainTensors { weight, bias, mean, variance })
    }

    pub fn layer_norm(&mut self, x: &Map) -> Map {
        let affine = self.affine(x.shape.channels, 1.0);
        self.node(Op::layer_norm(affine, 0.01), x, x.shape)
    }

    pub fn non_local(&mut self, x: &Map, channels: usize) -> Map {
        let thirds = self.conv(x, 3 * channels, Window::POINT, 1, Epilogue::default());
        self.node(Op::NonLocal {}, &thirds, Shape { channels, ..x.shape })
    }

    pub fn tokens(&mut self, x: &Map, offsets: impl FnOnce(&mut Self) -> Option<DomainOffsets>) -> Map {
        let shape = Shape::rows(1 + x.shape.pixels(), x.shape.channels);
        let class_token = Some(self.tensor(&[shape.channels], (0.0, 1.0)));
        let positions = self.tensor(&[shape.height, shape.channels], (0.0, 0.3));
        let tokens = Tokens { class_token, prefix: None, positions, domain_offsets: offsets(self) };
        self.node(Op::Tokens(tokens), x, shape)
    }

    pub fn attention(&mut self, x: &Map, heads: usize, head_size: usize) -> Map {
        let thirds = self.linear(x, 3 * heads * head_size, Epilogue::default());
        self.node(Op::attention(heads, head_size), &thirds, Shape { channels: heads * head_size, ..x.shape })
    }

    pub fn concat(&mut self, x: &Map, second: &Map) -> Map {
        let shape = Shape { channels: x.shape.channels + second.shape.channels, ..x.shape };
        self.node(Op::Concat { second: second.name.clone() }, x, shape)
    }
}
