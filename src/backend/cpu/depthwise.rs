//! Depthwise convolution, with its bias, residual and activation.

use std::cell::Cell;
use std::ops::Range;

use super::activation::Epilogue;
use super::isa::{Isa, Kernel};
use super::team;
use super::vector::{CHANNEL_STEP, Vector, load};
use crate::model::graph::{Affine, Depthwise, Shape, Window};

/// Values in one task, rounded up to whole lines.
const TASK_VALUES: usize = 8192;

pub(super) fn run(isa: Isa, filter: &Depthwise, from: Shape, to: Shape, inputs: &[&[f32]], output: &mut [f32]) {
    let line = to.width * to.channels;
    let (lines, zeros) = (TASK_VALUES.div_ceil(line), vec![0.0; from.width * from.channels]);
    let (window, affine, epilogue) = (filter.window, &filter.affine, Epilogue::new(filter.activation.as_ref()));
    team::for_each(output.chunks_mut(lines * line).zip((0..).step_by(lines)), |(output, first)| {
        let mut rows = Vec::with_capacity(window.height);
        for (pixels, y) in output.chunks_exact_mut(line).zip(first..) {
            let row = |ky: usize| {
                let y = (y * window.stride + ky * window.dilation).wrapping_sub(window.padding.top());
                if y < from.height { &inputs[0][y * zeros.len()..][..zeros.len()] } else { &zeros[..] }
            };
            let residual = inputs.get(1).map(|residual| &residual[y * line..][..line]);
            let (output, floor) = (Cell::from_mut(pixels).as_slice_of_cells(), epilogue.floor);
            if window == Window::THREE_BY_THREE {
                // SAFETY: it has no conditions.
                unsafe { ThreeByThree { affine, rows: [row(0), row(1), row(2)], residual, floor, output }.run(isa) };
            } else {
                rows.clear();
                rows.extend((0..window.height).map(row));
                // SAFETY: it has no conditions.
                unsafe { AnyWindow { affine, window, rows: &rows, residual, floor, output }.run(isa) };
            }
            epilogue.finish(isa, pixels);
        }
    });
}

/// One line of output, from the three lines of input around it.
struct ThreeByThree<'a> {
    affine: &'a Affine,
    rows: [&'a [f32]; 3],
    residual: Option<&'a [f32]>,
    floor: f32,
    output: &'a [Cell<f32>],
}

impl Kernel for &ThreeByThree<'_> {
    type Output = ();

    /// Walks along the line with a vector of channels' weights in registers. Each column is read once, and adds to three
    /// outputs.
    #[inline(always)]
    unsafe fn run_with<V: Vector>(self) {
        let ThreeByThree { affine: Affine { weight, bias }, rows, residual, floor, output } = *self;
        let (channels, len, output) = (bias.len(), output.len(), output.as_ptr().cast::<f32>().cast_mut());
        assert!(channels.is_multiple_of(CHANNEL_STEP) && weight.len() == 9 * channels);
        assert!(len >= channels && len.is_multiple_of(channels));
        assert!(rows.iter().chain(&residual).all(|line| line.len() == len));
        // SAFETY: by the assertions, every offset starts `left` channels of a pixel or a tap. Cells may be written.
        unsafe {
            for channel in (0..channels).step_by(V::LANES) {
                let (left, residual) = (channels - channel, residual.map(<[f32]>::as_ptr));
                let bias = V::load_up_to(bias.as_ptr().add(channel), left);
                let mut taps = [bias; 9];
                for (index, tap) in taps.iter_mut().enumerate() {
                    *tap = V::load_up_to(weight.as_ptr().add(index * channels + channel), left);
                }
                // The sums of the pixel to the left of a column, of its own, and of the one to the right.
                let (mut sums, mut at) = ([bias; 3], channel);
                while at < len {
                    for (ky, row) in rows.iter().enumerate() {
                        let value = V::load_up_to(row.as_ptr().add(at), left);
                        for (place, sum) in sums.iter_mut().enumerate() {
                            *sum = value.mul_add(taps[3 * ky + 2 - place], *sum);
                        }
                    }
                    if at >= channels {
                        sums[0].finish(residual, floor, output, at - channels, left);
                    }
                    (sums, at) = ([sums[1], sums[2], bias], at + channels);
                }
                sums[0].finish(residual, floor, output, at - channels, left);
            }
        }
    }
}

