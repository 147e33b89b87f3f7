//! Every operator of every back end against a plain reference.

mod cases;
mod cuda;
mod reference;
mod resize;

use std::io::Write;

use self::cases::{BATCH, Case, DOMAIN_ROWS};
use super::cpu::{CpuOperator, Isa, with_whole_team};
use crate::model::graph::Activation;
use crate::plan::{Operator, Step};

/// fp32 sums, and a result rounded to fp16.
const FP32_TOLERANCE: f64 = 4e-5;
const FP16_TOLERANCE: f64 = 6e-4;

/// Whether every back end must give just the reference's value, but for storing it in fp16.
fn is_exact(step: &Step) -> bool {
    let is_linear = step.conv().is_some_and(|conv| Activation::as_floor(conv.activation.as_ref()).is_some());
    let only_rounds = matches!(step.operator, Operator::Round | Operator::MaxPool(_)) && step.output.levels.is_some();
    step.is_integer() && is_linear || only_rounds
}

/// How one image's result differs from the reference, if it does.
fn mismatch(case: &Case, image: usize, found: &[f32], tolerance: f64) -> Option<String> {
    let (step, inputs) = (&case.step, case.image(image));
    if inputs[0][0].is_nan() {
        return (!found.iter().any(|x| x.is_nan())).then(|| format!("{}: image {image} hides an overflow", step.node));
    }
    let expected = reference::run(step, &inputs, DOMAIN_ROWS[image]);
    assert_eq!(found.len(), expected.len());
    if is_exact(step) {
        let is_fp16 = step.output.levels.is_none() && tolerance >= FP16_TOLERANCE;
        let stored = |x: f64| if is_fp16 { half::f16::from_f32(x as f32).to_f32() } else { x as f32 };
        let i = (0..found.len()).find(|&i| found[i] != stored(expected[i]))?;
        return Some(format!("{}: image {image}, value {i} is {}, not exactly {}", step.node, found[i], expected[i]));
    }
    // A value near the border between two levels may fall either way, but few are.
    let level = step.output.levels.map_or(0.0, |levels| 1.001 * f64::from(levels.step));
    let off = expected.iter().zip(found).filter(|&(&expected, &found)| expected as f32 != found).count();
    if level > 0.0 && off > found.len() / 20 {
        return Some(format!("{}: image {image} has {off} of {} levels wrong", step.node, found.len()));
    }
    // Sums cancel, so an error is judged beside the typical value too. A table's rows each have their own scale.
    let row_len = if step.output.is_feature_map { expected.len() } else { step.output.shape.channels };
    expected.chunks(row_len).zip(found.chunks(row_len)).enumerate().find_map(|(row, (expected, found))| {
        let typical = (expected.iter().map(|x| x * x).sum::<f64>() / row_len as f64).sqrt();
        let is_close =
            |i: usize| (f64::from(found[i]) - expected[i]).abs() <= tolerance * (expected[i].abs() + typical) + level;
        let i = (0..row_len).find(|&i| !is_close(i))?;
        Some(format!("{}: image {image}, row {row}, value {i} is {}, not {}", step.node, found[i], expected[i]))
    })
}

fn cpu_result(operator: &CpuOperator, case: &Case, image: usize) -> Vec<f32> {
    operator.values(&case.step, &case.image(image), DOMAIN_ROWS[image])
}

fn cpu_failures(cases: &[Case], isa: Isa) -> Vec<String> {
    let of_case = |case: &Case| {
        let operator = CpuOperator::new(&case.step, isa);
        (0..BATCH).find_map(|image| mismatch(case, image, &cpu_result(&operator, case, image), FP32_TOLERANCE))
    };
    cases.iter().filter_map(of_case).collect()
}

fn assert_none(failures: &[String]) {
    assert!(failures.is_empty(), "{} cases fail:\n{}", failures.len(), failures.join("\n"));
}

/// What `check` finds on each instruction set that the processor has.
fn on_every_set(check: impl Fn(Isa) -> Vec<String>) -> Vec<String> {
    Isa::present()
        .flat_map(|isa| check(isa).into_iter().map(move |failure| format!("{}: {failure}", isa.integer_name())))
        .collect()
}

#[test]
fn cpu_operators_match_the_reference() {
    assert_eq!(Isa::present().any(|isa| isa.name() == "NEON"), cfg!(target_arch = "aarch64"));
    for name in Isa::absent() {
        // The harness hides what `eprintln` prints in a test that passes.
        writeln!(std::io::stderr(), "NOT RUN: the {name} operators, since this processor lacks that set").unwrap();
    }
    let cases = cases::all();
    assert_none(&on_every_set(|isa| cpu_failures(&cases, isa)));
}

#[test]
fn rounded_weights_give_nearly_what_float_weights_give() {
    for Case { step, inputs } in cases::integer_convs() {
        let case = Case { step: Step { output: crate::plan::Value { levels: None, ..step.output }, ..step }, inputs };
        let float = Step { operator: Operator::Conv(case.step.conv().unwrap().clone()), ..case.step.clone() };
        let [rounded, exact] = [&case.step, &float].map(|step| reference::run(step, &case.image(0), 0));
        let error: f64 = rounded.iter().zip(&exact).map(|(a, b)| (a - b).powi(2)).sum();
        assert!(error.sqrt() <= 0.012 * exact.iter().map(|x| x * x).sum::<f64>().sqrt(), "{}", float.node);
    }
}

#[test]
fn cpu_operators_give_the_same_bits_on_many_threads() {
    // One thread is a team too, since only a team's members flush subnormals.
    let [one, many] = [1, 7].map(|threads| rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap());
    let cases = cases::all();
    let differs = |case: &Case, isa| {
        let operator = CpuOperator::new(&case.step, isa);
        let bits_on = |pool| {
            let mut values = Vec::new();
            with_whole_team(pool, || values.extend((0..BATCH).flat_map(|image| cpu_result(&operator, case, image))));
            values.into_iter().map(f32::to_bits).collect::<Vec<_>>()
        };
        bits_on(&one) != bits_on(&many)
    };
    assert_none(&on_every_set(|isa| {
        cases.iter().filter(|case| differs(case, isa)).map(|case| case.step.node.clone()).collect()
    }));
}

/// A product with one of the zeros between groups would carry the NaN across.
#[test]
fn cpu_convolutions_do_not_read_distant_groups() {
    let has_many_groups =
        |case: &Case| matches!(&case.step.operator, Operator::Conv(conv) if conv.filters[0].groups >= 8);
    let mut case = cases::all().into_iter().find(has_many_groups).unwrap();
    case.inputs[0][0] = f32::NAN;
    for isa in Isa::present() {
        let output = cpu_result(&CpuOperator::new(&case.step, isa), &case, 0);
        assert!(output[0].is_nan() && output[case.step.output.shape.channels - 1].is_finite(), "{}", isa.name());
    }
}

#[test]
fn cpu_operators_pass_an_overflow_on() {
    assert_none(&on_every_set(|isa| cpu_failures(&cases::with_overflow(), isa)));
}
