//! Files that appear whole or not at all.

use std::fs::File;
use std::io::{self, BufWriter, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use tempfile::{Builder, NamedTempFile};

use crate::error::{Error, Result};

/// A buffered file that replaces its destination only on [`commit`](Self::commit). Dropping it leaves no trace.
#[derive(Debug)]
pub struct AtomicFile {
    writer: BufWriter<NamedTempFile>,
    destination: PathBuf,
}

impl AtomicFile {
    /// Starts a hidden file beside `destination`.
    pub fn create(destination: impl Into<PathBuf>) -> Result<Self> {
        // A plain new file, unlike tempfile's own, follows the user's umask.
        let file =
            Self::beside(destination.into(), |builder, folder| builder.make_in(folder, |path| File::create_new(path)))?;
        if let Ok(old) = file.destination.metadata() {
            file.writer.get_ref().as_file().set_permissions(old.permissions()).map_err(Error::io(&file.destination))?;
        }
        Ok(file)
    }

    /// The same, but only its owner can read it.
    pub(crate) fn create_private(destination: impl Into<PathBuf>) -> Result<Self> {
        Self::beside(destination.into(), |builder, folder| builder.tempfile_in(folder))
    }

    fn beside(destination: PathBuf, make: impl FnOnce(&Builder, &Path) -> io::Result<NamedTempFile>) -> Result<Self> {
        if destination.is_dir() {
            return Err(Error::io(destination)(io::ErrorKind::IsADirectory.into()));
        }
        let destination = through_links(destination);
        let file = make(Builder::new().suffix(".partial"), folder_of(&destination)).map_err(Error::io(&destination))?;
        Ok(Self { writer: BufWriter::new(file), destination })
    }

    /// Where the file will appear.
    pub fn destination(&self) -> &Path {
        &self.destination
    }

    /// Writes everything to the disk, so that only the rename is left to [`commit`](Self::commit).
    pub fn sync(&mut self) -> Result<()> {
        self.flush().and_then(|()| self.writer.get_ref().as_file().sync_all()).map_err(Error::io(&self.destination))
    }

    /// Puts the file in its place.
    pub fn commit(mut self) -> Result<()> {
        self.sync()?;
        let (file, _) = self.writer.into_parts();
        file.persist(&self.destination).map(drop).map_err(|failure| Error::io(self.destination)(failure.error))
    }
}

/// Waits for, and holds until it is dropped, the right to read a file and then replace it.
///
/// The lock is on a hidden file beside it, since the file itself is swapped for another by every writer.
pub(crate) fn lock_beside(path: &Path) -> Result<File> {
    let target = through_links(path.into());
    let name = format!(".{}.lock", target.file_name().unwrap_or_default().display());
    let lock =
        File::options().append(true).create(true).open(folder_of(&target).join(name)).map_err(Error::io(path))?;
    lock.lock().map_err(Error::io(path))?;
    Ok(lock)
}

/// Renaming onto a link would leave whoever reads its target with the old file.
fn through_links(path: PathBuf) -> PathBuf {
    if path.is_symlink() { path.canonicalize().unwrap_or(path) } else { path }
}

pub(crate) fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

impl Write for AtomicFile {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.writer.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.writer.flush()
    }
}

impl Seek for AtomicFile {
    fn seek(&mut self, position: SeekFrom) -> io::Result<u64> {
        self.writer.seek(position)
    }
}