/// One line of output, from the line of input under each row of the window.
struct AnyWindow<'a> {
    affine: &'a Affine,
    window: Window,
    rows: &'a [&'a [f32]],
    residual: Option<&'a [f32]>,
    floor: f32,
    output: &'a [Cell<f32>],
}

impl Kernel for &AnyWindow<'_> {
    type Output = ();

    #[inline(always)]
    unsafe fn run_with<V: Vector>(self) {
        let (Window { width, stride, padding, dilation, .. }, channels) = (self.window, self.affine.bias.len());
        let (input_width, output_width) = (self.rows[0].len() / channels, self.output.len() / channels);
        assert!(
            channels.is_multiple_of(CHANNEL_STEP) && self.affine.weight.len() == self.rows.len() * width * channels
        );
        assert!(self.rows.iter().all(|row| row.len() == input_width * channels));
        assert!(self.residual.is_none_or(|residual| residual.len() == self.output.len()));
        let mut x = 0;
        while x < output_width {
            let left = (x * stride).wrapping_sub(padding.left());
            let is_inside = |left: usize, kx: usize| left.wrapping_add(kx * dilation) < input_width;
            let is_clear = |pixels: usize| {
                x + pixels <= output_width && is_inside(left, 0) && is_inside(left + (pixels - 1) * stride, width - 1)
            };
            // SAFETY: by the assertions, and since only taps inside the line are given.
            x += unsafe {
                if is_clear(4) {
                    self.by_channel::<V, 4, 2>(x, left, 0..width)
                } else {
                    let first = (0..width).find(|&kx| is_inside(left, kx)).unwrap_or(width);
                    let end = (first..width).find(|&kx| !is_inside(left, kx)).unwrap_or(width);
                    self.by_channel::<V, 1, 4>(x, left, first..end)
                }
            };
        }
    }
}

impl AnyWindow<'_> {
    /// Writes `PIXELS` pixels from `x` on, and returns that number. `left` is where the first one's window starts.
    ///
    /// # Safety
    /// `run_with`'s assertions must hold, and those pixels and `taps` of their windows must lie inside their lines.
    #[inline(always)]
    unsafe fn by_channel<V: Vector, const PIXELS: usize, const VECTORS: usize>(
        &self,
        x: usize,
        left: usize,
        taps: Range<usize>,
    ) -> usize {
        let channels = self.affine.bias.len();
        let whole = channels - channels % (VECTORS * V::LANES);
        // SAFETY: the caller's promise, and every tile's channels exist.
        unsafe {
            for channel in (0..whole).step_by(VECTORS * V::LANES) {
                self.tile::<V, PIXELS, VECTORS>(x, left, taps.clone(), channel);
            }
            for channel in (whole..channels).step_by(V::LANES) {
                self.tile::<V, PIXELS, 1>(x, left, taps.clone(), channel);
            }
        }
        PIXELS
    }

    #[inline(always)]
    unsafe fn tile<V: Vector, const PIXELS: usize, const VECTORS: usize>(
        &self,
        x: usize,
        left: usize,
        taps: Range<usize>,
        channel: usize,
    ) {
        let (Window { width, stride, dilation, .. }, Affine { weight, bias }) = (self.window, self.affine);
        let (channels, output) = (bias.len(), self.output.as_ptr().cast::<f32>().cast_mut());
        // Only a lone vector can be partly filled.
        let (filled, residual) =
            (if VECTORS == 1 { channels - channel } else { V::LANES }, self.residual.map(<[f32]>::as_ptr));
        // SAFETY: as `by_channel`. Cells may be written.
        unsafe {
            let mut sums = [load::<V, VECTORS>(bias.as_ptr().add(channel), filled); PIXELS];
            for (ky, row) in self.rows.iter().enumerate() {
                for kx in taps.clone() {
                    let weights =
                        load::<V, VECTORS>(weight.as_ptr().add((ky * width + kx) * channels + channel), filled);
                    let first = row.as_ptr().add(left.wrapping_add(kx * dilation) * channels + channel);
                    for (pixel, sums) in sums.iter_mut().enumerate() {
                        for (v, sum) in sums.iter_mut().enumerate() {
                            *sum = V::load_up_to(first.add(pixel * stride * channels + v * V::LANES), filled)
                                .mul_add(weights[v], *sum);
                        }
                    }
                }
            }
            for (pixel, sums) in sums.iter().enumerate() {
                for (v, sum) in sums.iter().enumerate() {
                    sum.finish(residual, self.floor, output, (x + pixel) * channels + channel + v * V::LANES, filled);
                }
            }
        }
    }
}
