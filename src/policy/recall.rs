//! How well a policy still recognises each of its people.

use std::collections::HashMap;

use super::prototype::{Prototype, pulled};
use super::{Policy, refuse};
use crate::error::Result;
use crate::similarity::{add_scaled, similarity, unit};

/// Someone in a policy.
#[derive(Clone, Debug, PartialEq, serde::Serialize)]
#[non_exhaustive]
pub struct Person {
    /// What they were enrolled as.
    pub name: String,
    /// Whether their crops go through the forget adapter. If not, some or all are suppressed.
    pub trained: bool,
    /// How many times they were enrolled.
    pub prototypes: usize,
    /// How many pictures those enrolments had.
    pub images: usize,
    /// The policy's τ, or a lower one that they have kept.
    pub threshold: Option<f32>,
    /// The share of those pictures that would be recognised from the others alone. It needs two pictures and a threshold.
    pub recall: Option<f64>,
}

/// Each picture's best cosine with its person's prototypes, were it not part of them.
fn held_out_scores(own: &[&Prototype], has_one_mean: bool) -> Vec<f32> {
    let directions: Vec<Vec<_>> =
        own.iter().map(|prototype| prototype.frozen.directions(has_one_mean).collect()).collect();
    let mut scores = Vec::new();
    for (index, Prototype { frozen, .. }) in own.iter().enumerate() {
        let mut sum = vec![0.0; frozen.mean.len()];
        frozen.samples.iter().for_each(|sample| add_scaled(&mut sum, 1.0, sample));
        for (held_out, sample) in frozen.samples.iter().enumerate() {
            let mut rest = sum.clone();
            add_scaled(&mut rest, -1.0, sample);
            let rest = unit(&rest);
            let pictures = frozen.matched_samples().filter(|&(other, _)| other != held_out && !has_one_mean);
            let within =
                pictures.map(|(_, other)| pulled(other, &rest)).chain((frozen.samples.len() > 1).then(|| rest.clone()));
            let others = directions.iter().enumerate().filter(|&(other, _)| other != index).flat_map(|(_, rows)| rows);
            let all = within.map(|row| similarity(sample, &row)).chain(others.map(|row| similarity(sample, row)));
            scores.extend(all.reduce(f32::max));
        }
    }
    scores
}

impl Policy {
    /// Everyone in the policy, by name.
    pub fn people(&self) -> Vec<Person> {
        let describe = |(name, mut own): (&str, Vec<&Prototype>)| {
            let threshold = own[0].own_threshold.or(self.threshold);
            own.retain(|prototype| prototype.is_primary());
            let scores = held_out_scores(&own, self.has_one_mean);
            let share_above =
                |threshold| scores.iter().filter(|&&score| score > threshold).count() as f64 / scores.len() as f64;
            Person {
                name: name.into(),
                trained: own.iter().all(|prototype| prototype.trained),
                prototypes: own.len(),
                threshold,
                images: own.iter().map(|prototype| prototype.frozen.samples.len()).sum(),
                recall: threshold.filter(|_| !scores.is_empty()).map(share_above),
            }
        };
        self.by_name().into_iter().map(describe).collect()
    }

    /// Fails if someone's recall is below the `least` for their name, unless it was no better in `before`.
    pub fn check_recall(&self, before: &[Person], least: impl Fn(&str) -> f64) -> Result<()> {
        let earlier: HashMap<_, _> = before.iter().filter_map(|person| Some((&person.name, person.recall?))).collect();
        for Person { name, recall, .. } in self.people() {
            let least = least(&name);
            if let Some(recall) =
                recall.filter(|&recall| recall < least.min(earlier.get(&name).copied().unwrap_or(1.0)))
            {
                return refuse(format!(
                    "refused, because at a threshold of {:.3} only {:.0}% of the pictures of {name:?} would be recognised, \
                     and the least allowed is {:.0}%. Check for someone enrolled under two names, or a name with pictures \
                     of several people",
                    self.threshold.unwrap_or_default(),
                    100.0 * recall,
                    100.0 * least,
                ));
            }
        }
        Ok(())
    }
}
