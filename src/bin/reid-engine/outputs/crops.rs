//! `--save-crops`: the pixels of each embedded box, as a picture.

use std::fs;
use std::io::{Cursor, Write};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use anyhow::{Context, Result, ensure};
use image::{ImageFormat, RgbImage};
use reid_engine::internal::AtomicFile;

use crate::inputs::boxes::Row;
use crate::inputs::footage::folder_of_frames;
use crate::inputs::sources::cut;

/// Unless it is [kept](Self::keep), dropping it removes all that this run made, so that a failed run changes nothing.
pub struct CropFolder {
    path: PathBuf,
    /// Innermost first.
    new_folders: Vec<PathBuf>,
    new_crops: Mutex<Vec<PathBuf>>,
}

impl CropFolder {
    /// Only a run that may be going on from another takes a folder that has files. Call it before the work.
    pub fn claim(path: &Path, footage: &Path, is_resumable: bool) -> Result<Self> {
        let new_folders = path.ancestors().take_while(|folder| !folder.exists()).map(PathBuf::from).collect();
        let folder = Self { path: path.into(), new_folders, new_crops: Mutex::default() };
        folder.prepare(footage, is_resumable).with_context(|| path.display().to_string())?;
        Ok(folder)
    }

    fn prepare(&self, footage: &Path, is_resumable: bool) -> Result<()> {
        fs::create_dir_all(&self.path)?;
        let place = self.path.canonicalize()?;
        ensure!(
            !folder_of_frames(footage).canonicalize().is_ok_and(|frames| place.starts_with(frames)),
            "it is among the frames, so its crops would be taken for frames; give --save-crops a folder elsewhere"
        );
        AtomicFile::remove_abandoned(&self.path);
        ensure!(is_resumable || self.path.read_dir()?.next().is_none(), "--save-crops needs a new or empty folder");
        Ok(())
    }

    pub fn path_of(&self, Row { line, place }: &Row) -> PathBuf {
        self.path.join(format!("frame{:06}_id{}_line{line}.png", place.frame, place.id))
    }

    /// The file appears whole or not at all, and replaces nothing.
    pub fn save(&self, row: &Row, frame: &RgbImage) -> Result<()> {
        let (path, mut png) = (self.path_of(row), Vec::new());
        let named = || path.display().to_string();
        let crop = cut(frame, row.place).with_context(named)?;
        crop.write_to(&mut Cursor::new(&mut png), ImageFormat::Png).with_context(named)?;
        if path.symlink_metadata().is_ok() {
            let is_this_crop = path.is_file() && fs::read(&path).with_context(named)? == png;
            ensure!(is_this_crop, "{}: it is not this box's crop, so it is not replaced", path.display());
            return Ok(());
        }
        let mut file = AtomicFile::create_private_among_many(&path)?;
        file.write_all(&png).with_context(named)?;
        file.commit()?;
        self.new_crops.lock().unwrap_or_else(PoisonError::into_inner).push(path);
        Ok(())
    }

    /// Deletes a crop that turned out to be of a forgotten person's track.
    pub fn discard(&self, row: &Row) -> Result<()> {
        let path = self.path_of(row);
        fs::remove_file(&path).with_context(|| path.display().to_string())
    }

    pub fn keep(mut self) {
        (self.new_folders, self.new_crops) = Default::default();
    }
}

impl Drop for CropFolder {
    fn drop(&mut self) {
        // The error that led here is the one to report.
        for crop in self.new_crops.get_mut().unwrap_or_else(PoisonError::into_inner) {
            let _ = fs::remove_file(crop);
        }
        for folder in &self.new_folders {
            let _ = fs::remove_dir(folder);
        }
    }
}
