//! How filters and pools slide over a map.

use std::ops::Range;

use super::Shape;
use crate::container::Tensor;

/// The zeros around a map. Each pair is before, then after.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Padding {
    pub rows: [usize; 2],
    pub columns: [usize; 2],
}

impl Padding {
    pub const NONE: Self = Self::even(0);

    pub const fn even(side: usize) -> Self {
        Self { rows: [side; 2], columns: [side; 2] }
    }

    pub fn top(self) -> usize {
        self.rows[0]
    }

    pub fn left(self) -> usize {
        self.columns[0]
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Window {
    pub height: usize,
    pub width: usize,
    pub stride: usize,
    pub padding: Padding,
    /// The step between neighbouring taps.
    pub dilation: usize,
}

impl Window {
    /// A linear layer's.
    pub const POINT: Self = Self::square(1, 1, 0);
    /// The one that keeps a map's size, and that back ends have special code for.
    pub const THREE_BY_THREE: Self = Self::square(3, 1, 1);

    pub const fn square(kernel: usize, stride: usize, padding: usize) -> Self {
        Self { height: kernel, width: kernel, stride, padding: Padding::even(padding), dilation: 1 }
    }

    pub fn taps(self) -> usize {
        self.height * self.width
    }

    pub fn is_padded(self) -> bool {
        self.padding != Padding::NONE
    }

    /// The pixels from the first of so many taps through the last.
    pub fn span(self, taps: usize) -> usize {
        (taps - 1) * self.dilation + 1
    }

    /// The output's shape, unless the window is larger than the padded input.
    pub fn slide(self, input: Shape, channels: usize) -> Option<Shape> {
        let steps = |size: usize, kernel, [before, after]: [usize; 2]| {
            Some((before + size + after).checked_sub(self.span(kernel))? / self.stride + 1)
        };
        Some(Shape {
            height: steps(input.height, self.height, self.padding.rows)?,
            width: steps(input.width, self.width, self.padding.columns)?,
            channels,
        })
    }

    /// As [`slide`](Self::slide), with a last window that hangs over the edge if it starts inside the input.
    pub fn slide_over_edge(self, input: Shape) -> Option<Shape> {
        let whole = self.slide(input, input.channels)?;
        let steps = |whole: usize, size: usize, kernel: usize, [before, after]: [usize; 2]| {
            let leaves_a_rest = !(before + size + after - self.span(kernel)).is_multiple_of(self.stride);
            whole + usize::from(leaves_a_rest && whole * self.stride < size + before)
        };
        Some(Shape {
            height: steps(whole.height, input.height, self.height, self.padding.rows),
            width: steps(whole.width, input.width, self.width, self.padding.columns),
            ..whole
        })
    }
}

#[derive(Clone)]
pub(crate) struct Filter {
    /// `[out][in / groups][height][width]`
    pub weight: Tensor,
    pub window: Window,
    pub groups: usize,
}

impl Filter {
    /// Tensor cores take groups in bands of so many channels.
    pub const BAND: usize = 64;

    /// The input channels that an output channel reads.
    pub fn inputs_of(&self, output: usize) -> Range<usize> {
        let (group, width) = (output / (self.weight.shape[0] / self.groups), self.weight.shape[1]);
        group * width..(group + 1) * width
    }

    /// Whether it has groups, and each band of outputs reads only the same band of the inputs.
    pub fn is_banded(&self) -> bool {
        let (outputs, group_inputs) = (self.weight.shape[0], self.weight.shape[1]);
        let fills_bands = outputs == self.groups * group_inputs && outputs.is_multiple_of(Self::BAND);
        self.groups > 1 && fills_bands && Self::BAND.is_multiple_of(group_inputs)
    }

    /// The most weights that a back end holds for it, with the zeros that it puts between groups.
    pub fn spread_len(&self) -> usize {
        self.weight.len() * if self.is_banded() { Self::BAND / self.weight.shape[1] } else { self.groups }
    }

    /// The filter over `channels` inputs, which are all of them or a band, with zeros between its groups.
    pub fn spread_over(&self, channels: usize) -> Self {
        let (outputs, Window { height, width, .. }) = (self.weight.shape[0], self.window);
        if self.groups == 1 {
            return self.clone();
        }
        let (values, taps) = (self.weight.values(), self.window.taps());
        let mut spread = vec![0.0; outputs * channels * taps];
        let rows = spread.chunks_mut(channels * taps).zip(values.chunks(values.len() / outputs));
        for (output, (row, weights)) in rows.enumerate() {
            row[self.inputs_of(output).start % channels * taps..][..weights.len()].copy_from_slice(weights);
        }
        Self { weight: Tensor::from_values(&[outputs, channels, height, width], &spread), groups: 1, ..*self }
    }
}
