//! The people are stored as a gallery with a row for each view, so that it can be searched and purged like any other.

use std::path::Path;

use super::people::Person;
use super::{Identities, IdentityOptions};
use crate::atomic_file::lock_briefly;
use crate::error::{Error, Result};
use crate::gallery::{Details, Gallery, GalleryWriter};
use crate::model::Model;

/// JSON and doubles hold every id below this.
const MAX_ID: u64 = 1 << 53;

fn not_people(path: &Path) -> Error {
    Error::InvalidInput(format!("{}: it is a gallery, but not one of the people that were identified", path.display()))
}

impl Identities {
    /// Starts with the people that [`save`](Self::save) wrote for the same model.
    pub fn load(path: impl AsRef<Path>, model: &Model, options: &IdentityOptions) -> Result<Self> {
        let (path, mut identities) = (path.as_ref(), Self::new(model, options)?);
        let (gallery, people) = (Gallery::load(path, model)?, &mut identities.people);
        people.next_id = gallery.next_person().filter(|id| (1..MAX_ID).contains(id)).ok_or_else(|| not_people(path))?;
        for row in gallery.rows() {
            let id = row.details.track.map(|id| id as u64).filter(|&id| id < people.next_id);
            let (id, last_seen) = id.zip(row.details.time).ok_or_else(|| not_people(path))?;
            people.by_id.entry(id).or_insert_with(|| Person::new(last_seen)).views.add(row.embedding, ());
        }
        identities.trim_people();
        Ok(identities)
    }

    /// Writes the people, whole or not at all. A new file is readable only by its owner. It replaces an earlier file of
    /// people or an empty file, but nothing else.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        self.save_reserving(path, 0)
    }

    /// As [`save`](Self::save), for a run that goes on. Whoever loads the file skips the next `ids`, so none that is given
    /// before the next save is given again after a crash.
    pub fn save_reserving(&self, path: impl AsRef<Path>, ids: u32) -> Result<()> {
        let path = path.as_ref();
        let _lock = lock_briefly(path)?;
        if path.metadata().is_ok_and(|old| old.len() > 0) {
            Gallery::open(path)?.next_person().ok_or_else(|| not_people(path))?;
        }
        let mut writer =
            GalleryWriter::for_people(path, &self.model, &self.fingerprint, self.people.next_id + u64::from(ids))?;
        self.policy.iter().for_each(|policy| writer.record_policy(policy));
        for (&id, person) in &self.people.by_id {
            let mut details = Details::default();
            (details.track, details.time) = (Some(id as i64), Some(person.last_seen));
            person.views.directions().try_for_each(|view| writer.push_with(&format!("person {id}"), view, &details))?;
        }
        writer.commit_unlocked()
    }
}
