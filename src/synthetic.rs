//! Seeded networks and pictures, for self-checks and benchmarks that need no files. They recognise nobody.

use fastrand::Rng;
use half::f16;
use serde_json::{Value, json};

use crate::error::{Error, Result};
use crate::model::{Domain, InputSpec, Model, ModelWriter};
use crate::pixels::ResizeFilter;

/// The domains of every synthetic model.
pub const DOMAINS: [&str; 2] = ["indoor", "outdoor"];

/// A CFD ResNet with eight channels in its stem and one block a stage, on 48×24 pixels.
pub fn narrow_model() -> Result<Model> {
    resnet("synthetic-narrow", 8, [1, 1, 1, 1], (48, 24))
}

/// The shapes of `cfd-r50` at 384×128.
pub fn cfd_r50() -> Result<Model> {
    resnet("synthetic-cfd-r50", 64, [3, 4, 6, 3], (384, 128))
}

/// Packed RGB pixels: three bands of colour, like head, shirt and trousers, under noise.
pub fn picture(seed: u64, width: usize, height: usize) -> Vec<u8> {
    let mut random = Rng::with_seed(seed);
    let bands = [(); 3].map(|()| [(); 3].map(|()| random.u8(..216)));
    let pixels = (0..height * width).flat_map(|pixel| bands[3 * (pixel / width) / height]);
    pixels.map(|level| level + random.u8(..40)).collect()
}

pub(crate) fn resnet(architecture: &str, width: usize, blocks: [usize; 4], size: (usize, usize)) -> Result<Model> {
    let mut net = Builder { random: Rng::with_seed(0), writer: ModelWriter::default() };
    let stem = net.conv("image", [width, 3, 7], 2, None, true);
    let mut last = net.node(json!({"op": "max_pool", "input": stem, "kernel": 3, "stride": 2, "padding": 1}));
    let mut channels = width;
    for (stage, (blocks, first_stride)) in blocks.into_iter().zip([1, 2, 2, 1]).enumerate() {
        let inner = width << stage;
        for block in 0..blocks {
            let stride = if block == 0 { first_stride } else { 1 };
            let reduced = net.conv(&last, [inner, channels, 1], 1, None, true);
            let mixed = net.conv(&reduced, [inner, inner, 3], stride, None, true);
            let shortcut =
                if block == 0 { net.conv(&last, [4 * inner, channels, 1], stride, None, false) } else { last };
            channels = 4 * inner;
            last = net.conv(&mixed, [channels, inner, 1], 1, Some(shortcut), true);
        }
        last = net.cfd(&last, channels);
    }
    let exponent = net.tensor(&[1], 3.0, 0.1);
    let pooled = net.node(json!({"op": "gem", "input": last, "p": exponent}));
    let neck = net.affine(channels, 1.0, -0.2);
    net.node(json!({"op": "embedding", "input": pooled, "neck": neck}));

    let (mean, std) = ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]);
    let input = InputSpec { height: size.0, width: size.1, mean, std, resize: ResizeFilter::PillowBilinear };
    let domains = DOMAINS.map(|name| Domain { name: name.into(), trained: true });
    let bytes = net.writer.finish(architecture, &input, &domains);
    Model::from_bytes(bytes.map_err(|fault| Error::Format { path: architecture.into(), fault })?, architecture)
}

/// Every parameter starts where its layer is harmless and moves a little, which keeps the network from being chaotic.
struct Builder {
    random: Rng,
    writer: ModelWriter,
}

impl Builder {
    fn node(&mut self, fields: Value) -> String {
        self.writer.node(&format!("node{}", self.writer.nodes.len()), fields)
    }

    /// Uniform within `reach` of `centre`, and exact in fp16 so that both back ends hold the same weights.
    fn tensor(&mut self, shape: &[usize], centre: f32, reach: f32) -> String {
        let draw = |_| f16::from_f32(centre + reach * (2.0 * self.random.f32() - 1.0)).to_f32();
        let values: Vec<_> = (0..shape.iter().product()).map(draw).collect();
        self.writer.tensor(&format!("tensor{}", self.writer.tensors.len()), shape, &values)
    }

    fn affine(&mut self, channels: usize, weight: f32, bias: f32) -> Value {
        json!({"weight": self.tensor(&[channels], weight, 0.1), "bias": self.tensor(&[channels], bias, 0.1)})
    }

    fn conv(&mut self, input: &str, shape: [usize; 3], stride: usize, residual: Option<String>, relu: bool) -> String {
        let [outputs, inputs, kernel] = shape;
        let gain = if residual.is_some() { 0.3 } else { 1.0 };
        let weight = self.tensor(
            &[outputs, inputs, kernel, kernel],
            0.0,
            gain * (6.0 / (inputs * kernel * kernel) as f32).sqrt(),
        );
        let bias = self.tensor(&[outputs], 0.0, 0.1);
        self.node(json!({
            "op": "conv", "input": input, "weight": weight, "bias": bias, "stride": stride, "padding": kernel / 2,
            "residual": residual, "activation": relu.then_some("relu"),
        }))
    }

    fn cfd(&mut self, input: &str, channels: usize) -> String {
        let rows = [DOMAINS.len(), channels];
        let per_domain = json!({
            "kind": "domain", "weight": self.tensor(&rows, 1.7, 0.3), "bias": self.tensor(&rows, 0.0, 0.2),
            "mean": self.tensor(&rows, 0.0, 0.2), "variance": self.tensor(&rows, 1.0, 0.3),
        });
        let mut per_instance = self.affine(channels, 0.05, 0.0);
        per_instance["kind"] = "instance".into();
        let [csbn, cin] = [per_domain, per_instance].map(|statistics| {
            json!({"statistics": statistics, "centre": self.tensor(&[channels], 0.0, 0.1), "gate": self.affine(channels, 0.0, 1.0)})
        });
        let splits = [(); 2].map(|()| {
            json!({"fc1": self.linear(channels / 16, channels, 0.1), "fc2": self.linear(channels, channels / 16, 2.0)})
        });
        self.node(json!({"op": "cfd", "input": input, "csbn": csbn, "splits": splits, "cin": cin}))
    }

    fn linear(&mut self, outputs: usize, inputs: usize, bias: f32) -> Value {
        let weight = self.tensor(&[outputs, inputs], 0.0, (inputs as f32).sqrt().recip());
        json!({"weight": weight, "bias": self.tensor(&[outputs], bias, 0.1)})
    }
}
