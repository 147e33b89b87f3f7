//! How the tensor-core kernels want their inputs described and their weights laid out.

use crate::backend::cuda::context::Context;
use crate::backend::cuda::fault::Result;
use crate::backend::cuda::kernels::interface::gemm::{CHANNEL_GROUP, SLAB};
use crate::backend::cuda::kernels::interface::{CHUNK, ConvSource, Divisor, Lora, MAX_KERNEL};
use crate::error::Error;
use crate::model::graph::{Adapter, Filter, MAX_RANK, Shape, Window};
use crate::plan::{Conv, Operator, Plan, Value};

/// How a convolution's input is stored: in cells of whole 16-byte chunks.
///
/// A cell is normally a pixel. The image has only three channels, so under an even stride two pixels share a cell,
/// which nearly halves the stem's K.
#[derive(Clone, Copy)]
pub(crate) struct Cells {
    pub pixels: usize,
    pub channels_per_pixel: usize,
    /// Cells in a row.
    pub width: usize,
}

impl Cells {
    pub fn new(input: Shape, window: Window) -> Self {
        let pixels =
            if 2 * input.channels <= CHUNK && window.stride.is_multiple_of(2) && window.dilation == 1 { 2 } else { 1 };
        let channels_per_pixel = input.channels.next_multiple_of(CHUNK / pixels);
        Self { pixels, channels_per_pixel, width: input.width.div_ceil(pixels) }
    }

    /// Those of a plan's image, which its first convolution decides.
    pub fn of_image(plan: &Plan) -> Result<Self> {
        let window = match &plan.steps[0].operator {
            Operator::Conv(stem) => stem.filters[0].window,
            Operator::NormaliseImage { stem, .. } => *stem,
            _ => return Err(Error::InvalidInput("the first step must read the image".into()).into()),
        };
        Ok(Self::new(plan.image.shape, window))
    }

    /// The halves in one image of a map.
    pub fn len(self, height: usize) -> usize {
        height * self.width * self.channels()
    }

    pub fn channels(self) -> usize {
        self.pixels * self.channels_per_pixel
    }

    /// Where each value of a map lies among its cells' halves. The rest are zeros.
    pub fn places(self, map: Shape) -> impl Iterator<Item = usize> {
        let of_row =
            move |y| (0..map.width).map(move |x| y * self.width * self.channels() + x * self.channels_per_pixel);
        (0..map.height).flat_map(of_row).flat_map(move |first| first..first + map.channels)
    }

    /// How many pixels into its first cell a window starts.
    fn lead(self, window: Window) -> usize {
        window.padding.left().next_multiple_of(self.pixels) - window.padding.left()
    }
}

impl ConvSource {
    /// The main loop moves two channels of an 8-bit map as one half.
    pub fn of(input: Value, window: Window) -> Self {
        let channels = input.shape.channels / if input.levels.is_some() { 2 } else { 1 };
        Self::new(Shape { channels, ..input.shape }, window)
    }

    /// A filter's input and window, in cells.
    pub fn new(input: Shape, window: Window) -> Self {
        let cells = Cells::new(input, window);
        let kernel_width = (cells.lead(window) + window.width).div_ceil(cells.pixels);
        Self {
            height: input.height as i32,
            width: cells.width as i32,
            channels: cells.channels() as i32,
            kernel_height: window.height.min(MAX_KERNEL) as i32,
            kernel_width: kernel_width as i32,
            stride_y: window.stride as i32,
            stride_x: (window.stride / cells.pixels) as i32,
            padding_y: window.padding.top() as i32,
            padding_x: window.padding.left().div_ceil(cells.pixels) as i32,
            end_padding_y: window.padding.rows[1] as i32,
            end_padding_x: window.padding.columns[1].div_ceil(cells.pixels) as i32,
            slabs: (window.height * kernel_width * cells.channels()).div_ceil(SLAB) as i32,
            cell_len: Divisor::new(cells.channels()),
            line_len: Divisor::new(kernel_width * cells.channels()),
            dilation: Divisor::new(window.dilation),
            is_matrix: (window.taps() * window.stride == 1).into(),
            ..bytemuck::Zeroable::zeroed()
        }
        .with_pitch(cells.channels() as i32)
    }

