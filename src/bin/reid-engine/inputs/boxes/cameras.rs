//! A camera on the command line: `NAME=VIDEO:BOXES`.

use std::collections::HashSet;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use crate::inputs::table::is_stdin;

#[derive(Clone)]
pub struct Camera {
    pub name: String,
    pub video: PathBuf,
    pub boxes: PathBuf,
    /// The model's domain or centred camera for its frames.
    pub domain: Option<String>,
}

/// The text before and after each `mark`, which is ASCII.
fn splits(text: &OsStr, mark: u8) -> impl DoubleEndedIterator<Item = [&Path; 2]> {
    let bytes = text.as_encoded_bytes();
    // SAFETY: encoded bytes may be cut next to an ASCII character.
    let part = |bytes| Path::new(unsafe { OsStr::from_encoded_bytes_unchecked(bytes) });
    (0..bytes.len()).filter(move |&at| bytes[at] == mark).map(move |at| [part(&bytes[..at]), part(&bytes[at + 1..])])
}

/// Files are often named after times, so the colon between the two is the one that leaves files on both sides.
fn video_and_boxes(text: &OsStr) -> Option<[&Path; 2]> {
    let found = |pair: &[&Path; 2]| pair.iter().filter(|path| is_stdin(path) || path.exists()).count();
    splits(text, b':').max_by_key(found).filter(|pair| pair.iter().all(|path| !path.as_os_str().is_empty()))
}

impl Camera {
    pub fn parse(text: OsString) -> Result<Self> {
        let named =
            splits(&text, b'=').next().filter(|_| !video_and_boxes(&text).is_some_and(|[video, _]| video.exists()));
        let files = video_and_boxes(named.map_or(&text, |[_, files]| files.as_os_str()));
        let [video, boxes] = files.context("expected NAME=VIDEO:BOXES, such as gate=gate.mp4:gate.txt")?;
        let name = named.map_or(video.file_stem().unwrap_or_default(), |[name, _]| name.as_os_str());
        let name = name.to_str().context("a camera's name must be UTF-8")?;
        Ok(Self { name: check_name(name)?, video: video.into(), boxes: boxes.into(), domain: None })
    }

    pub fn check_together(cameras: &[Self]) -> Result<()> {
        let mut names = HashSet::new();
        for Self { name, video, boxes, .. } in cameras {
            ensure!(names.insert(name), "two cameras are called {name:?}");
            for path in [video, boxes].into_iter().filter(|path| !is_stdin(path)) {
                path.metadata().with_context(|| path.display().to_string())?;
            }
        }
        check_stdin(cameras.iter().flat_map(|camera| [camera.video.as_path(), &camera.boxes]))
    }
}

pub fn check_stdin<'a>(inputs: impl IntoIterator<Item = &'a Path>) -> Result<()> {
    let readers = inputs.into_iter().filter(|path| is_stdin(path)).count();
    ensure!(readers <= 1, "only one input can be `-`; give the others as named pipes");
    Ok(())
}

/// Spreadsheets would run a name that starts like a formula.
pub fn check_name(name: &str) -> Result<String> {
    let is_plain = name.starts_with(|c: char| c.is_alphanumeric() || c == '_') && !name.contains(char::is_control);
    ensure!(is_plain, "a camera's name starts with a letter or a digit and is on one line, which {name:?} is not");
    Ok(name.into())
}
