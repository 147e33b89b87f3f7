//! Measures a camera's mean embedding and its match threshold, from unlabelled pictures and for any model.

use crate::adapt::{MIN_ADAPT_CROPS, check_new_name};
use crate::centre::Centre;
use crate::engine::{BoundingBox, Embeddings, Engine, EngineOptions, Frame, Slot};
use crate::error::{Error, Result};
use crate::model::{Camera, Model};
use crate::pixels::{Crop, Image, PixelFormat};
use crate::similarity::{add_scaled, normalise, similarity};
use crate::strangers::Strangers;

/// Every crop is dyed until there are this many, and then one in [`LATER_DYE_SPACING`].
const FIRST_DYED: usize = 256;
const LATER_DYE_SPACING: usize = 8;
/// The upper and the lower body, as shares of a crop's height, and the share of its width that they take.
const CLOTHES: [[f32; 2]; 2] = [[0.17, 0.5], [0.5, 0.92]];
const CLOTHES_ACROSS: [f32; 2] = [0.25, 0.75];

/// Gathers one camera's pictures, and gives a model that [centres](Model::is_centred) that camera's embeddings.
///
/// Part of every embedding is the camera's light and background. Subtracting the camera's mean removes most of that.
#[derive(Debug)]
pub struct Calibration {
    engine: Engine,
    name: String,
    domain: Option<String>,
    frames: Vec<Vec<(BoundingBox, Vec<f32>)>>,
    real: Mean,
    dyed: Mean,
    dyes: fastrand::Rng,
}

#[derive(Debug)]
struct Mean {
    sum: Vec<f32>,
    count: usize,
}

impl Mean {
    fn add(&mut self, embeddings: &Embeddings) {
        for row in embeddings.iter().flatten() {
            add_scaled(&mut self.sum, 1.0, row);
            self.count += 1;
        }
    }

    fn value(&self) -> Vec<f32> {
        self.sum.iter().map(|sum| sum / self.count as f32).collect()
    }

    /// One less the mean similarity of two different rows.
    fn spread(&self) -> f32 {
        let count = self.count as f32;
        1.0 - (similarity(&self.sum, &self.sum) - count) / (count * (count - 1.0))
    }
}

impl Calibration {
    /// Crops of five or more people reach this [`variety`](Self::variety), and those of one or two seldom do.
    pub const LEAST_VARIETY: f32 = 0.95;

    /// Starts an engine for the camera that will be called `name`. `domain` is the model's domain whose statistics the
    /// network is to use for it, in place of the mean path.
    pub fn new(model: &Model, options: &EngineOptions, name: &str, domain: Option<&str>) -> Result<Self> {
        check_new_name(model, name)?;
        let domain = model.domain_row(domain)?.checked_sub(1).map(|row| model.domains()[row].name.clone());
        let model = model.with_centring(false);
        // A model with adapters is centred as it embeds people who are not forgotten.
        let options = match model.has_adapters() {
            true => options.clone().forget(crate::Policy::new(&model)),
            false => options.clone().frozen(),
        };
        let [real, dyed] = [(); 2].map(|()| Mean { sum: vec![0.0; model.dimension()], count: 0 });
        let (engine, dyes) = (Engine::new(&model, &options)?, fastrand::Rng::with_seed(0));
        Ok(Self { engine, name: name.into(), domain, frames: Vec::new(), real, dyed, dyes })
    }

    /// The engine that it runs.
    pub fn engine(&self) -> &Engine {
        &self.engine
    }

    /// Adds crops in host memory. They count for the mean, but not for the threshold.
    pub fn add_crops(&mut self, crops: &[Crop]) -> Result<Embeddings> {
        self.add(crops.iter().copied().map(Ok).collect())
    }

    /// Adds the boxes of a frame in host memory. Those that lie apart show different people, which gives the threshold.
    pub fn add_frame(&mut self, frame: Frame) -> Result<Embeddings> {
        let embeddings = self.add(frame.slots().collect())?;
        let rows = frame.boxes.iter().zip(embeddings.iter());
        self.frames.push(rows.filter_map(|(&area, row)| Some((area, row.ok()?.to_vec()))).collect());
        Ok(embeddings)
    }

