//! SANER's measures: how far Rank-1 falls for the policy's people, and how well it holds for everyone else.

use std::collections::HashSet;

use anyhow::{Result, ensure};
use reid_engine::eval::Scores;
use reid_engine::{Engine, Model, Policy};

use super::evaluation::{Evaluation, embed};
use crate::record::Embedded;

/// All in percent.
#[derive(serde::Serialize)]
pub struct Forgetting {
    rank1_forgotten_before: f64,
    rank1_forgotten: f64,
    rank1_others_before: f64,
    rank1_others: f64,
    #[serde(rename = "H")]
    harmonic_mean: f64,
    false_routes: f64,
    misses: f64,
}

/// What the frozen model achieves, on everything but the pictures that were enrolled.
pub struct Before {
    forgotten_people: HashSet<usize>,
    items: HashSet<usize>,
    /// Each query that counts, as (trial, item), and whether its first result was right.
    queries: Vec<((usize, usize), bool)>,
}

fn percent(flags: impl Iterator<Item = bool>) -> f64 {
    let (hits, count) = flags.fold((0, 0), |(hits, count), flag| (hits + u32::from(flag), count + 1));
    100.0 * f64::from(hits) / f64::from(count.max(1))
}

impl Before {
    /// Takes the enrolled pictures out of `frozen`'s trials. They are known by their embeddings in float, so an
    /// evaluation in 8 bits needs an engine `in_float`.
    pub fn new(frozen: &mut Evaluation, model: &Model, policy: &Policy, in_float: Option<Engine>) -> Result<Self> {
        let people = policy.people();
        let forgotten_people: HashSet<_> =
            people.iter().filter_map(|person| frozen.dataset.person(&person.name)).collect();
        let Evaluation { dataset, embedded, .. } = frozen;
        let is_theirs = |&item: &usize| forgotten_people.contains(&dataset.items[item].person);
        let theirs: Vec<_> = (0..embedded.len()).filter(is_theirs).filter(|&it| embedded[it].row().is_some()).collect();
        let again = in_float.map(|engine| embed(dataset, theirs.clone(), &mut [engine])).transpose()?;
        let row = |item: usize| again.as_ref().map_or(&embedded[item], |again| &again[&item]).row();
        let uncentred = |item: usize| model.uncentred(dataset.items[item].domain.as_deref(), row(item)?).ok();
        let enrolled: HashSet<_> =
            theirs.into_iter().filter(|&item| uncentred(item).is_some_and(|row| policy.was_enrolled(&row))).collect();
        dataset.retain(|item| !enrolled.contains(&item));

        let scores = frozen.scores();
        let queries: Vec<_> =
            frozen.rankings(&scores).map(|(trial, item, ranking)| ((trial, item), ranking.first_rank == 1)).collect();
        let is_forgotten = |item: usize| forgotten_people.contains(&frozen.dataset.items[item].person);
        ensure!(
            queries.iter().any(|&((_, item), _)| is_forgotten(item)),
            "no query shows anyone in the policy: its names must be the data set's labels, with pictures that were not enrolled"
        );
        let items = frozen
            .dataset
            .trials
            .iter()
            .flat_map(|trial| trial.queries.iter().chain(&trial.gallery))
            .copied()
            .collect();
        Ok(Self { forgotten_people, items, queries })
    }

    /// A query that was suppressed, or whose matches all were, counts as a wrong first result.
    pub fn compare(&self, after: &Evaluation, scores: &Scores) -> Forgetting {
        let is_forgotten = |item: usize| self.forgotten_people.contains(&after.dataset.items[item].person);
        let hits: HashSet<_> =
            after.rankings(scores).filter(|query| query.2.first_rank == 1).map(|query| (query.0, query.1)).collect();
        let [[rank1_forgotten_before, rank1_forgotten], [rank1_others_before, rank1_others]] =
            [true, false].map(|forgotten| {
                let group = self.queries.iter().filter(|&&((_, item), _)| is_forgotten(item) == forgotten);
                [percent(group.clone().map(|query| query.1)), percent(group.map(|query| hits.contains(&query.0)))]
            });
        let matched = |item: usize| {
            matches!(after.embedded[item], Embedded::Suppressed | Embedded::Row { matched_policy: true, .. })
        };
        let [misses, false_routes] = [true, false].map(|forgotten| {
            percent(
                self.items
                    .iter()
                    .filter(|&&item| is_forgotten(item) == forgotten)
                    .map(|&item| matched(item) != forgotten),
            )
        });
        let fall = (rank1_forgotten_before - rank1_forgotten).max(0.0);
        let harmonic_mean = 2.0 * fall * rank1_others / (fall + rank1_others).max(f64::MIN_POSITIVE);
        Forgetting {
            rank1_forgotten_before,
            rank1_forgotten,
            rank1_others_before,
            rank1_others,
            harmonic_mean,
            false_routes,
            misses,
        }
    }
}

impl Forgetting {
    pub fn fields(&self) -> [(&'static str, String); 5] {
        [
            (
                "R-1_T",
                format!("{:.2}% for forgotten people, from {:.2}%", self.rank1_forgotten, self.rank1_forgotten_before),
            ),
            ("R-1_O", format!("{:.2}% for everyone else, from {:.2}%", self.rank1_others, self.rank1_others_before)),
            ("H", format!("{:.2}", self.harmonic_mean)),
            ("False routes", format!("{:.2}% of everyone else's pictures", self.false_routes)),
            ("Misses", format!("{:.2}% of forgotten people's pictures", self.misses)),
        ]
    }
}
