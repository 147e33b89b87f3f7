//! A user's own labels: a CSV whose header names `path`, `person` and, optionally, `camera`.

use std::path::Path;

use anyhow::{Context, Result, ensure};

use super::layouts::Labelled;

pub fn read(path: &Path) -> Result<Vec<Labelled>> {
    rows(path).with_context(|| path.display().to_string())
}

fn rows(path: &Path) -> Result<Vec<Labelled>> {
    let text = std::fs::read_to_string(path)?;
    let (records, [file, person], camera) = [b',', b';', b'\t']
        .into_iter()
        .find_map(|delimiter| after_header(&text, delimiter))
        .context("no row names the columns path and person (camera is optional)")?;
    let mut images = Vec::new();
    for record in records {
        let record = record?;
        if record.iter().all(str::is_empty) {
            continue;
        }
        let line = record.position().map_or(0, csv::Position::line);
        let cell = |column, name| {
            let cell = record.get(column).filter(|cell| !cell.is_empty());
            cell.map(String::from).with_context(|| format!("line {line} has no {name}"))
        };
        // With no cameras each image is its own, so that a query leaves out only itself.
        let camera = camera.map_or(Ok(images.len().to_string()), |column| cell(column, "camera"))?;
        images.push((path.with_file_name(cell(file, "path")?.replace('\\', "/")), cell(person, "person")?, camera));
    }
    ensure!(!images.is_empty(), "it has no rows");
    Ok(images)
}

type Records<'a> = csv::StringRecordsIntoIter<&'a [u8]>;

/// The records below the header, which a title may precede, and the header's columns.
fn after_header(text: &str, delimiter: u8) -> Option<(Records<'_>, [usize; 2], Option<usize>)> {
    let mut builder = csv::ReaderBuilder::new();
    builder.delimiter(delimiter).has_headers(false).flexible(true).trim(csv::Trim::All);
    let mut records = builder.from_reader(text.as_bytes()).into_records();
    let (required, camera) = records.by_ref().flatten().find_map(|record| {
        let column = |name| record.iter().position(|cell| cell.eq_ignore_ascii_case(name));
        Some(([column("path")?, column("person")?], column("camera")))
    })?;
    Some((records, required, camera))
}
