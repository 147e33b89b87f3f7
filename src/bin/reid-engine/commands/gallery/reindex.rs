//! `reid-engine gallery reindex`

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use reid_engine::{Engine, Gallery, GalleryWriter, Model, Policy, Removal, Row};
use serde_json::json;

use crate::commands::archive;
use crate::commands::settings::{DomainChoice, Forget, Settings, centred_for};
use crate::outcome::Outcome;
use crate::outputs::pictures::has_changed;
use crate::pipeline::{embed_sources, progress_bar};
use crate::record::Embedded;
use crate::terminal::{Printout, note, print_json};
use reid_engine::source::Place;

/// Their embeddings are in memory together.
const ROWS_AT_ONCE: usize = 50_000;

#[derive(clap::Args)]
pub struct Arguments {
    /// A gallery, or a folder of them
    gallery: PathBuf,
    /// Write this gallery or folder, and leave the old one as it is [default: in place]
    #[arg(short, long, value_name = "PATH")]
    output: Option<PathBuf>,
    /// Rewrite a gallery in place even if that loses rows whose sources are gone
    #[arg(long, conflicts_with = "output")]
    drop_missing: bool,
    /// Embed sources whose size or time has changed, as copies' can
    #[arg(long)]
    trust_changed: bool,
    #[command(flatten)]
    domain: DomainChoice,
    /// Print the counts, and the sources that are gone, as JSON too
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    forget: Forget,
    #[command(flatten)]
    settings: Settings,
}

#[derive(Default)]
struct Counts {
    rewritten: usize,
    /// The galleries that are the model's already.
    unchanged: usize,
    rows: usize,
    /// For each file that rows could not be embedded from, why, and how many.
    missing: BTreeMap<String, (String, usize)>,
}

struct Reindexing<'a> {
    arguments: &'a Arguments,
    engine: Engine,
    counts: Counts,
}

impl Arguments {
    fn domain_of<'a>(&'a self, model: &Model, row: &Row<'a>) -> Option<&'a str> {
        self.domain.or_camera(model, row.details.camera)
    }

    fn output_for(&self, path: &Path) -> Result<PathBuf> {
        let Some(output) = &self.output else { return Ok(path.into()) };
        if !self.gallery.is_dir() {
            return Ok(output.clone());
        }
        let output = output.join(path.strip_prefix(&self.gallery)?);
        output.parent().map_or(Ok(()), std::fs::create_dir_all).with_context(|| output.display().to_string())?;
        Ok(output)
    }
}