    fn add(&mut self, slots: Vec<Slot>) -> Result<Embeddings> {
        if slots.iter().flatten().any(|crop| crop.image.is_on_gpu()) {
            return Err(Error::InvalidInput("a camera is measured from pictures in host memory".into()));
        }
        let (domain, input) = (self.domain.as_deref(), self.engine.model().input().clone());
        let slots: Vec<_> = slots.into_iter().map(|slot| slot.map(|crop| Crop { domain, ..crop })).collect();
        let embeddings = self.engine.embed_slots(&slots)?;

        let numbered = slots.iter().flatten().zip(self.real.count..);
        let chosen = numbered.filter(|(_, number)| *number < FIRST_DYED || number % LATER_DYE_SPACING == 0);
        let pictures: Vec<_> = chosen.map(|(crop, _)| dye(input.resized(crop), input.width, &mut self.dyes)).collect();
        let images = pictures.iter().map(|pixels| Image::new(pixels, input.width, input.height, PixelFormat::Rgb));
        let dyed = images.map(|image| Ok(Crop { domain, ..Crop::whole(image?) })).collect::<Result<Vec<_>>>()?;
        self.dyed.add(&self.engine.embed(&dyed)?);
        self.real.add(&embeddings);
        Ok(embeddings)
    }

    /// How many crops it has embedded.
    pub fn crop_count(&self) -> usize {
        self.real.count
    }

    /// How unlike each other the crops are, where 1 is as unlike as they would be in clothes of random colours. The
    /// comparison makes the figure much the same for every model.
    pub fn variety(&self) -> f32 {
        self.real.spread() / self.dyed.spread()
    }

    /// Returns a copy of the model with the camera. Its fingerprint stays the same.
    ///
    /// It refuses a [`variety`](Self::variety) below `least_variety`, since the mean of a few people is mostly those
    /// people, and subtracting it would make everyone else look alike.
    pub fn finish(&self, least_variety: f32) -> Result<Model> {
        let refuse = |cause: String| Err(Error::InvalidInput(cause));
        if self.real.count < MIN_ADAPT_CROPS {
            return refuse(format!(
                "adapting needs at least {MIN_ADAPT_CROPS} crops, and there are {}",
                self.real.count
            ));
        }
        let Some(centre) = Centre::new(self.real.value()) else {
            return refuse("the crops show too few different people: they all have nearly one embedding".into());
        };
        if self.variety() < least_variety {
            return refuse(format!(
                "the crops show too few different people: their variety is {:.2}, and at least {least_variety} is needed",
                self.variety()
            ));
        }
        let zero = vec![0.0; centre.mean().len()];
        let [threshold, uncentred_threshold] = [centre.mean(), &zero].map(|mean| self.threshold_around(mean));
        let (name, domain) = (self.name.clone(), self.domain.clone());
        let camera = Camera { name, domain, threshold, uncentred_threshold, mean: String::new() };
        self.engine.model().with_camera(camera, &centre)
    }

    fn threshold_around(&self, mean: &[f32]) -> Option<f32> {
        let mut strangers = Strangers::default();
        for mut frame in self.frames.iter().cloned() {
            for (_, row) in &mut frame {
                add_scaled(row, -1.0, mean);
                normalise(row);
            }
            strangers.add_frame(&frame.iter().map(|(area, row)| (Some(*area), row.as_slice())).collect::<Vec<_>>());
        }
        strangers.threshold()
    }
}

/// Moves the mean colours of the upper and the lower body to random ones.
fn dye(mut pixels: Vec<u8>, width: usize, dyes: &mut fastrand::Rng) -> Vec<u8> {
    let within = |[start, end]: [f32; 2], size: usize| (start * size as f32) as usize..(end * size as f32) as usize;
    for (part, channel) in CLOTHES.into_iter().flat_map(|part| (0..3).map(move |channel| (part, channel))) {
        let rows = within(part, pixels.len() / (3 * width));
        let levels = rows.flat_map(|y| within(CLOTHES_ACROSS, width).map(move |x| 3 * (y * width + x) + channel));
        let mean = levels.clone().map(|at| f32::from(pixels[at])).sum::<f32>() / levels.clone().count() as f32;
        let shift = f32::from(dyes.u8(20..235)) - mean;
        levels.for_each(|at| pixels[at] = (f32::from(pixels[at]) + shift) as u8);
    }
    pixels
}
