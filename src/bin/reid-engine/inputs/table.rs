//! Reads a text table as people save one: with any usual delimiter and line ends, in UTF-8 or UTF-16.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use csv::StringRecord;

const MAX_FILE_BYTES: u64 = 1 << 31;
/// A file is judged by this much, so that a large one of another kind is refused without being read.
const START_BYTES: u64 = 1 << 20;
pub const MOST_TITLE_ROWS: usize = 100;
/// Commas come after the delimiters that leave them free to be decimal marks.
const DELIMITERS: [u8; 5] = *b";\t,| ";

/// A line's number, and its cells.
pub type Line = (u64, StringRecord);

/// What a row of a table's kind looks like.
pub type Sign = fn(&StringRecord) -> bool;

pub fn is_stdin(path: &Path) -> bool {
    path.as_os_str() == "-"
}

pub fn open(path: &Path) -> io::Result<Box<dyn Read>> {
    Ok(if is_stdin(path) { Box::new(io::stdin()) } else { Box::new(File::open(path)?) })
}

/// A text file of which only the start has been read.
pub struct Text {
    pub start: String,
    bytes: Vec<u8>,
    rest: Box<dyn Read>,
}

fn check_size(bytes: u64) -> Result<()> {
    ensure!(bytes <= MAX_FILE_BYTES, "it is past the limit of {MAX_FILE_BYTES} bytes");
    Ok(())
}

impl Text {
    pub fn open(path: &Path) -> Result<Self> {
        let (mut rest, mut bytes) = (open(path)?, Vec::new());
        check_size(path.metadata().map_or(0, |file| file.len()))?;
        rest.by_ref().take(START_BYTES).read_to_end(&mut bytes)?;
        let start = text_of(&bytes);
        ensure!(!start.contains('\0'), "it is not a text file; save the table as CSV in UTF-8");
        Ok(Self { start, bytes, rest })
    }

    pub fn whole(mut self) -> Result<String> {
        // A pipe has no size to look at beforehand.
        self.rest.take(MAX_FILE_BYTES).read_to_end(&mut self.bytes)?;
        check_size(self.bytes.len() as u64)?;
        Ok(text_of(&self.bytes))
    }
}

/// The delimiter under which an early row shows one of the `signs`, which are tried in turn. Text with none is an error
/// that it lacks `expected`, unless it holds only comments.
pub fn delimiter_of(text: &str, signs: &[Sign], expected: &str) -> Result<u8> {
    let shows = |sign: Sign, delimiter| lines(text, delimiter).take(MOST_TITLE_ROWS).any(|(_, cells)| sign(&cells));
    let found = signs.iter().find_map(|&sign| DELIMITERS.into_iter().find(|&delimiter| shows(sign, delimiter)));
    let delimiter = found.or_else(|| lines(text, b',').all(|(_, cells)| is_comment(&cells)).then_some(b','));
    delimiter.with_context(|| format!("it has no {expected}"))
}

pub struct Table {
    text: String,
    pub delimiter: u8,
}

impl Table {
    pub fn read(text: Text, signs: &[Sign], expected: &str) -> Result<Self> {
        Ok(Self { delimiter: delimiter_of(&text.start, signs, expected)?, text: text.whole()? })
    }

    /// Those that are not blank.
    pub fn lines(&self) -> impl Iterator<Item = Line> {
        lines(&self.text, self.delimiter)
    }
}

/// What is not valid becomes U+FFFD, and every line ends in `\n`.
pub fn text_of(bytes: &[u8]) -> String {
    encoding_rs::UTF_8.decode(bytes).0.replace("\r\n", "\n").replace('\r', "\n")
}

pub fn lines(text: &str, delimiter: u8) -> impl Iterator<Item = Line> {
    let mut builder = csv::ReaderBuilder::new();
    builder.delimiter(delimiter).has_headers(false).flexible(true);
    let tidy = move |record: StringRecord| {
        // The position is where reading began, before any empty lines.
        let start = record.position()?;
        let empty_lines = text.as_bytes()[start.byte() as usize..].iter().take_while(|&&byte| byte == b'\n').count();
        let tidy: StringRecord =
            record.iter().map(unquoted).filter(|cell| delimiter != b' ' || !cell.is_empty()).collect();
        (!tidy.as_slice().is_empty()).then(|| (start.line() + empty_lines as u64, tidy))
    };
    // Flexible records of a string cannot fail.
    builder.from_reader(text.as_bytes()).into_records().flatten().filter_map(tidy)
}

/// After a space, `csv` takes quotation marks for text.
fn unquoted(cell: &str) -> &str {
    let cell = cell.trim();
    cell.strip_prefix('"').and_then(|rest| rest.strip_suffix('"')).map_or(cell, str::trim)
}

/// A failed formula starts like a comment, but is a row's first value.
pub fn is_comment(cells: &StringRecord) -> bool {
    let is_like_value = |cell: &&str| cell.starts_with(|c: char| c.is_ascii_digit() || "-#".contains(c));
    let is_failed_row = || is_spreadsheet_error(&cells[0]) && cells.iter().filter(is_like_value).count() >= 4;
    cells[0].starts_with('#') && !is_failed_row()
}

/// `#N/A`, `#REF!`, `#NAME?` and their translations, or the `####` of a column that was too narrow.
pub fn is_spreadsheet_error(cell: &str) -> bool {
    cell.strip_prefix('#').is_some_and(|name| {
        let is_marked = name.contains(['/', '!', '?']) || ["NV", "NB", "NA", "SAKNAS", "PUUTTUU"].contains(&name);
        let is_code = is_marked && !name.contains(|c: char| c.is_lowercase() || c.is_whitespace());
        is_code || (name.len() >= 3 && name.chars().all(|c| c == '#'))
    })
}

/// A column's name without its case, punctuation or unit: `Frame No. (from 1)` is `frameno`.
pub fn plain_name(cell: &str) -> String {
    let name = cell.split(['(', '[']).find(|part| !part.is_empty()).unwrap_or_default();
    name.chars().filter(|c| c.is_alphanumeric()).collect::<String>().to_lowercase()
}

/// The column with the earliest of `wanted` among a header's plain names.
pub fn column_called(names: &[String], wanted: &[&str]) -> Result<Option<usize>> {
    let Some(column) = wanted.iter().find_map(|wanted| names.iter().position(|name| name == wanted)) else {
        return Ok(None);
    };
    // MOTChallenge's columns end in a world position, so `x` and `y` often come twice.
    let (name, later) = (&names[column], &names[column + 1..]);
    ensure!(name == "x" || name == "y" || !later.contains(name), "two columns are called {name}");
    Ok(Some(column))
}
