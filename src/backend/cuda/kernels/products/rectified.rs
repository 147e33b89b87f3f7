//! The convolutions that fused kernels can take.

use crate::model::graph::Window;
use crate::plan::{Conv, Step};

/// A convolution in either precision with a ReLU and no adapters, which is all that the fused kernels apply.
#[derive(Clone, Copy)]
pub(crate) struct Rectified<'a> {
    pub step: &'a Step,
    pub conv: &'a Conv,
}

impl<'a> Rectified<'a> {
    pub fn of(step: &'a Step) -> Option<Self> {
        step.conv().filter(|conv| conv.is_rectified() && conv.adapters.is_none()).map(|conv| Self { step, conv })
    }

    /// The step after `earlier`, if it is a 1×1 convolution whose main input is `earlier`'s output.
    pub fn pointwise_after(earlier: &Step, step: Option<&'a Step>) -> Option<Self> {
        let is_pointwise = |next: &Self| next.window(0) == Window::POINT;
        let reads_it_once =
            |next: &Self| next.step.inputs[0] == earlier.output && !next.step.inputs[1..].contains(&earlier.output);
        Self::of(step?).filter(is_pointwise).filter(reads_it_once)
    }

    pub fn has_no_shortcut(&self) -> bool {
        self.step.inputs.len() == 1
    }

    pub fn window(&self, filter: usize) -> Window {
        self.conv.filters[filter].window
    }

    pub fn channels(&self) -> usize {
        self.step.output.shape.channels
    }
}
