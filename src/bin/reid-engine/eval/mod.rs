//! `reid-engine eval`

mod charts;
mod dataset;
mod label_table;
mod layouts;
mod report;
mod splits;
mod summary;

use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use reid_engine::eval::{Sample, Scores};
use reid_engine::{AtomicFile, Engine};

use self::dataset::{Dataset, Trial};
use self::summary::Summary;
use crate::settings::Settings;
use crate::terminal::{print_fields, print_json};
use crate::{Outcome, pipeline};

#[derive(clap::Args)]
pub struct Arguments {
    /// A published data set's folder, a folder with one folder for each person, or a CSV of path, person and camera
    dataset: PathBuf,
    /// How queries and gallery are drawn
    #[arg(long, value_enum, default_value = "standard")]
    protocol: layouts::Protocol,
    /// Report the similarity that this share of different-person pairs reach
    #[arg(long, value_name = "RATE", default_value = "0.001")]
    false_match_rate: f64,
    /// Write one page with the CMC curve, the score histograms and the worst queries
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Use this domain's statistics for every image
    #[arg(long, value_name = "NAME")]
    domain: Option<String>,
    /// Use this domain's statistics for the queries, or the first of two views
    #[arg(long, value_name = "NAME", conflicts_with = "domain")]
    query_domain: Option<String>,
    /// Use this domain's statistics for the gallery, or the second of two views
    #[arg(long, value_name = "NAME", conflicts_with = "domain")]
    gallery_domain: Option<String>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    settings: Settings,
}

/// A data set whose trials name only images that have an embedding.
pub struct Evaluation {
    dataset: Dataset,
    /// Empty for an image that failed.
    embeddings: Vec<Vec<f32>>,
}

impl Evaluation {
    /// `domains` are those of the query side and of the gallery side.
    fn new(mut dataset: Dataset, engine: &mut Engine, domains: [Option<&str>; 2]) -> Result<Self> {
        let progress = pipeline::progress_bar(|| dataset.items.len())?;
        let mut embeddings = Vec::new();
        for side in dataset.items.chunk_by(|a, b| a.is_query_side == b.is_query_side) {
            let domain = domains[usize::from(!side[0].is_query_side)];
            pipeline::embed_files(
                engine,
                side.iter().map(|item| item.path.clone().into()),
                domain,
                &progress,
                |_, row| {
                    embeddings.push(row.unwrap_or_default());
                    Ok(())
                },
            )?;
        }
        for items in dataset.trials.iter_mut().flat_map(|trial| [&mut trial.queries, &mut trial.gallery]) {
            items.retain(|&item| !embeddings[item].is_empty());
        }
        Ok(Self { dataset, embeddings })
    }

    fn sample(&self, item: usize) -> Sample<'_> {
        let labels = &self.dataset.items[item];
        Sample { embedding: &self.embeddings[item], person: labels.person, camera: labels.camera }
    }

    /// Every split has as many queries, so pooling them gives the mean over splits.
    fn scores(&self) -> Scores {
        let samples = |items: &[usize]| items.iter().map(|&item| self.sample(item)).collect::<Vec<_>>();
        let of_trial = |trial: &Trial| Scores::new(&samples(&trial.queries), &samples(&trial.gallery));
        self.dataset.trials.iter().map(of_trial).fold(Scores::default(), Scores::followed_by)
    }

    fn failures(&self) -> usize {
        self.embeddings.iter().filter(|embedding| embedding.is_empty()).count()
    }
}

pub fn run(arguments: &Arguments) -> Result<Outcome> {
    let (rate, name) = (arguments.false_match_rate, arguments.dataset.display().to_string());
    ensure!(rate > 0.0 && rate < 1.0, "the false-match rate is {rate}, but must lie between 0 and 1");
    let model = arguments.settings.load_model()?;
    let domains = [&arguments.query_domain, &arguments.gallery_domain]
        .map(|side| side.as_deref().or(arguments.domain.as_deref()));
    domains.into_iter().flatten().try_for_each(|name| model.check_domain(name))?;
    let dataset = layouts::read(&arguments.dataset, arguments.protocol)?;
    ensure!(
        domains[0] == domains[1] || dataset.items.iter().any(|item| !item.is_query_side),
        "{name}: its images are both queries and gallery, so use --domain"
    );
    let page = arguments.html.as_ref().map(AtomicFile::create).transpose()?;

    let evaluation = Evaluation::new(dataset, &mut arguments.settings.start(&model)?, domains)?;
    let scores = evaluation.scores();
    ensure!(scores.scored_queries() > 0, "{name}: no query has a match from another camera");
    ensure!(scores.different_people.total() > 0, "{name}: it shows only one person");
    let summary = Summary::new(&evaluation, &scores, rate);

    if let Some(mut page) = page {
        let html = report::render(&name, model.architecture(), &evaluation, &scores, &summary);
        page.write_all(html.as_bytes()).with_context(|| page.destination().display().to_string())?;
        page.commit()?;
    }
    if arguments.json { print_json(&serde_json::json!(summary)) } else { print_fields(&summary.fields()) }?;
    Ok(Outcome::with_failures(evaluation.failures()))
}
