//! `reid-engine gallery info`

use std::collections::{BTreeMap, HashSet};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::Result;
use reid_engine::{Filter, Gallery, Row};
use serde_json::json;

use crate::commands::archive::{self, FilterFlags, Listed, found_in, place_and_time};
use crate::outcome::Outcome;
use crate::terminal::{print_fields, print_json, printable};
use crate::time::format_time;

#[derive(clap::Args)]
pub struct Arguments {
    /// A gallery, or a folder of them
    gallery: PathBuf,
    /// List each row, in place of the totals
    #[arg(long)]
    rows: bool,
    #[command(flatten)]
    filter: FilterFlags,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Default)]
struct OfCamera {
    rows: usize,
    visits: usize,
    span: Option<(SystemTime, SystemTime)>,
}

#[derive(Default)]
struct Totals {
    files: usize,
    bytes: u64,
    /// Rows by their model's fingerprint, their length and whether they are centred.
    models: BTreeMap<(String, usize, bool), usize>,
    cameras: BTreeMap<Option<String>, OfCamera>,
}

impl Totals {
    fn add(&mut self, path: &Path, gallery: &Gallery, filter: &Filter) {
        (self.files, self.bytes) = (self.files + 1, self.bytes + path.metadata().map_or(0, |file| file.len()));
        let of_model =
            self.models.entry((gallery.fingerprint().into(), gallery.dimension(), gallery.is_centred())).or_default();
        let mut visits = HashSet::new();
        for row in gallery.rows().filter(|row| filter.admits(&row.details)) {
            let camera = self.cameras.entry(row.details.camera.map(String::from)).or_default();
            (*of_model, camera.rows) = (*of_model + 1, camera.rows + 1);
            camera.visits += usize::from(row.visit().is_some_and(|visit| visits.insert(visit)));
            if let Some((first, last)) = row.details.span().map(std::ops::RangeInclusive::into_inner) {
                camera.span = Some(camera.span.map_or((first, last), |known| (known.0.min(first), known.1.max(last))));
            }
        }
    }

    fn print(&self, as_json: bool) -> io::Result<()> {
        let rows: usize = self.models.values().sum();
        if as_json {
            let models = self.models.iter().map(|((fingerprint, dimension, centred), rows)| {
                json!({"fingerprint": fingerprint, "dimension": dimension, "centred": centred, "rows": rows})
            });
            let cameras = self.cameras.iter().map(|(name, OfCamera { rows, visits, span })| {
                let (from, to) = span.map(|(from, to)| (format_time(from), format_time(to))).unzip();
                json!({"name": name, "rows": rows, "visits": visits, "from": from, "to": to})
            });
            let (models, cameras) = (Vec::from_iter(models), Vec::from_iter(cameras));
            return print_json(
                &json!({"files": self.files, "bytes": self.bytes, "rows": rows, "models": models, "cameras": cameras}),
            );
        }
        let mut fields = vec![
            ("files", format!("{}, of {:.1} MB", self.files, self.bytes as f64 / 1e6)),
            ("rows", rows.to_string()),
        ];
        for ((fingerprint, dimension, is_centred), rows) in &self.models {
            let kind = if *is_centred { ", centred" } else { "" };
            fields.push(("model", format!("{fingerprint}: {rows} rows of {dimension} values{kind}")));
        }
        for (name, OfCamera { rows, visits, span }) in &self.cameras {
            let span = span.map_or("with no times".into(), |(from, to)| {
                format!("from {} to {}", format_time(from), format_time(to))
            });
            fields.push((
                "camera",
                format!("{}: {rows} rows, {visits} visits, {span}", name.as_deref().unwrap_or("(none)")),
            ));
        }
        print_fields(&fields)
    }
}

fn print_row(arguments: &Arguments, path: &Path, row: Row) -> io::Result<()> {
    let row = found_in(path, row);
    let line = match arguments.json {
        true => serde_json::to_string(&Listed::new(&row, &arguments.gallery))?,
        false => printable(&[place_and_time(&row), vec![row.source.clone()]].concat().join("  ")),
    };
    writeln!(io::stdout(), "{line}")
}

pub fn run(arguments: &Arguments) -> Result<Outcome> {
    let (filter, mut totals, mut printed) = (arguments.filter.filter(), Totals::default(), Ok(()));
    let visited = reid_engine::Archive::open(&arguments.gallery)?.each_file(|path| {
        if printed.is_ok() {
            let gallery = Gallery::open(path)?;
            let mut listed = gallery.rows().filter(|row| arguments.rows && filter.admits(&row.details));
            printed = listed.try_for_each(|row| print_row(arguments, path, row));
            totals.add(path, &gallery, &filter);
        }
        Ok(())
    })?;
    printed?;
    if !arguments.rows {
        totals.print(arguments.json)?;
    }
    Ok(Outcome::with_failures(archive::report(&visited.failures)))
}
