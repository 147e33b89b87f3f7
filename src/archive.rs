//! An archive is a folder of galleries. Adding a clip costs only that clip, and writers need no server.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use crate::engine::Device;
use crate::error::{Error, FormatError, Result};
use crate::gallery::{Found, Gallery, Purge, Removal, Results, Rewrite, Row, Search};
use crate::model::Model;
use crate::policy::Policy;

/// The galleries in a folder and the folders inside it, or one gallery. They are read one at a time, so memory does not grow
/// with their number.
#[derive(Clone, Debug)]
pub struct Archive {
    files: Vec<PathBuf>,
    is_folder: bool,
}

/// What came of going through an archive. One file that fails does not stop the others.
#[derive(Debug)]
#[must_use]
pub struct Traversal<T> {
    /// From the files that could be used.
    pub result: T,
    /// Why the others could not.
    pub failures: Vec<Error>,
}

impl<T> Traversal<T> {
    /// The result if no file failed, and otherwise the first failure.
    pub fn whole(self) -> Result<T> {
        self.failures.into_iter().next().map_or(Ok(self.result), Err)
    }
}

/// Links to folders are not followed, so nothing outside the archive is purged or expired through one by surprise.
fn list(folder: &Path, files: &mut Vec<PathBuf>) -> Result<()> {
    let mut entries = folder.read_dir().and_then(Iterator::collect::<Result<Vec<_>, _>>).map_err(Error::io(folder))?;
    entries.sort_by_key(std::fs::DirEntry::file_name);
    for entry in entries.iter().filter(|entry| !entry.file_name().as_encoded_bytes().starts_with(b".")) {
        let path = entry.path();
        if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
            list(&path, files)?;
        } else if path.is_dir() {
            return Err(Error::InvalidInput(format!(
                "{}: it is a link to a folder, which an archive cannot hold",
                path.display()
            )));
        } else if path.extension().is_some_and(|kind| kind.eq_ignore_ascii_case("safetensors"))
            && !is_another_kind(&path)
        {
            files.push(path);
        }
    }
    Ok(())
}

/// A model or a policy may lie among the galleries.
fn is_another_kind(path: &Path) -> bool {
    matches!(Gallery::count_rows(path), Err(Error::Format { fault: FormatError::WrongKind { .. }, .. }))
}

impl Archive {
    /// Lists the galleries at `path`. Hidden files are passed over, and so are files of other kinds.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let (path, mut files) = (path.as_ref(), Vec::new());
        let is_folder = path.metadata().map_err(Error::io(path))?.is_dir();
        if is_folder {
            list(path, &mut files)?
        } else {
            files.push(path.into())
        }
        Ok(Self { files, is_folder })
    }

    /// Its galleries' paths, in sorted order.
    pub fn files(&self) -> &[PathBuf] {
        &self.files
    }

    /// Calls `visit` for each file. It is an error if there are files and every one fails.
    pub fn each_file(&self, mut visit: impl FnMut(&Path) -> Result<()>) -> Result<Traversal<()>> {
        let has_expired = |error: &Error| {
            self.is_folder
                && matches!(error, Error::Io { cause, path } if cause.kind() == ErrorKind::NotFound && !path.is_symlink())
        };
        let mut failures: Vec<_> =
            self.files.iter().filter_map(|path| visit(path).err().filter(|error| !has_expired(error))).collect();
        match failures.len() == self.files.len() && !failures.is_empty() {
            true => Err(failures.swap_remove(0)),
            false => Ok(Traversal { result: (), failures }),
        }
    }

    /// As [`Gallery::find`], over all its galleries and without the people in `policy`.
    ///
    /// With [`Device::Auto`] or a GPU, a gallery that the GPU has no room for is searched on the CPU.
    pub fn search(
        &self,
        model: &Model,
        policy: Option<&Policy>,
        device: Device,
        queries: &[f32],
        search: &Search,
    ) -> Result<Traversal<Vec<Vec<Found>>>> {
        let (mut results, mut previous) = (Results::new(queries, model.dimension(), search)?, Gallery::new(model));
        previous.set_device(device)?;
        let Traversal { failures, .. } = self.each_file(|path| {
            let mut gallery = Gallery::open_without_values(path)?;
            // Most of a month's files are of other cameras and hours, and their embeddings are never read.
            if !gallery.admitted(&search.filter).contains(&true) && !gallery.is_empty() {
                return Ok(());
            }
            previous.check_serves(&gallery)?;
            gallery.check_values()?;
            policy.into_iter().try_for_each(|policy| gallery.hide(policy))?;
            gallery.take_device_of(&mut previous);
            results.add(&gallery, &gallery.admitted(&search.filter));
            previous.take_device_of(&mut gallery);
            Ok(())
        })?;
        Ok(Traversal { result: results.finish(), failures })
    }

    /// Drops rows from its files, each whole or not at all, and gives `list` each one with its file. In a folder, only the
    /// files that lose rows are rewritten, and those that lose all are deleted.
    pub fn remove(
        &self,
        removal: Removal,
        is_dry_run: bool,
        mut list: impl FnMut(&Path, Row),
    ) -> Result<Traversal<Purge>> {
        let rewrite = match (is_dry_run, self.is_folder) {
            (true, _) => Rewrite::Never,
            (false, true) => Rewrite::IfChanged,
            (false, false) => Rewrite::Always,
        };
        let mut result = Purge::default();
        let remove = |path: &Path| removal.apply(path, rewrite, &mut |row| list(path, row)).map(|part| result += part);
        let Traversal { failures, .. } = self.each_file(remove)?;
        Ok(Traversal { result, failures })
    }
}
