//! A data set with its embeddings.

use std::collections::BTreeMap;

use anyhow::Result;
use reid_engine::Engine;
use reid_engine::eval::{Ranking, Sample, Scores};

use crate::inputs::dataset::{Dataset, Trial};
use crate::pipeline;
use crate::record::Embedded;

/// Its trials name only images that have an embedding.
pub struct Evaluation {
    pub dataset: Dataset,
    pub embedded: Vec<Embedded>,
    reranks: bool,
}

/// Embeds some of a data set's items. The last of `engines` takes those that are only in the gallery.
pub fn embed(dataset: &Dataset, mut order: Vec<usize>, engines: &mut [Engine]) -> Result<BTreeMap<usize, Embedded>> {
    let (items, progress, last) = (&dataset.items, pipeline::progress_bar(|| order.len())?, engines.len() - 1);
    let kind = |&item: &usize| (if items[item].is_query_side { 0 } else { last }, items[item].domain.as_deref());
    order.sort_by_key(kind);
    let mut embedded = BTreeMap::new();
    for part in order.chunk_by(|a, b| kind(a) == kind(b)) {
        let (inputs, mut indices) = (part.iter().map(|&item| items[item].path.clone().into()), part.iter());
        let (engine, domain) = kind(&part[0]);
        pipeline::embed_files(&mut engines[engine], inputs, domain, None, &progress, |_, outcome| {
            embedded.extend(indices.next().map(|&item| (item, outcome)));
            Ok(())
        })?;
    }
    Ok(embedded)
}

impl Evaluation {
    pub fn new(mut dataset: Dataset, engines: &mut [Engine], reranks: bool) -> Result<Self> {
        let embedded: Vec<_> = embed(&dataset, (0..dataset.items.len()).collect(), engines)?.into_values().collect();
        dataset.retain(|item| embedded[item].row().is_some());
        Ok(Self { dataset, embedded, reranks })
    }

    pub fn sample(&self, item: usize) -> Sample<'_> {
        let labels = &self.dataset.items[item];
        Sample {
            embedding: self.embedded[item].row().unwrap_or_default(),
            person: labels.person,
            camera: labels.camera,
        }
    }

    /// Every split has as many queries, so pooling them gives the mean over splits.
    pub fn scores(&self) -> Scores {
        let samples = |items: &[usize]| items.iter().map(|&item| self.sample(item)).collect::<Vec<_>>();
        let score = if self.reranks { Scores::reranked } else { Scores::new };
        let of_trial = |trial: &Trial| score(&samples(&trial.queries), &samples(&trial.gallery));
        self.dataset.trials.iter().map(of_trial).fold(Scores::default(), Scores::followed_by)
    }

    /// Each query that counts in `scores`: its trial's index, its item and its ranking.
    pub fn rankings<'a>(&'a self, scores: &'a Scores) -> impl Iterator<Item = (usize, usize, &'a Ranking)> {
        let trials = self.dataset.trials.iter().enumerate();
        let queries = trials.flat_map(|(index, trial)| trial.queries.iter().map(move |&query| (index, query)));
        queries.zip(&scores.rankings).filter_map(|((trial, query), ranking)| Some((trial, query, ranking.as_ref()?)))
    }

    pub fn failures(&self) -> usize {
        self.embedded.iter().filter(|embedded| embedded.error().is_some()).count()
    }
}
