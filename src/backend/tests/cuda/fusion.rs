//! The fused kernels, against their steps run one by one in the reference. Each starts from what the device holds, so
//! errors do not pile up along the network.

use std::collections::{BTreeSet, HashMap};

use half::f16;

use super::{bits, poison, read, reserve, run, upload};
use crate::backend::cuda::context::{CodePath, Context};
use crate::backend::cuda::network::Pass;
use crate::backend::tests::cases::{BATCH, Case, DOMAIN_ROWS};
use crate::backend::tests::{FP16_TOLERANCE, assert_none, mismatch, reference};
use crate::internal::synthetic;
use crate::model::builder::{Builder, Epilogue, Map, RELU, square};
use crate::model::graph::{Shape, Window};
use crate::model::schema::PoolKind;
use crate::plan::{Operator, Plan, Value};

/// ResNet-50's widths, with few blocks and pixels.
fn plan(blocks: [usize; 4], size: (usize, usize)) -> Plan {
    Plan::new(synthetic::resnet("test", 64, blocks, size).nodes())
}

/// The plan through its second CFD module and a few steps more, where the fusions of the narrow stages end.
fn narrow_stages(plan: &Plan, steps_after: usize) -> Plan {
    let mut modules = (0..plan.steps.len()).filter(|&step| matches!(plan.steps[step].operator, Operator::Cin));
    plan.through(modules.nth(1).unwrap() + steps_after)
}

/// A module's output is stored only where a projection of stride 2 reads it.
fn is_skipped(index: usize, shape: Shape) -> bool {
    let pixel = index / shape.channels % shape.pixels();
    ((pixel / shape.width) | (pixel % shape.width)) % 2 == 1
}

fn failures_of(plan: &Plan, pass: &Pass, held: &dyn Fn(Value) -> Vec<f32>) -> Vec<String> {
    let (mut on_chip, mut failures) = (HashMap::<_, Vec<f32>>::new(), Vec::new());
    for step in &plan.steps[pass.steps.clone()] {
        let input = |value: &Value| on_chip.get(&value.index).cloned().unwrap_or_else(|| held(*value));
        let case = Case { step: step.clone(), inputs: step.inputs.iter().map(input).collect() };
        let expected = (0..BATCH).flat_map(|image| reference::run(step, &case.image(image), DOMAIN_ROWS[image]));
        // Tables, and the partial sums of gated streams, stay in fp32.
        let is_fp16 = step.output.is_feature_map && !matches!(step.operator, Operator::Rescale { .. });
        let mut values: Vec<_> = expected.map(|x| if is_fp16 { f16::from_f64(x).to_f32() } else { x as f32 }).collect();
        if plan.is_needed_after(step.output, pass.steps.end) {
            for (index, (value, found)) in values.iter_mut().zip(held(step.output)).enumerate() {
                let may_skip = pass.stored_at_even_pixels == Some(step.output) && !plan.outputs.contains(&step.output);
                if !(may_skip && found == f32::INFINITY && is_skipped(index, step.output.shape)) {
                    *value = found;
                }
            }
            let mut images = values.chunks(step.output.shape.len()).take(BATCH - 1).enumerate();
            failures.extend(images.find_map(|(image, found)| mismatch(&case, image, found, 2.0 * FP16_TOLERANCE)));
        }
        on_chip.insert(step.output.index, values);
    }
    failures
}

