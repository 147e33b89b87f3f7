//! Binds each kind of step to its CPU code.

use super::conv::PackedConv;
use super::isa::Isa;
use super::winograd::WinogradConv;
use super::{cfd, head, max_pool, spatial_mask};
use crate::plan::{Operator, Step};

type Run = dyn Fn(&[&[f32]], &mut [f32], usize) + Send + Sync;

/// A step that is ready to run on one image.
pub(crate) struct CpuOperator(Box<Run>);

impl CpuOperator {
    pub fn new(step: &Step, isa: Isa) -> Self {
        let (from, to) = (step.inputs[0].shape, step.output.shape);
        Self(match step.operator.clone() {
            Operator::Conv(conv) if WinogradConv::suits(&conv, from) => {
                let packed = WinogradConv::new(&conv, from, isa);
                Box::new(move |inputs, output, _| packed.run(isa, inputs, output))
            }
            Operator::Conv(conv) => {
                let packed = PackedConv::new(&conv, &step.inputs, to);
                Box::new(move |inputs, output, _| packed.run(isa, inputs, output))
            }
            Operator::MaxPool(window) => {
                Box::new(move |inputs, output, _| max_pool::run(isa, window, from, to, inputs[0], output))
            }
            Operator::Csbn(norm) => Box::new(move |inputs, output, row| cfd::csbn(isa, &norm, row, inputs[0], output)),
            Operator::Split { excitations, cin } => Box::new(move |inputs, output, _| {
                isa.vectorise(
                    #[inline(always)]
                    || cfd::split(&excitations, &cin, inputs[0], output),
                );
            }),
            Operator::Cin => Box::new(move |inputs, output, _| cfd::cin(isa, inputs[0], inputs[1], inputs[2], output)),
            Operator::Normalise => Box::new(move |inputs, output, _| {
                cfd::normalise(isa, inputs[0], inputs[1], inputs.get(2).copied(), output)
            }),
            Operator::PixelSummary => {
                Box::new(move |inputs, output, _| spatial_mask::pixel_summary(isa, from.channels, inputs[0], output))
            }
            Operator::SpatialMask { gate, is_complement } => {
                Box::new(move |inputs, output, _| spatial_mask::apply(isa, &gate, is_complement, from, inputs, output))
            }
            Operator::Gem { exponent } => {
                Box::new(move |inputs, output, _| head::gem(isa, exponent, inputs[0], output))
            }
            Operator::Embedding { neck } => {
                Box::new(move |inputs, output, _| head::embedding(&neck, inputs[0], output))
            }
        })
    }

    pub fn run(&self, inputs: &[&[f32]], output: &mut [f32], domain_row: usize) {
        (self.0)(inputs, output, domain_row);
    }
}
