//! Convolutions and linears.

use super::{Maker, dilated, oblong, padded, shape, square};
use crate::container::Tensor;
use crate::model::graph::{Activation, Adapter, Filter, Shape, Window};
use crate::plan::{Conv, Operator, Value, route};

impl Maker {
    fn conv(&mut self, sources: &[(Shape, Window)], channels: usize, has_residual: bool, relu: bool) {
        self.grouped_conv(sources, &[1, 1], channels, has_residual, relu);
    }

    /// `groups` has each source's number of groups.
    fn grouped_conv(
        &mut self,
        sources: &[(Shape, Window)],
        groups: &[usize],
        channels: usize,
        has_residual: bool,
        relu: bool,
    ) {
        let label = format!("{:?} to {channels} in {:?} groups", sources[0].1, &groups[..sources.len()]);
        let to = sources[0].1.slide(sources[0].0, channels).unwrap();
        let mut inputs: Vec<_> = sources.iter().map(|source| self.map(source.0, 0.0, 20.0)).collect();
        inputs.extend(has_residual.then(|| self.map(to, 0.0, 10.0)));
        let filter = |(&(from, window), &groups): (&(Shape, Window), &usize)| {
            let sides = [channels, from.channels / groups, window.height, window.width];
            let depth: usize = sides[1..].iter().product();
            let weights = self.values(channels * depth, 0.0, (depth as f32).sqrt().recip());
            Filter { weight: Tensor::from_values(&sides, &weights), window, groups }
        };
        let (filters, activation) =
            (sources.iter().zip(groups).map(filter).collect(), relu.then_some(Activation::Relu));
        let conv = Conv { filters, bias: self.values(channels, 0.0, 3.0), has_residual, activation, adapters: None };
        self.add(&label, Operator::Conv(conv), inputs, to);
    }

    pub(super) fn convs(&mut self) {
        // Stems: two pixels a cell on even and odd widths and paddings, then one pixel a cell.
        self.conv(&[(shape(18, 10, 3), square(7, 2, 3))], 16, false, true);
        self.conv(&[(shape(11, 9, 3), square(3, 2, 1))], 8, false, true);
        self.conv(&[(shape(9, 13, 3), square(5, 4, 2))], 24, false, false);
        self.conv(&[(shape(32, 33, 3), square(16, 16, 0))], 8, false, false);
        self.conv(&[(shape(7, 5, 3), square(3, 1, 1))], 8, false, true);
        // K from less than a slab to many turns of the ring; rows and channels that end inside a tile.
        self.conv(&[(shape(1, 1, 8), square(1, 1, 0))], 8, false, false);
        self.conv(&[(shape(7, 7, 64), square(1, 1, 0))], 200, true, true);
        self.conv(&[(shape(13, 9, 24), square(3, 1, 1))], 72, true, false);
        self.conv(&[(shape(9, 5, 104), square(3, 2, 1))], 128, false, true);
        self.conv(&[(shape(2, 1, 16), square(3, 1, 1))], 40, false, false);
        self.conv(&[(shape(18, 17, 8), square(16, 1, 0))], 8, false, false);
        self.conv(&[(shape(6, 7, 8), oblong(5, 2, 1, 1))], 16, false, false);
        // Enough pixels for Winograd, with patches over both edges, a ragged last block, and two passes of K.
        self.conv(&[(shape(18, 11, 8), square(3, 1, 1))], 88, false, true);
        self.conv(&[(shape(13, 9, 296), square(3, 1, 1))], 24, true, true);
        // Whole stages of Hopper's loop: a matrix, windows at strides 1 and 2 that run on into the next image, and a shortcut.
        self.conv(&[(shape(11, 9, 192), square(1, 1, 0))], 264, true, false);
        self.conv(&[(shape(9, 7, 64), square(3, 1, 1))], 40, true, true);
        self.conv(&[(shape(8, 9, 128), oblong(3, 2, 2, 1))], 72, false, true);
        self.conv(&[(shape(7, 4, 64), square(1, 1, 0)), (shape(13, 8, 128), square(1, 2, 0))], 136, false, true);
        // Projection shortcuts.
        self.conv(&[(shape(5, 3, 40), square(1, 1, 0)), (shape(9, 6, 72), square(1, 2, 0))], 120, false, true);
        self.conv(&[(shape(6, 5, 8), square(1, 1, 0)), (shape(6, 5, 16), square(3, 1, 1))], 32, false, true);
        self.conv(&[(shape(6, 5, 32), square(3, 1, 1)), (shape(12, 10, 8), square(1, 2, 0))], 32, false, true);
    }

