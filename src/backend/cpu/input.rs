//! A crop as the network's first map: resized and normalised.

use crate::model::InputSpec;
use crate::pixels::Crop;

pub(super) fn fill(input: &InputSpec, crop: &Crop, image: &mut [f32]) {
    let (levels, (scale, shift)) = (input.resized(crop), input.scale_and_shift());
    for (pixel, levels) in image.as_chunks_mut::<3>().0.iter_mut().zip(levels.as_chunks::<3>().0) {
        *pixel = std::array::from_fn(|i| f32::from(levels[i]) * scale[i] + shift[i]);
    }
}
