//! Which columns of a box file hold what.

use anyhow::{Context, Result, bail, ensure};
use csv::StringRecord;

use crate::inputs::table::{column_called, is_comment, plain_name};

/// A frame and a box.
pub const LEAST_COLUMNS: usize = 5;

type Names = &'static [&'static str];
/// A format, and its four columns.
type Found = (BoxFormat, [usize; 4]);

// The earlier name wins: detection files have both `bb_left` and a world coordinate `x`.
const FRAME: Names = &["frame", "frameid", "framenumber", "frameno", "frameidx", "frameindex", "framenum", "framenr"];
const ID: Names =
    &["id", "trackid", "objectid", "personid", "identity", "trackerid", "trackingid", "targetid", "objid", "track"];
const SCORE: Names = &["score", "conf", "confidence", "detscore", "detconf", "prob", "probability"];
const LEFT: Names = &["left", "x0", "x1", "xmin", "minx", "xtl", "x"];
const TOP: Names = &["top", "y0", "y1", "ymin", "miny", "ytl", "y"];
const RIGHT: Names = &["right", "x2", "xmax", "maxx", "xbr", "x1"];
const BOTTOM: Names = &["bottom", "y2", "ymax", "maxy", "ybr", "y1"];
const CENTRE_X: Names = &["cx", "xc", "xcenter", "xcentre", "centerx", "centrex", "x"];
const CENTRE_Y: Names = &["cy", "yc", "ycenter", "ycentre", "centery", "centrey", "y"];
const WIDTH: Names = &["width", "w"];
const HEIGHT: Names = &["height", "h"];
const ALL: [Names; 11] = [FRAME, ID, SCORE, LEFT, TOP, RIGHT, BOTTOM, CENTRE_X, CENTRE_Y, WIDTH, HEIGHT];
const BOX_PREFIXES: [&str; 4] = ["boundingbox", "bbox", "box", "bb"];

/// What a box's four numbers are.
#[derive(Clone, Copy, PartialEq)]
pub enum BoxFormat {
    Sizes,
    Corners,
    Centres,
}

impl BoxFormat {
    pub const ALL: [Self; 3] = [Self::Sizes, Self::Corners, Self::Centres];

    pub fn name(self) -> &'static str {
        match self {
            Self::Sizes => "ltwh",
            Self::Corners => "xyxy",
            Self::Centres => "cxcywh",
        }
    }

    pub fn column_names(self) -> [Names; 4] {
        match self {
            Self::Sizes => [LEFT, TOP, WIDTH, HEIGHT],
            Self::Corners => [LEFT, TOP, RIGHT, BOTTOM],
            Self::Centres => [CENTRE_X, CENTRE_Y, WIDTH, HEIGHT],
        }
    }

    /// Left, top, width and height.
    pub fn area(self, values: [f64; 4]) -> [f64; 4] {
        // Otherwise 530.23 - 499.2 would be written as 31.03000000000003.
        let tidy = |value: f64| (value * 1e9).round() / 1e9;
        match (self, values) {
            (Self::Sizes, _) => values,
            (Self::Corners, [left, top, right, bottom]) => [left, top, tidy(right - left), tidy(bottom - top)],
            (Self::Centres, [x, y, width, height]) => [tidy(x - width / 2.0), tidy(y - height / 2.0), width, height],
        }
    }
}

pub struct Columns {
    pub frame: usize,
    pub id: Option<usize>,
    pub format: BoxFormat,
    pub area: [usize; 4],
    pub score: Option<usize>,
}

impl Columns {
    /// MOTChallenge's order.
    pub fn unnamed(cells: usize, format: Option<BoxFormat>) -> Result<Self> {
        ensure!(cells >= 6, "it has {cells} columns, and without a header it needs a frame, an id and a box's four");
        Ok(Self {
            frame: 0,
            id: Some(1),
            format: format.unwrap_or(BoxFormat::Sizes),
            area: [2, 3, 4, 5],
            score: Some(6),
        })
    }

