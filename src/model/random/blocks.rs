//! The pieces that random networks are made of: those of real networks, in sizes that no real one has.

use serde_json::{Value, json};

use crate::model::builder::{Builder, Epilogue, Map, RELU, square, stored};
use crate::model::graph::{Padding, SPATIAL_KERNEL, Shape, Window};
use crate::synthetic::DOMAINS;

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
                let (window, op) = (net.window(x), net.one_of(&["max_pool", "average_pool"]));
                pool(net, op, x, window)
            }
            Self::Cfd => cfd(net, x),
            Self::NextStage => {
                let module = cfd(net, x);
                bottleneck(net, &module, &[2, 2, 4])
            }
            Self::Streams => streams(net, x),
            Self::NonLocal => {
                let third = net.unit;
                let parts = net.conv(x, 3 * third, Window::POINT, 1, Epilogue::default());
                let mixed = net.node("non_local", &parts, Shape { channels: third, ..x.shape }, json!({}));
                // It is cubic in its input, and two of them would overflow fp16.
                let mixed = layer_norm(net, &mixed);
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

    fn any_activation(&mut self) -> Option<&'static str> {
        let others = ["gelu", "gelu_tanh", "quick_gelu", "silu", "relu6", "hard_swish", "leaky_relu", "prelu", "elu"];
        let other = self.one_of(&others);
        self.one_of(&[None, Some("relu"), Some(other), Some(other)])
    }
}

pub fn stem(net: &mut Builder, image: &Map) -> Map {
    let image = &if image.shape.pixels() >= LEAST_NORMALISED_PIXELS && net.random.u8(..4) == 0 {
        let mut fields = net.affine(image.shape.channels, 1.0);
        (fields["epsilon"], fields["across_channels"]) = (0.1.into(), net.random.bool().into());
        net.write("instance_norm", image, image.shape, fields, Epilogue::default())
    } else {
        image.clone()
    };
    if net.random.bool() {
        let map = net.conv(image, net.unit, square(7, 2, 3), 1, RELU);
        return pool(net, "max_pool", &map, square(3, 2, 1));
    }
    let (channels, mut window) = (net.channels(), net.window(image));
    // Wide maps of many pixels take long in a simulator.
    window.stride += net.unit / 32;
    net.conv(image, channels, window, 1, RELU)
}

pub fn head(net: &mut Builder, x: &Map) -> Map {
    let (op, fields) = match net.random.u8(..5) {
        0 => ("global_pool", json!({"kind": "mean"})),
        1 => ("global_pool", json!({"kind": "max"})),
        2 => ("class_token", json!({})),
        _ => ("gem", json!({"p": net.tensor(&[1], 3.0, 1.0)})),
    };
    let (pooled, channels) = (net.node(op, x, Shape::rows(1, x.shape.channels), fields), net.channels());
    if net.random.bool() { pooled } else { net.linear(&pooled, channels, Epilogue::default()) }
}

fn pool(net: &mut Builder, op: &str, x: &Map, window: Window) -> Map {
    let mut fields = json!({"kernel": window.height, "stride": window.stride, "padding": stored(window.padding)});
    let mut shape = window.slide(x.shape, x.shape.channels);
    if op == "max_pool" && net.random.u8(..4) == 0 {
        (fields["ceil"], shape) = (true.into(), window.slide_over_edge(x.shape));
    }
    net.node(op, x, shape.unwrap(), fields)
}

fn bottleneck(net: &mut Builder, x: &Map, inner_units: &[usize]) -> Map {
    let (inner, stride) = (net.unit * net.one_of(inner_units), net.one_of(&[1, 1, 2]));
    let channels = if net.random.bool() { x.shape.channels } else { 4 * net.unit };
    let reduced = net.conv(x, inner, Window::POINT, 1, RELU);
    let mixed = net.conv(&reduced, inner, square(3, stride, 1), 1, RELU);
    let shortcut = match (stride, channels == x.shape.channels) {
        (1, true) => x.clone(),
        _ => net.conv(x, channels, square(1, stride, 0), 1, Epilogue::default()),
    };
    net.conv(&mixed, channels, Window::POINT, 1, Epilogue { residual: Some(&shortcut), ..RELU })
}

fn excitation(net: &mut Builder, channels: usize) -> Value {
    let hidden = net.random.usize(1..=channels / 4);
    json!({"fc1": net.filter(&[hidden, channels]), "fc2": net.filter(&[channels, hidden])})
}

