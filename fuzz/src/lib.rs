//! What the fuzz targets share. Their inputs are real files, so a finding can be given straight to `reid-engine`.

#![expect(deprecated, reason = "the engine's steps and their times are exported for this")]

pub mod container;
pub mod graph;
pub mod protobuf;
mod tree;

use std::path::Path;
use std::sync::LazyLock;

use fastrand::Rng;
use reid_engine::internal::synthetic;
use reid_engine::{Crop, Device, Engine, EngineOptions, Image, Model, PixelFormat, Policy};
use serde_json::Value;
use tempfile::TempDir;

/// Larger networks are planned, but not run.
const MOST_BYTES_MOVED: u64 = 1 << 20;
const MOST_FLOPS: u64 = 1 << 24;

/// How a kind of file becomes a tree that can be mutated, and a file again.
pub struct Codec {
    pub decode: fn(&[u8]) -> Option<Value>,
    pub encode: fn(&Value) -> Option<Vec<u8>>,
    /// Restores what a reader checks first, so that most mutations reach what it checks later.
    pub repair: fn(&mut Value),
}

impl Codec {
    /// libFuzzer's custom mutator. One time in five it changes bytes, and otherwise structure.
    pub fn mutate(&self, data: &mut [u8], size: usize, max_size: usize, seed: u32) -> usize {
        let mut random = Rng::with_seed(seed.into());
        let tree = (random.u8(..5) > 0).then(|| (self.decode)(&data[..size])).flatten();
        let file = tree.and_then(|mut tree| {
            (0..random.u8(1..3)).for_each(|_| tree::mutate(&mut tree, &mut random));
            if random.u8(..8) > 0 {
                (self.repair)(&mut tree);
            }
            (self.encode)(&tree)
        });
        match file.filter(|file| file.len() <= max_size) {
            Some(file) => {
                data[..file.len()].copy_from_slice(&file);
                file.len()
            }
            None => libfuzzer_sys::fuzzer_mutate(data, size, max_size),
        }
    }
}

/// Gives `read` a file that holds `bytes`.
pub fn with_file<T>(bytes: &[u8], read: impl FnOnce(&Path) -> T) -> T {
    let folder = TempDir::new().unwrap();
    let path = folder.path().join("input");
    std::fs::write(&path, bytes).unwrap();
    read(&path)
}

/// The model that the sample gallery and policy were made with.
pub static SAMPLE_MODEL: LazyLock<Model> =
    LazyLock::new(|| Model::from_bytes(include_bytes!("../../tests/samples/model-v1.safetensors"), "sample").unwrap());

/// Plans a model under a policy, and runs it if it is small.
pub fn run(model: &Model, policy: Policy) {
    let options = EngineOptions::default().device(Device::Cpu).threads(1).forget(policy);
    let Ok(mut engine) = Engine::new(model, &options) else { return };
    let (flops, bytes) =
        engine.steps().iter().fold((0, 0), |(flops, bytes), step| (flops + step.flops, bytes + step.bytes));
    if flops <= MOST_FLOPS && bytes <= MOST_BYTES_MOVED {
        let pixels = synthetic::picture(0, 5, 9);
        let crop = Crop::whole(Image::new(&pixels, 5, 9, PixelFormat::Rgb).unwrap());
        let crop = model.domains().last().map_or(crop, |domain| crop.in_domain(&domain.name));
        assert!(engine.embed(&[crop]).unwrap().values().iter().all(|value| value.is_finite()));
    }
}
