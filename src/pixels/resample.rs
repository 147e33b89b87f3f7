//! Resizing on the host: the horizontal pass, and then the vertical one. Pillow keeps 8 bits between them, and OpenCV
//! whole sums.

use super::taps::{ResizeFilter, Taps, WEIGHT_BITS};
use super::{BYTES_PER_PIXEL, Crop};

const HALF: i32 = 1 << (WEIGHT_BITS - 1);

fn level(sum: i32) -> u8 {
    ((sum + HALF) >> WEIGHT_BITS).clamp(0, 255) as u8
}

/// The crop, stretched to `width` by `height`, as packed RGB.
pub(crate) fn resize_to_rgb(crop: &Crop, filter: ResizeFilter, width: usize, height: usize) -> Vec<u8> {
    let (down, row_len) = (Taps::down(filter, crop.region.height, height), width * BYTES_PER_PIXEL);
    match filter {
        ResizeFilter::PillowBilinear | ResizeFilter::PillowBicubic => {
            blend_rows(&narrow(crop, filter, width, level), row_len, &down)
        }
        ResizeFilter::OpencvCubic => blend_rows(&narrow(crop, filter, width, |sum| sum), row_len, &down),
        ResizeFilter::OpencvLinear => {
            blend_two_rows(&narrow(crop, filter, width, |sum| (sum >> 4) as i16), row_len, &down)
        }
    }
}

fn narrow<T>(crop: &Crop, filter: ResizeFilter, width: usize, keep: impl Fn(i32) -> T) -> Vec<T> {
    let across = Taps::across(filter, crop.region.width, width);
    let mut narrowed = Vec::with_capacity(crop.region.height * width * BYTES_PER_PIXEL);
    let mut pixels = vec![[0; BYTES_PER_PIXEL]; crop.region.width];
    for y in crop.region.top..crop.region.bottom() {
        crop.image.read_rgb(crop.region.left, y, &mut pixels);
        for (first, weights) in across.samples() {
            let mut sums = [0; 3];
            for (pixel, weight) in pixels[first..].iter().zip(weights) {
                sums = std::array::from_fn(|i| sums[i] + weight * i32::from(pixel[i]));
            }
            narrowed.extend(sums.map(&keep));
        }
    }
    narrowed
}

fn blend_rows<T: Copy + Into<i32>>(rows: &[T], row_len: usize, down: &Taps) -> Vec<u8> {
    let (mut resized, mut sums) = (Vec::with_capacity(down.table.len() / down.stride * row_len), vec![0; row_len]);
    for (first, weights) in down.samples() {
        sums.fill(0);
        for (row, weight) in rows[first * row_len..].chunks(row_len).zip(weights) {
            sums.iter_mut().zip(row).for_each(|(sum, &value)| *sum += weight * value.into());
        }
        resized.extend(sums.iter().copied().map(level));
    }
    resized
}

/// OpenCV's linear filter cuts each product short, to keep it in 16 bits.
fn blend_two_rows(rows: &[i16], row_len: usize, down: &Taps) -> Vec<u8> {
    let of_row = |entry: &[i32]| {
        let [upper, lower] = [entry[0], entry[0] + entry[1] - 1].map(|row| &rows[row as usize * row_len..][..row_len]);
        let (upper_weight, lower_weight) = (entry[2], entry[3]);
        let blend = move |(&upper, &lower): (&i16, &i16)| {
            ((((upper_weight * i32::from(upper)) >> 16) + ((lower_weight * i32::from(lower)) >> 16) + 2) >> 2) as u8
        };
        upper.iter().zip(lower).map(blend)
    };
    down.table.chunks(down.stride).flat_map(of_row).collect()
}
