//! Records as JSON Lines.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::path::Path;

use anyhow::{Result, ensure};
use serde::de::IgnoredAny;

use super::LONGEST_LINE;
use crate::record::{Embedded, Origin};

/// An input's line of JSON: its origin, then `result` under its own key, or why there is none.
#[derive(serde::Serialize)]
pub struct Record<'a, T> {
    #[serde(flatten)]
    origin: Origin<'a>,
    #[serde(flatten)]
    result: Option<BTreeMap<&'a str, T>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<&'a str>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    suppressed: bool,
}

impl<'a, T: serde::Serialize> Record<'a, T> {
    pub fn new(origin: Origin<'a>, embedded: &'a Embedded, key: &'a str, result: Option<T>) -> Self {
        let result = result.map(|result| BTreeMap::from([(key, result)]));
        Self { origin, result, error: embedded.error(), suppressed: embedded.is_suppressed() }
    }

    pub fn write(&self, out: &mut dyn Write) -> io::Result<()> {
        writeln!(out, "{}", serde_json::to_string(self)?)
    }
}

pub fn write(out: &mut dyn Write, origin: Origin, embedded: &Embedded) -> io::Result<()> {
    Record::new(origin, embedded, "embedding", embedded.row()).write(out)
}

/// How many embeddings there are in a file, every line of which `embed` could have written.
pub fn recognise(path: &Path) -> Result<usize> {
    let (mut file, mut line, mut rows) = (BufReader::new(File::open(path)?), Vec::new(), 0);
    while file.by_ref().take(LONGEST_LINE).read_until(b'\n', &mut line)? > 0 {
        let record: BTreeMap<String, IgnoredAny> = serde_json::from_slice(&line).unwrap_or_default();
        let has = |key: &str| record.contains_key(key);
        ensure!(
            has("source") && ["embedding", "error", "suppressed"].into_iter().any(has),
            "it has a line that is not a whole record from `embed`"
        );
        rows += usize::from(has("embedding"));
        line.clear();
    }
    Ok(rows)
}
