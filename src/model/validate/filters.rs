//! The nodes that slide a window: convolutions of every grouping, linears and pools, and their activations.

use super::{MAX_MAP_VALUES, Resolved, Resolver};
use crate::error::{FormatError, Result};
use crate::model::graph::{Activation, Affine, Depthwise, Filter, IMAGE_CHANNELS, Op, Padding, Product, Shape, Window};
use crate::model::schema::{self, LARGE_PATCH};

/// The most weights that a grouped convolution may have once zeros stand between its groups.
const MAX_SPREAD_WEIGHTS: usize = 1 << 25;
const MAX_WINDOW: usize = 16;
const MAX_DILATION: usize = 64;

impl Resolver<'_> {
    pub(super) fn conv(&mut self, conv: &schema::Conv, from: Shape) -> Resolved {
        let groups = conv.groups.unwrap_or(1);
        self.check_groups(from.channels, groups)?;
        let weight = self.parameters.tensor(&conv.weight, &[None, Some(from.channels / groups), None, None])?;
        let (channels, height, width) = (weight.shape[0], weight.shape[2], weight.shape[3]);
        let (padding, dilation) = (conv.padding.into(), conv.dilation.unwrap_or(1));
        let filter =
            Filter { weight, window: Window { height, width, stride: conv.stride, padding, dilation }, groups };
        self.check_groups(channels, groups)?;
        if groups > 1 && groups == channels && groups == from.channels {
            return self.depthwise(&filter, conv, from);
        }
        if groups > 1 {
            let spread = filter.spread_len();
            self.require(
                spread <= MAX_SPREAD_WEIGHTS,
                format!("with zeros between its groups it has {spread} weights, more than {MAX_SPREAD_WEIGHTS}"),
            )?;
            self.parameters.count_implied(spread)?;
        }
        self.product(filter, from, &conv.bias, &conv.activation)
    }

    fn depthwise(&mut self, filter: &Filter, conv: &schema::Conv, from: Shape) -> Resolved {
        self.check_channels(from.channels)?;
        let (window, shape) = (filter.window, self.slide(filter.window, from, from.channels)?);
        let (values, taps) = (filter.weight.values(), window.taps());
        let by_tap = (0..taps).flat_map(|tap| values.iter().skip(tap).step_by(taps).copied()).collect();
        let affine = Affine { weight: by_tap, bias: self.parameters.vector(&conv.bias, from.channels)? };
        let activation = self.activation(&conv.activation, from.channels)?;
        Ok((Op::Depthwise(Depthwise { window, affine, activation }), shape))
    }

    pub(super) fn linear(&mut self, linear: &schema::Linear, from: Shape) -> Resolved {
        let weight = self.parameters.tensor(&linear.weight, &[None, Some(from.channels)])?;
        self.product(Filter { weight, window: Window::POINT, groups: 1 }, from, &linear.bias, &linear.activation)
    }

    fn product(
        &mut self,
        filter: Filter,
        from: Shape,
        bias: &str,
        activation: &Option<schema::Activation>,
    ) -> Resolved {
        let channels = filter.weight.shape[0];
        self.check_channels(channels)?;
        let shape = self.slide(filter.window, from, channels)?;
        let (bias, activation) = (self.parameters.vector(bias, channels)?, self.activation(activation, channels)?);
        Ok((Op::Product(Box::new(Product { filter, bias, activation, adapters: None })), shape))
    }

    pub(super) fn pool_window(
        &self,
        kernel: usize,
        stride: usize,
        padding: schema::Padding,
        from: Shape,
    ) -> Result<(Window, Shape), FormatError> {
        let window = Window { padding: padding.into(), ..Window::square(kernel, stride, 0) };
        let is_within_half = window.padding.rows.iter().chain(&window.padding.columns).all(|&side| side <= kernel / 2);
        self.require(is_within_half, "its padding is more than half its kernel")?;
        Ok((window, self.slide(window, from, from.channels)?))
    }

    pub(super) fn average_pool(&mut self, window: Window, channels: usize) -> Result<Op, FormatError> {
        let taps = window.taps();
        self.parameters.count_implied(taps * channels)?;
        let affine = Affine { weight: vec![(taps as f32).recip(); taps * channels], bias: vec![0.0; channels] };
        Ok(Op::Depthwise(Depthwise { window, affine, activation: None }))
    }

    fn slide(&self, window: Window, from: Shape, channels: usize) -> Result<Shape, FormatError> {
        let Window { height, width, stride, padding, dilation } = window;
        let cuts_patches = from.channels == IMAGE_CHANNELS && window == Window::square(LARGE_PATCH, LARGE_PATCH, 0);
        self.require(
            cuts_patches || [height, width, stride].iter().all(|n| (1..=MAX_WINDOW).contains(n)),
            format!("its kernel and stride must be from 1 to {MAX_WINDOW}, unless it cuts the image into patches of {LARGE_PATCH}"),
        )?;
        self.require((1..=MAX_DILATION).contains(&dilation), format!("its dilation must be from 1 to {MAX_DILATION}"))?;
        let fits = |sides: [usize; 2], kernel| sides.iter().all(|&side| side < window.span(kernel));
        self.require(
            fits(padding.rows, height) && fits(padding.columns, width),
            "its padding must be less than its kernel",
        )?;
        // A back end may write the zeros out, and dilation allows very many.
        let [rows, columns] = [padding.rows, padding.columns].map(|[before, after]| before + after);
        let padded = Shape { height: from.height + rows, width: from.width + columns, ..from };
        self.require(
            dilation == 1 || padded.len() <= MAX_MAP_VALUES,
            format!("its padded input has more than {MAX_MAP_VALUES} values"),
        )?;
        let too_small = || self.fault(format!("its {}x{} input is smaller than its kernel", from.height, from.width));
        window.slide(from, channels).ok_or_else(too_small)
    }

    pub(super) fn activation(
        &mut self,
        stored: &Option<schema::Activation>,
        channels: usize,
    ) -> Result<Option<Activation>, FormatError> {
        use schema::Activation as Stored;
        let Some(stored) = stored else { return Ok(None) };
        if let Stored::LeakyRelu(factor) | Stored::Elu(factor) = stored {
            self.require(factor.is_finite(), "its activation's factor must be finite")?;
        }
        Ok(Some(match stored {
            Stored::Relu => Activation::Relu,
            Stored::Gelu => Activation::Gelu,
            Stored::GeluTanh => Activation::GELU_TANH,
            Stored::QuickGelu => Activation::QUICK_GELU,
            Stored::Silu => Activation::SILU,
            Stored::Relu6 => Activation::Relu6,
            Stored::HardSwish => Activation::HardSwish,
            &Stored::LeakyRelu(slope) => Activation::Leaky(vec![slope; channels].into()),
            Stored::Prelu(slopes) => Activation::Leaky(self.parameters.vector(slopes, channels)?.into()),
            &Stored::Elu(alpha) => Activation::Elu { alpha },
        }))
    }
}

impl From<schema::Padding> for Padding {
    fn from(stored: schema::Padding) -> Self {
        match stored {
            schema::Padding::Even(side) => Self::even(side),
            schema::Padding::Sides([top, left, bottom, right]) => Self { rows: [top, bottom], columns: [left, right] },
        }
    }
}