    /// For cells that lie `pitch` halves apart.
    pub fn with_pitch(self, pitch: i32) -> Self {
        let step = self.dilation.value * pitch;
        Self { pitch, cell_gap: step - self.channels, line_gap: (self.width - self.kernel_width) * step, ..self }
    }
}

impl Lora {
    /// The two down projections as `[slab][adapter][MAX_RANK][SLAB]`, and the up projections side by side as one slab.
    pub fn upload(context: &mut Context, adapters: &[Adapter; 2], rank: usize, padded_columns: usize) -> Result<Self> {
        let inputs = adapters[0].down.shape[1];
        let (mut down, mut up) =
            (vec![0.0; inputs.next_multiple_of(SLAB) * 2 * MAX_RANK], vec![0.0; padded_columns * SLAB]);
        for (index, adapter) in adapters.iter().enumerate() {
            for (place, weight) in adapter.down.values().into_iter().enumerate() {
                let (row, k) = (index * MAX_RANK + place / inputs, place % inputs);
                down[(k / SLAB * 2 * MAX_RANK + row) * SLAB + k % SLAB] = weight;
            }
            for (channel, weights) in adapter.padded_up(rank).chunks(rank).enumerate() {
                up[packed_row(channel) * SLAB + index * rank..][..rank].copy_from_slice(weights);
            }
        }
        Self::new(context, adapters, &down, &up)
    }

    pub fn new(context: &mut Context, adapters: &[Adapter; 2], down: &[f32], up: &[f32]) -> Result<Self> {
        let [retain_scale, forget_scale] = adapters.each_ref().map(|adapter| adapter.scale);
        let (down, up) = (context.upload_as_fp16(down)?, context.upload_as_fp16(up)?);
        Ok(Self { down, up, routes: 0, retain_scale, forget_scale })
    }
}

/// The packed row of an output channel. `mma` leaves a thread two neighbouring columns of each eight, so channel
/// 8 * thread + 2 * fragment + i goes to column 8 * fragment + 2 * thread + i.
pub(crate) fn packed_row(channel: usize) -> usize {
    let (thread, fragment) = (channel % CHANNEL_GROUP / CHUNK, channel % CHUNK / 2);
    channel / CHANNEL_GROUP * CHANNEL_GROUP + CHUNK * fragment + 2 * thread + channel % 2
}

/// Each filter's slabs in turn, as `[slab][padded_columns][SLAB]`.
pub(super) fn pack(conv: &Conv, inputs: &[Value], padded_columns: usize) -> Vec<f32> {
    let mut packed = Vec::new();
    for (filter, input) in conv.filters.iter().zip(inputs) {
        append(&filter.spread_over(input.shape.channels), input.shape, padded_columns, &mut packed);
    }
    packed
}

fn append(filter: &Filter, input: Shape, padded_columns: usize, packed: &mut Vec<f32>) {
    let window = filter.window;
    let (cells, source) = (Cells::new(input, window), ConvSource::new(input, window));
    let place_of = |index: usize| {
        let (kx, ky) = (index % window.width, index / window.width % window.height);
        let pixel = ky * source.kernel_width as usize * cells.pixels + cells.lead(window) + kx;
        let k = pixel * cells.channels_per_pixel + index / (window.width * window.height);
        k / SLAB * padded_columns * SLAB + k % SLAB
    };
    let places: Vec<_> = (0..input.channels * window.height * window.width).map(place_of).collect();
    let start = packed.len();
    packed.resize(start + source.slabs as usize * padded_columns * SLAB, 0.0);
    for (channel, weights) in filter.weight.values().chunks(places.len()).enumerate() {
        let row = &mut packed[start + packed_row(channel) * SLAB..];
        places.iter().zip(weights).for_each(|(&place, &weight)| row[place] = weight);
    }
}