/// Returns the names of the fused kernels. The last image overflows, and the others must not.
fn check(plan: &Plan) -> BTreeSet<&'static str> {
    let mut context = Context::open(0).unwrap();
    let (passes, mut random) = (Pass::all(&mut context, plan, true).unwrap(), fastrand::Rng::with_seed(3));
    let mut image: Vec<_> = (0..BATCH * plan.image.shape.len()).map(|_| f32::from(random.i8(..)) / 64.0).collect();
    image[(BATCH - 1) * plan.image.shape.len()..].fill(f32::NAN);
    let domain_rows = context.upload(&DOMAIN_ROWS.map(|row| row as i32)).unwrap();
    let mut addresses = vec![upload(&mut context, &plan.steps[0], plan.image, &image)];
    addresses.extend(plan.steps.iter().map(|step| reserve(&mut context, step.output)));
    let held =
        |value: Value| if value == plan.image { image.clone() } else { read(&context, value, addresses[value.index]) };

    let (mut failures, mut kernels) = (Vec::new(), BTreeSet::new());
    for pass in &passes {
        let launches = pass.launches(plan, BATCH, domain_rows, |value| addresses[value.index]).unwrap();
        if pass.steps.len() == 1 {
            run(&context, &launches[0]);
            continue;
        }
        let outputs = || plan.steps[pass.steps.clone()].iter().map(|step| step.output);
        let mut results = BTreeSet::new();
        for launch in &launches {
            outputs().for_each(|value| poison(&context, value, addresses[value.index]));
            run(&context, launch);
            results.insert(outputs().map(|value| bits(&held(value))).collect::<Vec<_>>());
            kernels.insert(launch.kernel);
        }
        assert_eq!(results.len(), 1, "the variants of {} differ", launches[0].kernel);
        failures
            .extend(failures_of(plan, pass, &held).iter().map(|failure| format!("{}: {failure}", launches[0].kernel)));

        let is_chain = pass.name.starts_with("conv+conv") || pass.name == "cin+conv";
        assert_eq!(!pass.apart.is_empty(), is_chain && context.code_path != CodePath::Hopper);
        let fused: Vec<_> = outputs().map(held).collect();
        for (step, (output, fused)) in pass.apart.iter().zip(outputs().zip(fused)) {
            poison(&context, output, addresses[output.index]);
            run(&context, &step.launches(plan, BATCH, domain_rows, |value| addresses[value.index]).unwrap()[0]);
            let mut pairs = fused.into_iter().zip(held(output)).filter(|&(fused, _)| fused != f32::INFINITY);
            assert!(pairs.all(|(a, b)| a == b || a.is_nan() && b.is_nan()), "{} differs apart", launches[0].kernel);
        }
    }
    assert_none(&failures);
    let result = held(plan.outputs[0]);
    let (sound, overflowed) = result.split_at((BATCH - 1) * plan.outputs[0].shape.len());
    assert!(sound.iter().all(|value| value.is_finite()) && overflowed.iter().any(|value| value.is_nan()));
    kernels
}

#[test]
#[ignore = "needs a CUDA driver"]
fn every_variant_of_every_fusion_matches_its_steps() {
    // Hopper's `cin_conv` needs 64 pixels in the second stage.
    let size = if Context::open(0).unwrap().code_path == CodePath::Hopper { (128, 32) } else { (64, 16) };
    let kernels = check(&narrow_stages(&plan([3, 3, 1, 1], size), 3));
    let count = |prefix| kernels.iter().filter(|kernel| kernel.starts_with(prefix)).count();
    assert_eq!([count("stem_pool"), count("bottleneck"), count("cin_conv")], [1, 8, 4], "{kernels:?}");
}

#[test]
#[ignore = "needs a CUDA driver"]
fn fusions_take_maps_that_end_inside_a_tile() {
    let kernels = check(&narrow_stages(&plan([2, 1, 1, 1], (35, 41)), 0));
    assert!(
        kernels.contains("stem_pool") && kernels.iter().any(|kernel| kernel.ends_with("128_256_64")),
        "{kernels:?}"
    );
}

#[test]
#[ignore = "needs a CUDA driver"]
fn the_last_module_is_pooled_as_it_is_computed() {
    assert!(check(&Plan::new(synthetic::narrow_model().unwrap().nodes())).contains("cin_gem"));
}

#[test]
#[ignore = "needs a CUDA driver"]
fn a_value_that_is_a_result_is_written_whole() {
    // The first module has enough pixels to be fused on every GPU, and is read only by a projection of stride 2.
    let mut plan = narrow_stages(&plan([1, 1, 1, 1], (32, 32)), 0);
    let passes = Pass::all(&mut Context::open(0).unwrap(), &plan, true).unwrap();
    assert!(passes.iter().any(|pass| pass.stored_at_even_pixels.is_some()));

    plan.outputs = plan.steps.iter().map(|step| step.output).collect();
    let kernels = check(&plan);
    assert!(kernels.len() == 2 && kernels.iter().all(|kernel| kernel.starts_with("cin_conv")), "{kernels:?}");
}

