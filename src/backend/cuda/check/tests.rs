//! Kernels are made to do nothing, so that these run on a sound GPU too.

use std::collections::BTreeSet;
use std::path::Path;
use std::process::Command;

use cudarc::driver::{CudaContext, LaunchConfig};

use super::{Rung, check_kernels, networks};
use crate::backend::cuda::context::{BROKEN, CodePath};
use crate::backend::cuda::kernels::interface::KERNELS;
use crate::backend::cuda::{CudaBackend, KernelChoice, Setup, gpus};
use crate::backend::measure::Measure;
use crate::backend::{Backend, Job};
use crate::engine::Device;
use crate::error::Result;
use crate::internal::synthetic;
use crate::model::Model;
use crate::model::builder::{Builder, Epilogue, RELU, square};
use crate::model::random::{distance, embeddings};
use crate::model::schema::{Op, PoolKind};
use crate::pixels::{Crop, Image, PixelFormat};
use crate::plan::Plan;

/// Says which kernels are broken.
type Broken = fn(&str) -> bool;

fn setup(model: &Model, max_batch: usize, cache: Option<&Path>) -> Setup {
    let (model, plan, cache) = (model.clone(), Plan::new(model.nodes()), cache.map(Path::to_owned));
    Setup { model, plan, max_batch, batch_may_shrink: false, kernels: KernelChoice::Checked, threads: 1, cache }
}

fn start(setup: &Setup, broken: Broken) -> Result<CudaBackend> {
    BROKEN.set(broken);
    CudaBackend::new(0, setup.clone())
}

fn ladder() -> Vec<Rung> {
    Rung::ladder(&gpus().unwrap()[0]).unwrap()
}

/// How far its embedding of a picture that is not the probe is from the CPU's.
fn error_of(backend: &mut CudaBackend, Setup { model, plan, .. }: &Setup) -> f32 {
    let (pixels, mut row) = (synthetic::picture(0, 21, 37), vec![0.0; plan.result_len()]);
    let crop = Crop::whole(Image::new(&pixels, 21, 37, PixelFormat::Rgb).unwrap());
    let domain_row = model.domain_row(Some(synthetic::DOMAINS[0])).unwrap();
    backend.submit(0, &[Job { crop, domain_row }]).and_then(|()| backend.collect(0, &mut row)).unwrap();
    distance(&[row], &embeddings(model, plan, Device::Cpu, 1, 1))
}

/// Layers of nearly constant maps, each followed by a norm that blows their rounding up. `gain` scales the first.
fn ill_behaved(layers: usize, gain: f32) -> Model {
    let (mut net, image) = Builder::new((12, 8), 0);
    let stem = net.conv(&image, 16, square(3, 1, 1), 1, RELU);
    let scale = Op::affine(net.constant_pair(&[16], gain, 0.0));
    let mut x = net.node(scale, &stem, stem.shape);
    for _ in 0..layers {
        let lift = Op::affine(net.constant_pair(&[16], 1.0, 300.0));
        let lifted = net.node(lift, &x, x.shape);
        let norm = Op::instance_norm(net.affine(16, 1.0), 1e-5, false);
        let normalised = net.node_with(norm, &lifted, x.shape, RELU);
        x = net.conv(&normalised, 16, square(3, 1, 1), 1, Epilogue::default());
    }
    let pooled = net.pool(&x, PoolKind::Max);
    net.finish(&pooled)
}

#[test]
#[ignore = "needs a CUDA driver"]
fn the_engine_steps_down_just_as_far_as_it_must_and_names_the_step() {
    let (setup, rungs) = (setup(&networks::narrow_stages((32, 16)), 1, None), ladder());
    let is_hopper = rungs[0].code_path == CodePath::Hopper;
    let cases: [(Broken, usize, &str); 3] = [
        (|_| false, 0, ""),
        (|kernel| kernel.contains("hopper"), usize::from(is_hopper), "step \"conv2\" (kernel conv_hopper_"),
        (|kernel| kernel == "stem_pool", rungs.len() - 1, "step \"conv0\" (kernel stem_pool)"),
    ];
    for (broken, rung, words) in cases {
        let mut backend = start(&setup, broken).unwrap();
        assert_eq!((backend.rung(), backend.step_down_reason.is_some()), (rungs[rung], rung > 0));
        assert!(backend.step_down_reason.iter().all(|reason| reason.contains(words)), "{:?}", backend.step_down_reason);
        assert!(error_of(&mut backend, &setup) < 1e-2);
    }
}

