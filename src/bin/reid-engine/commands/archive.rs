//! What the commands that take a gallery or a folder of them share.

use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Result, ensure};
use reid_engine::{Archive, Error, Filter, Found};

use crate::terminal::note;
use crate::time::{format_time, parse_time, readable_time};
use reid_engine::source;

/// A folder with no gallery is most likely the wrong folder.
pub fn open(path: &Path) -> Result<Archive> {
    let archive = Archive::open(path)?;
    ensure!(!archive.files().is_empty(), "{}: it has no galleries", path.display());
    Ok(archive)
}

/// Names each file that failed, and returns how many did.
pub fn report(failures: &[Error]) -> usize {
    failures.iter().for_each(|failure| note(format!("error: {failure}")));
    failures.len()
}

#[derive(clap::Args)]
pub struct FilterFlags {
    /// Only rows of this camera; give it again for more
    #[arg(long = "camera", value_name = "NAME")]
    pub cameras: Vec<String>,
    /// Only rows from this time on, such as 2026-03-01T08:00; with no offset it is local time
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    from: Option<SystemTime>,
    /// Only rows up to this time
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    to: Option<SystemTime>,
}

impl FilterFlags {
    pub fn filter(&self) -> Filter {
        let mut filter = Filter::default();
        (filter.cameras, filter.from, filter.to) = (self.cameras.clone(), self.from, self.to);
        filter
    }
}

/// A row as JSON. What it does not have is left out.
#[derive(serde::Serialize)]
pub struct Listed<'a> {
    source: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    similarity: Option<f32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    camera: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    time: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    visit: Option<[String; 2]>,
    #[serde(skip_serializing_if = "Option::is_none")]
    track: Option<i64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    gallery: Option<String>,
}

impl<'a> Listed<'a> {
    /// Its gallery is named unless that is the `archive` itself.
    pub fn new(row: &'a Found, archive: &Path) -> Self {
        let gallery = row.gallery.as_ref().filter(|gallery| *gallery != archive);
        Self {
            source: &row.source,
            similarity: Some(row.similarity).filter(|similarity| !similarity.is_nan()),
            camera: row.camera.as_deref(),
            time: row.time.map(format_time),
            visit: row.visit.map(|visit| visit.map(format_time)),
            track: row.track,
            gallery: gallery.map(|path| source::name_of(path).into_owned()),
        }
    }
}

pub fn found_in(gallery: &Path, row: reid_engine::Row) -> Found {
    let mut found = Found::from(row);
    found.gallery = Some(PathBuf::from(gallery));
    found
}

/// Its camera and its time or visit, as far as it has them.
pub fn place_and_time(row: &Found) -> Vec<String> {
    let seconds = |[first, last]: [SystemTime; 2]| last.duration_since(first).unwrap_or_default().as_secs_f64();
    let visit = row.visit.map(|visit| format!("{} for {:.0} s", readable_time(visit[0]), seconds(visit)));
    row.camera.clone().into_iter().chain(visit.or(row.time.map(readable_time))).collect()
}
