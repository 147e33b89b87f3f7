//! The pieces that random networks are made of: those of real networks, in sizes that no real one has.

use crate::model::builder::{Builder, DOMAINS, Epilogue, Function, Map, RELU, square};
use crate::model::graph::{Padding, SPATIAL_KERNEL, Window};
use crate::model::schema::{Activation, DomainOffsets, Norm, Op, PoolKind, Split, Statistics};

/// The variance of fewer pixels is mostly rounding.
const LEAST_NORMALISED_PIXELS: usize = 16;

#[derive(Clone, Copy, Debug)]
pub enum Block {
    Conv,
    Grouped,
    Bottleneck,
    SharedShortcut,
    Pool,
    Cfd,
    NextStage,
    Streams,
    NonLocal,
    Transformer,
}

impl Block {
    /// Those that back ends fuse are there more often.
    #[rustfmt::skip]
    pub const ALL: &[Self] = &[
        Self::Conv, Self::Grouped, Self::Bottleneck, Self::Bottleneck, Self::Bottleneck, Self::SharedShortcut,
        Self::Pool, Self::Cfd, Self::Cfd, Self::NextStage, Self::NextStage, Self::Streams, Self::NonLocal,
        Self::Transformer,
    ];

    pub fn add(self, net: &mut Builder, x: &Map) -> Map {
        match self {
            Self::Conv => {
                let (channels, window) = (net.channels(), net.window(x));
                let (window, activation) = (net.dilated(window), net.any_activation());
                net.conv(x, channels, window, 1, Epilogue { residual: None, activation })
            }
            Self::Grouped => {
                let (window, groups) = (net.window(x), net.one_of(&[2, 8, x.shape.channels / 4, x.shape.channels]));
                let (window, activation) = (net.dilated(window), net.any_activation());
                net.conv(x, x.shape.channels, window, groups, Epilogue { residual: None, activation })
            }
            Self::Bottleneck => bottleneck(net, x, &[1, 2]),
            Self::SharedShortcut => {
                let channels = net.channels();
                let shortcut = net.conv(x, channels, Window::POINT, 1, Epilogue::default());
                let from = if net.random.bool() { x } else { &shortcut };
                let sum = net.conv(from, channels, square(3, 1, 1), 1, Epilogue { residual: Some(&shortcut), ..RELU });
                let residual = net.random.bool().then_some(&shortcut);
                net.conv(&sum, channels, Window::POINT, 1, Epilogue { residual, ..RELU })
            }
            Self::Pool => {
                let (window, is_max) = (net.window(x), net.one_of(&[true, false]));
                pool(net, is_max, x, window)
            }
            Self::Cfd => cfd(net, x),
            Self::NextStage => {
                let module = cfd(net, x);
                bottleneck(net, &module, &[2, 2, 4])
            }
            Self::Streams => streams(net, x),
            Self::NonLocal => {
                let mixed = net.non_local(x, net.unit);
                // It is cubic in its input, and two of them would overflow fp16.
                let mixed = net.layer_norm(&mixed);
                net.conv(&mixed, x.shape.channels, Window::POINT, 1, Epilogue { residual: Some(x), activation: None })
            }
            Self::Transformer => transformer(net, x),
        }
    }
}

impl Builder {
    fn one_of<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.random.usize(..choices.len())]
    }

    fn channels(&mut self) -> usize {
        self.unit * self.random.usize(1..=4)
    }

    /// One that fits the map.
    fn window(&mut self, from: &Map) -> Window {
        let kernel = self.one_of(&[1, 2, 3, 3, 5]);
        let is_small = from.shape.height.min(from.shape.width) < kernel;
        let padding = if is_small || self.random.bool() { kernel / 2 } else { self.random.usize(..=kernel / 2) };
        let window = square(kernel, self.one_of(&[1, 1, 1, 2, 3]), padding);
        if is_small || self.random.u8(..4) > 0 {
            return window;
        }
        let [rows, columns] = [(); 2].map(|()| [(); 2].map(|()| self.random.usize(..=kernel / 2)));
        Window { padding: Padding { rows, columns }, ..window }
    }

    /// Now and then, with padding that keeps it fitting.
    fn dilated(&mut self, window: Window) -> Window {
        let dilation = self.one_of(&[1, 1, 1, 2, 3]);
        if dilation == 1 {
            window
        } else {
            Window { dilation, padding: Padding::even(window.height / 2 * dilation), ..window }
        }
    }

    fn any_activation(&mut self) -> Option<Function> {
        use Function::*;
        let other = self.one_of(&[Gelu, GeluTanh, QuickGelu, Silu, Relu6, HardSwish, LeakyRelu, Prelu, Elu]);
        self.one_of(&[None, Some(Relu), Some(other), Some(other)])
    }
}

pub fn stem(net: &mut Builder, image: &Map) -> Map {
    let image = &if image.shape.pixels() >= LEAST_NORMALISED_PIXELS && net.random.u8(..4) == 0 {
        let norm = Op::instance_norm(net.affine(image.shape.channels, 1.0), 0.1, net.random.bool());
        net.write(norm, image, image.shape, Epilogue::default())
    } else {
        image.clone()
    };
    if net.random.bool() {
        let map = net.conv(image, net.unit, square(7, 2, 3), 1, RELU);
        return pool(net, true, &map, square(3, 2, 1));
    }
    let (channels, mut window) = (net.channels(), net.window(image));
    // Wide maps of many pixels take long in a simulator.
    window.stride += net.unit / 32;
    net.conv(image, channels, window, 1, RELU)
}

