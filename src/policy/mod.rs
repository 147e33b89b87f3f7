//! Who is forgotten: their prototypes, and the cosine above which a crop is taken to show them.

mod file;
mod recall;
mod vote;

use std::collections::BTreeMap;

use rayon::prelude::*;

pub use self::recall::Person;
pub use self::vote::TrackVote;
use crate::error::{Error, Result};
use crate::model::Model;
use crate::plan::Router;
use crate::similarity::{is_unit, similarity};

/// The most prototypes that a policy holds.
pub const MAX_PROTOTYPES: usize = 10_000;

/// Two people this alike are one person twice, or would push the automatic threshold out of everyone's reach.
const LOOK_ALIKE: f32 = 0.9;

/// Pictures of one person, as features.
#[derive(Clone, Copy)]
pub struct Enrolment<'a> {
    /// What the person is called in the policy. Enrolling a name again gives them one more prototype.
    pub name: &'a str,
    /// Each picture's embedding from a [`frozen`](crate::EngineOptions::frozen) engine.
    pub frozen: &'a [Vec<f32>],
    /// Each picture's embedding as a gallery stored it before: from an engine under an empty [`Policy`].
    pub stored: &'a [Vec<f32>],
    /// Whether the model's forget adapter was trained on this person. If not, their crops are suppressed.
    pub trained: bool,
}

#[derive(Clone)]
struct Prototype {
    name: String,
    trained: bool,
    frozen: Vec<f32>,
    stored: Vec<f32>,
    /// The frozen features that it is the mean of, kept so that recall can be checked after every change.
    samples: Vec<Vec<f32>>,
}

/// The people whom one model must not match. It holds biometric data, so a new file is readable only by its owner.
#[derive(Clone)]
pub struct Policy {
    frozen_fingerprint: String,
    model_fingerprint: String,
    dimension: usize,
    revision: u64,
    threshold: Option<f32>,
    /// Otherwise the threshold follows the paper's rule: the highest cosine between two people's prototypes.
    is_threshold_chosen: bool,
    prototypes: Vec<Prototype>,
}

fn refuse<T>(cause: impl Into<String>) -> Result<T> {
    Err(Error::Policy(cause.into()))
}

fn unit_mean<'a>(rows: impl Iterator<Item = &'a Vec<f32>>, dimension: usize) -> Vec<f32> {
    let mut sum = vec![0.0; dimension];
    rows.for_each(|row| sum.iter_mut().zip(row).for_each(|(sum, value)| *sum += value));
    let length = similarity(&sum, &sum).sqrt();
    sum.iter().map(|value| value / length).collect()
}

impl Policy {
    /// A policy for `model` that forgets nobody yet.
    pub fn new(model: &Model) -> Self {
        Self {
            frozen_fingerprint: model.frozen_fingerprint(),
            model_fingerprint: model.fingerprint(),
            dimension: model.dimension(),
            revision: 0,
            threshold: None,
            is_threshold_chosen: false,
            prototypes: Vec::new(),
        }
    }

    /// How many changes its file has had.
    pub fn revision(&self) -> u64 {
        self.revision
    }

    /// τ. With one person and none chosen there is none, and the policy cannot be used.
    pub fn threshold(&self) -> Option<f32> {
        self.threshold
    }

    /// Whether τ was calibrated or set. If not it is the paper's, which with few people catches many others.
    pub fn is_threshold_chosen(&self) -> bool {
        self.is_threshold_chosen
    }

    /// Fails unless the policy was made for `model`, or for a copy that differs only in adapted cameras.
    pub fn check_model(&self, model: &Model) -> Result<()> {
        if self.model_fingerprint == model.fingerprint() && self.dimension == model.dimension() {
            return Ok(());
        }
        let same_base = self.frozen_fingerprint == model.frozen_fingerprint();
        let other = if same_base { "the same network with other adapters, or none" } else { "another model" };
        refuse(format!("the policy was made for {other} (fingerprint {})", self.model_fingerprint))
    }

    /// Adds a prototype: the mean of the pictures' frozen features.
    pub fn add(&mut self, Enrolment { name, frozen, stored, trained }: Enrolment) -> Result<()> {
        if name.trim().is_empty() || self.prototypes.len() >= MAX_PROTOTYPES {
            return refuse(format!("a person needs a name, and a policy holds at most {MAX_PROTOTYPES} prototypes"));
        }
        if trained && self.model_fingerprint == self.frozen_fingerprint {
            return refuse("the model has no forget adapter for anyone to have been trained into");
        }
        let [mean, stored_mean] = [frozen, stored].map(|rows| unit_mean(rows.iter(), self.dimension));
        if !frozen.iter().chain(stored).chain([&mean, &stored_mean]).all(|row| is_unit(row, self.dimension)) {
            return refuse(format!(
                "{name:?} needs at least one picture, as unit embeddings of {} values",
                self.dimension
            ));
        }
        if !self.is_threshold_chosen {
            let others = self.prototypes.iter().filter(|other| other.name != name);
            let nearest =
                others.map(|other| (similarity(&mean, &other.frozen), other)).max_by(|a, b| a.0.total_cmp(&b.0));
            if let Some((cosine, other)) = nearest {
                if cosine > LOOK_ALIKE {
                    return refuse(format!(
                        "{name:?} and {:?} have a cosine of {cosine:.3}, which as the threshold would end forgetting for \
                         everyone. If they are one person, use one name; if not, choose a threshold",
                        other.name
                    ));
                }
                self.threshold = Some(self.threshold.map_or(cosine, |threshold| threshold.max(cosine)));
            }
        }
        let samples = frozen.to_vec();
        self.prototypes.push(Prototype { name: name.into(), trained, frozen: mean, stored: stored_mean, samples });
        Ok(())
    }

