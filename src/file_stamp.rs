//! A source file's size and time of change.

use std::path::Path;
use std::time::SystemTime;

/// Tells whether a file has been changed or swapped for another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct FileStamp {
    /// Its length in bytes.
    pub size: u64,
    /// When it was last changed.
    pub modified: SystemTime,
}

impl FileStamp {
    /// There is none for a pipe, or for a file that cannot be looked at.
    pub fn of(path: &Path) -> Option<Self> {
        let metadata = path.metadata().ok().filter(|metadata| metadata.is_file())?;
        Some(Self { size: metadata.len(), modified: metadata.modified().ok()? })
    }

    /// Whether the file may no longer show what was embedded from it. `then` is the stamp that was stored, if any was.
    pub fn has_changed(self, then: Option<Self>, embedded_before: Option<SystemTime>) -> bool {
        then.map_or(embedded_before.is_some_and(|embedded| self.modified > embedded), |then| then != self)
    }
}
