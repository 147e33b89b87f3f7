//! Labelled images, and which of them each trial uses as queries and as gallery.

mod label_table;
mod labels;
pub mod layouts;
mod splits;

use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::path::PathBuf;

use anyhow::{Result, ensure};

pub struct Item {
    pub path: PathBuf,
    pub person: usize,
    pub camera: usize,
    /// Whether `--query-domain` applies to it, rather than `--gallery-domain`.
    pub is_query_side: bool,
    /// The one that it is embedded in.
    pub domain: Option<String>,
}

/// Indices into the items.
pub struct Trial {
    pub queries: Vec<usize>,
    pub gallery: Vec<usize>,
}

#[derive(Default)]
pub struct Dataset {
    pub protocol: String,
    pub items: Vec<Item>,
    pub trials: Vec<Trial>,
    labels: HashMap<String, usize>,
}

impl Dataset {
    /// Adds (path, person, camera) images, and returns their indices.
    pub fn add(&mut self, images: Vec<(PathBuf, String, String)>, is_query_side: bool) -> Range<usize> {
        let start = self.items.len();
        for (path, person, camera) in images {
            let (person, camera) = (self.number(person), self.number(camera));
            self.items.push(Item { path, person, camera, is_query_side, domain: None });
        }
        start..self.items.len()
    }

    fn number(&mut self, label: String) -> usize {
        let next = self.labels.len();
        *self.labels.entry(label).or_insert(next)
    }

    /// The number of the person with this label. Published sets' labels are numbers, which may be padded with zeros.
    pub fn person(&self, label: &str) -> Option<usize> {
        self.labels.get(label).or_else(|| self.labels.get(&label.parse::<i64>().ok()?.to_string())).copied()
    }

    /// Puts each item in the domain whose name is `pattern`, with its camera's label in place of `{}`.
    pub fn take_domains_from_cameras(&mut self, pattern: &str) -> Result<()> {
        let cameras: HashSet<_> = self.items.iter().map(|item| item.camera).collect();
        ensure!(cameras.len() < self.items.len(), "its images have no cameras to take domains from");
        let labels: HashMap<_, _> = self.labels.iter().map(|(label, &number)| (number, label)).collect();
        self.items.iter_mut().for_each(|item| item.domain = Some(pattern.replace("{}", labels[&item.camera])));
        Ok(())
    }

    /// Keeps only these items in the trials.
    pub fn retain(&mut self, keep: impl Fn(usize) -> bool) {
        for items in self.trials.iter_mut().flat_map(|trial| [&mut trial.queries, &mut trial.gallery]) {
            items.retain(|&item| keep(item));
        }
    }

    pub fn with_trials(self, protocol: &str, trials: impl IntoIterator<Item = Trial>) -> Self {
        Self { protocol: protocol.into(), trials: trials.into_iter().collect(), ..self }
    }

    pub fn with_one_trial(self, protocol: &str, queries: Range<usize>, gallery: Range<usize>) -> Self {
        self.with_trials(protocol, [Trial { queries: queries.collect(), gallery: gallery.collect() }])
    }
}
