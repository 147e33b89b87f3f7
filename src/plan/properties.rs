//! What must hold for the plan of any graph.

use std::ops::Range;

use proptest::prelude::*;

use super::{Arena, Operator, Plan, Router, Value};
use crate::container::Tensor;
use crate::engine::Device;
use crate::model::builder::{Builder, Epilogue, RELU};
use crate::model::graph::{Activation, Adapter, Window};
use crate::model::random::{distance, embeddings, recipes, seeded};
use crate::model::schema::{Op, PoolKind};

/// Gives the first product from `step` on adapters, so that routing repeats the steps after it. The plan is not run.
fn routed_from(mut plan: Plan, step: usize) -> Plan {
    let weight = Tensor::from_values(&[1, 1], &[0.0]);
    let adapter = Adapter { down: weight.clone(), up: weight, scale: 1.0 };
    for later in plan.steps.iter_mut().skip(step) {
        if let Operator::Conv(conv) = &mut later.operator {
            conv.adapters = Some([adapter.clone(), adapter]);
            break;
        }
    }
    plan.routed(Router { prototypes: [].into(), trained: 0, threshold: 1.0 })
}

/// The values that exist once a group has started, and that it or anything after it needs.
fn live_during(plan: &Plan, group: Range<usize>) -> Vec<Value> {
    let is_read = |value: &Value| plan.steps[group.start..].iter().any(|step| step.inputs.contains(value));
    let earlier = plan.steps[..group.start].iter().map(|step| step.output);
    let kept = earlier.filter(|value| is_read(value) || plan.outputs.contains(value));
    kept.chain(plan.steps[group.clone()].iter().map(|step| step.output)).chain([plan.image]).collect()
}

#[test]
fn a_gate_takes_the_activation_of_an_identity_that_alone_reads_it() {
    let is_taken = |weight: f32, has_another_reader: bool| {
        let (mut net, image) = Builder::new((3, 3), 0);
        let x = net.conv(&image, 8, Window::POINT, 1, RELU);
        let gated = net.gate(&x, 2, Some(&x));
        let scale = Op::affine(net.constant_pair(&[8], weight, 0.0));
        let x = net.node_with(scale, &gated, x.shape, RELU);
        let x = net.conv(&x, 8, Window::POINT, 1, Epilogue { residual: has_another_reader.then_some(&gated), ..RELU });
        let pooled = net.pool(&x, PoolKind::Mean);
        let steps = Plan::new(net.finish(&pooled).nodes()).steps;
        let is_taken = matches!(steps[2].operator, Operator::Rescale(Some(Activation::Relu)));
        assert_eq!(matches!(steps[3].operator, Operator::Conv(_)), is_taken);
        is_taken
    };
    assert_eq!([is_taken(1.0, false), is_taken(2.0, false), is_taken(1.0, true)], [true, false, false]);
}

proptest! {
    #![proptest_config(seeded(256))]

    #[test]
    fn no_two_live_values_overlap(
        recipe in recipes(&[8]),
        first_adapted in prop::option::of(0..20usize),
        group_lengths in prop::collection::vec(1..5usize, 1..6),
        alignment in 1..300usize,
    ) {
        let plan = first_adapted.into_iter().fold(Plan::new(recipe.model().nodes()), routed_from);
        let groups = group_lengths.iter().cycle().scan(0, |end, length| {
            let start = std::mem::replace(end, plan.steps.len().min(*end + length));
            (start < *end).then_some(start..*end)
        });
        let size_of = |value: Value| value.shape.len().next_multiple_of(alignment);
        let arena = Arena::grouped(&plan, groups.clone(), &[], size_of);
        for group in groups {
            let mut live = live_during(&plan, group);
            live.sort_by_key(|&value| arena.offset(value));
            let starts = live.iter().skip(1).map(|&value| arena.offset(value)).chain([arena.size()]);
            for (&value, next_start) in live.iter().zip(starts) {
                prop_assert!(arena.offset(value) + size_of(value) <= next_start, "{:?} among {:?}", value, live);
                prop_assert_eq!(arena.offset(value) % alignment, 0);
            }
        }
    }

    #[test]
    fn fused_equals_unfused_on_the_cpu(recipe in recipes(&[8, 8, 64])) {
        let (fused, unfused) = (recipe.model(), recipe.unfused_model());
        let mut plain = Plan::new(unfused.nodes());
        prop_assert!(plain.steps.iter().all(|step| match &step.operator {
            Operator::Conv(conv) => conv.filters.len() == 1 && !conv.has_residual,
            other => !matches!(other, Operator::Cin),
        }), "the planner fused the unfused model");
        // Results are always written, and share no memory.
        plain.outputs = plain.steps.iter().rev().map(|step| step.output).collect();
        let found = embeddings(&fused, &Plan::new(fused.nodes()), Device::Cpu, 3, 2);
        let apart = distance(&found, &embeddings(&unfused, &plain, Device::Cpu, 3, 2));
        prop_assert!(apart <= 2e-4, "they are {} apart", apart);
    }
}
