//! Models and pictures that the integration tests share.
#![allow(dead_code, reason = "each test binary uses its own share")]

use std::collections::{BTreeMap, HashMap};

use reid_engine::internal::synthetic;
use reid_engine::{
    Crop, Device, Embeddings, Engine, EngineOptions, Enrolment, Image, Model, PixelFormat, Policy, Region,
};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde_json::{Value, json};

/// Runs a `fn(Device)` as two tests, one for each back end.
#[macro_export]
macro_rules! on_both_devices {
    ($($name:ident),+ $(,)?) => {
        mod cpu {
            $(#[test]
            fn $name() {
                super::$name(reid_engine::Device::Cpu);
            })+
        }
        mod cuda {
            $(#[test]
            #[ignore = "needs a CUDA driver"]
            fn $name() {
                super::$name(reid_engine::Device::Cuda(0));
            })+
        }
    };
}

pub struct Picture {
    pub pixels: Vec<u8>,
    pub width: usize,
    pub height: usize,
}

impl Picture {
    pub fn new(seed: usize, width: usize, height: usize) -> Self {
        Self { pixels: synthetic::picture(seed as u64, width, height), width, height }
    }

    pub fn image(&self) -> Image<'_> {
        Image::new(&self.pixels, self.width, self.height, PixelFormat::Rgb).unwrap()
    }

    pub fn crop(&self) -> Crop<'_> {
        Crop::whole(self.image())
    }

    pub fn cut(&self, Region { left, top, width, height }: Region) -> Self {
        let rows = self.pixels.chunks(3 * self.width).skip(top).take(height);
        Self { pixels: rows.flat_map(|row| row[3 * left..][..3 * width].to_vec()).collect(), width, height }
    }
}

/// Unlike pictures, smaller and larger than the narrow model's input.
pub fn pictures(count: usize) -> Vec<Picture> {
    (0..count).map(|seed| Picture::new(seed, 9 + 7 * seed % 40, 20 + 13 * seed % 70)).collect()
}

pub fn crops(pictures: &[Picture]) -> Vec<Crop<'_>> {
    pictures.iter().map(Picture::crop).collect()
}

/// It is not checked, since stepping down would hide a wrong kernel from the test.
pub fn engine(model: &Model, device: Device, max_batch: usize) -> Engine {
    Engine::new(model, &EngineOptions::default().device(device).max_batch(max_batch).verify(false)).unwrap()
}

pub fn narrow(device: Device, max_batch: usize) -> Engine {
    engine(&synthetic::narrow_model().unwrap(), device, max_batch)
}

pub fn embed(engine: &mut Engine, crops: &[Crop]) -> Vec<Vec<f32>> {
    rows_of(engine.embed(crops))
}

pub fn rows_of(embeddings: reid_engine::Result<Embeddings>) -> Vec<Vec<f32>> {
    embeddings.unwrap().iter().map(|row| row.unwrap().to_vec()).collect()
}

/// A policy that forgets this embedding and nothing unlike it.
pub fn forgetting(model: &Model, embedding: &[f32]) -> Policy {
    let (mut policy, rows) = (Policy::new(model), [embedding.to_vec()]);
    policy.set_threshold(0.9999).unwrap();
    policy.add(Enrolment { name: "ann", frozen: &rows, stored: &rows, trained: false }).unwrap();
    policy
}

pub fn distance(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(a, b)| (a - b).powi(2)).sum::<f32>().sqrt()
}

/// A version 1 model file that a test can change before it is loaded.
pub struct ModelFile {
    pub metadata: HashMap<String, String>,
    pub graph: Value,
    pub tensors: BTreeMap<String, (Dtype, Vec<usize>, Vec<u8>)>,
}

impl ModelFile {
    /// A convolution, a plain CFD module, GeM and the embedding, on 4×2 pixels.
    pub fn tiny() -> Self {
        let metadata = [
            ("format", "reid-engine-model"),
            ("format_version", "1"),
            ("architecture", "tiny"),
            ("domains", r#"[{"name": "street", "trained": true}]"#),
            (
                "input",
                r#"{"height":4,"width":2,"mean":[0.5,0.5,0.5],"std":[0.25,0.25,0.25],"resize":"pillow-bilinear"}"#,
            ),
        ];
        let statistics =
            json!({"kind": "domain", "weight": "ones", "bias": "zeros", "mean": "mean", "variance": "variance"});
        let split = json!({"fc1": {"weight": "fc1", "bias": "one"}, "fc2": {"weight": "fc2", "bias": "bias"}});
        let graph = json!([
            {"name": "stem", "op": "conv", "input": "image", "weight": "weight", "bias": "bias", "stride": 1, "padding": 0},
            {"name": "cfd", "op": "cfd", "input": "stem", "csbn": {"statistics": statistics}, "splits": [split]},
            {"name": "pool", "op": "gem", "input": "cfd", "p": "one"},
            {"name": "out", "op": "embedding", "input": "pool"},
        ]);
        let metadata = metadata.map(|(key, value)| (key.into(), value.into())).into();
        let mut file = Self { metadata, graph, tensors: BTreeMap::new() };
        file.set("weight", &[8, 3, 1, 1], |i| (i % 5) as f32 / 4.0 - 0.5);
        file.set("bias", &[8], |i| i as f32 / 8.0);
        for (name, value) in [("ones", 1.0), ("zeros", 0.0), ("mean", 0.0), ("variance", 1.0), ("fc1", 0.0)] {
            file.set(name, &[1, 8], |_| value);
        }
        file.set("fc2", &[8, 1], |_| 0.5);
        file.set("one", &[1], |_| 1.0);
        file
    }

    pub fn of(model: &Model) -> Self {
        let folder = tempfile::tempdir().unwrap();
        model.save(folder.path().join("model")).unwrap();
        let bytes = std::fs::read(folder.path().join("model")).unwrap();
        let metadata = SafeTensors::read_metadata(&bytes).unwrap().1.metadata().clone().unwrap();
        let owned =
            |(name, view): (String, TensorView)| (name, (view.dtype(), view.shape().to_vec(), view.data().to_vec()));
        let tensors = SafeTensors::deserialize(&bytes).unwrap().tensors().into_iter().map(owned).collect();
        Self { graph: metadata["graph"].parse().unwrap(), metadata, tensors }
    }

    pub fn set(&mut self, name: &str, shape: &[usize], value: impl Fn(usize) -> f32) {
        let bytes = (0..shape.iter().product()).flat_map(|i| value(i).to_le_bytes()).collect();
        self.tensors.insert(name.into(), (Dtype::F32, shape.to_vec(), bytes));
    }

    pub fn values(&self, name: &str) -> Vec<f32> {
        bytemuck::pod_collect_to_vec(&self.tensors[name].2)
    }

    pub fn bytes(&self) -> Vec<u8> {
        let mut metadata = self.metadata.clone();
        metadata.insert("graph".into(), self.graph.to_string());
        let views = self
            .tensors
            .iter()
            .map(|(name, (dtype, shape, data))| (name, TensorView::new(*dtype, shape.clone(), data).unwrap()));
        safetensors::serialize(views, Some(metadata)).unwrap()
    }

    pub fn load(&self) -> reid_engine::Result<Model> {
        Model::from_bytes(self.bytes(), "test.safetensors")
    }
}
