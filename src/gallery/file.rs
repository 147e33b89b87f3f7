//! Reads and saves gallery files.

use std::path::Path;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use safetensors::Dtype;

use super::details::{Legend, MAX_CAMERAS, Record};
use super::rows::{Rows, Stored};
use super::writer::{FORMAT, check_replaceable, check_row_count};
use super::{Gallery, GalleryWriter};
use crate::centre::Centre;
use crate::container::{self, Container};
use crate::error::{Error, FormatError, Result};
use crate::model::{MAX_CHANNELS, Model};
use crate::policy::Policy;

impl Gallery {
    /// Opens a gallery for searching with `model`'s embeddings. One that another model made is an error, and so is one
    /// whose rows are centred when the model's are not, or the reverse.
    pub fn load(path: impl AsRef<Path>, model: &Model) -> Result<Self> {
        let mut gallery = Self::open(path.as_ref())?;
        gallery.check_model(model)?;
        gallery.legend.include_centres(model.centres())?;
        Ok(gallery)
    }

    fn check_model(&self, model: &Model) -> Result<()> {
        let cause = if self.fingerprint != model.fingerprint() || self.dimension() != model.dimension() {
            format!("it was made by another model (fingerprint {})", self.fingerprint)
        } else if self.is_centred() && !model.is_centred() {
            "its rows are centred, so it needs the model that has its cameras, with one of them as the domain".into()
        } else if !self.is_centred() && model.is_centred() {
            "its rows are not centred, so they cannot be compared with a centred camera's".into()
        } else {
            return Ok(());
        };
        Err(Error::InvalidInput(format!(
            "{}: {cause}",
            self.path.as_deref().unwrap_or("the gallery".as_ref()).display()
        )))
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
        self.embedded_before
    }

    pub(crate) fn next_person(&self) -> Option<u64> {
        self.next_person
    }

    pub(crate) fn open(path: &Path) -> Result<Self> {
        let gallery = Container::open(container::map_file(path)?, &FORMAT).and_then(|file| Self::read(&file, path));
        gallery.map_err(|fault| Error::Format { path: path.into(), fault })
    }

    fn read(file: &Container, path: &Path) -> Result<Self, FormatError> {
        let (embeddings, text, ends) =
            (file.tensor("embeddings")?, file.tensor("sources")?, file.tensor("source_ends")?);
        let rows = ends.len();
        check_row_count(rows)?;
        ends.expect("source_ends", Dtype::I64, &[Some(rows)])?;
        embeddings.expect("embeddings", Dtype::F32, &[Some(rows), None])?;
        FormatError::unless_within("values in a row", embeddings.shape[1] as u64, MAX_CHANNELS as u64)?;
        if bytemuck::try_cast_slice::<u8, f32>(embeddings.bytes()).is_err() || !embeddings.is_finite() {
            return Err(bad("embeddings", "is misaligned, or holds NaN or infinity"));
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
        let embedded_before = match file.text("embedded_before") {
            Ok(_) => UNIX_EPOCH.checked_add(Duration::from_nanos(file.json("embedded_before")?)),
            Err(_) => path.metadata().and_then(|metadata| metadata.modified()).ok(),
        };
        Ok(Self {
            path: Some(path.into()),
            fingerprint: file.text("model_fingerprint")?.into(),
            policy_revision: file.optional_json("policy_revision")?,
            next_person: file.optional_json("next_person")?,
            embedded_before,
            rows: Rows::new(dimension, Some(stored)),
            legend,
            policy: None,
            gpu: None,
        })
    }

    /// Writes the rows that were not removed or hidden, whole or not at all. It replaces a gallery, the one that this
    /// was loaded from included, or an empty file, but nothing else.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        check_replaceable(path.as_ref())?;
        let mut writer = GalleryWriter::like(path.as_ref(), self)?;
        writer.embedded_before = self.embedded_before;
        writer.push_all(self)?;
        writer.commit()
    }

    /// Of the policy that every row was embedded or purged under.
    pub(super) fn policy_revision(&self) -> Option<u64> {
        self.policy.as_ref().map(Policy::revision).or(self.policy_revision)
    }
}

fn bad(name: &str, cause: &str) -> FormatError {
    FormatError::TensorValues { name: name.into(), cause: cause.into() }
}

fn read_legend(file: &Container, dimension: usize) -> Result<Legend, FormatError> {
    let (cameras, means): (Vec<String>, _) = (file.json("cameras")?, file.tensor("centres")?);
    let count = means.len() / dimension;
    means.expect("centres", Dtype::F32, &[Some(count), Some(dimension)])?;
    FormatError::unless_within("cameras", cameras.len().max(count) as u64, MAX_CAMERAS as u64)?;
    let centres: Option<_> = means.values().chunks(dimension).map(|mean| Centre::new(mean.to_vec())).collect();
    Ok(Legend { cameras, centres: centres.ok_or_else(|| bad("centres", "has a row that is no mean of embeddings"))? })
}
