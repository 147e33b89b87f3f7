//! Files that appear whole or not at all.

use std::io::{self, BufWriter, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use tempfile::NamedTempFile;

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
        let destination = destination.into();
        if destination.is_dir() {
            return Err(Error::io(destination)(io::ErrorKind::IsADirectory.into()));
        }
        // A plain new file, unlike tempfile's owner-only one, follows the user's umask.
        let file = tempfile::Builder::new()
            .suffix(".partial")
            .make_in(folder_of(&destination), |path| std::fs::File::create_new(path))
            .map_err(Error::io(&destination))?;
        if let Ok(old) = destination.metadata() {
            file.as_file().set_permissions(old.permissions()).map_err(Error::io(&destination))?;
        }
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
