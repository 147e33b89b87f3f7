//! Random networks for property tests. Each can be written twice: as exporters write it, and so that nothing fuses.

mod blocks;

use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;

use self::blocks::Block;
use super::Model;
use super::builder::Builder;
use crate::engine::{Device, EngineOptions, Executor};
use crate::internal::synthetic;
use crate::pixels::{Crop, Image, PixelFormat};
use crate::plan::Plan;

/// The same cases on every run. `PROPTEST_CASES` and `PROPTEST_RNG_SEED` override it.
pub fn seeded(cases: u32) -> ProptestConfig {
    let rng_seed = RngSeed::Fixed(0);
    ProptestConfig { cases, rng_seed, max_shrink_iters: 64, failure_persistence: None, ..ProptestConfig::default() }
}

/// Any recipe makes a valid model, so a failing one shrinks by losing blocks.
#[derive(Clone, Debug)]
pub struct Recipe {
    size: (usize, usize),
    /// Channel counts are multiples of this.
    unit: usize,
    /// For the stem and the head.
    seed: u64,
    blocks: Vec<(Block, u64)>,
}

/// `units` are 8 for ragged channel counts, and 64 for those that the widest kernels and most fusions need.
pub fn recipes(units: &'static [usize]) -> impl Strategy<Value = Recipe> {
    let seed = || any::<u64>().no_shrink();
    // Some fusions need a multiple of 16 or 64 pixels.
    let size = prop_oneof![(1..48usize, 1..32usize), select(&[(32, 16), (32, 32), (24, 24), (64, 16), (6, 150)][..])];
    let blocks = prop::collection::vec((select(Block::ALL), seed()), 0..7);
    (size, select(units), seed(), blocks).prop_map(|(size, unit, seed, blocks)| Recipe { size, unit, seed, blocks })
}

impl Recipe {
    pub fn model(&self) -> Model {
        self.build(false)
    }

    /// The same function, with every sum, activation and part of a CFD module in a node of its own.
    pub fn unfused_model(&self) -> Model {
        self.build(true)
    }

    fn build(&self, is_unfused: bool) -> Model {
        let (mut net, image) = Builder::new(self.size, self.seed);
        (net.unit, net.is_unfused) = (self.unit, is_unfused);
        let mut map = blocks::stem(&mut net, &image);
        for &(block, seed) in &self.blocks {
            net.random.seed(seed);
            map = block.add(&mut net, &map);
        }
        net.random.seed(!self.seed);
        let pooled = blocks::head(&mut net, &map);
        net.finish(&pooled)
    }
}

/// The embeddings of unlike pictures, in turn on the mean path and in each domain. The plan's first result is one.
pub fn embeddings(model: &Model, plan: &Plan, device: Device, images: usize, max_batch: usize) -> Vec<Vec<f32>> {
    let pictures: Vec<_> = (0..images).map(|seed| synthetic::picture(seed as u64, 21, 37)).collect();
    let crops = pictures.iter().enumerate().map(|(index, pixels)| {
        let crop = Crop::whole(Image::new(pixels, 21, 37, PixelFormat::Rgb).unwrap());
        synthetic::DOMAINS.get(index % 3).map_or(crop, |name| crop.in_domain(name))
    });
    let options = EngineOptions::default().device(device).max_batch(max_batch).threads(1).verify(false);
    let results = Executor::new(model, plan, &options).unwrap().run(&crops.collect::<Vec<_>>()).unwrap();
    results.chunks(plan.result_len()).map(|result| result[..model.dimension()].to_vec()).collect()
}

/// The largest distance between two rows of one image, or infinity if one is NaN.
pub fn distance(found: &[Vec<f32>], expected: &[Vec<f32>]) -> f32 {
    let of_image = |(a, b): (&Vec<f32>, &Vec<f32>)| a.iter().zip(b).map(|(a, b)| (a - b).powi(2)).sum::<f32>().sqrt();
    found.iter().zip(expected).map(of_image).map(|x| if x.is_nan() { f32::INFINITY } else { x }).fold(0.0, f32::max)
}

proptest! {
    #![proptest_config(seeded(32))]

    #[test]
    fn a_model_survives_its_file_and_a_new_camera(recipe in recipes(&[8]), camera in ".{1,12}") {
        let (model, folder) = (recipe.model(), tempfile::tempdir().unwrap());
        let path = folder.path().join("model.safetensors");
        model.with_domain(&camera, &[]).unwrap().save(&path).unwrap();
        let loaded = Model::load(&path).unwrap();
        prop_assert_eq!((loaded.fingerprint(), loaded.input()), (model.fingerprint(), model.input()));
        prop_assert_eq!(&loaded.domains().last().unwrap().name, &camera);
        let rows = |model: &Model| embeddings(model, &Plan::new(model.nodes()), Device::Cpu, 3, 3);
        prop_assert_eq!(rows(&loaded), rows(&model));
    }
}