    pub fn named(header: &StringRecord, first_row: &StringRecord, format: Option<BoxFormat>) -> Result<Self> {
        // Between spaces, a comment's mark is a cell of its own.
        let marks = usize::from(&header[0] == "#" && header.len() > first_row.len());
        let names: Vec<_> = header.iter().skip(marks).map(column_name).collect();
        let frame = column_called(&names, FRAME)?
            .with_context(|| format!("the header has no column called any of {}", FRAME.join(", ")))?;
        let mut found = Vec::new();
        for format in BoxFormat::ALL {
            found.extend(area_columns(&names, format)?.map(|area| (format, area)));
        }
        let Some(likeliest) = likeliest(&found, &names, first_row) else {
            bail!("the header names no box, as left, top, width, height or x1, y1, x2, y2 or cx, cy, w, h do");
        };
        let (format, area) = format.map_or(Ok(likeliest), |given| {
            found.iter().copied().find(|(format, _)| *format == given).with_context(|| {
                format!("the header's boxes are {}, but --box-format is {}", likeliest.0.name(), given.name())
            })
        })?;
        Ok(Self { frame, id: column_called(&names, ID)?, format, area, score: box_column(&names, SCORE)? })
    }
}

/// `bb_left`, `bbox_left` and `box_left` are all `boxleft`.
fn column_name(cell: &str) -> String {
    let name = plain_name(cell);
    BOX_PREFIXES.iter().find_map(|prefix| name.strip_prefix(prefix)).map_or(name.clone(), |rest| format!("box{rest}"))
}

/// Each name as a box's, and then by itself. Beside `bbox_width`, a `width` is the frame's.
fn box_column(names: &[String], wanted: Names) -> Result<Option<usize>> {
    let prefixed: Vec<_> = wanted.iter().map(|name| format!("box{name}")).collect();
    column_called(names, &prefixed.iter().map(String::as_str).chain(wanted.iter().copied()).collect::<Vec<_>>())
}

fn area_columns(names: &[String], format: BoxFormat) -> Result<Option<[usize; 4]>> {
    let columns = format.column_names().into_iter().map(|wanted| box_column(names, wanted));
    Ok(match columns.collect::<Result<Vec<_>>>()?[..] {
        // `x1` is the right edge only beside an `x0`.
        [Some(a), Some(b), Some(c), Some(d)] if a != c && b != d => Some([a, b, c, d]),
        _ => None,
    })
}

/// Of the formats that a header has the columns for.
fn likeliest(found: &[Found], names: &[String], first_row: &StringRecord) -> Option<Found> {
    let [sizes, corners, centres] = BoxFormat::ALL.map(|wanted| found.iter().copied().find(|found| found.0 == wanted));
    let area_by = |(format, columns): Found| {
        format.area(columns.map(|column| first_row.get(column).and_then(number).unwrap_or(f64::NAN)))
    };
    let disagree = |a, b| area_by(a).iter().zip(area_by(b)).any(|(a, b)| (a - b).abs() > 2.0);
    let is_vague = |(_, columns): Found| names[columns[0]] == "x";
    match (sizes, corners, centres) {
        // Beside corners, a width and a height may be the frame's.
        (Some(sizes), Some(corners), _) if disagree(sizes, corners) => Some(corners),
        (Some(sizes), _, Some(centres)) if is_vague(sizes) && !is_vague(centres) => Some(centres),
        _ => sizes.or(corners).or(centres),
    }
}

/// Whether a row above the data, which has `cells` columns, names them. NumPy writes that as a comment.
pub fn is_header(title: &StringRecord, cells: usize) -> bool {
    let names = title.iter().filter(|cell| !cell.is_empty()).count();
    names_a_box(title) || (names >= LEAST_COLUMNS && !is_comment(title) && (known_names(title) >= 2 || names == cells))
}

pub fn names_a_box(title: &StringRecord) -> bool {
    title.len() >= LEAST_COLUMNS && known_names(title) >= 4
}

fn known_names(title: &StringRecord) -> usize {
    let is_known = |name: &String| ALL.iter().any(|names| names.contains(&name.strip_prefix("box").unwrap_or(name)));
    title.iter().map(column_name).filter(is_known).count()
}

pub fn number(cell: &str) -> Option<f64> {
    cell.replace(',', ".").parse().ok()
}
