//! SANER on the CPU: choosing an image's route, and the low-rank term of its adapter.

use super::conv::PackedConv;
use super::isa::Isa;
use super::math::{at_least, dot};
use super::team;
use crate::container::Tensor;
use crate::model::graph::{Adapter, Filter, MAX_RANK, Shape, Window};
use crate::plan::{Router, route};

const TASK_PROTOTYPES: usize = 256;

pub(super) fn route(isa: Isa, router: &Router, feature: &[f32], output: &mut [f32]) {
    let best_of = |prototypes: &[f32]| {
        let tasks = prototypes.chunks(TASK_PROTOTYPES * feature.len());
        let mut bests = vec![0.0; tasks.len()];
        team::for_each(tasks.zip(&mut bests), |(rows, best)| {
            *best = isa.vectorise(
                #[inline(always)]
                || rows.chunks(feature.len()).map(|row| dot(feature, row)).fold(f32::NEG_INFINITY, f32::max),
            );
        });
        bests.into_iter().fold(f32::NEG_INFINITY, f32::max)
    };
    let (trained, untrained) = router.prototypes.split_at(router.trained * feature.len());
    let (trained, untrained) = (best_of(trained), best_of(untrained));
    // Someone whom the adapter never saw must be suppressed, even if they also resemble someone whom it did.
    let chosen = match () {
        () if feature.iter().any(|value| value.is_nan()) => {
            return output.copy_from_slice(&[route::OVERFLOW, f32::NAN]);
        }
        () if untrained > router.threshold => route::SUPPRESS,
        () if trained > router.threshold => route::FORGET,
        () => route::RETAIN,
    };
    output.copy_from_slice(&[chosen, at_least(trained.max(untrained), -1.0)]);
}

/// The down and up projections of the retain adapter, then of the forget adapter, with ranks padded to one panel.
pub(super) struct Lora {
    projections: [[PackedConv; 2]; 2],
    output: Shape,
}

impl Lora {
    pub fn new(isa: Isa, adapters: &[Adapter; 2], input: Shape, output: Shape) -> Self {
        let narrow = Shape { channels: MAX_RANK, ..input };
        let pack = |weights: &[f32], from: Shape, to: Shape| {
            let filter = Filter {
                weight: Tensor::from_values(&[to.channels, from.channels], weights),
                window: Window::POINT,
                groups: 1,
            };
            PackedConv::new(isa, &[filter], &[from], &vec![0.0; to.channels], None, to)
        };
        let projections = adapters.each_ref().map(|adapter| {
            let mut down: Vec<_> = adapter.down.values().iter().map(|weight| weight * adapter.scale).collect();
            down.resize(MAX_RANK * input.channels, 0.0);
            [pack(&down, input, narrow), pack(&adapter.padded_up(MAX_RANK), narrow, output)]
        });
        Self { projections, output }
    }

    /// The routed adapter's term, plus `residual`.
    pub fn term(&self, routes: &[f32], input: &[f32], residual: Option<&[f32]>) -> Vec<f32> {
        let [down, up] = &self.projections[usize::from(routes[0] == route::FORGET)];
        let (mut narrow, mut term) = (vec![0.0; self.output.pixels() * MAX_RANK], vec![0.0; self.output.len()]);
        down.run(&[input], None, &mut narrow);
        up.run(&[&narrow], residual, &mut term);
        term
    }
}
