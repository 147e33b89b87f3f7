//! Boxes as JSON Lines: a line for each box, or one for each frame with a list of `boxes`.

use anyhow::{Context, Result, bail, ensure};
use csv::StringRecord;
use serde_json::{Map, Value};

use super::columns::{BoxFormat, Columns, number};
use super::rows::{frame_number, place};
use reid_engine::source::{Place, Units};

/// Keys whose value is a box's four numbers, and the format that the key itself states.
const BOX_KEYS: [(&str, Option<BoxFormat>); 7] = [
    ("box", None),
    ("bbox", None),
    ("ltwh", Some(BoxFormat::Sizes)),
    ("tlwh", Some(BoxFormat::Sizes)),
    ("xyxy", Some(BoxFormat::Corners)),
    ("tlbr", Some(BoxFormat::Corners)),
    ("cxcywh", Some(BoxFormat::Centres)),
];

pub fn is_json(text: &str) -> bool {
    text.trim_start().starts_with('{')
}

/// Reads each box as a table's row whose header is its keys, so both have the same names for things.
pub struct JsonBoxes {
    format: Option<BoxFormat>,
    units: Units,
    /// Of the last box, which the next is likely to share.
    known: Option<(StringRecord, Columns)>,
    /// Whether a list of four numbers was taken for left, top, width and height with nothing to say so.
    pub has_guessed: bool,
}

impl JsonBoxes {
    pub fn new(format: Option<BoxFormat>, units: Units) -> Self {
        Self { format, units, known: None, has_guessed: false }
    }

    /// A line's boxes, and its frame if the line holds all of that.
    pub fn read(&mut self, line: &str) -> Result<(Vec<Place>, Option<usize>)> {
        let mut fields: Map<String, Value> = serde_json::from_str(line).context("it is not a JSON object")?;
        let Some(boxes) = fields.remove("boxes") else { return Ok((vec![self.place(fields)?], None)) };
        let frame = fields
            .get("frame")
            .and_then(|frame| number(&cell(frame)))
            .context("it has `boxes` but no number for `frame`")?;
        let Value::Array(boxes) = boxes else { bail!("its `boxes` are not a list") };
        let read_one = |one: Value| {
            let mut fields = match one {
                Value::Object(fields) => fields,
                numbers => Map::from_iter([("box".into(), numbers)]),
            };
            fields.insert("frame".into(), frame.into());
            self.place(fields)
        };
        Ok((boxes.into_iter().map(read_one).collect::<Result<_>>()?, Some(frame_number(frame, self.units)?)))
    }

    fn place(&mut self, fields: Map<String, Value>) -> Result<Place> {
        let (mut names, mut cells) = (StringRecord::new(), StringRecord::new());
        for (key, value) in &fields {
            match (BOX_KEYS.iter().find(|(name, _)| name == key), value) {
                (Some((_, stated)), Value::Array(numbers)) => {
                    ensure!(numbers.len() == 4, "`{key}` has {} values, and a box has four", numbers.len());
                    self.has_guessed |= stated.or(self.format).is_none();
                    let format = stated.or(self.format).unwrap_or(BoxFormat::Sizes);
                    names.extend(format.column_names().map(|names| format!("box_{}", names[0])));
                    cells.extend(numbers.iter().map(cell));
                }
                // As Ultralytics writes it: `"box": {"x1": 10, ...}`.
                (Some(_), Value::Object(edges)) => {
                    names.extend(edges.keys());
                    cells.extend(edges.values().map(cell));
                }
                (_, Value::Array(_) | Value::Object(_)) => {}
                _ => {
                    names.push_field(key);
                    cells.push_field(&cell(value));
                }
            }
        }
        ensure!(!names.is_empty(), "it has no frame and no box");
        let known = match self.known.take().filter(|(known, _)| *known == names) {
            Some(known) => known,
            None => Columns::named(&names, &cells, self.format).map(|columns| (names, columns))?,
        };
        place(&cells, &self.known.insert(known).1, self.units)
    }
}

fn cell(value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::String(text) => text.clone(),
        other => other.to_string(),
    }
}
