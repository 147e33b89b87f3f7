//! How an ONNX tensor's axes lie over a feature map. Transposes and reshapes change only this, and so cost nothing.
//!
//! An axis is a list of runs, outermost first. Eight heads of 64 channels over 129 tokens, as `[8, 129, 64]`, are
//! 8 channels at a stride of 64, then 129 pixels, then 64 channels. Runs of one are left out.

use super::call::{Lowered, require};
use super::constant::element_count;
use crate::model::graph::Shape;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Role {
    Image,
    Pixel,
    Channel,
    /// What Expand adds. Its stride is 0.
    Repeat,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) struct Run {
    pub role: Role,
    pub size: usize,
    pub stride: usize,
}

pub(super) type Axis = Vec<Run>;

/// An axis that holds the first `size` of a role in their own order.
pub(super) fn plain(role: Role, size: usize) -> Axis {
    joined([Run { role, size, stride: usize::from(role != Role::Repeat) }])
}

/// The shortest way to write these runs, by which axes can be compared.
pub(super) fn joined(runs: impl IntoIterator<Item = Run>) -> Axis {
    let mut axis = Axis::new();
    for run in runs.into_iter().filter(|run| run.size > 1) {
        match axis.last_mut() {
            Some(outer) if outer.role == run.role && outer.stride == run.stride * run.size => {
                *outer = Run { size: outer.size * run.size, ..run };
            }
            _ => axis.push(run),
        }
    }
    axis
}

/// How many places the runs of one role make.
pub(super) fn count(runs: &[Run], role: Role) -> usize {
    runs.iter().filter(|run| run.role == role).map(|run| run.size).product()
}

/// The pixel or channel at each place along some runs.
pub(super) fn places(runs: &[Run], role: Role) -> Vec<usize> {
    runs.iter().fold(vec![0], |outer, run| {
        let stride = if run.role == role { run.stride } else { 0 };
        outer.into_iter().flat_map(|start| (0..run.size).map(move |step| start + step * stride)).collect()
    })
}

#[derive(Clone, PartialEq)]
pub(super) struct Layout {
    pub axes: Vec<Axis>,
}

impl Layout {
    /// `[images, channels, height, width]`
    pub fn channels_first(images: usize, shape: Shape) -> Self {
        let rows = joined([Run { role: Role::Pixel, size: shape.height, stride: shape.width }]);
        let (images, channels) = (plain(Role::Image, images), plain(Role::Channel, shape.channels));
        Self { axes: vec![images, channels, rows, plain(Role::Pixel, shape.width)] }
    }

    pub fn rank(&self) -> usize {
        self.axes.len()
    }

    pub fn sizes(&self) -> Vec<usize> {
        self.axes.iter().map(|axis| axis.iter().map(|run| run.size).product()).collect()
    }

    pub fn runs(&self) -> Vec<Run> {
        self.axes.concat()
    }

    /// With axes of one in front, as broadcasting adds them.
    pub fn of_rank(&self, rank: usize) -> Self {
        Self { axes: [vec![Axis::new(); rank.saturating_sub(self.rank())], self.axes.clone()].concat() }
    }

    pub fn transposed(&self, order: &[usize]) -> Self {
        Self { axes: order.iter().map(|&axis| self.axes[axis].clone()).collect() }
    }

    pub fn reshaped(&self, sizes: &[usize]) -> Lowered<Self> {
        let cause = || format!("it mixes the channels of {:?} with other axes to make {sizes:?}", self.sizes());
        let count = element_count(sizes);
        require(count.is_some() && count == element_count(&self.sizes()), &cause())?;
        let (mut runs, mut axes) = (joined(self.runs()), vec![Axis::new(); sizes.len()]);
        for (axis, mut size) in axes.iter_mut().zip(sizes.iter().copied()).rev() {
            while size > 1 {
                let run = runs.pop().filter(|run| run.size % size == 0 || size % run.size == 0).ok_or_else(cause)?;
                let taken = size.min(run.size);
                runs.extend(joined([Run { size: run.size / taken, stride: run.stride * taken, ..run }]));
                axis.insert(0, Run { size: taken, ..run });
                size /= taken;
            }
        }
        Ok(Self { axes })
    }

    /// The same runs of channels, for a map in which `new` channels stand for every `old` ones.
    pub fn rescaled(&self, old: usize, new: usize) -> Self {
        let rescale = |&run: &Run| match run.role {
            Role::Channel => Run { stride: run.stride / old * new, ..run },
            _ => run,
        };
        Self { axes: self.axes.iter().map(|axis| axis.iter().map(rescale).collect()).collect() }
    }

    /// Closes the gaps that removed or shortened runs have left among the pixels or the channels.
    pub fn renumbered(mut self, role: Role) -> Self {
        let mut runs: Vec<_> = self.axes.iter_mut().flatten().filter(|run| run.role == role).collect();
        runs.sort_by_key(|run| run.stride);
        runs.into_iter().fold(1, |stride, run| {
            run.stride = stride;
            stride * run.size
        });
        Self { axes: self.axes.into_iter().map(joined).collect() }
    }

    /// Takes some places of an axis that has one role. Returns the pixels or channels that stay, and their layout.
    pub fn pick(&self, axis: usize, role: Role, indices: &[usize]) -> (Vec<usize>, Self) {
        let (along, stride) = (places(&self.axes[axis], role), self.axes[axis][0].stride);
        let mut rest = self.clone();
        rest.axes[axis].clear();
        let mut runs: Vec<_> = rest.runs().into_iter().filter(|run| run.role == role).collect();
        runs.sort_by_key(|run| std::cmp::Reverse(run.stride));
        let (outer, inner) = runs.split_at(runs.partition_point(|run| run.stride > stride));
        let (inner, mut kept) = (places(inner, role), Vec::new());
        for start in places(outer, role) {
            for &index in indices {
                kept.extend(inner.iter().map(|place| start + along[index] + place));
            }
        }
        rest.axes[axis] = joined([Run { role, size: indices.len(), stride }]);
        (kept, rest.renumbered(role))
    }
}
