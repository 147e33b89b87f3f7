//! Reads a box file: MOTChallenge's `frame, id, left, top, width, height, score`, or the columns that a header names.

use std::iter::Peekable;

use anyhow::{Context, Result, bail, ensure};
use csv::StringRecord;

use super::columns::{BoxFormat, Columns, LEAST_COLUMNS, is_header, names_a_box, number};
use crate::inputs::table::{self, Line, Sign, Table, Text, is_comment, is_spreadsheet_error};
use reid_engine::source::{Place, Units};

/// MOTChallenge's id for a box that is in no track, and its score for one that has none.
const UNKNOWN: f64 = -1.0;
const SIGNS: [Sign; 2] = [is_data, names_a_box];
const EXPECTED: &str = "row of frame, id, left, top, width and height";

#[derive(Clone, Copy)]
pub struct Row {
    pub line: u64,
    pub place: Place,
}

#[derive(Default)]
pub struct BoxFile {
    pub rows: Vec<Row>,
    /// Whether the file itself says what a box's numbers are.
    pub has_header: bool,
    pub lacks_ids: bool,
}

pub fn read(text: Text, format: Option<BoxFormat>, units: Units) -> Result<BoxFile> {
    let table = Table::read(text, &SIGNS, EXPECTED)?;
    let mut lines = table.lines().peekable();
    let Some(layout) = Layout::find(&mut lines, table.delimiter, format)? else { return Ok(BoxFile::default()) };
    let row = |(line, cells)| Some(layout.place(line, &cells, units).transpose()?.map(|place| Row { line, place }));
    let rows = lines.filter_map(row).collect::<Result<_>>()?;
    Ok(BoxFile { rows, has_header: layout.has_header(), lacks_ids: layout.columns.id.is_none() })
}

/// What a table's first lines say of all its rows.
pub struct Layout {
    delimiter: u8,
    header: Option<StringRecord>,
    columns: Columns,
    first_line: u64,
    width: usize,
}

impl Layout {
    /// Takes the titles off `lines`. There is none if no row follows them.
    fn find(
        lines: &mut Peekable<impl Iterator<Item = Line>>,
        delimiter: u8,
        format: Option<BoxFormat>,
    ) -> Result<Option<Self>> {
        let is_title = |(_, cells): &Line| is_comment(cells) || !(is_data(cells) || is_value(&cells[0]));
        let titles: Vec<_> = std::iter::from_fn(|| lines.next_if(is_title)).collect();
        // Text below a header is a row that cannot be read, and must not be dropped as a title.
        let mut below_header = titles.iter().skip_while(|(_, cells)| !names_a_box(cells)).skip(1);
        let has_rows = lines.peek().is_some();
        let is_like_row = |cells: &StringRecord| !is_comment(cells) && (!has_rows || cells.iter().any(is_value));
        if let Some((line, _)) = below_header.find(|(_, cells)| is_like_row(cells)) {
            bail!("line {line} is not a row of numbers");
        }
        let Some((first_line, first_row)) = lines.peek() else { return Ok(None) };
        let header = titles.into_iter().rfind(|(_, title)| is_header(title, first_row.len()));
        let columns = match &header {
            Some((line, names)) => Columns::named(names, first_row, format).with_context(|| format!("line {line}")),
            None => Columns::unnamed(first_row.len(), format).with_context(|| format!("line {first_line}")),
        }?;
        let header = header.map(|(_, names)| names);
        Ok(Some(Self { delimiter, header, columns, first_line: *first_line, width: first_row.len() }))
    }

    /// For a stream's numbered lines so far. Until they are `all` that will come, it waits for a row of numbers.
    pub fn of_lines(lines: &[(u64, String)], format: Option<BoxFormat>, are_all: bool) -> Result<Option<Self>> {
        let text: String = lines.iter().flat_map(|(_, text)| [text, "\n"]).collect();
        let delimiter = match table::delimiter_of(&text, if are_all { &SIGNS } else { &SIGNS[..1] }, EXPECTED) {
            Err(_) if !are_all => return Ok(None),
            found => found?,
        };
        let cells = lines.iter().filter_map(|(line, text)| Some((*line, table::lines(text, delimiter).next()?.1)));
        Self::find(&mut cells.peekable(), delimiter, format)
    }

    pub fn has_header(&self) -> bool {
        self.header.is_some()
    }

    /// The box on one line of a stream.
    pub fn place_in(&self, line: u64, text: &str, units: Units) -> Result<Option<Place>> {
        table::lines(text, self.delimiter).next().map_or(Ok(None), |(_, cells)| self.place(line, &cells, units))
    }

    fn place(&self, line: u64, cells: &StringRecord, units: Units) -> Result<Option<Place>> {
        // Files that were joined repeat their header.
        if is_comment(cells) || self.header.as_ref() == Some(cells) {
            return Ok(None);
        }
        // A row that was cut short, split at a decimal comma or run into the next would still parse.
        let (found, Self { first_line, width, .. }) = (cells.len(), self);
        ensure!(found == *width, "line {line} has {found} columns, and line {first_line} has {width}");
        ensure!(!cells.as_slice().contains('\n'), "line {line} has a quotation mark that is not closed");
        place(cells, &self.columns, units).map(Some).with_context(|| format!("line {line}"))
    }
}

fn is_value(cell: &str) -> bool {
    number(cell).is_some() || is_spreadsheet_error(cell)
}

fn is_data(cells: &StringRecord) -> bool {
    cells.len() >= LEAST_COLUMNS && cells.iter().filter(|cell| is_value(cell)).count() >= LEAST_COLUMNS - 1
}

pub fn frame_number(frame: f64, units: Units) -> Result<usize> {
    let first = units.first_frame();
    ensure!(
        frame >= first as f64 && frame.fract() == 0.0,
        "the frame is {frame}, but frames are whole numbers that count from {first}{}",
        if frame == 0.0 { "; if these count from 0, give --first-frame 0" } else { "" }
    );
    Ok(frame as usize)
}

pub fn place(cells: &StringRecord, columns: &Columns, units: Units) -> Result<Place> {
    let value = |column: usize, name: &str| {
        let cell = cells.get(column).with_context(|| format!("there is no {name}"))?;
        // That is how pandas writes NaN.
        let parsed = if cell.is_empty() { Some(f64::NAN) } else { number(cell) };
        parsed.with_context(|| format!("the {name} is {cell:?}, which is not a number"))
    };
    let frame = frame_number(value(columns.frame, "frame")?, units)?;
    let id = columns.id.map(|column| value(column, "id")).transpose()?.filter(|id| !id.is_nan()).unwrap_or(UNKNOWN);
    ensure!(id.fract() == 0.0 && id.abs() < 9e15, "the id is {id}, which is not a whole number of up to 15 digits");
    let mut values = [0.0; 4];
    for ((slot, column), names) in values.iter_mut().zip(columns.area).zip(columns.format.column_names()) {
        *slot = value(column, names[0])?;
    }
    let score = columns.score.and_then(|column| number(cells.get(column)?));
    let score = score.filter(|&score| score.is_finite() && score != UNKNOWN);
    Ok(Place { frame, id: id as i64, area: columns.format.area(values), score, units })
}
