use super::{APART, bucket_of};
use crate::backend::Job;
use crate::backend::cuda::check::networks::narrow_stages;
use crate::backend::cuda::context::{CodePath, Launch};
use crate::backend::cuda::guest::Visit;
use crate::backend::cuda::runner::Runner;
use crate::backend::cuda::{Gpu, KernelChoice, Rung, Setup};
use crate::internal::synthetic;
use crate::model::Model;
use crate::pixels::{Crop, Image, PixelFormat};
use crate::plan::Plan;

#[test]
fn every_batch_has_a_bucket_that_pads_little() {
    for max_batch in [1, 7, 33, 100, 1024] {
        for batch in 1..=max_batch {
            let bucket = bucket_of(batch, max_batch);
            assert!(batch <= bucket && bucket <= max_batch && 5 * (bucket - batch) <= bucket);
            assert_eq!(bucket_of(bucket, max_batch), bucket);
        }
    }
}

/// On the `mma.sync` kernels, as if the GPU had this shape.
fn runner(visit: &Visit, gpu: Gpu, model: &Model, max_batch: usize) -> Runner {
    let (model, plan, kernels) = (model.clone(), Plan::new(model.nodes()), KernelChoice::Fastest);
    let setup = Setup { model, plan, max_batch, batch_may_shrink: false, kernels, threads: 1, cache: None };
    let code_path = CodePath::usable(&gpu).find(|&path| path != CodePath::Hopper).unwrap();
    Runner::fitting(&gpu, visit, Rung { code_path, fuses: true }, &setup).unwrap()
}

/// Each image is another picture, and takes another domain row than its neighbours.
fn embed(runner: &mut Runner, images: usize) -> Vec<f32> {
    let pictures: Vec<_> = (0..images).map(|seed| synthetic::picture(seed as u64, 21, 37)).collect();
    let crops = pictures.iter().map(|pixels| Crop::whole(Image::new(pixels, 21, 37, PixelFormat::Rgb).unwrap()));
    let jobs: Vec<_> = crops.zip((0..3).cycle()).map(|(crop, domain_row)| Job { crop, domain_row }).collect();
    let mut results = vec![0.0; images * runner.network.plan.result_len()];
    runner.network.poison(&runner.context).unwrap();
    runner.submit(0, &jobs).and_then(|()| runner.collect(0, &mut results)).unwrap();
    results
}

fn count(runner: &Runner, batch: usize, kernel: &str) -> usize {
    let launches = runner.network.launches(batch).unwrap();
    launches.iter().flat_map(Launch::sequence).filter(|launch| launch.kernel.starts_with(kernel)).count()
}

#[test]
#[ignore = "needs a CUDA driver"]
fn steps_run_apart_while_fusing_them_would_leave_the_gpu_idle_and_no_bit_changes() {
    let ((gpu, visit), model) = (Visit::open(0).unwrap(), narrow_stages((32, 32)));
    let mut runner = runner(&visit, Gpu { multiprocessors: 1, ..gpu }, &model, 3);
    assert_eq!([1, 3].map(|batch| count(&runner, batch, "bottleneck")), [0, 2]);
    let (alone, by_rule) = (embed(&mut runner, 1), embed(&mut runner, 3));
    assert!(by_rule.starts_with(&alone));

    let network = &mut runner.network;
    network.passes.iter().for_each(|pass| network.winners.set(format!("{}, batch 3", pass.work(&network.plan)), APART));
    network.build_graphs(&runner.context).unwrap();
    assert!(count(&runner, 3, "bottleneck") == 0 && embed(&mut runner, 3) == by_rule);
}

#[test]
#[ignore = "needs a CUDA driver"]
fn groups_of_images_change_no_bit() {
    let (gpu, visit) = Visit::open(0).unwrap();
    // The first has too many weights for its groups to go all the way.
    let models = [synthetic::resnet("test", 64, [1; 4], (32, 16)), synthetic::narrow_model().unwrap()];
    for (model, is_whole) in models.iter().zip([false, true]) {
        let mut runner = runner(&visit, Gpu { multiprocessors: 16, cache: 4 << 20, ..gpu.clone() }, model, 5);
        assert_eq!(runner.network.groups.passes == runner.network.passes.len(), is_whole);
        let (whole, embeddings) = (runner.network.launches(5).unwrap().len(), embed(&mut runner, 5));
        let network = &mut runner.network;
        network.winners.set(network.grouped_work(5), 2);
        network.build_graphs(&runner.context).unwrap();
        assert_eq!(network.launches(5).unwrap().len(), whole + 2 * network.groups.passes);
        assert_eq!(embed(&mut runner, 5), embeddings);
    }
}

#[test]
#[ignore = "needs a CUDA driver"]
fn of_the_gpus_that_users_own_an_l4_takes_groups_by_the_rule() {
    let ((gpu, visit), model) = (Visit::open(0).unwrap(), synthetic::resnet("test", 64, [2, 1, 1, 1], (384, 128)));
    let runner = runner(&visit, gpu, &model, 1);
    let sizes = |multiprocessors, cache| {
        let (network, gpu) = (&runner.network, Gpu::described(multiprocessors, cache));
        super::Groups::new(&network.plan, &network.passes, &gpu, |value| value.shape.len() * 2).sizes(32)
    };
    assert_eq!(sizes(58, 48), [8, 32, 16, 4], "an L4");
    assert_eq!(sizes(132, 50), [32, 16, 8], "an H100, whose tuner may try them");
    assert_eq!(sizes(40, 4), [32], "a T4");
}

#[test]
#[ignore = "needs a CUDA driver"]
fn bands_of_columns_change_no_bit() {
    let ((gpu, visit), model) = (Visit::open(0).unwrap(), narrow_stages((32, 16)));
    let [mut whole, mut banded] =
        [4 << 20, 24 << 10].map(|cache| runner(&visit, Gpu { multiprocessors: 1, cache, ..gpu.clone() }, &model, 2));
    let most_bands = |runner: &Runner| {
        let launches = runner.network.launches(2).unwrap();
        let convolutions = launches.iter().flat_map(Launch::sequence).filter(|it| it.kernel.starts_with("conv"));
        convolutions.map(|launch| launch.grid[1]).max().unwrap()
    };
    assert!(most_bands(&whole) == 1 && most_bands(&banded) > 1);
    assert_eq!(embed(&mut whole, 2), embed(&mut banded, 2));
}
