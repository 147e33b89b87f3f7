//! A NumPy array of embeddings, with a CSV that names its rows.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read, Seek};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use npyz::{AutoSerialize, NpyHeader, NpyWriter, WriteOptions, WriterBuilder};
use reid_engine::internal::AtomicFile;

use super::{LONGEST_LINE, named};
use crate::interrupt;
use crate::outcome::AfterWriting;
use crate::record::{Origin, Sink};
use crate::time::format_time;
use reid_engine::source::Place;

fn header(has_boxes: bool, has_details: bool) -> Vec<&'static str> {
    let of_box = ["frame", "id", "left", "top", "width", "height"].into_iter().filter(|_| has_boxes);
    ["row", "source"].into_iter().chain(of_box).chain(["camera", "time"].into_iter().filter(|_| has_details)).collect()
}

pub fn names_path(array: &Path) -> PathBuf {
    array.with_extension("csv")
}

/// Where the old names wait while the array is replaced.
fn aside(names: &Path) -> PathBuf {
    names.with_file_name(OsString::from_iter([".".as_ref(), names.file_name().unwrap_or_default(), ".old".as_ref()]))
}

/// The rows of an array that `embed` wrote. Only the names beside it tell it from anyone else's.
pub fn recognise(path: &Path) -> Result<usize> {
    let rows = rows_of_whole_matrix(path).context("it is not a whole array of embeddings")?;
    let names = names_path(path);
    ensure!(
        [aside(&names), names].iter().any(|names| names.is_file() && recognise_names(names).is_ok()),
        "it is an array with no list of rows from `embed` beside it"
    );
    Ok(rows)
}

fn rows_of_whole_matrix(path: &Path) -> Option<usize> {
    let mut file = File::open(path).ok()?;
    let header = NpyHeader::from_reader(&mut file).ok()?;
    let &[rows, _] = header.shape() else { return None };
    let length = header.len().checked_mul(size_of::<f32>() as u64)?.checked_add(file.stream_position().ok()?)?;
    (header.dtype() == f32::default_dtype() && length == file.metadata().ok()?.len()).then_some(rows as usize)
}

/// The user named only the `.npy`, and may keep labels of their own under the same stem.
pub fn recognise_names(path: &Path) -> Result<()> {
    let mut line = Vec::new();
    BufReader::new(File::open(path)?.take(LONGEST_LINE)).read_until(b'\n', &mut line)?;
    let headers = [(false, false), (true, false), (false, true), (true, true)]
        .map(|(boxes, details)| header(boxes, details).join(","));
    ensure!(
        headers.iter().any(|header| line.trim_ascii_end() == header.as_bytes()),
        "it is not a list of rows from `embed`"
    );
    Ok(())
}

pub fn write(
    path: &Path,
    dimension: usize,
    has_boxes: bool,
    has_details: bool,
    fill: impl FnOnce(&mut Sink) -> Result<()>,
) -> Result<()> {
    let csv_path = names_path(path);
    let (mut array_file, mut names_file) = (AtomicFile::create(path)?, AtomicFile::create(&csv_path)?);
    {
        let options = WriteOptions::new().default_dtype().writer(&mut array_file);
        let mut array: NpyWriter<f32, _> = options.begin_2d(dimension as u64).with_context(|| named(path))?;
        let mut names = csv::Writer::from_writer(&mut names_file);
        names.write_record(header(has_boxes, has_details))?;
        let mut rows = 0..;
        fill(&mut |Origin { source, place, details }, embedded| {
            let Some(embedding) = embedded.row() else { return Ok(()) };
            array.extend(embedding.iter().copied()).with_context(|| named(path))?;
            let name = (rows.next(), inert_path(source));
            let of_box = Vec::from_iter(place.map(|Place { frame, id, area, .. }| (frame, id, area)));
            let when = Vec::from_iter(has_details.then(|| (details.camera, details.time.map(format_time))));
            names.serialize((name, of_box, when)).with_context(|| named(&csv_path))
        })?;
        array.finish().with_context(|| named(path))?;
        names.flush().with_context(|| named(&csv_path))?;
    }
    interrupt::all_or_nothing(|| commit_pair(array_file, names_file))
}

/// Two files cannot be renamed at once. The old names step aside first, so that a kill can leave an array without its
/// names, but never beside those of another run.
fn commit_pair(mut array: AtomicFile, mut names: AtomicFile) -> Result<()> {
    array.sync()?;
    names.sync()?;
    let place = names.destination().to_owned();
    let (aside, written) = (aside(&place), AfterWriting(array.destination().into()));
    if place.exists() {
        fs::rename(&place, &aside).with_context(|| named(&place))?;
    }
    array.commit().inspect_err(|_| drop(fs::rename(&aside, &place)))?;
    names.commit().context(written)?;
    // There is none after a first run.
    let _ = fs::remove_file(aside);
    Ok(())
}

/// Spreadsheets run a cell that starts like a formula. Behind `./` it is text, and still the same path.
fn inert_path(source: &str) -> String {
    let prefix = if source.trim_start().starts_with(['=', '+', '-', '@']) { "./" } else { "" };
    format!("{prefix}{source}")
}
