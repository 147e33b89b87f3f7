//! An even sample of many pictures, for the commands that measure a model on a site's crops.

use std::path::PathBuf;

use image::RgbImage;
use reid_engine::{Model, source};

use super::{decode_all, report_failure};
use crate::inputs::files;

/// The crops stay in memory, and more than this would not make a measurement steadier.
const MOST_CROPS: usize = 2000;

/// The pictures that can be read, of an even sample, and how many cannot.
pub fn decode_sample(model: &Model, roots: &[PathBuf]) -> (Vec<RgbImage>, usize) {
    let spacing = files::walk_all(roots).count().div_ceil(MOST_CROPS).max(1);
    let inputs: Vec<_> = files::walk_all(roots).step_by(spacing).collect();
    let decoded = inputs.iter().zip(decode_all(model.input(), &inputs));
    let report = |input: &files::Input, cause: String| report_failure(source::name_of(&input.path), &cause);
    let images: Vec<_> =
        decoded.filter_map(|(input, image)| image.map_err(|cause| report(input, cause)).ok()).collect();
    let failed = inputs.len() - images.len();
    (images, failed)
}
