//! Reads boxes line by line as they come, and says where each frame ends.

use std::io::{BufRead, BufReader, Read};
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};

use super::json::{JsonBoxes, is_json};
use super::rows::{Layout, Row, frame_number};
use super::{BoxFlags, plausibility};
use crate::inputs::table::{self, MOST_TITLE_ROWS, text_of};
use crate::terminal::note;

/// A frame of the most boxes that there may be fits in it.
const LONGEST_LINE: u64 = 1 << 24;
/// This many boxes are looked at for signs of a wrong format.
const ROWS_CHECKED: usize = 50;

pub enum Item {
    Box(Row),
    /// No more boxes will come for this frame or an earlier one. Without a number, it is the frame of the last box.
    EndOfFrame(Option<usize>),
    /// A line that cannot be read. Those after it may be sound.
    BadLine(anyhow::Error),
}

enum Format {
    /// The lines so far, none of which is a row of boxes.
    Unknown(Vec<(u64, String)>),
    Table(Layout),
    Json(JsonBoxes),
}

struct Reader<'a> {
    path: &'a Path,
    flags: &'a BoxFlags,
    format: Format,
    first_rows: Vec<Row>,
}

/// Gives `take` each item until the stream ends or `take` returns false.
pub fn read(path: &Path, flags: &BoxFlags, mut take: impl FnMut(Item) -> bool) -> Result<()> {
    let mut reader = Reader { path, flags, format: Format::Unknown(Vec::new()), first_rows: Vec::new() };
    let (mut input, mut bytes) = (BufReader::new(table::open(path)?), Vec::new());
    for line in 1.. {
        bytes.clear();
        let length = input.by_ref().take(LONGEST_LINE).read_until(b'\n', &mut bytes)?;
        ensure!((length as u64) < LONGEST_LINE, "line {line} is past the limit of {LONGEST_LINE} bytes");
        ensure!(!bytes.contains(&0), "it is not text in UTF-8");
        // Lines that end in CR alone arrive as one.
        let items = text_of(&bytes).lines().map(|text| reader.items(line, text)).collect::<Result<Vec<_>>>()?;
        if length == 0 || !items.into_iter().flatten().all(&mut take) {
            break;
        }
    }
    if let Format::Unknown(titles) = &reader.format {
        Layout::of_lines(titles, flags.box_format, true)?;
    }
    Ok(())
}

impl Reader<'_> {
    /// An error means that no later line could be read either.
    fn items(&mut self, line: u64, text: &str) -> Result<Vec<Item>> {
        let (format, units) = (self.flags.box_format, self.flags.units());
        if text.trim().is_empty() {
            return Ok(vec![Item::EndOfFrame(None)]);
        }
        if let Some(frame) = end_mark(text) {
            let frame = frame_number(frame, units).with_context(|| format!("line {line}"));
            return Ok(vec![frame.map_or_else(Item::BadLine, |frame| Item::EndOfFrame(Some(frame)))]);
        }
        if let Format::Unknown(titles) = &mut self.format {
            titles.push((line, text.into()));
            if is_json(text) {
                self.format = Format::Json(JsonBoxes::new(format, units));
            } else if let Some(layout) = Layout::of_lines(titles, format, titles.len() > MOST_TITLE_ROWS)? {
                self.format = Format::Table(layout);
            } else {
                ensure!(titles.len() <= MOST_TITLE_ROWS, "its first {MOST_TITLE_ROWS} lines have no box");
            }
        }
        let read = match &mut self.format {
            Format::Unknown(_) => Ok((Vec::new(), None)),
            Format::Table(layout) => layout.place_in(line, text, units).map(|place| (Vec::from_iter(place), None)),
            Format::Json(_) if text.starts_with('#') => Ok((Vec::new(), None)),
            Format::Json(boxes) => boxes.read(text).map_err(|cause| anyhow!("line {line}: {cause:#}")),
        };
        let (places, end) = match read {
            Ok(read) => read,
            Err(cause) => return Ok(vec![Item::BadLine(cause)]),
        };
        let mut rows: Vec<_> = places.into_iter().map(|place| Row { line, place }).collect();
        self.check_first_rows(&rows);
        let last_frame = rows.last().map(|row| row.place.frame);
        if let Err(cause) = self.flags.filter(&mut rows) {
            return Ok(vec![Item::BadLine(cause)]);
        }
        // A box that is left out still shows that the frames before it are over.
        let earlier = last_frame.filter(|&frame| rows.is_empty() && frame > units.first_frame()).map(|frame| frame - 1);
        Ok(rows.into_iter().map(Item::Box).chain(end.or(earlier).map(|frame| Item::EndOfFrame(Some(frame)))).collect())
    }

    /// A file with these signs is refused. A stream has gone too far for that.
    fn check_first_rows(&mut self, rows: &[Row]) {
        if self.first_rows.len() >= ROWS_CHECKED {
            return;
        }
        self.first_rows.extend(rows);
        let has_guessed = match &self.format {
            Format::Table(layout) => !layout.has_header(),
            Format::Json(boxes) => boxes.has_guessed,
            Format::Unknown(_) => false,
        };
        if self.first_rows.len() >= ROWS_CHECKED
            && let Err(cause) = plausibility::check(&self.first_rows, has_guessed, self.flags.box_format)
        {
            note(format!("warning: {}: {cause}", self.path.display()));
        }
    }
}

/// `# end 17`, which every reader of box files takes for a comment.
fn end_mark(text: &str) -> Option<f64> {
    text.trim().strip_prefix('#')?.trim_start().strip_prefix("end")?.trim().parse().ok()
}
