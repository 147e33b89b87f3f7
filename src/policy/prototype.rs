//! One enrolment of one person, and the directions that a crop is compared with.

use crate::similarity::{add_scaled, similarity, unit};

/// An enrolment with more pictures is matched by an even sample of them.
const MOST_PICTURES_MATCHED: usize = 64;
/// Each picture is pulled this much towards its enrolment's mean, which takes out some of what is only that picture's.
const PULL: f32 = 0.5;

/// Pictures' embeddings of one kind, and their unit mean.
#[derive(Clone)]
pub(super) struct Features {
    pub mean: Vec<f32>,
    pub samples: Vec<Vec<f32>>,
}

#[derive(Clone)]
pub(super) struct Prototype {
    pub name: String,
    pub trained: bool,
    /// The statistics that it was embedded with, if that is known. The mean path's are called "".
    pub domain: Option<String>,
    /// It keeps the threshold that it had when someone else was enrolled with a higher one.
    pub own_threshold: Option<f32>,
    pub frozen: Features,
    /// As a gallery holds them. It has no samples if they are the frozen ones, or were not kept.
    pub stored: Features,
}

impl Features {
    pub fn of(samples: &[Vec<f32>], dimension: usize) -> Self {
        let mut sum = vec![0.0; dimension];
        samples.iter().for_each(|row| add_scaled(&mut sum, 1.0, row));
        let length = similarity(&sum, &sum).sqrt();
        Self { mean: sum.iter().map(|value| value / length).collect(), samples: samples.to_vec() }
    }

    /// With their indices. One picture is its own mean.
    pub fn matched_samples(&self) -> impl Iterator<Item = (usize, &Vec<f32>)> {
        let count = if self.samples.len() > 1 { self.samples.len() } else { 0 };
        self.samples[..count].iter().enumerate().step_by(count.div_ceil(MOST_PICTURES_MATCHED).max(1))
    }

    pub fn directions(&self, has_one_mean: bool) -> impl Iterator<Item = Vec<f32>> {
        let pictures =
            self.matched_samples().filter(move |_| !has_one_mean).map(|(_, sample)| pulled(sample, &self.mean));
        [self.mean.clone()].into_iter().chain(pictures)
    }
}

pub(super) fn pulled(sample: &[f32], mean: &[f32]) -> Vec<f32> {
    let mut sum = sample.to_vec();
    add_scaled(&mut sum, PULL, mean);
    unit(&sum)
}

impl Prototype {
    pub fn as_stored(&self) -> &Features {
        if self.stored.mean == self.frozen.mean { &self.frozen } else { &self.stored }
    }

    /// Whether it counts for its person's pictures and recall. Its twins in other domains are the same pictures.
    pub fn is_primary(&self) -> bool {
        self.domain.as_deref().is_none_or(str::is_empty)
    }
}
