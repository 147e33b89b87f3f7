//! A crop as the network's first map: resized and normalised.

use super::isa::Isa;
use super::rewrite::for_each_pixel;
use crate::model::InputSpec;
use crate::pixels::Crop;

/// Pixels that make one long loop of whole vectors.
const ROW_PIXELS: usize = 128;

pub(super) fn fill(isa: Isa, input: &InputSpec, crop: &Crop, image: &mut [f32]) {
    let (levels, (scale, shift)) = (input.resized(crop), input.scale_and_shift());
    let (scales, shifts) = (scale.repeat(ROW_PIXELS), shift.repeat(ROW_PIXELS));
    for_each_pixel(
        isa,
        image,
        scales.len(),
        #[inline(always)]
        |_, offset, pixels| {
            for ((value, &level), (scale, shift)) in
                pixels.iter_mut().zip(&levels[offset..]).zip(scales.iter().zip(&shifts))
            {
                *value = f32::from(level) * scale + shift;
            }
        },
    );
}