    /// On the CPU, these lie on either side of the limit of direct convolution.
    pub(super) fn shallow_convs(&mut self) {
        // Several bands with a ragged last one, for each width of panel; a band of fewer pixels than a tile.
        self.conv(&[(shape(21, 13, 3), square(7, 2, 3))], 40, true, true);
        self.conv(&[(shape(83, 27, 8), square(1, 1, 0))], 8, true, true);
        self.conv(&[(shape(41, 13, 16), square(1, 1, 0))], 16, false, false);
        self.conv(&[(shape(53, 5, 24), square(1, 1, 0))], 24, true, false);
        self.conv(&[(shape(19, 7, 40), square(1, 1, 0)), (shape(37, 14, 24), square(1, 2, 0))], 56, false, true);
        self.conv(&[(shape(3, 2, 8), square(1, 2, 0))], 16, false, false);
        // Too many weights: a stem, and a projection shortcut.
        self.conv(&[(shape(9, 8, 3), square(7, 2, 3))], 232, false, true);
        self.conv(&[(shape(3, 3, 136), square(1, 1, 0)), (shape(5, 6, 72), square(1, 2, 0))], 168, false, true);
    }

    pub(super) fn grouped_convs(&mut self) {
        // Groups narrower than a panel, as wide as one, and wider.
        self.grouped_conv(&[(shape(18, 11, 32), square(3, 1, 1))], &[8], 32, false, true);
        self.grouped_conv(&[(shape(9, 7, 64), square(3, 2, 1))], &[4], 64, true, true);
        self.grouped_conv(&[(shape(5, 3, 96), square(3, 1, 1))], &[3], 96, true, false);
        // Groups that end inside a panel, with more or fewer outputs than inputs.
        self.grouped_conv(&[(shape(7, 5, 24), square(3, 1, 1))], &[8], 40, false, false);
        self.grouped_conv(&[(shape(6, 7, 40), oblong(2, 3, 2, 0))], &[4], 72, false, true);
        self.grouped_conv(&[(shape(11, 9, 48), square(1, 1, 0))], &[2], 8, true, false);
        // Several filters of each channel, on a map and on the image.
        self.grouped_conv(&[(shape(1, 2, 8), square(5, 1, 2))], &[8], 24, false, false);
        self.grouped_conv(&[(shape(9, 6, 3), square(3, 2, 1))], &[3], 24, false, true);
        // Groups that fill CUDA's bands of 64 channels.
        self.grouped_conv(&[(shape(9, 7, 128), square(3, 2, 1))], &[32], 128, true, true);
        self.grouped_conv(&[(shape(5, 4, 192), square(1, 1, 0))], &[3], 192, false, false);
        // Few enough groups for Winograd.
        self.grouped_conv(&[(shape(13, 9, 16), square(3, 1, 1))], &[2], 32, false, true);
        // Projection shortcuts, with groups on either side, and padding on both.
        self.grouped_conv(
            &[(shape(5, 3, 32), square(3, 1, 1)), (shape(9, 6, 16), square(1, 2, 0))],
            &[4, 1],
            48,
            false,
            true,
        );
        self.grouped_conv(
            &[(shape(19, 9, 24), square(3, 1, 1)), (shape(37, 17, 32), square(3, 2, 1))],
            &[1, 2],
            32,
            false,
            true,
        );
    }

