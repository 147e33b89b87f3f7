//! Files that appear whole or not at all.

mod access;
mod lock;
mod partial;

use std::fs::{File, Metadata, Permissions};
use std::io::{self, BufWriter, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

pub(crate) use self::lock::{lock_beside, lock_briefly, remove_with_lock};
use self::partial::Partial;
use crate::error::{Error, Result};

const OWNER_ONLY: u32 = 0o600;
const AS_UMASK_ALLOWS: u32 = 0o666;

/// A buffered file that replaces its destination only on [`commit`](Self::commit). Dropping it leaves no trace, and
/// what a killed process leaves is removed by the next one that is made in that folder.
///
/// While it is written, only its owner can read it. It then takes the mode of the file that it replaces, and that
/// file's owner and group as far as this process may give them.
#[derive(Debug)]
pub struct AtomicFile {
    writer: BufWriter<File>,
    partial: Partial,
    destination: PathBuf,
    replaced: Option<Metadata>,
    permissions: Permissions,
}

impl AtomicFile {
    /// Starts a hidden file beside `destination`.
    pub fn create(destination: impl Into<PathBuf>) -> Result<Self> {
        Self::beside(destination.into(), AS_UMASK_ALLOWS)
    }

    /// The same, but if the file is new, it stays readable only by its owner.
    pub(crate) fn create_private(destination: impl Into<PathBuf>) -> Result<Self> {
        Self::beside(destination.into(), OWNER_ONLY)
    }

    /// Starts one of a folder's many files, which if it is new stays readable only by its owner.
    ///
    /// Listing the folder for each would take quadratic time, so call [`remove_abandoned`](Self::remove_abandoned) once.
    pub fn create_private_among_many(destination: impl Into<PathBuf>) -> Result<Self> {
        Self::start(destination.into(), OWNER_ONLY)
    }

    /// Removes the unfinished files that killed processes left in `folder`.
    pub fn remove_abandoned(folder: &Path) {
        partial::remove_abandoned(folder);
    }

    fn beside(destination: PathBuf, mode_if_new: u32) -> Result<Self> {
        // First, since they may be what fills the disk.
        Self::remove_abandoned(folder_of(&through_links(destination.clone())));
        Self::start(destination, mode_if_new)
    }

    fn start(destination: PathBuf, mode_if_new: u32) -> Result<Self> {
        if destination.is_dir() {
            return Err(Error::io(destination)(io::ErrorKind::IsADirectory.into()));
        }
        let replaced = destination.metadata().ok();
        // Renaming would put a plain file in the place of a pipe, or of /dev/null.
        if replaced.as_ref().is_some_and(|old| !old.is_file()) {
            return Err(Error::io(destination)(io::Error::other("not a regular file, so it is not replaced")));
        }
        let destination = through_links(destination);
        let folder = folder_of(&destination);
        // Making an empty file is the one way to learn what the umask and the folder's default ACL allow.
        let of_new_file = || Partial::create(folder, mode_if_new).and_then(|(file, _name)| file.metadata());
        let permissions = replaced.clone().map_or_else(of_new_file, Ok).map_err(Error::io(&destination))?.permissions();
        let (file, partial) = Partial::create(folder, OWNER_ONLY).map_err(Error::io(&destination))?;
        Ok(Self { writer: BufWriter::new(file), partial, destination, replaced, permissions })
    }

    /// Where the file will appear.
    pub fn destination(&self) -> &Path {
        &self.destination
    }

    /// Writes everything to the disk, so that only the rename is left to [`commit`](Self::commit).
    pub fn sync(&mut self) -> Result<()> {
        self.flush().and_then(|()| self.writer.get_ref().sync_all()).map_err(Error::io(&self.destination))
    }

    /// Puts the file in its place.
    pub fn commit(mut self) -> Result<()> {
        self.sync()?;
        access::give(self.writer.get_ref(), self.replaced.as_ref(), self.permissions)
            .and_then(|()| self.partial.rename(&self.destination))
            .map_err(Error::io(&self.destination))?;
        // Otherwise a power cut could bring the old file back. Not every system can sync a folder.
        let _ = File::open(folder_of(&self.destination)).and_then(|folder| folder.sync_all());
        Ok(())
    }

    /// Removes every file that this process has not committed yet, and then calls `exit`, during which no thread can
    /// start or commit one. It is for a program that ends on a signal, and so runs no destructors.
    ///
    /// It takes a lock, so call it from a thread, not from a signal handler.
    pub fn abandon_all<T>(exit: impl FnOnce() -> T) -> T {
        partial::remove_all(exit)
    }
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
