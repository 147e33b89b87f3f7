//! Where the pictures that people were enrolled from are kept, so that another model can enrol them again.

use std::collections::HashSet;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use xxhash_rust::xxh3::xxh3_128;

use super::Policy;
use crate::error::{Error, Result};

impl Policy {
    /// The folder that holds `name`'s pictures, if `forget add --keep-pictures` kept them for the policy at `path`. It is
    /// deleted when they are removed from that policy.
    pub fn pictures_folder(path: &Path, name: &str) -> PathBuf {
        let path = path.canonicalize().unwrap_or(path.into());
        let all = OsString::from_iter([path.as_os_str(), ".pictures".as_ref()]);
        // A name is any text, and should not show in a listing.
        Path::new(&all).join(format!("{:032x}", xxh3_128(name.as_bytes())))
    }

    pub(super) fn delete_pictures_of_those_gone<'a>(
        &self,
        path: &Path,
        before: impl Iterator<Item = &'a str>,
    ) -> Result<()> {
        let names: HashSet<_> = self.prototypes.iter().map(|prototype| prototype.name.as_str()).collect();
        let folders = before.filter(|name| !names.contains(name)).map(|name| Self::pictures_folder(path, name));
        folders
            .filter(|folder| folder.is_dir())
            .try_for_each(|folder| std::fs::remove_dir_all(&folder).map_err(Error::io(folder)))
    }
}
