//! A row for each box, with its person: CSV or JSON Lines.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufRead, BufReader, Read, Write};
use std::path::Path;
use std::time::SystemTime;

use anyhow::{Result, bail, ensure};
use serde::de::IgnoredAny;

use crate::outputs::line_file::LineFile;
use crate::outputs::overwrite::Overwrite;
use crate::outputs::rows::LONGEST_LINE;
use crate::time::format_time;
use reid_engine::source::Place;

const HEADER: &str = "camera,frame,id,person,left,top,width,height";

#[derive(serde::Serialize)]
struct Record<'a> {
    camera: &'a str,
    time: String,
    #[serde(flatten)]
    place: Place,
    person: Option<u64>,
}

pub struct Report {
    file: LineFile,
    is_json: bool,
    has_started: bool,
}

impl Report {
    pub fn claim(
        path: Option<&Path>,
        json: bool,
        is_live: bool,
        overwrite: &Overwrite,
        inputs: &[&Path],
    ) -> Result<Self> {
        let is_json = match path.map(|path| (path, path.extension().unwrap_or_default().to_ascii_lowercase())) {
            None => json,
            Some((_, extension)) if extension == "csv" || extension == "jsonl" => extension == "jsonl",
            Some((path, _)) => bail!("{}: the output must end in .csv or .jsonl", path.display()),
        };
        path.map(|path| overwrite.check(path, inputs, recognise)).transpose()?;
        Ok(Self { file: LineFile::create(path, is_live)?, is_json, has_started: false })
    }

    fn start(&mut self) -> Result<()> {
        if !std::mem::replace(&mut self.has_started, true) && !self.is_json {
            writeln!(self.file, "{HEADER}")?;
        }
        Ok(())
    }

    /// The place's id is its track's.
    pub fn add(&mut self, camera: &str, time: SystemTime, place: Place, person: Option<u64>) -> Result<()> {
        self.start()?;
        let line = match self.is_json {
            true => {
                (serde_json::to_string(&Record { camera, time: format_time(time), place, person })? + "\n").into_bytes()
            }
            false => {
                let mut line =
                    csv::WriterBuilder::new().buffer_capacity(128).has_headers(false).from_writer(Vec::new());
                line.serialize((camera, place.frame, place.id, person, place.area))?;
                line.into_inner()?
            }
        };
        Ok(self.file.write_all(&line)?)
    }

    pub fn flush(&mut self) -> Result<()> {
        self.start()?;
        Ok(self.file.flush()?)
    }

    pub fn finish(mut self) -> Result<()> {
        self.start()?;
        self.file.finish()
    }
}

fn recognise(path: &Path) -> Result<()> {
    let mut line = Vec::new();
    BufReader::new(File::open(path)?.take(LONGEST_LINE)).read_until(b'\n', &mut line)?;
    let record: BTreeMap<String, IgnoredAny> = serde_json::from_slice(&line).unwrap_or_default();
    let is_record = ["camera", "time", "box", "person"].into_iter().all(|key| record.contains_key(key));
    ensure!(is_record || line.trim_ascii_end() == HEADER.as_bytes(), "it is not a list of rows from `identify`");
    Ok(())
}

/// The id to show for a track. Those that were linked from boxes count from 1, unless that could clash with a tracker's.
pub fn shown_id(track: i64, camera_has_ids: bool) -> i64 {
    match track {
        0.. => track,
        _ if camera_has_ids => -1,
        _ => -track - 1,
    }
}
