//! Reads and saves gallery files.

use std::path::Path;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use safetensors::Dtype;

use super::details::{Legend, MAX_CAMERAS, Record};
use super::rows::{Rows, Run, Stored};
use super::writer::{FORMAT, check_replaceable, check_row_count};
use super::{Gallery, GalleryWriter};
use crate::atomic_file::lock_briefly;
use crate::centre::Centre;
use crate::container::{self, Bytes, Container};
use crate::error::{Error, FormatError, Result};
use crate::model::{MAX_CHANNELS, Model};
use crate::policy::Policy;

const NOT_NUMBERS: &str = "is misaligned, or holds NaN or infinity";

impl Gallery {
    /// Opens a gallery for searching with `model`'s embeddings. One that another model made is an error, and so is one
    /// whose rows are centred when the model's are not, or the reverse.
    pub fn load(path: impl AsRef<Path>, model: &Model) -> Result<Self> {
        let mut gallery = Self::open(path.as_ref())?;
        Self::new(model).check_serves(&gallery)?;
        gallery.legend.include_centres(model.centres())?;
        Ok(gallery)
    }

    fn name(&self) -> std::path::Display<'_> {
        self.path.as_deref().unwrap_or("the new rows".as_ref()).display()
    }

    /// Fails unless `other`'s rows can be compared with this one's.
    pub(crate) fn check_serves(&self, other: &Self) -> Result<()> {
        let cause = if other.fingerprint != self.fingerprint || other.dimension() != self.dimension() {
            format!(
                "it was made by another model (fingerprint {}); `reid-engine gallery reindex` embeds its sources again",
                other.fingerprint
            )
        } else if other.is_centred() && !self.is_centred() {
            "its rows are centred, so it needs the model that has its cameras, with one of them as the domain".into()
        } else if !other.is_centred() && self.is_centred() {
            "its rows are not centred, so they cannot be compared with a centred camera's".into()
        } else {
            return Ok(());
        };
        Err(Error::InvalidInput(format!("{}: {cause}", other.name())))
    }

    /// Fails unless `other`'s rows can be in one file with this one's.
    pub(super) fn check_joins(&self, other: &Self) -> Result<()> {
        if let Some(people) = [self, other].into_iter().find(|gallery| gallery.next_person.is_some()) {
            return Err(Error::InvalidInput(format!(
                "{}: it holds `identify`'s people, and joins no other gallery",
                people.name()
            )));
        }
        self.check_serves(other)
            .map_err(|cause| Error::InvalidInput(format!("{cause}. It cannot join {}", self.name())))
    }

    /// How many rows the gallery at `path` has, whichever model made it. Only its header is read.
    pub fn count_rows(path: impl AsRef<Path>) -> Result<usize> {
        let path = path.as_ref();
        let ends = Container::open(container::map_file(path)?, &FORMAT).and_then(|file| file.tensor("source_ends"));
        ends.map(|ends| ends.len()).map_err(|fault| Error::Format { path: path.into(), fault })
    }

    /// When its file was first written, so that a source that changed later no longer shows what was embedded. Purging
    /// does not move it. There is none if rows were added since it was loaded.
    pub fn embedded_before(&self) -> Option<SystemTime> {
        self.rows.runs.iter().map(|run| run.embedded_before).collect::<Option<Vec<_>>>()?.into_iter().max()
    }

    pub(crate) fn next_person(&self) -> Option<u64> {
        self.next_person
    }

    /// Opens a gallery of any model, to list, purge or expire its rows.
    pub fn open(path: &Path) -> Result<Self> {
        let gallery = Self::open_without_values(path)?;
        gallery.check_values().map(|()| gallery)
    }

    /// Its embeddings are not read until [`check_values`](Self::check_values).
    pub(crate) fn open_without_values(path: &Path) -> Result<Self> {
        let modified = path.metadata().and_then(|metadata| metadata.modified()).ok();
        Self::from_bytes(container::map_file(path)?, path, modified)
    }

    pub(super) fn from_bytes(bytes: Bytes, path: &Path, modified: Option<SystemTime>) -> Result<Self> {
        let gallery = Container::open(bytes, &FORMAT).and_then(|file| Self::read(&file, path, modified));
        gallery.map_err(|fault| Error::Format { path: path.into(), fault })
    }

    pub(crate) fn check_values(&self) -> Result<()> {
        // A fold, unlike `all`, vectorises.
        if self.rows.parts()[0].iter().fold(true, |all, value| all & value.is_finite()) {
            return Ok(());
        }
        Err(Error::Format { path: self.path.clone().unwrap_or_default(), fault: bad("embeddings", NOT_NUMBERS) })
    }

    fn read(file: &Container, path: &Path, modified: Option<SystemTime>) -> Result<Self, FormatError> {
        let (embeddings, text, ends) =
            (file.tensor("embeddings")?, file.tensor("sources")?, file.tensor("source_ends")?);
        let rows = ends.len();
        check_row_count(rows)?;
        ends.expect("source_ends", Dtype::I64, &[Some(rows)])?;
        embeddings.expect("embeddings", Dtype::F32, &[Some(rows), None])?;
        FormatError::unless_within("values in a row", embeddings.shape[1] as u64, MAX_CHANNELS as u64)?;
        if bytemuck::try_cast_slice::<u8, f32>(embeddings.bytes()).is_err() {
            return Err(bad("embeddings", NOT_NUMBERS));
        }
        let (dimension, has_details) = (embeddings.shape[1], file.version > 1);
        let records = has_details.then(|| file.tensor("details")).transpose()?;
        records.iter().try_for_each(|all| all.expect("details", Dtype::I64, &[Some(rows), Some(Record::COLUMNS)]))?;
        let legend = if has_details { read_legend(file, dimension)? } else { Legend::default() };
        let stored = Stored { embeddings, text, ends, records };
        for row in 0..rows {
            stored.source(row).ok_or_else(|| bad("sources", "is not UTF-8 where `source_ends` says"))?;
            legend.check(stored.record(row))?;
        }
        Ok(Self {
            path: Some(path.into()),
            fingerprint: file.text("model_fingerprint")?.into(),
            policy_revision: file.optional_json("policy_revision")?,
            next_person: file.optional_json("next_person")?,
            rows: Rows::new(dimension, Some(stored), read_runs(file, rows, modified)?),
            legend,
            policy: None,
            gpu: None,
        })
    }

    /// Writes the rows that were not removed or hidden, whole or not at all. It replaces a gallery, the one that this
    /// was loaded from included, or an empty file, but nothing else.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        let path = path.as_ref();
        check_replaceable(path)?;
        let _lock = path.is_file().then(|| lock_briefly(path)).transpose()?;
        self.save_unlocked(path)
    }

    pub(super) fn save_unlocked(&self, path: &Path) -> Result<()> {
        let mut writer = GalleryWriter::like(path, self)?;
        writer.push_all(self)?;
        writer.commit_unlocked()
    }

    /// Writes the gallery at `path` again to `output`, which may be the same file, with the embeddings that `fill` gives its
    /// rows [again](GalleryWriter::push_again) under `model`. Other writers wait meanwhile. If `fill` fails, nothing changes.
    pub fn reindex<E: From<Error>>(
        path: &Path,
        output: &Path,
        model: &Model,
        fill: impl FnOnce(&Self, &mut GalleryWriter) -> Result<(), E>,
    ) -> Result<(), E> {
        check_replaceable(output)?;
        let _lock = output.is_file().then(|| lock_briefly(output)).transpose()?;
        let (gallery, mut writer) = (Self::open(path)?, GalleryWriter::overwrite(output, model)?);
        fill(&gallery, &mut writer)?;
        Ok(writer.commit_unlocked()?)
    }

    /// Of the policy that every row was embedded or purged under.
    pub(super) fn policy_revision(&self) -> Option<u64> {
        self.policy.as_ref().map(Policy::revision).or(self.policy_revision)
    }
}

