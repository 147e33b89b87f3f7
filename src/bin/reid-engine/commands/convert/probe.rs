//! Looks for wrong preprocessing with no labels: a network that is fed far outside its range sees every picture alike.

use reid_engine::internal::synthetic;
use reid_engine::{Crop, Device, Engine, Image, Model, PixelFormat};

use crate::commands::settings::Hardware;
use crate::terminal::note;

const PICTURES: usize = 6;
const SIZE: (usize, usize) = (64, 128);
/// Trained networks gave 0.5 to 0.75 with their own preprocessing, and over 0.99 with pixels scaled once too often.
const ALIKE: f32 = 0.98;
const ADVICE: &str = "so the preprocessing may be wrong; `convert --try DATASET` scores each preset";

/// It never stops a conversion, since the model may be meant for a larger machine.
pub fn warn_if_blind(model: &Model, hardware: &Hardware) {
    match mean_similarity(model, hardware) {
        Ok(Some(similarity)) if similarity < ALIKE => {}
        Ok(Some(similarity)) => note(format!(
            "warning: the model maps unlike pictures to nearly one point (similarity {similarity:.4}), {ADVICE}"
        )),
        Ok(None) => note(format!("warning: the model gives no embedding for plain pictures, {ADVICE}")),
        Err(cause) => note(format!("warning: the model was not tried on pictures: {cause}")),
    }
}

/// Over all pairs, unless a picture has no embedding.
fn mean_similarity(model: &Model, hardware: &Hardware) -> reid_engine::Result<Option<f32>> {
    // So few pictures are done before a GPU has started.
    let device = if hardware.device == Device::Auto { Device::Cpu } else { hardware.device };
    let mut engine = Engine::new(model, &hardware.options().device(device).max_batch(1))?;
    let pictures: Vec<_> = (0..PICTURES as u64).map(|seed| synthetic::picture(seed, SIZE.0, SIZE.1)).collect();
    let crops = pictures.iter().map(|pixels| Image::new(pixels, SIZE.0, SIZE.1, PixelFormat::Rgb).map(Crop::whole));
    let embeddings = engine.embed(&crops.collect::<Result<Vec<_>, _>>()?)?;
    let Ok(rows) = embeddings.iter().collect::<Result<Vec<_>, _>>() else { return Ok(None) };
    let pairs = rows.iter().enumerate().flat_map(|(index, a)| rows[..index].iter().map(move |b| (a, b)));
    let total: f32 = pairs.map(|(a, b)| a.iter().zip(*b).map(|(a, b)| a * b).sum::<f32>()).sum();
    Ok(Some(total / (PICTURES * (PICTURES - 1) / 2) as f32))
}
