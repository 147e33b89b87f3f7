//! A user's own labels: a table whose header names a path, a person and, optionally, a camera.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use csv::StringRecord;

use super::labels::{self, Labelled};
use crate::inputs::footage::is_picture;
use crate::inputs::table::{Line, Table, Text, column_called, is_spreadsheet_error, plain_name};
use crate::terminal::note;

// The earlier name wins.
const PATH: &[&str] = &[
    "path",
    "filepath",
    "imagepath",
    "imgpath",
    "file",
    "filename",
    "fname",
    "imagefile",
    "imagename",
    "image",
    "img",
];
const PERSON: &[&str] = &["person", "personid", "pid", "identity", "personname", "label", "id", "name"];
const CAMERA: &[&str] = &["camera", "cameraid", "cam", "camid", "cameraname", "camerano", "cameranumber", "cameraidx"];

pub fn read(path: &Path) -> Result<Vec<Labelled>> {
    rows(path).with_context(|| path.display().to_string())
}

fn rows(path: &Path) -> Result<Vec<Labelled>> {
    let expected = "row that names the columns path and person (camera is optional)";
    let table = Table::read(Text::open(path)?, &[is_header], expected)?;
    // A row's path may start with `#`.
    let mut lines = table.lines().filter(|(_, cells)| cells.len() > 1 || !cells[0].starts_with('#'));
    let (line, header) = lines.find(|(_, cells)| is_header(cells)).with_context(|| format!("it has no {expected}"))?;
    let names: Vec<_> = header.iter().map(plain_name).collect();
    let column = |wanted| column_called(&names, wanted).with_context(|| format!("line {line}"));
    let ((file, person), camera) = (column(PATH)?.zip(column(PERSON)?).context(expected)?, column(CAMERA)?);

    let (mut images, mut line_numbers) = (Vec::new(), Vec::new());
    // Files that were joined repeat their header.
    for row in lines.filter(|(_, cells)| *cells != header) {
        check_shape(&row, header.len())?;
        let (file, person) = (cell(&row, file, "path")?, cell(&row, person, "person")?);
        // With no cameras each image is its own, so that a query leaves out only itself.
        let camera = camera.map_or(Ok(images.len().to_string()), |column| cell(&row, column, "camera"))?;
        images.push((path.with_file_name(file.replace('\\', "/")), person, camera));
        line_numbers.push(row.0);
    }
    ensure!(!images.is_empty(), "it has no rows");
    let place = |index: usize| format!("line {}", line_numbers[index]);
    labels::check_no_repeats(&images, place)?;
    labels::check_spelling(&images, place)?;

    if names.iter().filter(|name| PERSON.contains(&name.as_str())).count() > 1 {
        note(format!("{}: taking people from the column {:?}", path.display(), &header[person]));
    }
    if camera.is_none() {
        labels::note_no_cameras(path, "no column is called camera");
    }
    Ok(images)
}

fn is_header(cells: &StringRecord) -> bool {
    [PATH, PERSON].iter().all(|names| cells.iter().any(|cell| names.contains(&plain_name(cell).as_str())))
}

fn check_shape((line, cells): &Line, columns: usize) -> Result<()> {
    ensure!(
        cells.iter().skip(columns).all(str::is_empty),
        "line {line} has more cells than the header; put quotation marks around a cell that holds the delimiter"
    );
    // A note may have several lines, but one that names pictures has swallowed the rows below it.
    let names_picture = |text: &str| text.split([',', ';', '\t', '|', ' ']).any(|word| is_picture(word.as_ref()));
    let has_swallowed_rows = |cell: &str| cell.lines().skip(1).any(names_picture);
    ensure!(!cells.iter().any(has_swallowed_rows), "line {line} has a quotation mark that is not closed");
    Ok(())
}

fn cell((line, cells): &Line, column: usize, name: &str) -> Result<String> {
    let cell =
        cells.get(column).filter(|cell| !cell.is_empty()).with_context(|| format!("line {line} has no {name}"))?;
    ensure!(!is_spreadsheet_error(cell), "line {line}: the {name} is {cell}, which is a spreadsheet's error");
    ensure!(!cell.contains('\n'), "line {line} has a quotation mark that is not closed");
    // Names that differ only in such letters would become one.
    ensure!(!cell.contains(char::REPLACEMENT_CHARACTER), "line {line} is not UTF-8; save the table as CSV in UTF-8");
    Ok(cell.into())
}