fn bad(name: &str, cause: &str) -> FormatError {
    FormatError::TensorValues { name: name.into(), cause: cause.into() }
}

fn read_runs(file: &Container, rows: usize, modified: Option<SystemTime>) -> Result<Vec<Run>, FormatError> {
    let time = |nanoseconds| UNIX_EPOCH.checked_add(Duration::from_nanos(nanoseconds));
    let Some(runs) = file.optional_json::<Vec<(usize, u64)>>("embedded_runs")? else {
        return Ok(vec![Run {
            end: rows,
            embedded_before: file.optional_json("embedded_before")?.map_or(modified, time),
        }]);
    };
    if !runs.is_sorted_by_key(|&(end, _)| end) || runs.last().map(|&(end, _)| end) != Some(rows) {
        return Err(FormatError::Metadata {
            key: "embedded_runs",
            cause: "they do not rise to the number of rows".into(),
        });
    }
    Ok(runs.into_iter().map(|(end, nanoseconds)| Run { end, embedded_before: time(nanoseconds) }).collect())
}

fn read_legend(file: &Container, dimension: usize) -> Result<Legend, FormatError> {
    let (cameras, means): (Vec<String>, _) = (file.json("cameras")?, file.tensor("centres")?);
    let count = means.len() / dimension;
    means.expect("centres", Dtype::F32, &[Some(count), Some(dimension)])?;
    FormatError::unless_within("cameras", cameras.len().max(count) as u64, MAX_CAMERAS as u64)?;
    let centres: Option<_> = means.values().chunks(dimension).map(|mean| Centre::new(mean.to_vec())).collect();
    Ok(Legend { cameras, centres: centres.ok_or_else(|| bad("centres", "has a row that is no mean of embeddings"))? })
}