fn cfd(net: &mut Builder, x: &Map) -> Map {
    let (channels, is_spatial) = (x.shape.channels, net.random.u8(..4) == 0);
    let rows = [DOMAINS.len(), channels];
    let per_domain = json!({
        "kind": "domain", "weight": net.tensor(&rows, 2.5, 0.5), "bias": net.tensor(&rows, 0.2, 0.2),
        "mean": net.tensor(&rows, 0.0, 0.2), "variance": net.tensor(&rows, 1.0, 0.3),
    });
    let is_instance = x.shape.pixels() >= LEAST_NORMALISED_PIXELS && net.random.u8(..4) > 0;
    let mut second = net.affine(channels, if is_instance { 0.05 } else { 1.0 });
    second["kind"] = if is_instance { "instance" } else { "folded" }.into();
    let [csbn, cin] = [per_domain, second].map(|statistics| {
        let centre = net.random.bool().then(|| net.tensor(&[channels], 0.0, 0.1));
        json!({"statistics": statistics, "centre": centre, "gate": net.random.bool().then(|| net.affine(channels, 0.2))})
    });
    let kernel = [1, 2, SPATIAL_KERNEL, SPATIAL_KERNEL];
    let splits = (0..net.one_of(&[1, 2, 2])).map(|_| {
        let mut split = excitation(net, channels);
        if is_spatial {
            split["spatial"] = net.filter(&kernel);
        } else if net.is_unfused {
            // A spatial mask of ones changes nothing, but makes the planner write every part out.
            split["spatial"] = json!({"weight": net.constant(&kernel, 0.0), "bias": net.constant(&[1], 40.0)});
        }
        split
    });
    let fields = json!({"csbn": csbn, "splits": splits.collect::<Vec<_>>(), "cin": cin});
    net.node("cfd", x, x.shape, fields)
}

fn gate(net: &mut Builder, channels: usize) -> (&'static str, Value) {
    if net.random.u8(..4) == 0 {
        let mut fields = net.affine(channels, 1.0);
        (fields["epsilon"], fields["groups"]) = (0.1.into(), net.one_of(&[1, 2]).into());
        return ("context_gate", fields);
    }
    let mut fields = excitation(net, channels);
    (fields["hidden_activation"], fields["hard"]) = (net.one_of(&["relu", "silu"]).into(), net.random.bool().into());
    ("gate", fields)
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
        let (op, fields) = gate(net, unit);
        Some(net.node_with(
            op,
            stream,
            stream.shape,
            fields,
            Epilogue { residual: sum.as_ref().or(residual), activation: None },
        ))
    };
    let gated = streams.iter().fold(None, add_gated).unwrap();
    let normalised_channels = net.random.usize(1..=unit);
    let mut fields = net.affine(normalised_channels, 0.5);
    fields["epsilon"] = 0.1.into();
    let normalised = net.node_with("instance_norm", &gated, gated.shape, fields, Epilogue { residual, ..RELU });
    net.node("concat", &normalised, Shape { channels: 2 * unit, ..x.shape }, json!({"second": narrow.name}))
}

fn layer_norm(net: &mut Builder, x: &Map) -> Map {
    let mut fields = net.affine(x.shape.channels, 1.0);
    fields["epsilon"] = 0.01.into();
    net.node("layer_norm", x, x.shape, fields)
}

fn transformer(net: &mut Builder, x: &Map) -> Map {
    if x.shape.pixels() >= 200 {
        return x.clone();
    }
    let (shape, heads) = (Shape::rows(1 + x.shape.pixels(), x.shape.channels), net.one_of(&[1, 2]));
    let fields = json!({
        "class_token": net.tensor(&[shape.channels], 0.0, 1.0),
        "positions": net.tensor(&[shape.height, shape.channels], 0.0, 0.3),
        "domain_offsets": {"weight": net.tensor(&[DOMAINS.len(), shape.channels], 0.0, 0.3), "class_token_only": net.random.bool()},
    });
    let tokens = net.node("tokens", x, shape, fields);
    let (normalised, head_size) = (layer_norm(net, &tokens), net.one_of(&[64, 64, 32, 80]));
    let parts = net.linear(&normalised, 3 * heads * head_size, Epilogue::default());
    let mixed = net.node(
        "attention",
        &parts,
        Shape { channels: heads * head_size, ..shape },
        json!({"heads": heads, "head_size": head_size}),
    );
    net.linear(&mixed, shape.channels, Epilogue { residual: Some(&tokens), activation: None })
}
