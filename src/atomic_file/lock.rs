//! Makes the writers of one file wait for each other.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use super::{access, through_links};
use crate::error::{Error, Result};

/// The right to read a file and then replace it, until this is dropped.
///
/// The lock is on a hidden file beside it, since the file itself is swapped for another by every writer.
pub(crate) struct Lock {
    _file: File,
    /// The hidden file, if that is deleted at the end.
    leaves_no: Option<PathBuf>,
}

impl Drop for Lock {
    fn drop(&mut self) {
        // Only there can a waiting writer tell that the lock has been deleted.
        if let Some(name) = self.leaves_no.as_ref().filter(|_| cfg!(unix)) {
            let _ = std::fs::remove_file(name);
        }
    }
}

/// Waits for a file's lock. The hidden file stays, as the first release needs it to.
pub(crate) fn lock_beside(path: &Path) -> Result<Lock> {
    let target = through_links(path.into());
    loop {
        let file = open(&name_of_lock(&target), &target).map_err(Error::io(path))?;
        file.lock().map_err(Error::io(path))?;
        // Whoever held it may have deleted it, and the next writer would then lock another.
        #[cfg(unix)]
        if std::os::unix::fs::MetadataExt::nlink(&file.metadata().map_err(Error::io(path))?) == 0 {
            continue;
        }
        return Ok(Lock { _file: file, leaves_no: None });
    }
}

/// The same, but it leaves no hidden file that was not there, so that an archive does not gain one for every gallery.
pub(crate) fn lock_briefly(path: &Path) -> Result<Lock> {
    let name = name_of_lock(&through_links(path.into()));
    let (was_there, mut lock) = (name.exists(), lock_beside(path)?);
    lock.leaves_no = (!was_there).then_some(name);
    Ok(lock)
}

/// Deletes a file whose lock is held, and the lock.
pub(crate) fn remove_with_lock(path: &Path, mut lock: Lock) -> Result<()> {
    let target = through_links(path.into());
    let link = Some(path).filter(|path| path.is_symlink());
    [target.as_path()].into_iter().chain(link).try_for_each(std::fs::remove_file).map_err(Error::io(path))?;
    lock.leaves_no = Some(name_of_lock(&target));
    Ok(())
}

fn name_of_lock(target: &Path) -> PathBuf {
    target.with_file_name(OsString::from_iter([".".as_ref(), target.file_name().unwrap_or_default(), ".lock".as_ref()]))
}

fn open(lock: &Path, target: &Path) -> io::Result<File> {
    match File::create_new(lock) {
        // Only a file that was just made is given away: one that was there could be a link to anything.
        Ok(file) => share(&file, target).map(|()| file),
        // Reading is enough to lock another user's file, except on NFS.
        Err(cause) if cause.kind() == ErrorKind::AlreadyExists => {
            File::options().append(true).open(lock).or_else(|_| File::open(lock))
        }
        Err(cause) => Err(cause),
    }
}

/// It holds nothing, and whoever owns the target, now or later, must be able to open it.
fn share(lock: &File, target: &Path) -> io::Result<()> {
    let permissions = lock.metadata()?.permissions();
    #[cfg(unix)]
    let permissions = {
        use std::os::unix::fs::PermissionsExt;
        PermissionsExt::from_mode(permissions.mode() | 0o044)
    };
    // Where modes cannot be changed, the lock works all the same.
    let _ = access::give(lock, target.metadata().ok().as_ref(), permissions);
    Ok(())
}
