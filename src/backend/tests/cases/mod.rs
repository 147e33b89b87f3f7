//! One table of ragged cases, for every back end.

mod integers;
mod maps;
mod products;
mod tokens;

use fastrand::Rng;
use half::f16;

use crate::model::graph::{Activation, Affine, Norm, Padding, Shape, Statistics, Window};
use crate::plan::{Operator, Step, Value};

/// Each image of a case's batch takes another domain row.
pub const DOMAIN_ROWS: [usize; 3] = [2, 0, 1];
pub const BATCH: usize = DOMAIN_ROWS.len();

pub struct Case {
    pub step: Step,
    /// Each holds the whole batch.
    pub inputs: Vec<Vec<f32>>,
}

impl Case {
    pub fn image(&self, image: usize) -> Vec<&[f32]> {
        self.inputs.iter().map(|input| input.chunks(input.len() / BATCH).nth(image).unwrap()).collect()
    }
}

type Input = (Value, Vec<f32>);

struct Maker {
    random: Rng,
    cases: Vec<Case>,
}

fn shape(height: usize, width: usize, channels: usize) -> Shape {
    Shape { height, width, channels }
}

fn square(kernel: usize, stride: usize, padding: usize) -> Window {
    Window::square(kernel, stride, padding)
}

fn oblong(height: usize, width: usize, stride: usize, padding: usize) -> Window {
    Window { height, width, ..square(1, stride, padding) }
}

fn padded(window: Window, [top, left, bottom, right]: [usize; 4]) -> Window {
    Window { padding: Padding { rows: [top, bottom], columns: [left, right] }, ..window }
}

fn dilated(window: Window, dilation: usize) -> Window {
    Window { dilation, ..window }
}

impl Maker {
    fn new() -> Self {
        Self { random: Rng::with_seed(7), cases: Vec::new() }
    }

    /// Exact in fp16, so that every back end starts from the same numbers.
    fn values(&mut self, len: usize, centre: f32, reach: f32) -> Vec<f32> {
        (0..len).map(|_| f16::from_f32(centre + reach * (2.0 * self.random.f32() - 1.0)).to_f32()).collect()
    }

    fn map(&mut self, shape: Shape, centre: f32, reach: f32) -> Input {
        (Value { index: 0, shape, is_feature_map: true, levels: None }, self.values(BATCH * shape.len(), centre, reach))
    }

    fn table(&mut self, shape: Shape, centre: f32, reach: f32) -> Input {
        (
            Value { index: 0, shape, is_feature_map: false, levels: None },
            self.values(BATCH * shape.len(), centre, reach),
        )
    }

    fn affine(&mut self, weights: usize, biases: usize, reach: f32) -> Affine {
        Affine { weight: self.values(weights, 0.0, reach), bias: self.values(biases, 0.0, 1.0) }
    }

    /// All but ReLU, which other cases have.
    fn activations(&mut self, channels: usize) -> [Activation; 8] {
        let (leaky, elu) = (Activation::Leaky(self.values(channels, 0.0, 1.5).into()), Activation::Elu { alpha: 1.5 });
        let [silu, quick, tanh] = [Activation::SILU, Activation::QUICK_GELU, Activation::GELU_TANH];
        [leaky, elu, silu, quick, tanh, Activation::Gelu, Activation::Relu6, Activation::HardSwish]
    }

    /// One of each kind: per domain, per instance, and folded.
    fn norms(&mut self, c: usize) -> [Norm; 3] {
        let rows = DOMAIN_ROWS.map(|_| self.affine(c, c, 2.0)).to_vec();
        [
            Statistics::Domain(rows),
            Statistics::Instance(self.affine(c, c, 2.0)),
            Statistics::Folded(self.affine(c, c, 2.0)),
        ]
        .map(|statistics| Norm { statistics, centre: self.values(c, 0.0, 1.0), gate: self.affine(c, c, 1.0) })
    }

    fn add(&mut self, label: &str, operator: Operator, inputs: Vec<Input>, shape: Shape) {
        let node = format!("{} {label} on {:?}", operator.name(), inputs[0].0.shape);
        let output = Value { index: 1, shape, is_feature_map: operator.writes_feature_map(), levels: None };
        let (values, inputs) = inputs.into_iter().unzip();
        self.cases.push(Case { step: Step { node, operator, inputs: values, output, repeats: None }, inputs });
    }
}

pub fn integer_convs() -> Vec<Case> {
    let mut maker = Maker::new();
    maker.integer_convs();
    maker.cases
}

pub fn all() -> Vec<Case> {
    let mut maker = Maker::new();
    maker.convs();
    maker.linears();
    maker.transformer();
    maker.routes();
    for map in [shape(1, 1, 8), shape(37, 31, 24), shape(10, 5, 136), shape(3, 2, 2056)] {
        maker.per_channel(map);
        maker.per_pixel(map);
        maker.light_layers(map);
    }
    // More pixels than a block of `csbn_narrow` holds.
    maker.per_channel(shape(57, 56, 8));
    maker.shallow_convs();
    maker.grouped_convs();
    maker.uneven_and_dilated_convs();
    maker.activated_convs();
    maker.activated_light_layers(shape(5, 3, 40));
    maker.image_norms();
    maker.integer_convs();
    maker.rounded_outputs();
    maker.cases
}

/// Each case that reads a feature map or routes, with its first input's values NaN from the second image on.
pub fn with_overflow() -> Vec<Case> {
    let mut cases = all();
    cases.retain(|case| match &case.step.operator {
        Operator::Route(router) => !router.prototypes.is_empty(),
        // A level cannot be NaN.
        _ => case.step.inputs[0].is_feature_map && case.step.inputs[0].levels.or(case.step.output.levels).is_none(),
    });
    for case in &mut cases {
        case.inputs[0][case.step.inputs[0].shape.len()..].fill(f32::NAN);
    }
    cases
}
