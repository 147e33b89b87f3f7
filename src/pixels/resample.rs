//! Pillow's resampling, bit for bit: fixed-point taps, the horizontal pass first, and 8 bits between the passes.

use serde::{Deserialize, Serialize};

use super::{BYTES_PER_PIXEL, Crop};

const WEIGHT_BITS: u32 = 22;
const HALF: i32 = 1 << (WEIGHT_BITS - 1);

/// The library and filter whose resizing a model was trained on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum ResizeFilter {
    /// Pillow 12's `BILINEAR`, which is torchvision's default.
    PillowBilinear,
    /// Pillow 12's `BICUBIC`.
    PillowBicubic,
}

impl ResizeFilter {
    fn support(self) -> f64 {
        match self {
            Self::PillowBilinear => 1.0,
            Self::PillowBicubic => 2.0,
        }
    }

    fn weight(self, distance: f64) -> f64 {
        const A: f64 = -0.5;
        let x = distance.abs();
        match self {
            _ if x >= self.support() => 0.0,
            Self::PillowBilinear => 1.0 - x,
            Self::PillowBicubic if x < 1.0 => ((A + 2.0) * x - (A + 3.0)) * x * x + 1.0,
            Self::PillowBicubic => (((x - 5.0) * x + 8.0) * x - 4.0) * A,
        }
    }
}

/// One axis of a resize. Each output sample has `stride` integers: its first input sample, its number of taps, and
/// their weights. The CUDA kernel reads the same table.
pub(crate) struct Taps {
    pub stride: usize,
    pub table: Vec<i32>,
}

impl Taps {
    pub fn stride(filter: ResizeFilter, inputs: usize, outputs: usize) -> usize {
        let reach = filter.support() * (inputs as f64 / outputs as f64).max(1.0);
        2 + 2 * reach.ceil() as usize + 1
    }

    pub fn new(filter: ResizeFilter, inputs: usize, outputs: usize) -> Self {
        let scale = inputs as f64 / outputs as f64;
        // Shrinking widens the filter, so that every input sample counts.
        let (reach, inverse_width) = (filter.support() * scale.max(1.0), 1.0 / scale.max(1.0));
        let stride = Self::stride(filter, inputs, outputs);
        let mut table = vec![0; outputs * stride];
        for (output, entry) in table.chunks_mut(stride).enumerate() {
            let centre = (output as f64 + 0.5) * scale;
            let taps = (centre - reach + 0.5) as usize..((centre + reach + 0.5) as usize).min(inputs);
            let weights = taps.clone().map(|input| filter.weight((input as f64 - centre + 0.5) * inverse_width));
            let total: f64 = weights.clone().sum();
            (entry[0], entry[1]) = (taps.start as i32, taps.len() as i32);
            for (fixed, weight) in entry[2..].iter_mut().zip(weights) {
                let scaled = weight / total * f64::from(1 << WEIGHT_BITS);
                *fixed = (scaled + 0.5f64.copysign(scaled)) as i32;
            }
        }
        Self { stride, table }
    }

    fn samples(&self) -> impl Iterator<Item = (usize, &[i32])> {
        self.table.chunks(self.stride).map(|entry| (entry[0] as usize, &entry[2..][..entry[1] as usize]))
    }
}

fn level(sum: i32) -> u8 {
    (sum >> WEIGHT_BITS).clamp(0, 255) as u8
}

/// The crop, stretched to `width` by `height`, as packed RGB.
pub(crate) fn resize_to_rgb(crop: &Crop, filter: ResizeFilter, width: usize, height: usize) -> Vec<u8> {
    let row_bytes = width * BYTES_PER_PIXEL;
    let across = Taps::new(filter, crop.region.width, width);
    let mut narrowed = Vec::with_capacity(crop.region.height * row_bytes);
    let mut pixels = vec![[0; BYTES_PER_PIXEL]; crop.region.width];
    for y in crop.region.top..crop.region.bottom() {
        crop.image.read_rgb(crop.region.left, y, &mut pixels);
        for (first, weights) in across.samples() {
            let mut sums = [HALF; 3];
            for (pixel, weight) in pixels[first..].iter().zip(weights) {
                sums = std::array::from_fn(|i| sums[i] + weight * i32::from(pixel[i]));
            }
            narrowed.extend(sums.map(level));
        }
    }

    let mut resized = Vec::with_capacity(height * row_bytes);
    let mut sums = vec![0; row_bytes];
    for (first, weights) in Taps::new(filter, crop.region.height, height).samples() {
        sums.fill(HALF);
        for (row, weight) in narrowed[first * row_bytes..].chunks(row_bytes).zip(weights) {
            sums.iter_mut().zip(row).for_each(|(sum, &value)| *sum += weight * i32::from(value));
        }
        resized.extend(sums.iter().copied().map(level));
    }
    resized
}