    /// Removes all of a person's prototypes.
    pub fn remove(&mut self, name: &str) -> Result<()> {
        self.check_name(name)?;
        self.prototypes.retain(|prototype| prototype.name != name);
        if !self.is_threshold_chosen {
            let nearest_earlier = |(index, one): (usize, &Prototype)| {
                let others = self.prototypes[..index].iter().filter(|other| other.name != one.name);
                others.map(|other| similarity(&one.frozen, &other.frozen)).reduce(f32::max)
            };
            // The last person keeps the threshold that they had, rather than none.
            let highest = self.prototypes.par_iter().enumerate().filter_map(nearest_earlier).reduce_with(f32::max);
            self.threshold = highest.or(self.threshold.filter(|_| !self.prototypes.is_empty()));
        }
        Ok(())
    }

    /// Fixes τ, which then stays as it is when people are added or removed.
    pub fn set_threshold(&mut self, threshold: f32) -> Result<()> {
        if !(-1.0..1.0).contains(&threshold) {
            return refuse(format!("the threshold is {threshold}, but must be at least -1 and below 1"));
        }
        (self.threshold, self.is_threshold_chosen) = (Some(threshold), true);
        Ok(())
    }

    /// Sets the lowest τ at which no more than `rate` of `retained`, the frozen features of other people, would be
    /// taken for someone in the policy. Returns how many would.
    pub fn calibrate(&mut self, retained: &[Vec<f32>], rate: f64) -> Result<usize> {
        if self.prototypes.is_empty() || !(rate > 0.0 && rate < 1.0) {
            return refuse("calibrating needs someone in the policy, and a false-route rate between 0 and 1");
        }
        let allowed = (rate * retained.len() as f64) as usize;
        if allowed == 0 || !retained.iter().all(|row| is_unit(row, self.dimension)) {
            let (needed, found) = (rate.recip().ceil(), retained.len());
            return refuse(format!(
                "a rate of {rate} needs this model's features of {needed} pictures, and there are {found}"
            ));
        }
        let best = |row: &Vec<f32>| {
            self.prototypes.iter().map(|prototype| similarity(row, &prototype.frozen)).fold(-1.0, f32::max)
        };
        let mut scores: Vec<_> = retained.par_iter().map(best).collect();
        scores.sort_by(|a, b| b.total_cmp(a));
        self.set_threshold(scores[allowed])?;
        Ok(scores.partition_point(|&score| score > scores[allowed]))
    }

    /// Whether a frozen feature is that of a picture that was enrolled, allowing for another device's rounding.
    pub fn was_enrolled(&self, frozen: &[f32]) -> bool {
        self.prototypes
            .iter()
            .flat_map(|prototype| &prototype.samples)
            .any(|sample| similarity(sample, frozen) > 0.9999)
    }

    fn check_name(&self, name: &str) -> Result<()> {
        if self.prototypes.iter().any(|prototype| prototype.name == name) {
            return Ok(());
        }
        refuse(format!("nobody in the policy is called {name:?}"))
    }

    fn by_name(&self) -> BTreeMap<&str, Vec<&Prototype>> {
        let mut people = BTreeMap::<_, Vec<_>>::new();
        self.prototypes.iter().for_each(|prototype| people.entry(prototype.name.as_str()).or_default().push(prototype));
        people
    }

    fn usable_threshold(&self) -> Result<f32> {
        match self.threshold {
            Some(threshold) => Ok(threshold),
            None if self.prototypes.is_empty() => Ok(1.0),
            None => refuse("the policy has one person and no threshold; calibrate it, or choose one"),
        }
    }

    pub(crate) fn router(&self, model: &Model) -> Result<Router> {
        self.check_model(model)?;
        let (trained, untrained): (Vec<_>, Vec<_>) = self.prototypes.iter().partition(|prototype| prototype.trained);
        let prototypes =
            trained.iter().chain(&untrained).flat_map(|prototype| prototype.frozen.iter().copied()).collect();
        Ok(Router { prototypes, trained: trained.len(), threshold: self.usable_threshold()? })
    }

    /// A test for whether a stored row shows `name`, or anyone in the policy. The rows' model must be the policy's.
    pub(crate) fn row_matcher(
        &self,
        fingerprint: &str,
        dimension: usize,
        name: Option<&str>,
    ) -> Result<impl Fn(&[f32]) -> bool + Sync> {
        if fingerprint != self.model_fingerprint || dimension != self.dimension {
            return refuse("the policy and the gallery were made for different models");
        }
        name.into_iter().try_for_each(|name| self.check_name(name))?;
        let threshold = self.usable_threshold()?;
        let chosen: Vec<_> =
            self.prototypes.iter().filter(|prototype| name.is_none_or(|name| prototype.name == name)).collect();
        Ok(move |row: &[f32]| chosen.iter().any(|prototype| similarity(row, &prototype.stored) > threshold))
    }
}

/// Names and prototypes stay out of logs.
impl std::fmt::Debug for Policy {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "Policy(revision {})", self.revision)
    }
}
