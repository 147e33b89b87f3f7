//! Writes nodes with random weights. Each starts where its layer is harmless, so that rounding errors do not grow.

use fastrand::Rng;
use half::f16;
use serde_json::{Value, json};

use crate::model::graph::{Padding, Shape, Window};
use crate::model::{Domain, InputSpec, Model, ModelWriter};
use crate::pixels::ResizeFilter;
use crate::synthetic::DOMAINS;

#[derive(Clone)]
pub struct Map {
    pub name: String,
    pub shape: Shape,
}

/// What follows a filter.
#[derive(Clone, Copy, Default)]
pub struct Epilogue<'a> {
    pub residual: Option<&'a Map>,
    pub activation: Option<&'a str>,
}

pub const RELU: Epilogue = Epilogue { residual: None, activation: Some("relu") };

pub struct Builder {
    pub random: Rng,
    /// Random networks' channel counts are multiples of this.
    #[cfg(test)]
    pub unit: usize,
    /// Whether each sum and activation gets a node of its own.
    pub is_unfused: bool,
    size: (usize, usize),
    writer: ModelWriter,
}

impl Builder {
    /// Returns the image too.
    pub fn new(size: (usize, usize), seed: u64) -> (Self, Map) {
        let image = Map { name: "image".into(), shape: Shape { height: size.0, width: size.1, channels: 3 } };
        let builder = Self {
            random: Rng::with_seed(seed),
            #[cfg(test)]
            unit: 8,
            is_unfused: false,
            size,
            writer: ModelWriter::default(),
        };
        (builder, image)
    }

    pub fn constant(&mut self, shape: &[usize], value: f32) -> String {
        self.store(shape, &vec![value; shape.iter().product()])
    }

    /// Uniform within `reach` of `centre`, and exact in fp16 so that both back ends hold the same weights.
    pub fn tensor(&mut self, shape: &[usize], centre: f32, reach: f32) -> String {
        let draw = |_| f16::from_f32(centre + reach * (2.0 * self.random.f32() - 1.0)).to_f32();
        let values: Vec<_> = (0..shape.iter().product()).map(draw).collect();
        self.store(shape, &values)
    }

    fn store(&mut self, shape: &[usize], values: &[f32]) -> String {
        self.writer.tensor(&format!("tensor{}", self.writer.tensors.len()), shape, values)
    }

    pub fn affine(&mut self, channels: usize, weight: f32) -> Value {
        json!({"weight": self.tensor(&[channels], weight, weight / 4.0), "bias": self.tensor(&[channels], 0.1, 0.1)})
    }

    /// A weight that keeps the size of its input, and a bias.
    pub fn filter(&mut self, shape: &[usize]) -> Value {
        let reach = (3.0 / shape[1..].iter().product::<usize>() as f32).sqrt();
        json!({"weight": self.tensor(shape, 0.0, reach), "bias": self.tensor(&shape[..1], 0.2, 0.2)})
    }

    pub fn node(&mut self, op: &str, input: &Map, shape: Shape, fields: Value) -> Map {
        self.node_with(op, input, shape, fields, Epilogue::default())
    }

    pub fn node_with(&mut self, op: &str, input: &Map, shape: Shape, mut fields: Value, epilogue: Epilogue) -> Map {
        if !self.is_unfused {
            return self.write(op, input, shape, fields, epilogue);
        }
        let bare = self.write(op, input, shape, fields, Epilogue::default());
        let channels = [shape.channels];
        fields = json!({"weight": self.constant(&channels, 1.0), "bias": self.constant(&channels, 0.0)});
        self.write("affine", &bare, shape, fields, epilogue)
    }

    pub(super) fn write(&mut self, op: &str, input: &Map, shape: Shape, mut fields: Value, epilogue: Epilogue) -> Map {
        (fields["op"], fields["input"]) = (op.into(), input.name.as_str().into());
        epilogue.residual.inspect(|residual| fields["residual"] = residual.name.as_str().into());
        if let Some(name) = epilogue.activation {
            fields["activation"] = self.activation(name, shape.channels);
        }
        Map { name: self.writer.node(&format!("{op}{}", self.writer.nodes.len()), fields), shape }
    }

    /// With a factor or slopes, if it takes them.
    fn activation(&mut self, name: &str, channels: usize) -> Value {
        match name {
            "leaky_relu" | "elu" => json!({name: 0.25}),
            "prelu" => json!({name: self.tensor(&[channels], 0.1, 0.4)}),
            _ => name.into(),
        }
    }

    pub fn conv(&mut self, from: &Map, channels: usize, window: Window, groups: usize, epilogue: Epilogue) -> Map {
        let mut fields = self.filter(&[channels, from.shape.channels / groups, window.height, window.width]);
        (fields["stride"], fields["padding"], fields["groups"]) =
            (window.stride.into(), stored(window.padding), groups.into());
        if window.dilation > 1 {
            fields["dilation"] = window.dilation.into();
        }
        self.node_with(
            "conv",
            from,
            window.slide(from.shape, channels).expect("the window fits the map"),
            fields,
            epilogue,
        )
    }

    pub fn linear(&mut self, from: &Map, channels: usize, epilogue: Epilogue) -> Map {
        let fields = self.filter(&[channels, from.shape.channels]);
        self.node_with("linear", from, Shape { channels, ..from.shape }, fields, epilogue)
    }

    pub fn finish(mut self, pooled: &Map) -> Model {
        let neck = self.affine(pooled.shape.channels, 1.0);
        self.write("embedding", pooled, pooled.shape, json!({"neck": neck}), Epilogue::default());
        let (height, width) = self.size;
        let input = InputSpec { height, width, mean: [0.5; 3], std: [0.25; 3], resize: ResizeFilter::PillowBilinear };
        let domains = DOMAINS.map(|name| Domain { name: name.into(), trained: true });
        let bytes = self.writer.finish("random", &input, &domains).expect("the tensors match their shapes");
        Model::from_bytes(bytes, "random").expect("the nodes make a valid network")
    }
}

pub fn square(kernel: usize, stride: usize, padding: usize) -> Window {
    Window::square(kernel, stride, padding)
}

pub fn stored(padding: Padding) -> Value {
    let Padding { rows: [top, bottom], columns: [left, right] } = padding;
    if padding == Padding::even(top) { top.into() } else { json!([top, left, bottom, right]) }
}
