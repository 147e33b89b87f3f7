//! Finds the images among files and folders, lazily and in sorted order.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use image::ImageFormat;
use walkdir::WalkDir;

/// Pictures that `image` does not know by extension. Like GIF and TIFF they fail aloud, so that none is lost in silence.
const OTHER_IMAGE_EXTENSIONS: [&str; 4] = ["heic", "heif", "jxl", "jpe"];

pub struct Input {
    pub path: PathBuf,
    /// Why the walk could not enter or read it.
    pub problem: Option<String>,
}

impl From<PathBuf> for Input {
    fn from(path: PathBuf) -> Self {
        Self { path, problem: None }
    }
}

/// A file that is named is always tried. Inside folders, hidden files and non-images are passed over.
pub fn walk(root: &Path) -> impl Iterator<Item = Input> + Send + use<> {
    let entries = WalkDir::new(root).follow_links(true).sort_by_file_name().into_iter();
    let root = root.to_owned();
    entries.filter_entry(|entry| entry.depth() == 0 || !is_hidden(entry.path())).filter_map(move |entry| match entry {
        Ok(entry) if entry.file_type().is_dir() => None,
        Ok(entry) if entry.depth() == 0 => Some(entry.into_path().into()),
        Ok(entry) => (entry.file_type().is_file() && is_image(entry.path())).then(|| entry.into_path().into()),
        Err(error) => {
            let path = error.path().unwrap_or(&root).to_owned();
            let problem = error.io_error().map_or("a link leads back to its own folder".into(), ToString::to_string);
            (error.depth() == 0 || !is_hidden(&path)).then_some(Input { path, problem: Some(problem) })
        }
    })
}

pub fn walk_all(roots: &[PathBuf]) -> impl Iterator<Item = Input> + Send {
    roots.iter().flat_map(|root| walk(root))
}

/// Fails unless each file can be found, and each folder listed.
pub fn check_present(roots: &[PathBuf]) -> Result<()> {
    let check = |root: &Path| if root.metadata()?.is_dir() { root.read_dir().map(drop) } else { Ok(()) };
    roots.iter().try_for_each(|root| check(root).with_context(|| root.display().to_string()))
}

fn is_hidden(path: &Path) -> bool {
    path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."))
}

fn is_image(path: &Path) -> bool {
    let has_extension = |other| path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case(other));
    ImageFormat::from_path(path).is_ok()
        || OTHER_IMAGE_EXTENSIONS.into_iter().any(has_extension)
        || starts_like_image(path)
}

fn starts_like_image(path: &Path) -> bool {
    let mut start = [0; 16];
    if File::open(path).and_then(|mut file| file.read_exact(&mut start)).is_err() {
        return false;
    }
    match image::guess_format(&start) {
        // Text can start with "BM" too, but has no zero bytes.
        Ok(ImageFormat::Bmp) => start.contains(&0),
        format => format.is_ok_and(|format| format.reading_enabled()),
    }
}