pub fn head(net: &mut Builder, x: &Map) -> Map {
    let op = match net.random.u8(..5) {
        0 => Op::GlobalPool { kind: PoolKind::Mean },
        1 => Op::GlobalPool { kind: PoolKind::Max },
        2 => Op::ClassToken {},
        _ => Op::Gem { p: net.tensor(&[1], (3.0, 1.0)) },
    };
    let (pooled, channels) = (net.reduce(op, x), net.channels());
    if net.random.bool() { pooled } else { net.linear(&pooled, channels, Epilogue::default()) }
}

fn pool(net: &mut Builder, is_max: bool, x: &Map, window: Window) -> Map {
    let ceil = is_max && net.random.u8(..4) == 0;
    let shape = if ceil { window.slide_over_edge(x.shape) } else { window.slide(x.shape, x.shape.channels) };
    net.node(if is_max { Op::max_pool(window, ceil) } else { Op::average_pool(window) }, x, shape.unwrap())
}

fn bottleneck(net: &mut Builder, x: &Map, inner_units: &[usize]) -> Map {
    let (inner, stride) = (net.unit * net.one_of(inner_units), net.one_of(&[1, 1, 2]));
    let channels = if net.random.bool() { x.shape.channels } else { 4 * net.unit };
    net.bottleneck(x, inner, channels, stride)
}

fn cfd(net: &mut Builder, x: &Map) -> Map {
    let (channels, is_spatial) = (x.shape.channels, net.random.u8(..4) == 0);
    let per_domain = net.per_domain(channels, [(2.5, 0.5), (0.2, 0.2), (0.0, 0.2), (1.0, 0.3)]);
    let second = if x.shape.pixels() >= LEAST_NORMALISED_PIXELS && net.random.u8(..4) > 0 {
        Statistics::Instance(net.affine(channels, 0.05))
    } else {
        Statistics::Folded(net.affine(channels, 1.0))
    };
    let [csbn, cin] = [per_domain, second].map(|statistics| {
        let centre = net.random.bool().then(|| net.tensor(&[channels], (0.0, 0.1)));
        Some(Norm { statistics, centre, gate: net.random.bool().then(|| net.affine(channels, 0.2)) })
    });
    let kernel = [1, 2, SPATIAL_KERNEL, SPATIAL_KERNEL];
    let splits = (0..net.one_of(&[1, 2, 2])).map(|_| {
        let hidden = net.random.usize(1..=channels / 4);
        let [fc1, fc2] = net.excitation(channels, hidden);
        // A spatial mask of ones changes nothing, but makes the planner write every part out.
        let spatial = if is_spatial {
            Some(net.filter(&kernel))
        } else {
            net.is_unfused.then(|| net.constant_pair(&kernel, 0.0, 40.0))
        };
        Split { fc1, fc2, spatial }
    });
    let splits = splits.collect();
    net.node(Op::Cfd { csbn, splits, cin }, x, x.shape)
}

fn gate(net: &mut Builder, channels: usize) -> Op {
    if net.random.u8(..4) == 0 {
        return Op::context_gate(net.affine(channels, 1.0), 0.1, net.one_of(&[1, 2]));
    }
    let hidden = net.random.usize(1..=channels / 4);
    let layers = net.excitation(channels, hidden);
    Op::gate(layers, if net.one_of(&[true, false]) { Activation::Relu } else { Activation::Silu }, net.random.bool())
}

/// As in OSNet.
fn streams(net: &mut Builder, x: &Map) -> Map {
    let (unit, count) = (net.unit, net.random.usize(1..=5));
    let narrow = net.conv(x, unit, Window::POINT, 1, RELU);
    let stream = |_| {
        let linear = net.conv(&narrow, unit, Window::POINT, 1, Epilogue::default());
        net.conv(&linear, unit, square(3, 1, 1), unit, RELU)
    };
    let streams: Vec<_> = (0..count).map(stream).collect();
    let residual = net.random.bool().then_some(&narrow);
    let add_gated = |sum: Option<Map>, stream: &Map| {
        let gate = gate(net, unit);
        Some(net.node_with(
            gate,
            stream,
            stream.shape,
            Epilogue { residual: sum.as_ref().or(residual), activation: None },
        ))
    };
    let gated = streams.iter().fold(None, add_gated).unwrap();
    let normalised_channels = net.random.usize(1..=unit);
    let norm = Op::instance_norm(net.affine(normalised_channels, 0.5), 0.1, false);
    let normalised = net.node_with(norm, &gated, gated.shape, Epilogue { residual, ..RELU });
    net.concat(&normalised, &narrow)
}

fn transformer(net: &mut Builder, x: &Map) -> Map {
    if x.shape.pixels() >= 200 {
        return x.clone();
    }
    let (channels, heads) = (x.shape.channels, net.one_of(&[1, 2]));
    let tokens = net.tokens(x, |net| {
        Some(DomainOffsets {
            weight: net.tensor(&[DOMAINS.len(), channels], (0.0, 0.3)),
            class_token_only: net.random.bool(),
        })
    });
    let (normalised, head_size) = (net.layer_norm(&tokens), net.one_of(&[64, 64, 32, 80]));
    let mixed = net.attention(&normalised, heads, head_size);
    net.linear(&mixed, channels, Epilogue { residual: Some(&tokens), activation: None })
}
