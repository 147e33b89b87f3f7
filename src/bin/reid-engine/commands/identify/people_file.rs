//! `--people`: where people are kept between runs.

use std::ffi::OsString;
use std::fs::{File, TryLockError};
use std::path::Path;

use anyhow::{Context, Result, bail};
use reid_engine::internal::AtomicFile;
use reid_engine::{Identities, IdentityOptions, Model};

use crate::interrupt;

pub struct PeopleFile<'a> {
    path: Option<&'a Path>,
    model: &'a Model,
    _lock: Option<File>,
}

impl<'a> PeopleFile<'a> {
    /// Fails before the work if the file could not be read, or written afterwards.
    pub fn claim(path: Option<&'a Path>, model: &'a Model, options: &IdentityOptions) -> Result<Self> {
        path.map(AtomicFile::create).transpose()?;
        let lock = path.map(|path| lock(path).with_context(|| path.display().to_string())).transpose()?;
        let file = Self { path, model, _lock: lock };
        file.open(options).map(|_| file)
    }

    pub fn open(&self, options: &IdentityOptions) -> Result<Identities> {
        let is_new =
            |path: &Path| path.symlink_metadata().is_err() || path.metadata().is_ok_and(|file| file.len() == 0);
        Ok(match self.path.filter(|path| !is_new(path)) {
            Some(path) => Identities::load(path, self.model, options),
            None => Identities::new(self.model, options),
        }?)
    }

    pub fn save(&self, identities: &Identities, reserved_ids: u32) -> Result<()> {
        Ok(self
            .path
            .map_or(Ok(()), |path| interrupt::all_or_nothing(|| identities.save_reserving(path, reserved_ids)))?)
    }
}

/// Two runs would give the same ids to different people. This is not the lock of a single write, which `purge` waits for.
fn lock(path: &Path) -> Result<File> {
    let path = path.canonicalize().unwrap_or(path.into());
    let path =
        path.with_file_name(OsString::from_iter([".".as_ref(), path.file_name().unwrap_or_default(), ".run".as_ref()]));
    let file = File::options().append(true).create(true).open(&path).or_else(|_| File::open(&path))?;
    match file.try_lock() {
        Err(TryLockError::WouldBlock) => bail!("another `identify` is using it; give one run all the cameras"),
        locked => Ok(locked.map(|()| file)?),
    }
}