impl Reindexing<'_> {
    /// Returns how many rows could not be embedded.
    fn fill(&mut self, gallery: &Gallery, writer: &mut GalleryWriter) -> Result<usize> {
        let (arguments, model, mut missing) = (self.arguments, self.engine.model().clone(), 0);
        let mut all = gallery.rows().peekable();
        while all.peek().is_some() {
            let is_stale = |row: &Row| !arguments.trust_changed && has_changed(&(*row).into());
            let (stale, rows): (Vec<_>, Vec<_>) = all.by_ref().take(ROWS_AT_ONCE).partition(is_stale);
            let sources: Vec<_> = rows.iter().map(|row| row.source).collect();
            let results = embed_sources(&mut self.engine, &sources, |index| arguments.domain_of(&model, &rows[index]))?;
            let changed = || {
                Embedded::Failed("it has changed since it was embedded; give --trust-changed if it is a copy".into())
            };
            for (row, result) in rows.iter().zip(results).chain(stale.iter().map(|row| (row, changed()))) {
                match result {
                    Embedded::Row { embedding, .. } => {
                        writer.record_domain(&model, arguments.domain_of(&model, row))?;
                        writer.push_again(row, &embedding)?;
                    }
                    Embedded::Suppressed => {}
                    Embedded::Failed(cause) => {
                        let file = Place::from_label(row.source).map_or(row.source, |(file, _)| file);
                        self.counts.missing.entry(file.into()).or_insert((cause, 0)).1 += 1;
                        missing += 1;
                    }
                }
            }
        }
        Ok(missing)
    }

    fn rewrite(&mut self, path: &Path) -> Result<()> {
        let (model, output) = (self.engine.model().clone(), self.arguments.output_for(path)?);
        let is_in_place = same_file::is_same_file(path, &output).unwrap_or(false);
        let is_done = Gallery::load(&output, &model).is_ok();
        if is_done || (!is_in_place && output.metadata().is_ok_and(|old| old.len() > 0)) {
            anyhow::ensure!(is_done, "{}: it exists, so it is not replaced", output.display());
            self.counts.unchanged += 1;
            return Ok(());
        }
        let mut rows = 0;
        Gallery::reindex(path, &output, &model, |gallery, writer| {
            let missing = self.fill(gallery, writer)?;
            self.engine.policy().inspect(|policy| writer.record_policy(policy));
            if missing > 0 && is_in_place && !self.arguments.drop_missing {
                bail!(
                    "{}: it is left as it was, since {missing} of its rows would be lost; give --drop-missing, or -o",
                    path.display()
                );
            }
            rows = gallery.len() - missing;
            Ok(())
        })?;
        (self.counts.rewritten, self.counts.rows) = (self.counts.rewritten + 1, self.counts.rows + rows);
        // That decides for whole tracks, and by the policy as it is by now.
        if let Some(policy) = self.arguments.forget.path().map(Policy::load).transpose()? {
            let purged =
                reid_engine::Archive::open(&output)?.remove(Removal::People(&policy, None), false, |_, _| {})?;
            purged.whole()?;
        }
        Ok(())
    }
}

pub fn run(arguments: &Arguments) -> Result<Outcome> {
    let (archive, model) = (archive::open(&arguments.gallery)?, arguments.settings.load_model()?);
    let mut domains = BTreeSet::new();
    let _ = archive.each_file(|path| {
        let gallery = Gallery::open(path)?;
        domains.extend(gallery.rows().map(|row| arguments.domain_of(&model, &row).map(String::from)));
        Ok(())
    })?;
    let model = centred_for(&model, domains.iter().map(Option::as_deref))?;
    let policy = arguments.forget.load_for(&model, domains.iter().map(Option::as_deref))?;
    let engine = arguments.settings.start_following(&model, policy.as_ref(), &arguments.forget)?;

    let (mut reindexing, mut failures) = (Reindexing { arguments, engine, counts: Counts::default() }, Vec::new());
    let progress = progress_bar(|| archive.files().iter().filter_map(|path| Gallery::count_rows(path).ok()).sum())?;
    for path in archive.files() {
        let rows = Gallery::count_rows(path).unwrap_or(0);
        failures.extend(reindexing.rewrite(path).err());
        progress.inc(rows as u64);
    }
    drop(progress);
    let counts = reindexing.counts;
    counts
        .missing
        .iter()
        .for_each(|(file, (cause, rows))| note(format!("error: {file}, the source of {rows} rows: {cause}")));
    let last = failures.pop_if(|_| counts.rewritten + counts.unchanged == 0);
    failures.iter().for_each(|failure| note(format!("error: {failure:#}")));
    last.map_or(Ok(()), Err)?;
    note(format!(
        "embedded {} rows again, in {} galleries; {} were the model's already",
        counts.rows, counts.rewritten, counts.unchanged
    ));
    if arguments.json {
        let missing =
            counts.missing.iter().map(|(file, (cause, rows))| json!({"source": file, "rows": rows, "error": cause}));
        let all = json!({"rewritten": counts.rewritten, "unchanged": counts.unchanged, "rows": counts.rows, "missing": Vec::from_iter(missing)});
        Printout::after(Some(&arguments.gallery), || print_json(&all))?;
    }
    Ok(Outcome::with_failures(failures.len() + counts.missing.len()))
}
