//! Drops rows from a gallery file: those of forgotten people, or those that are too old.

use std::collections::{HashMap, HashSet};
use std::path::Path;
use std::time::SystemTime;

use super::{Filter, Gallery, Row};
use crate::atomic_file::{lock_beside, lock_briefly, remove_with_lock};
use crate::centre::holds_uncentred;
use crate::error::{Error, Result};
use crate::policy::{Policy, TrackVote};

/// How many of a gallery file's rows went, or would go.
#[derive(Clone, Copy, Debug, Default, PartialEq, serde::Serialize)]
#[non_exhaustive]
pub struct Purge {
    /// The rows that went.
    pub dropped: usize,
    /// All rows, before any was dropped.
    pub rows: usize,
}

impl std::ops::AddAssign for Purge {
    fn add_assign(&mut self, other: Self) {
        (self.dropped, self.rows) = (self.dropped + other.dropped, self.rows + other.rows);
    }
}

/// Which rows to drop from a file.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Removal<'a> {
    /// Those that show the person of this name, or anyone in the policy.
    People(&'a Policy, Option<&'a str>),
    /// Those that the filter lets through, and whose [age](Row::age) is before this time.
    Before(SystemTime, &'a Filter),
}

/// What becomes of a file.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Rewrite {
    Never,
    Always,
    /// As in an archive, where most files have nothing to drop. One that is left with no rows is deleted.
    IfChanged,
}

impl Removal<'_> {
    fn rows_of(&self, gallery: &Gallery) -> Result<Vec<usize>> {
        match *self {
            Self::People(policy, name) => gallery.rows_showing(policy, name),
            Self::Before(time, filter) => Ok(gallery.rows_before(time, filter)),
        }
    }

    /// `list` is given each row that goes, once the file has been rewritten.
    pub(crate) fn apply(&self, path: &Path, rewrite: Rewrite, list: &mut dyn FnMut(Row)) -> Result<Purge> {
        if rewrite == Rewrite::IfChanged {
            let preview = self.apply(path, Rewrite::Never, &mut |_| {})?;
            if preview.dropped == 0 {
                return Ok(preview);
            }
        }
        // A mistyped name should not leave a lock behind.
        path.metadata().map_err(Error::io(path))?;
        let take_lock = if rewrite == Rewrite::Always { lock_beside } else { lock_briefly };
        let lock = (rewrite != Rewrite::Never).then(|| take_lock(path)).transpose()?;
        let mut gallery = Gallery::open(path)?;
        let (dropped, rows) = (self.rows_of(&gallery)?, gallery.len());
        gallery.rows.drop_rows(&dropped);
        if let Self::People(policy, None) = self {
            gallery.policy_revision = Some(policy.revision());
        }
        match lock {
            Some(lock) if rewrite == Rewrite::IfChanged && gallery.is_empty() && gallery.next_person.is_none() => {
                remove_with_lock(path, lock)?
            }
            Some(_) => gallery.save_unlocked(path)?,
            None => {}
        }
        dropped.iter().for_each(|&row| list(gallery.row(row)));
        Ok(Purge { dropped: dropped.len(), rows })
    }
}

impl Purge {
    /// Counts what [`run`](Self::run) would drop, and changes nothing.
    pub fn preview(path: impl AsRef<Path>, policy: &Policy, name: Option<&str>) -> Result<Self> {
        Removal::People(policy, name).apply(path.as_ref(), Rewrite::Never, &mut |_| {})
    }

    /// Rewrites the gallery at `path` without the rows that show `name`, or anyone in `policy`.
    ///
    /// Unless the policy's [threshold was chosen](Policy::is_threshold_chosen), most of them may be other people's.
    pub fn run(path: impl AsRef<Path>, policy: &Policy, name: Option<&str>) -> Result<Self> {
        Removal::People(policy, name).apply(path.as_ref(), Rewrite::Always, &mut |_| {})
    }
}

impl Gallery {
    /// Does what [`Purge::run`] does, and returns how many rows went.
    pub fn purge(path: impl AsRef<Path>, policy: &Policy, name: Option<&str>) -> Result<usize> {
        Purge::run(path, policy, name).map(|purge| purge.dropped)
    }

    /// Removes the rows that `filter` lets through and whose [age](Row::age) is before `time`, and returns how many there
    /// were. The file does not change.
    pub fn expire(&mut self, time: SystemTime, filter: &Filter) -> usize {
        let rows = self.rows_before(time, filter);
        self.drop_rows(&rows);
        rows.len()
    }

    fn rows_before(&self, time: SystemTime, filter: &Filter) -> Vec<usize> {
        self.rows_where(|row| filter.admits(&row.details) && row.age().is_some_and(|age| age < time))
    }

    pub(super) fn rows_showing(&self, policy: &Policy, name: Option<&str>) -> Result<Vec<usize>> {
        let shows_them = policy.row_matcher(&self.fingerprint, self.dimension(), name)?;
        let matches =
            self.rows_where(|row| holds_uncentred(self.legend.centres_of(&row.details), row.embedding, &shows_them));
        if matches.is_empty() || policy.has_one_mean() {
            return Ok(matches);
        }
        let (matches, mut votes) = (HashSet::<_>::from_iter(matches), HashMap::<_, TrackVote>::new());
        for row in self.rows.visible() {
            self.row(row)
                .visit()
                .into_iter()
                .for_each(|visit| votes.entry(visit).or_default().add(matches.contains(&row)));
        }
        let goes = |&row: &usize| {
            matches.contains(&row) || self.row(row).visit().is_some_and(|visit| votes[&visit].forgets_it_all())
        };
        Ok(self.rows.visible().filter(goes).collect())
    }
}