/// An OSNet block: so many streams of a pointwise and a depthwise convolution, gated and summed.
fn gated_streams(streams: usize, [inputs, channels]: [usize; 2], size: (usize, usize)) -> Plan {
    let (mut net, image) = Builder::new(size, 0);
    let stem = net.conv(&image, inputs, square(3, 1, 1), 1, RELU);
    let stream = |index: usize| {
        let mut epilogues = [Epilogue::default(), RELU];
        epilogues.rotate_left(index % 2);
        let pointwise = net.conv(&stem, channels, Window::POINT, 1, epilogues[0]);
        net.conv(&pointwise, channels, square(3, 1, 1), channels, epilogues[1])
    };
    let streams: Vec<_> = (0..streams).map(stream).collect();
    let add_gated = |sum: Option<Map>, stream: &Map| Some(net.gate(stream, 2, sum.as_ref()));
    let sum = streams.iter().fold(None, add_gated).unwrap();
    let pooled = net.pool(&sum, PoolKind::Mean);
    Plan::new(net.finish(&pooled).nodes())
}

#[test]
#[ignore = "needs a CUDA driver"]
fn every_fusion_of_light_layers_matches_its_steps() {
    let cases = [(4, [16, 16], (37, 31)), (6, [72, 56], (9, 5)), (2, [8, 40], (7, 64)), (3, [24, 8], (1, 1))];
    for (streams, channels, size) in cases {
        assert_eq!(check(&gated_streams(streams, channels, size)), BTreeSet::from(["gate", "pointwise_depthwise"]));
    }
}

/// The steps apart are exact by the table of cases, so the same bits make these exact too.
#[test]
#[ignore = "needs a CUDA driver"]
fn integer_fusions_give_the_bits_of_their_steps_apart() {
    let (mut context, mut random) = (Context::open(0).unwrap(), fastrand::Rng::with_seed(3));
    let (domain_rows, mut kernels) = (context.upload(&DOMAIN_ROWS.map(|row| row as i32)).unwrap(), BTreeSet::new());
    // The second has maps that end inside a tile.
    for (blocks, size) in [([2, 2, 1, 1], (64, 16)), ([3, 1, 1, 1], (35, 27))] {
        let float = narrow_stages(&plan(blocks, size), 3);
        let plan = float.in_8_bits(&float.guessed_ranges());
        let image: Vec<_> = (0..BATCH * plan.image.shape.len()).map(|_| f32::from(random.i8(..)) / 64.0).collect();
        let mut addresses = vec![upload(&mut context, &plan.steps[0], plan.image, &image)];
        addresses.extend(plan.steps.iter().map(|step| reserve(&mut context, step.output)));
        for pass in Pass::all(&mut context, &plan, true).unwrap() {
            let run_first = |pass: &Pass| {
                plan.steps[pass.steps.clone()]
                    .iter()
                    .for_each(|it| poison(&context, it.output, addresses[it.output.index]));
                let launches = pass.launches(&plan, BATCH, domain_rows, |value| addresses[value.index]).unwrap();
                run(&context, &launches[0]);
                launches[0].kernel
            };
            let results = || {
                let outputs = plan.boundary(pass.steps.clone()).filter(|value| value.index > pass.steps.start);
                let stored = |value: Value| {
                    let is_stored = |i| pass.stored_at_even_pixels != Some(value) || !is_skipped(i, value.shape);
                    let all = bits(&read(&context, value, addresses[value.index])).into_iter().enumerate();
                    all.filter_map(|(i, bits)| is_stored(i).then_some(bits)).collect::<Vec<_>>()
                };
                outputs.map(stored).collect::<Vec<_>>()
            };
            let (kernel, fused) = (run_first(&pass), results());
            if kernel.starts_with("integer") && pass.steps.len() > 1 {
                assert_eq!(pass.apart.iter().map(run_first).count(), pass.steps.len());
                assert!(fused == results(), "{kernel} differs apart");
                assert!(fused.iter().all(|map| BTreeSet::from_iter(map).len() > 50), "{kernel} shows too little");
                kernels.insert(kernel);
            }
        }
    }
    assert_eq!(kernels.len(), 6, "{kernels:?}");
}
