//! Writes nodes with random weights. Each starts where its layer is harmless, so that rounding errors do not grow.

mod layers;

use fastrand::Rng;
use half::f16;

use crate::model::graph::{Shape, Window};
use crate::model::schema::{Activation, Affine, Op};
use crate::model::{Domain, InputSpec, Model, ModelWriter};
use crate::pixels::ResizeFilter;

/// The domains of every random network.
pub const DOMAINS: [&str; 2] = ["indoor", "outdoor"];

#[derive(Clone)]
pub struct Map {
    pub name: String,
    pub shape: Shape,
}

/// An activation, before it has its factor or slopes.
#[derive(Clone, Copy)]
#[cfg_attr(not(test), expect(dead_code, reason = "only the property tests take every one"))]
pub enum Function {
    Relu,
    Gelu,
    GeluTanh,
    QuickGelu,
    Silu,
    Relu6,
    HardSwish,
    LeakyRelu,
    Prelu,
    Elu,
}

/// What follows a filter.
#[derive(Clone, Copy, Default)]
pub struct Epilogue<'a> {
    pub residual: Option<&'a Map>,
    pub activation: Option<Function>,
}

pub const RELU: Epilogue = Epilogue { residual: None, activation: Some(Function::Relu) };

/// Values are uniform within the second number of the first.
pub type Spread = (f32, f32);

/// How the weights of filters are drawn.
#[derive(Clone, Copy)]
pub struct Filters {
    /// How many times the variance of its input a filter's output has.
    pub variance: f32,
    /// Scales a convolution that is added to a shortcut.
    pub residual_gain: f32,
    pub bias: Spread,
}

pub struct Builder {
    pub random: Rng,
    /// Random networks' channel counts are multiples of this.
    #[cfg(test)]
    pub unit: usize,
    /// Whether each sum and activation gets a node of its own.
    pub is_unfused: bool,
    pub filters: Filters,
    pub input: InputSpec,
    writer: ModelWriter,
}

impl Builder {
    /// Returns the image too.
    pub fn new((height, width): (usize, usize), seed: u64) -> (Self, Map) {
        let builder = Self {
            random: Rng::with_seed(seed),
            #[cfg(test)]
            unit: 8,
            is_unfused: false,
            filters: Filters { variance: 1.0, residual_gain: 1.0, bias: (0.2, 0.2) },
            input: InputSpec { height, width, mean: [0.5; 3], std: [0.25; 3], resize: ResizeFilter::PillowBilinear },
            writer: ModelWriter::default(),
        };
        (builder, Map { name: "image".into(), shape: Shape { height, width, channels: 3 } })
    }

    pub fn constant(&mut self, shape: &[usize], value: f32) -> String {
        self.store(shape, &vec![value; shape.iter().product()])
    }

    /// The values are exact in fp16, so that both back ends hold the same weights.
    pub fn tensor(&mut self, shape: &[usize], (centre, reach): Spread) -> String {
        let draw = |_| f16::from_f32(centre + reach * (2.0 * self.random.f32() - 1.0)).to_f32();
        let values: Vec<_> = (0..shape.iter().product()).map(draw).collect();
        self.store(shape, &values)
    }

    fn store(&mut self, shape: &[usize], values: &[f32]) -> String {
        self.writer.tensor(&format!("tensor{}", self.writer.tensors.len()), shape, values)
    }

    /// A weight of this shape, and a bias for its first axis.
    pub fn pair(&mut self, shape: &[usize], weight: Spread, bias: Spread) -> Affine {
        Affine { weight: self.tensor(shape, weight), bias: self.tensor(&shape[..1], bias) }
    }

    pub fn constant_pair(&mut self, shape: &[usize], weight: f32, bias: f32) -> Affine {
        Affine { weight: self.constant(shape, weight), bias: self.constant(&shape[..1], bias) }
    }

    pub fn affine(&mut self, channels: usize, weight: f32) -> Affine {
        self.pair(&[channels], (weight, weight / 4.0), (0.1, 0.1))
    }

    pub fn filter(&mut self, shape: &[usize]) -> Affine {
        self.scaled_filter(shape, 1.0)
    }

    fn scaled_filter(&mut self, shape: &[usize], gain: f32) -> Affine {
        let reach = (3.0 * self.filters.variance / shape[1..].iter().product::<usize>() as f32).sqrt();
        self.pair(shape, (0.0, gain * reach), self.filters.bias)
    }

    pub fn node(&mut self, op: Op, input: &Map, shape: Shape) -> Map {
        self.node_with(op, input, shape, Epilogue::default())
    }

    pub fn node_with(&mut self, op: Op, input: &Map, shape: Shape, epilogue: Epilogue) -> Map {
        if !self.is_unfused {
            return self.write(op, input, shape, epilogue);
        }
        let bare = self.write(op, input, shape, Epilogue::default());
        let identity = self.constant_pair(&[shape.channels], 1.0, 0.0);
        self.write(Op::affine(identity), &bare, shape, epilogue)
    }

    pub(super) fn write(&mut self, op: Op, input: &Map, shape: Shape, epilogue: Epilogue) -> Map {
        let activation = epilogue.activation.map(|function| self.activation(function, shape.channels));
        let residual = epilogue.residual.map(|residual| residual.name.clone());
        let op = op.followed_by(residual, activation).expect("the operator has an epilogue");
        let name = format!("{}{}", serde_json::json!(op)["op"].as_str().unwrap_or_default(), self.writer.nodes.len());
        Map { name: self.writer.node(&name, &input.name, op), shape }
    }

    fn activation(&mut self, function: Function, channels: usize) -> Activation {
        match function {
            Function::Relu => Activation::Relu,
            Function::Gelu => Activation::Gelu,
            Function::GeluTanh => Activation::GeluTanh,
            Function::QuickGelu => Activation::QuickGelu,
            Function::Silu => Activation::Silu,
            Function::Relu6 => Activation::Relu6,
            Function::HardSwish => Activation::HardSwish,
            Function::LeakyRelu => Activation::LeakyRelu(0.25),
            Function::Prelu => Activation::Prelu(self.tensor(&[channels], (0.1, 0.4))),
            Function::Elu => Activation::Elu(0.25),
        }
    }

    pub fn finish(mut self, pooled: &Map) -> Model {
        let neck = self.affine(pooled.shape.channels, 1.0);
        self.finish_as("random", pooled, neck)
    }

    pub fn finish_as(mut self, architecture: &str, pooled: &Map, neck: Affine) -> Model {
        self.write(Op::Embedding { neck: Some(neck) }, pooled, pooled.shape, Epilogue::default());
        let domains = DOMAINS.map(|name| Domain { name: name.into(), trained: true });
        let bytes = self.writer.finish(architecture, &self.input, &domains).expect("the tensors match their shapes");
        Model::from_bytes(bytes, architecture).expect("the nodes make a valid network")
    }
}

pub fn square(kernel: usize, stride: usize, padding: usize) -> Window {
    Window::square(kernel, stride, padding)
}