#[test]
#[ignore = "needs a CUDA driver"]
fn with_no_sound_path_there_is_an_error_and_nothing_is_remembered() {
    let cache = tempfile::tempdir().unwrap();
    let setup = setup(&synthetic::narrow_model().unwrap(), 1, Some(cache.path()));
    let cases: [(Broken, &str); 2] =
        [(|kernel| kernel == "split", "(kernel split)"), (|kernel| kernel == "resize", "the resized picture")];
    for (broken, words) in cases {
        let error = start(&setup, broken).err().unwrap().to_string();
        assert_eq!(error.matches(words).count(), ladder().len(), "{error}");
        assert_eq!(cache.path().read_dir().unwrap().count(), 0);
    }
    let unchecked = Setup { kernels: KernelChoice::Fastest, ..setup };
    assert!(error_of(&mut start(&unchecked, |kernel| kernel == "split").unwrap(), &unchecked) > 1.0);
}

#[test]
#[ignore = "needs a CUDA driver"]
fn a_variant_that_only_a_larger_batch_takes_is_checked() {
    thread_local!(static AT_BATCH_1: std::cell::RefCell<BTreeSet<&'static str>> = const { std::cell::RefCell::new(BTreeSet::new()) });
    let model = ill_behaved(0, 1.0);
    let alone = start(&setup(&model, 1, None), |_| false).unwrap();
    let network = &alone.runner.peek().network;
    AT_BATCH_1.set(network.launches(1).unwrap().iter().map(|launch| launch.kernel).collect());
    let others = |kernel: &str| kernel.starts_with("conv") && !AT_BATCH_1.with_borrow(|known| known.contains(kernel));

    assert!(start(&setup(&model, 1, None), others).is_ok());
    let error = start(&setup(&model, 256, None), others).err().unwrap().to_string();
    assert!(error.contains("step \"conv0\"") && !error.contains("at batch 1:"), "{error}");
}

#[test]
#[ignore = "needs a CUDA driver"]
fn a_model_that_amplifies_rounding_or_overflows_passes_unless_a_kernel_is_wrong() {
    for model in [ill_behaved(4, 1.0), ill_behaved(1, 6e4)] {
        let setup = setup(&model, 2, None);
        let mut backend = start(&setup, |_| false).unwrap();
        assert!(backend.step_down_reason.is_none() && error_of(&mut backend, &setup) > 0.05);
        assert!(start(&setup, |kernel| kernel == "largest_pool").is_err());
    }
}

#[test]
#[ignore = "needs a CUDA driver"]
fn a_verdict_is_remembered_for_just_what_was_checked() {
    let (cache, model) = (tempfile::tempdir().unwrap(), ill_behaved(0, 1.0));
    let checked = setup(&model, 2, Some(cache.path()));
    // With every kernel broken, only an engine that skips the check can start.
    let is_remembered = |setup: &Setup| start(setup, |_| true).is_ok();
    assert!(!is_remembered(&checked));
    let mut backend = start(&checked, |_| false).unwrap();
    assert!(is_remembered(&checked));
    assert!(!is_remembered(&setup(&model, 3, Some(cache.path()))));
    assert!(!is_remembered(&setup(&ill_behaved(0, 2.0), 2, Some(cache.path()))));

    let file = cache.path().read_dir().unwrap().next().unwrap().unwrap().path();
    for damage in ["", "{\"failures\": [], \"passed_b", "[1]", r#"{"failures": ["a", "b", "c"], "passed_batch": 2}"#] {
        std::fs::write(&file, damage).unwrap();
        assert!(!is_remembered(&checked));
        assert!(start(&checked, |_| false).unwrap().step_down_reason.is_none() && is_remembered(&checked));
    }
    BROKEN.set(|_| false);
    backend.tune().unwrap();
    assert!(!is_remembered(&checked));

    let unwritable = setup(&model, 2, Some(&cache.path().read_dir().unwrap().next().unwrap().unwrap().path()));
    assert!(start(&unwritable, |_| false).is_ok() && !is_remembered(&unwritable));
}

#[test]
#[ignore = "needs a CUDA driver"]
fn a_step_down_is_remembered_with_its_warning() {
    let cache = tempfile::tempdir().unwrap();
    let setup = setup(&synthetic::narrow_model().unwrap(), 1, Some(cache.path()));
    let first = start(&setup, |kernel| kernel == "cin_gem").unwrap();
    let second = start(&setup, |_| true).unwrap();
    assert!(!second.rung().fuses && second.step_down_reason == first.step_down_reason);
    std::fs::remove_file(second.step_down_reason.unwrap().split("delete ").last().unwrap()).unwrap();
    assert_eq!(start(&setup, |_| false).unwrap().rung(), ladder()[0]);
}

#[test]
#[ignore = "needs a CUDA driver"]
fn tuning_does_not_keep_a_variant_that_is_fast_because_it_does_nothing() {
    let cache = tempfile::tempdir().unwrap();
    let setup = setup(&networks::narrow_stages((16, 16)), 1, Some(cache.path()));
    let mut backend = start(&setup, |kernel| kernel.ends_with("_128x128") || kernel.ends_with("128x256_2x1")).unwrap();
    assert!(backend.step_down_reason.is_none());
    assert!(backend.tune().unwrap_err().to_string().contains("tuning was undone"));
    assert!(error_of(&mut backend, &setup) < 1e-2 && cache.path().read_dir().unwrap().count() == 1);
}

#[test]
#[ignore = "needs a CUDA driver"]
fn the_survey_names_exactly_the_kernels_that_are_broken() {
    // Between the two, every kernel fails once and passes once, each time among neighbours that do the opposite.
    let is_even = |kernel: &str| KERNELS.iter().step_by(2).any(|even| *even == kernel);
    let is_odd = |kernel: &str| KERNELS.iter().skip(1).step_by(2).any(|odd| *odd == kernel);
    for broken in [is_even as Broken, is_odd] {
        BROKEN.set(broken);
        let reports = check_kernels(0).unwrap();
        assert_eq!(reports.len(), ladder().len() - 1);
        for report in reports {
            let is_fused_product = |kernel: &str| kernel.starts_with("bottleneck") || kernel.starts_with("cin_conv");
            let is_built = |kernel: &&str| match report.code_path {
                "hopper" => kernel.contains("hopper") || !is_fused_product(kernel),
                _ => !kernel.contains("hopper"),
            };
            let (failed, passed): (BTreeSet<_>, _) =
                KERNELS.iter().copied().filter(is_built).partition(|it| broken(it));
            assert_eq!((report.failed.keys().copied().collect(), &report.passed), (failed, &passed), "{report:?}");
        }
    }
}

/// A fault ends CUDA for its process, so the test runs itself again in another one to have it.
#[test]
#[ignore = "needs a CUDA driver"]
fn after_a_kernel_faults_the_next_process_steps_down() {
    const CACHE: &str = "REID_TEST_CACHE_OF_FAULT";
    let model = synthetic::narrow_model().unwrap();
    if let Some(cache) = std::env::var_os(CACHE) {
        let fault = |_: &str| {
            let trap = ".version 7.0\n.target sm_75\n.address_size 64\n.visible .entry fail()\n{\ntrap;\n}\n";
            let cuda = CudaContext::new(0).unwrap();
            let (kernel, stream) =
                (cuda.load_module(trap.into()).unwrap().load_function("fail").unwrap(), cuda.default_stream());
            // SAFETY: the kernel has no arguments, and touches no memory.
            let launched = unsafe { stream.launch_builder(&kernel).launch(LaunchConfig::for_num_elems(1)) };
            launched.and_then(|_| stream.synchronize()).is_ok()
        };
        let error = start(&setup(&model, 1, Some(cache.as_ref())), fault).err().unwrap().to_string();
        return assert!(error.contains("the next start will try the mma.sync kernels"), "{error}");
    }
    let (cache, name) = (tempfile::tempdir().unwrap(), std::thread::current().name().unwrap().to_owned());
    let mut again = Command::new(std::env::current_exe().unwrap());
    let output = again.args(["--ignored", "--exact", &name]).env(CACHE, cache.path()).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    let backend = start(&setup(&model, 1, Some(cache.path())), |_| false).unwrap();
    assert!(backend.rung() == ladder()[1] && backend.step_down_reason.unwrap().contains("CUDA failed"));
}
