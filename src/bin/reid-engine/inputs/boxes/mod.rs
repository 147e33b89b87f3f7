//! A detector's or tracker's boxes, from a file or a stream.

mod cameras;
mod columns;
mod flags;
mod json;
mod plausibility;
mod rows;
mod sampling;
mod stream;

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use reid_engine::source::{Place, Units};

pub use self::cameras::{Camera, check_name, check_stdin};
pub use self::flags::{BoxFlags, HEADING};
use self::json::{JsonBoxes, is_json};
use self::rows::BoxFile;
pub use self::rows::Row;
pub use self::sampling::Sampling;
pub use self::stream::{Item, read as read_stream};
use super::footage::Footage;
use super::table::Text;
use crate::terminal::note;

/// A frame's embeddings are in memory together.
pub const MAX_BOXES_PER_FRAME: usize = 1 << 16;

#[derive(Clone)]
pub struct Boxes {
    path: PathBuf,
    rows: Vec<Row>,
    flags: BoxFlags,
}

/// Its lines that are neither blank nor comments, with their numbers.
fn lines_of(text: &str) -> impl Iterator<Item = (&str, u64)> {
    text.lines().zip(1..).filter(|(text, _)| !text.trim().is_empty() && !text.starts_with('#'))
}

fn read_json(text: Text, flags: &BoxFlags) -> Result<BoxFile> {
    let mut boxes = JsonBoxes::new(flags.box_format, flags.units());
    let mut read =
        |(text, line): (&str, u64)| boxes.read(text).map(|(places, _)| places).with_context(|| format!("line {line}"));
    // A large file of other JSON is refused before it is read.
    lines_of(&text.start).next().map(&mut read).transpose().context("it has no row of a frame and a box")?;
    let (text, mut rows) = (text.whole()?, Vec::new());
    for (text, line) in lines_of(&text) {
        rows.extend(read((text, line))?.into_iter().map(|place| Row { line, place }));
    }
    Ok(BoxFile { rows, has_header: !boxes.has_guessed, lacks_ids: false })
}

fn check_crowding(rows: &[Row]) -> Result<()> {
    let mut boxes_in_frame = HashMap::<_, usize>::new();
    for Row { line, place: Place { frame, .. } } in rows {
        let boxes = *boxes_in_frame.entry(frame).and_modify(|boxes| *boxes += 1).or_insert(1);
        ensure!(
            boxes <= MAX_BOXES_PER_FRAME,
            "line {line}: frame {frame} is past the limit of {MAX_BOXES_PER_FRAME} boxes"
        );
    }
    Ok(())
}

impl Boxes {
    pub fn read(path: &Path, flags: &BoxFlags) -> Result<Self> {
        let rows = Self::wanted_rows(path, flags).with_context(|| path.display().to_string())?;
        Ok(Self { path: path.into(), rows, flags: flags.clone() })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn units(&self) -> Units {
        self.flags.units()
    }

    pub fn rows(&self) -> &[Row] {
        &self.rows
    }

    pub fn by_frame(mut self) -> Self {
        self.rows.sort_by_key(|row| row.place.frame);
        self
    }

    pub fn first(mut self, count: usize) -> Self {
        self.rows.truncate(count);
        self
    }

    /// For each row, whether `--every` has it embedded.
    pub fn are_due(&self) -> Vec<bool> {
        let (mut order, mut sampling) = (Vec::from_iter(0..self.rows.len()), self.flags.sampling());
        order.sort_by_key(|&index| self.rows[index].place.frame);
        let mut are_due = vec![false; order.len()];
        order.into_iter().for_each(|index| are_due[index] = sampling.is_due(&self.rows[index].place));
        are_due
    }

    /// Only the rows that are to be embedded.
    pub fn sampled(mut self) -> Self {
        let mut are_due = self.are_due().into_iter();
        self.rows.retain(|_| are_due.next() == Some(true));
        self
    }

    fn wanted_rows(path: &Path, flags: &BoxFlags) -> Result<Vec<Row>> {
        let say = |message: &str| note(format!("{}: {message}", path.display()));
        let text = Text::open(path)?;
        let is_json = lines_of(&text.start).next().is_some_and(|(first, _)| is_json(first));
        let BoxFile { mut rows, has_header, lacks_ids } =
            if is_json { read_json(text, flags) } else { rows::read(text, flags.box_format, flags.units()) }?;
        check_crowding(&rows)?;
        plausibility::check(&rows, !has_header, flags.box_format)?.inspect(|warning| say(warning));
        if lacks_ids {
            say("its header names no id, so every id is -1");
        }
        let listed = rows.len();
        flags.filter(&mut rows)?;
        if listed == 0 {
            say("it has no boxes");
        } else if rows.len() < listed {
            say(&format!("leaving out {} of {listed} boxes for their score or height", listed - rows.len()));
        }
        Ok(rows)
    }

    /// Opens the frames, as far as there are boxes for them.
    pub fn footage(&self, input: &Path) -> Result<Footage> {
        let first_frame = self.flags.first_frame();
        let last_frame = self.rows.iter().map(|row| row.place.frame).max().unwrap_or(first_frame);
        Footage::counting_from(first_frame, input, last_frame)
    }
}
