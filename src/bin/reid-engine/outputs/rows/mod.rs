//! Where `embed` puts its records: the terminal, JSON Lines, NumPy with a CSV, or a gallery.

mod array;
mod lines;

use std::io::{self, IsTerminal, Write};
use std::path::Path;

use anyhow::{Context, Result, bail};
use reid_engine::{Gallery, GalleryWriter, Model, Policy};

pub use self::lines::Record;
use super::line_file::LineFile;
use crate::interrupt;
use crate::outputs::overwrite::Overwrite;
use crate::record::Embedded;
use crate::record::{Origin, Sink};
use crate::terminal::{note, printable};

/// No line of ours is this long, and another file's first line could fill the memory.
pub const LONGEST_LINE: u64 = 1 << 20;

/// What the records are of.
#[derive(Clone, Copy)]
pub struct Content<'a> {
    pub model: &'a Model,
    pub domain: Option<&'a str>,
    pub policy: Option<&'a Policy>,
    pub policy_file: Option<&'a Path>,
    pub has_boxes: bool,
    /// Whether rows are given a camera or a time.
    pub has_details: bool,
    pub appends: bool,
    pub is_live: bool,
}

enum Kind {
    Lines,
    Array,
    Gallery,
}

/// A file that may be written.
pub struct OutputFile<'a> {
    path: &'a Path,
    kind: Kind,
    /// Of the earlier output that it replaces.
    old_rows: Option<usize>,
}

impl<'a> OutputFile<'a> {
    pub fn claim(path: &'a Path, overwrite: &Overwrite, inputs: &[&Path]) -> Result<Self> {
        let (kind, recognise): (_, fn(&Path) -> Result<usize>) =
            match path.extension().unwrap_or_default().to_ascii_lowercase().to_str() {
                Some("jsonl") => (Kind::Lines, lines::recognise),
                Some("npy") => (Kind::Array, array::recognise),
                Some("safetensors") => (Kind::Gallery, recognise_gallery),
                _ => bail!("{}: the output must end in .jsonl, .npy or .safetensors", path.display()),
            };
        if let Kind::Array = kind {
            overwrite.check(&array::names_path(path), inputs, array::recognise_names)?;
        }
        Ok(Self { path, kind, old_rows: overwrite.check(path, inputs, recognise)? })
    }

    pub fn is_gallery(&self) -> bool {
        matches!(self.kind, Kind::Gallery)
    }

    fn write(
        &self,
        Content { model, domain, policy, policy_file, has_boxes, has_details, appends, is_live }: Content,
        fill: impl FnOnce(&mut Sink) -> Result<()>,
    ) -> Result<()> {
        let path = self.path;
        match self.kind {
            Kind::Lines => {
                let mut file = LineFile::create(Some(path), is_live)?;
                fill(&mut |origin, embedded| {
                    lines::write(&mut file, origin, embedded)?;
                    if is_live { Ok(file.flush()?) } else { Ok(()) }
                })?;
                file.finish()
            }
            Kind::Array => array::write(path, model.dimension(), has_boxes, has_details, fill),
            Kind::Gallery => {
                let mut gallery =
                    if appends { GalleryWriter::append(path, model) } else { GalleryWriter::overwrite(path, model) }?;
                policy_file.inspect(|file| gallery.follow_policy(file));
                gallery.record_domain(model, domain)?;
                policy.inspect(|policy| gallery.record_policy(policy));
                fill(&mut |origin, embedded| {
                    Ok(embedded
                        .row()
                        .into_iter()
                        .try_for_each(|row| gallery.push_with(&origin.label(), row, &origin.details))?)
                })?;
                Ok(interrupt::all_or_nothing(|| gallery.commit())?)
            }
        }
    }
}

fn recognise_gallery(path: &Path) -> Result<usize> {
    Gallery::count_rows(path).context("it is not a whole gallery")
}

/// Runs `fill` with a sink for `file`, or for stdout. Files appear only if `fill` succeeds.
pub fn write(
    file: Option<OutputFile>,
    json: bool,
    content: Content,
    fill: impl FnOnce(&mut Sink) -> Result<()>,
) -> Result<()> {
    let Some(file) = file else {
        let as_table = !json && io::stdout().is_terminal();
        let print = if as_table { write_table_row } else { lines::write };
        return fill(&mut |origin, embedded| Ok(print(&mut io::stdout().lock(), origin, embedded)?));
    };
    let mut rows = 0;
    file.write(content, |sink| {
        fill(&mut |origin, embedded| {
            rows += usize::from(embedded.row().is_some());
            sink(origin, embedded)
        })
    })?;
    if let Some(old_rows) = file.old_rows.filter(|&old_rows| old_rows > rows && !content.appends) {
        note(format!("warning: {} had {old_rows} rows, and now has {rows}", file.path.display()));
    }
    Ok(())
}

fn named(path: &Path) -> String {
    path.display().to_string()
}

/// Failures are left out, since stderr has just shown them on the same terminal.
fn write_table_row(out: &mut dyn Write, origin: Origin, embedded: &Embedded) -> io::Result<()> {
    if embedded.is_suppressed() {
        return writeln!(out, "suppressed  {}", printable(&origin.label()));
    }
    let Some(embedding) = embedded.row() else { return Ok(()) };
    let start: Vec<_> = embedding.iter().take(4).map(|value| format!("{value:7.4}")).collect();
    writeln!(out, "[{} … {} values]  {}", start.join(" "), embedding.len(), printable(&origin.label()))
}
