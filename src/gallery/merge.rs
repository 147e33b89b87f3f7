//! Adds rows to a gallery file under its lock, so that writers and purges lose nothing to each other.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use xxhash_rust::xxh3::Xxh3;

use super::purge::Rewrite;
use super::{Gallery, GalleryWriter, Removal, Row};
use crate::atomic_file::{lock_briefly, remove_with_lock};
use crate::error::{Error, Result};
use crate::file_stamp::FileStamp;
use crate::policy::Policy;

/// What merging did, or would do.
#[derive(Clone, Copy, Debug, Default, PartialEq, serde::Serialize)]
#[non_exhaustive]
pub struct Merge {
    /// The rows in the output.
    pub rows: usize,
    /// The rows that were left out because an earlier file has them too.
    pub repeated: usize,
}

fn identity(Row { source, embedding, details, .. }: &Row) -> u128 {
    let mut hash = Xxh3::new();
    hash.update(bytemuck::cast_slice(embedding));
    hash.update(format!("{:?}", (source, details.camera, details.time, details.track)).as_bytes());
    hash.digest128()
}

fn holds_rows(path: &Path) -> bool {
    path.metadata().is_ok_and(|file| file.len() > 0)
}

/// Writes the rows of galleries in turn, each of which is closed before the next is opened.
fn join(
    output: &Path,
    galleries: impl Iterator<Item = Result<Gallery>>,
    is_dry_run: bool,
) -> Result<(Merge, Option<GalleryWriter>)> {
    let (mut merge, mut seen, mut first, mut writer) = (Merge::default(), HashSet::new(), None::<Gallery>, None);
    for gallery in galleries {
        let mut gallery = gallery?;
        first.get_or_insert_with(|| gallery.emptied()).check_joins(&gallery)?;
        let identities: Vec<_> = gallery.rows.visible().map(|row| (row, identity(&gallery.row(row)))).collect();
        let repeated: Vec<_> = identities.iter().filter(|(_, row)| seen.contains(row)).map(|&(row, _)| row).collect();
        seen.extend(identities.into_iter().map(|(_, row)| row));
        gallery.rows.drop_rows(&repeated);
        merge = Merge { rows: merge.rows + gallery.len(), repeated: merge.repeated + repeated.len() };
        if !is_dry_run {
            let own = writer.take().map_or_else(|| GalleryWriter::like(output, &gallery), Ok)?;
            writer.insert(own).push_all(&gallery)?;
        }
    }
    Ok((merge, writer))
}

impl Merge {
    fn sources(inputs: &[PathBuf], output: &Path) -> Vec<PathBuf> {
        let real = |path: &Path| path.canonicalize().unwrap_or(path.into());
        let mut seen = HashSet::from([real(output)]);
        inputs.iter().filter(|path| seen.insert(real(path))).cloned().collect()
    }

    fn galleries<'a>(inputs: &'a [PathBuf], output: &'a Path) -> impl Iterator<Item = Result<Gallery>> {
        holds_rows(output).then_some(output).into_iter().chain(inputs.iter().map(PathBuf::as_path)).map(Gallery::open)
    }

    /// Counts what [`run`](Self::run) would write, and changes nothing.
    pub fn preview(inputs: &[PathBuf], output: &Path) -> Result<Self> {
        join(output, Self::galleries(&Self::sources(inputs, output), output), true).map(|(merge, _)| merge)
    }

    /// Adds the rows of the galleries at `inputs` to the one at `output`, which is made if need be, whole or not at all. A
    /// row that it has already is not added again, so a merge that was cut off can be repeated.
    pub fn run(inputs: &[PathBuf], output: &Path) -> Result<Self> {
        let _lock = lock_briefly(output)?;
        loop {
            let inputs = Self::sources(inputs, output);
            let stamps = || inputs.iter().map(|path| FileStamp::of(path)).collect::<Vec<_>>();
            let (before, (merge, writer)) = (stamps(), join(output, Self::galleries(&inputs, output), false)?);
            // An input that was purged meanwhile must not come back through the output.
            if stamps() == before {
                return writer.map_or(Ok(()), GalleryWriter::commit_unlocked).map(|()| merge);
            }
        }
    }

    /// Deletes each of `inputs` all of whose rows `output` holds, and returns those that it kept.
    pub fn remove_inputs(inputs: &[PathBuf], output: &Path) -> Result<Vec<PathBuf>> {
        let held: HashSet<_> = Gallery::open(output)?.rows().map(|row| identity(&row)).collect();
        let mut kept = Vec::new();
        for path in Self::sources(inputs, output) {
            let lock = lock_briefly(&path)?;
            match Gallery::open(&path)?.rows().all(|row| held.contains(&identity(&row))) {
                true => remove_with_lock(&path, lock)?,
                false => kept.push(path),
            }
        }
        Ok(kept)
    }
}

impl GalleryWriter {
    /// Commits under the file's lock. It joins the rows that are there if it appends, and obeys the policy that it follows.
    pub(super) fn commit_with_others(mut self) -> Result<()> {
        let (path, policy_file, appends) = (self.destination().to_owned(), self.policy_file.take(), self.appends);
        let lock = lock_briefly(&path)?;
        let newer = |file: &Path, known: Option<&str>| {
            Policy::load(file).map(|policy| Some(policy).filter(|policy| Some(policy.fingerprint().as_str()) != known))
        };
        let policy =
            policy_file.as_deref().map(|file| newer(file, self.policy_fingerprint.as_deref())).transpose()?.flatten();
        let obeyed = policy.as_ref().map(Policy::fingerprint).or(self.policy_fingerprint.clone());
        if policy.is_none() && !(appends && holds_rows(&path)) {
            self.commit_unlocked()?;
        } else {
            let mut own = self.into_gallery()?;
            policy.iter().try_for_each(|policy| own.hide(policy))?;
            let old = (appends && holds_rows(&path))
                .then(|| Gallery::open(&path).and_then(|old| old.check_joins(&own).map(|()| old)));
            let old = old.transpose().map_err(|cause| rescue(&own, &path, cause))?;
            join(&path, old.into_iter().chain([own]).map(Ok), false)?.1.map_or(Ok(()), Self::commit_unlocked)?;
        }
        drop(lock);
        // A purge of the folder cannot have seen this file if the policy changed just before it appeared.
        match policy_file.map(|file| newer(&file, obeyed.as_deref())).transpose()?.flatten() {
            Some(policy) => Removal::People(&policy, None).apply(&path, Rewrite::Always, &mut |_| {}).map(drop),
            None => Ok(()),
        }
    }
}

/// The file became another kind while the rows were embedded, and they may have taken hours.
fn rescue(rows: &Gallery, path: &Path, cause: Error) -> Error {
    let spare = path.with_extension(format!("{}.safetensors", std::process::id()));
    match rows.save(&spare) {
        Ok(()) => Error::InvalidInput(format!("{cause}; the new rows are in {}", spare.display())),
        Err(_) => cause,
    }
}
