//! How well a policy still recognises each of its people.

use std::collections::HashMap;

use super::{Policy, Prototype, refuse};
use crate::error::Result;
use crate::similarity::similarity;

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
    /// The share of those pictures that would be recognised from the others alone. It needs two pictures and a threshold.
    pub recall: Option<f64>,
}

/// Each picture's best cosine with its person's prototypes, were it not part of them.
fn held_out_scores(own: &[&Prototype]) -> Vec<f32> {
    let mut scores = Vec::new();
    for (index, prototype) in own.iter().enumerate() {
        let column_sum = |c: usize| prototype.samples.iter().map(|sample| sample[c]).sum();
        let sum: Vec<f32> = (0..prototype.frozen.len()).map(column_sum).collect();
        for sample in &prototype.samples {
            let rest: Vec<_> = sum.iter().zip(sample).map(|(sum, value)| sum - value).collect();
            let with_rest =
                (prototype.samples.len() > 1).then(|| similarity(sample, &rest) / similarity(&rest, &rest).sqrt());
            let others = own.iter().enumerate().filter(|&(other, _)| other != index);
            scores.extend(others.map(|(_, other)| similarity(sample, &other.frozen)).chain(with_rest).reduce(f32::max));
        }
    }
    scores
}

impl Policy {
    /// Everyone in the policy, by name.
    pub fn people(&self) -> Vec<Person> {
        let describe = |(name, own): (&str, Vec<&Prototype>)| {
            let scores = held_out_scores(&own);
            let share_above =
                |threshold| scores.iter().filter(|&&score| score > threshold).count() as f64 / scores.len() as f64;
            Person {
                name: name.into(),
                trained: own.iter().all(|prototype| prototype.trained),
                prototypes: own.len(),
                images: own.iter().map(|prototype| prototype.samples.len()).sum(),
                recall: self.threshold.filter(|_| !scores.is_empty()).map(share_above),
            }
        };
        self.by_name().into_iter().map(describe).collect()
    }

    /// Fails if someone's recall is below `least`, unless it was no better in `before`.
    pub(super) fn check_recall(&self, before: &[Person], least: f64) -> Result<()> {
        let earlier: HashMap<_, _> = before.iter().filter_map(|person| Some((&person.name, person.recall?))).collect();
        for Person { name, recall, .. } in self.people() {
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
