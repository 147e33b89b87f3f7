//! `reid-engine eval`

mod charts;
mod evaluation;
mod forgetting;
mod report;
mod summary;

use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use reid_engine::Precision;
use reid_engine::internal::AtomicFile;

use self::evaluation::Evaluation;
use self::forgetting::Before;
use self::summary::Summary;
use crate::commands::settings::{DomainChoice, Forget, Settings, centred_for};
use crate::inputs::dataset::layouts;
use crate::outcome::Outcome;
use crate::outputs::html;
use crate::outputs::overwrite::Overwrite;
use crate::terminal::{Printout, print_fields, print_json};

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
    #[command(flatten)]
    overwrite: Overwrite,
    #[command(flatten)]
    domain: DomainChoice,
    /// Use this domain's statistics for the queries, or the first of two views
    #[arg(long, value_name = "NAME", conflicts_with = "domain")]
    query_domain: Option<String>,
    /// Use this domain's statistics for the gallery, or the second of two views
    #[arg(long, value_name = "NAME", conflicts_with = "domain")]
    gallery_domain: Option<String>,
    /// Put each picture in the domain that its camera names. In a PATTERN such as 'site/c{}', {} is the camera's label
    #[arg(long, value_name = "PATTERN", num_args = 0..=1, require_equals = true, default_missing_value = "{}")]
    #[arg(conflicts_with_all = ["domain", "query_domain", "gallery_domain"])]
    camera_domains: Option<String>,
    /// Embed the gallery in this precision and the queries in --precision, as when a stored gallery is searched
    #[arg(long, value_name = "PRECISION")]
    gallery_precision: Option<Precision>,
    /// Rank by k-reciprocal neighbours, in place of the cosine alone
    #[arg(long)]
    rerank: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    forget: Forget,
    #[command(flatten)]
    settings: Settings,
}

pub fn run(arguments: &Arguments) -> Result<Outcome> {
    let (rate, name) = (arguments.false_match_rate, arguments.dataset.display().to_string());
    ensure!(rate > 0.0 && rate < 1.0, "the false-match rate is {rate}, but must lie between 0 and 1");
    let model = arguments.settings.load_model()?;
    let domains =
        [&arguments.query_domain, &arguments.gallery_domain].map(|side| side.as_deref().or(arguments.domain.name()));
    domains.into_iter().flatten().try_for_each(|name| model.check_domain(name))?;
    // A wrong policy should fail before a large data set is listed.
    arguments.forget.load(&model)?;
    let mut dataset = layouts::read(&arguments.dataset, arguments.protocol)?;
    let has_sides = dataset.items.iter().any(|item| !item.is_query_side);
    ensure!(domains[0] == domains[1] || has_sides, "{name}: its images are both queries and gallery, so use --domain");
    ensure!(
        arguments.gallery_precision.is_none() || has_sides,
        "{name}: its images are both queries and gallery, so use --precision"
    );
    dataset.items.iter_mut().for_each(|item| item.domain = domains[usize::from(!item.is_query_side)].map(String::from));
    let from_cameras =
        arguments.camera_domains.iter().try_for_each(|pattern| dataset.take_domains_from_cameras(pattern));
    from_cameras.context(name.clone())?;
    let model = centred_for(&model, dataset.items.iter().map(|item| item.domain.as_deref()))?;
    let policy = arguments.forget.load_for(&model, dataset.items.iter().map(|item| item.domain.as_deref()))?;
    if let Some(path) = &arguments.html {
        let named = [Some(arguments.dataset.as_path()), arguments.settings.source.path(), arguments.forget.path()];
        let inputs = named.into_iter().flatten().chain(dataset.items.iter().map(|item| item.path.as_path()));
        arguments.overwrite.check(path, inputs, html::recognise)?;
    }
    let page = arguments.html.as_ref().map(AtomicFile::create).transpose()?;

    let (settings, mut engines) = (&arguments.settings, vec![arguments.settings.start(&model, None)?]);
    engines.extend(arguments.gallery_precision.map(|it| settings.start_beside(&engines[0], it)).transpose()?);
    let mut evaluation = Evaluation::new(dataset, &mut engines, arguments.rerank)?;
    let mut before = None;
    if let Some(policy) = &policy {
        let is_rounded = engines.iter().any(|engine| engine.precision() == Precision::Int8);
        let in_float = is_rounded.then(|| settings.start_beside(&engines[0], Precision::Float)).transpose()?;
        before = Some(Before::new(&mut evaluation, &model, policy, in_float).context(name.clone())?);
        engines = engines.into_iter().map(|engine| settings.restart(engine, Some(policy))).collect::<Result<_>>()?;
        evaluation = Evaluation::new(evaluation.dataset, &mut engines, arguments.rerank)?;
    }
    let scores = evaluation.scores();
    ensure!(scores.scored_queries() > 0, "{name}: no query has a match from another camera");
    ensure!(scores.different_people.total() > 0, "{name}: it shows only one person");
    let summary = Summary::new(&evaluation, &scores, rate, before.map(|before| before.compare(&evaluation, &scores)));

    if let Some(mut page) = page {
        let html = report::render(&name, model.architecture(), &evaluation, &scores, &summary);
        page.write_all(html.as_bytes()).with_context(|| page.destination().display().to_string())?;
        page.commit()?;
    }
    let print =
        || if arguments.json { print_json(&serde_json::json!(summary)) } else { print_fields(&summary.fields()) };
    Printout::after(arguments.html.as_deref(), print)?;
    Ok(Outcome::with_failures(evaluation.failures()))
}