    pub(super) fn uneven_and_dilated_convs(&mut self) {
        // Stems: TensorFlow's `SAME` padding on even and odd sizes, dilation, and a ViT's largest patches.
        self.conv(&[(shape(18, 10, 3), padded(square(7, 2, 0), [2, 2, 3, 3]))], 16, false, true);
        self.conv(&[(shape(10, 9, 3), padded(square(3, 2, 0), [0, 1, 1, 1]))], 8, false, true);
        self.conv(&[(shape(11, 9, 3), dilated(square(3, 2, 2), 2))], 8, false, false);
        self.conv(&[(shape(65, 67, 3), square(32, 32, 0))], 16, false, false);
        // Padding on one axis alone, and whole stages of Hopper's loop.
        self.conv(&[(shape(5, 9, 8), padded(oblong(1, 7, 1, 0), [0, 3, 0, 3]))], 16, false, false);
        self.conv(&[(shape(8, 6, 64), padded(square(3, 2, 0), [0, 0, 1, 1]))], 40, true, true);
        self.conv(&[(shape(6, 5, 64), padded(oblong(3, 2, 1, 0), [2, 0, 0, 1]))], 8, false, false);
        // In the second, only the middle tap ever meets the map.
        self.conv(&[(shape(9, 7, 64), dilated(square(3, 1, 2), 2))], 24, true, true);
        self.conv(&[(shape(3, 2, 16), dilated(square(3, 1, 12), 12))], 8, false, false);
        self.conv(&[(shape(12, 11, 24), dilated(padded(oblong(3, 2, 2, 0), [1, 0, 4, 3]), 3))], 16, false, false);
        self.grouped_conv(&[(shape(7, 6, 128), dilated(square(3, 1, 2), 2))], &[16], 128, false, true);
        self.grouped_conv(&[(shape(19, 8, 24), padded(square(3, 2, 0), [0, 0, 1, 1]))], &[3], 48, false, true);
    }

    /// Each activation, after each kind of loop: direct, packed in two passes on Hopper's stages, and Winograd's.
    pub(super) fn activated_convs(&mut self) {
        for (from, window, groups, channels) in [
            (shape(13, 9, 16), Window::POINT, 2, 40),
            (shape(3, 3, 64), square(3, 2, 1), 1, 24),
            (shape(13, 9, 8), square(3, 1, 1), 1, 72),
        ] {
            for activation in self.activations(channels) {
                self.grouped_conv(&[(from, window)], &[groups], channels, true, false);
                let step = &mut self.cases.last_mut().unwrap().step;
                step.node += &format!(" with {activation:?}");
                let Operator::Conv(conv) = &mut step.operator else { unreachable!() };
                conv.activation = Some(activation);
            }
        }
    }

    fn matrix(&mut self, rows: usize, columns: usize) -> Tensor {
        Tensor::from_values(&[rows, columns], &self.values(rows * columns, 0.0, (columns as f32).sqrt().recip()))
    }

    /// Each is added twice: frozen, and with a batch of mixed routes.
    pub(super) fn linears(&mut self) {
        for (tokens, inputs, outputs, ranks, has_residual) in [
            (1, 8, 8, [1, 1], false),
            (23, 104, 136, [4, 8], true),
            (45, 320, 72, [16, 11], false),
            (9, 72, 40, [9, 16], true),
            (101, 192, 264, [8, 3], true),
        ] {
            let to = Shape::rows(tokens, outputs);
            let conv = Conv {
                filters: vec![Filter { weight: self.matrix(outputs, inputs), window: Window::POINT, groups: 1 }],
                bias: self.values(outputs, 0.0, 1.0),
                has_residual,
                activation: (!has_residual).then_some(Activation::Gelu),
                adapters: Some(ranks.map(|rank| Adapter {
                    down: self.matrix(rank, inputs),
                    up: self.matrix(outputs, rank),
                    scale: 8.0 / rank as f32,
                })),
            };
            let mut values = vec![self.map(Shape::rows(tokens, inputs), 0.0, 6.0)];
            values.extend(has_residual.then(|| self.map(to, 0.0, 3.0)));
            self.add("frozen", Operator::Conv(conv.clone()), values.clone(), to);
            let routes =
                [route::FORGET, route::RETAIN, route::SUPPRESS].iter().flat_map(|&route| [route, 0.5]).collect();
            values.push((
                Value { index: 0, shape: Shape::rows(1, route::FIELDS), is_feature_map: false, levels: None },
                routes,
            ));
            self.add(&format!("of ranks {ranks:?}"), Operator::Conv(conv), values, to);
        }
    }
}
