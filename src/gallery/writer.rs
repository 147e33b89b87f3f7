//! Writes a gallery file, a row at a time.

use std::fs::File;
use std::io::{self, BufWriter, Seek, Write};
use std::path::{Path, PathBuf};
use std::time::{SystemTime, UNIX_EPOCH};

use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};

use super::details::{Legend, Record};
use super::{Details, Gallery};
use crate::atomic_file::{AtomicFile, folder_of};
use crate::centre::Centre;
use crate::container::Format;
use crate::error::{Error, FormatError, Result};
use crate::model::Model;
use crate::policy::Policy;

pub(super) const FORMAT: Format = Format { name: "reid-engine-gallery", newest: 2 };
const MAX_ROWS: usize = 100_000_000;

pub(super) fn check_row_count(rows: usize) -> Result<(), FormatError> {
    FormatError::unless_within("rows", rows as u64, MAX_ROWS as u64)
}

pub(super) fn check_replaceable(path: &Path) -> Result<()> {
    let holds_something = path.metadata().is_ok_and(|old| old.is_file() && old.len() > 0);
    if holds_something && Gallery::count_rows(path).is_err() {
        let path = path.display();
        return Err(Error::InvalidInput(format!(
            "{path}: it is not a gallery that can be read, so it is not replaced"
        )));
    }
    Ok(())
}

/// Streams rows into a gallery, with memory that does not grow. The file appears on [`commit`](Self::commit).
#[derive(Debug)]
pub struct GalleryWriter {
    file: AtomicFile,
    fingerprint: String,
    policy_revision: Option<u64>,
    pub(super) embedded_before: Option<SystemTime>,
    next_person: Option<u64>,
    dimension: usize,
    rows: usize,
    source_bytes: usize,
    legend: Legend,
    /// What was subtracted from the rows that do not say.
    centre: Option<Centre>,
    /// The first rows have no record until one has details.
    records_written: usize,
    // The header gives every tensor's size and comes first, so the tensors wait in nameless files.
    source_ends: BufWriter<File>,
    embeddings: BufWriter<File>,
    sources: BufWriter<File>,
    records: BufWriter<File>,
}

impl GalleryWriter {
    /// Starts a gallery of `model`'s embeddings. It replaces a gallery or an empty file, but nothing else.
    pub fn create(path: impl Into<PathBuf>, model: &Model) -> Result<Self> {
        let path = path.into();
        check_replaceable(&path)?;
        Self::overwrite(path, model)
    }

    /// The same, but it replaces a file of any kind.
    pub fn overwrite(path: impl Into<PathBuf>, model: &Model) -> Result<Self> {
        Self::start(AtomicFile::create(path)?, model.fingerprint(), model.dimension(), model.centres())
    }

    /// Starts a gallery that can take the rows of `gallery`.
    pub(super) fn like(path: &Path, gallery: &Gallery) -> Result<Self> {
        let writer = Self::start(
            AtomicFile::create(path)?,
            gallery.fingerprint.clone(),
            gallery.dimension(),
            &gallery.legend.centres,
        );
        Ok(Self { policy_revision: gallery.policy_revision(), next_person: gallery.next_person, ..writer? })
    }

    pub(crate) fn for_people(path: &Path, model: &Model, fingerprint: &str, next_person: u64) -> Result<Self> {
        let writer =
            Self::start(AtomicFile::create_private(path)?, fingerprint.into(), model.dimension(), model.centres());
        Ok(Self { next_person: Some(next_person), ..writer? })
    }

    /// Records that the rows which follow were embedded in this domain of `model`. For a centred model that lets a policy
    /// judge each row exactly. Otherwise a row is taken to show someone if it would from any of the model's cameras.
    pub fn record_domain(&mut self, model: &Model, domain: Option<&str>) -> Result<()> {
        self.centre = model.centre(domain)?.cloned();
        if self.rows == 0 && !self.legend.centres.is_empty() && self.centre.is_some() {
            self.legend.centres = self.centre.iter().cloned().collect();
        }
        Ok(())
    }

    /// Records that the rows were embedded under this revision of `policy`.
    pub fn record_policy(&mut self, policy: &Policy) {
        self.policy_revision = Some(policy.revision());
    }

    fn start(file: AtomicFile, fingerprint: String, dimension: usize, centres: &[Centre]) -> Result<Self> {
        let path = file.destination().to_owned();
        let spool = || tempfile::tempfile_in(folder_of(&path)).map(BufWriter::new).map_err(Error::io(&path));
        Ok(Self {
            file,
            fingerprint,
            policy_revision: None,
            embedded_before: None,
            next_person: None,
            dimension,
            rows: 0,
            source_bytes: 0,
            legend: Legend { centres: centres.to_vec(), ..Legend::default() },
            centre: None,
            records_written: 0,
            records: spool()?,
            source_ends: spool()?,
            embeddings: spool()?,
            sources: spool()?,
        })
    }

    /// Adds a row. `source` says where it came from, such as an image's path.
    pub fn push(&mut self, source: &str, embedding: &[f32]) -> Result<()> {
        self.push_with(source, embedding, &Details::default())
    }

    /// As [`push`](Self::push), for a row that has a camera, a time or a track.
    pub fn push_with(&mut self, source: &str, embedding: &[f32], details: &Details) -> Result<()> {
        let details = Details { centre: details.centre.or(self.centre.as_ref()), ..*details };
        self.legend.check_kind(source, &details)?;
        let record = self.legend.record(&details)?;
        self.push_record(source, embedding, record)
    }

    /// `gallery` is of the same model, and centred if this one is.
    pub(super) fn push_all(&mut self, gallery: &Gallery) -> Result<()> {
        self.legend.include_centres(&gallery.legend.centres)?;
        gallery.rows().try_for_each(|row| {
            let record = self.legend.record(&row.details)?;
            self.push_record(row.source, row.embedding, record)
        })
    }

    fn push_record(&mut self, source: &str, embedding: &[f32], record: Record) -> Result<()> {
        if embedding.len() != self.dimension {
            let (found, needed) = (embedding.len(), self.dimension);
            return Err(Error::InvalidInput(format!("{source}: its embedding has {found} values, not {needed}")));
        }
        // A file that cannot be opened again must not replace one that can.
        if !embedding.iter().all(|value| value.is_finite()) {
            return Err(Error::InvalidInput(format!("{source}: its embedding holds NaN or infinity")));
        }
        check_row_count(self.rows + 1)
            .map_err(|fault| Error::Format { path: self.file.destination().into(), fault })?;
        self.rows += 1;
        self.source_bytes += source.len();
        (self.source_ends.write_all(&(self.source_bytes as i64).to_le_bytes()))
            .and_then(|()| self.embeddings.write_all(bytemuck::cast_slice(embedding)))
            .and_then(|()| self.sources.write_all(source.as_bytes()))
            .and_then(|()| if record == Record::BLANK { Ok(()) } else { self.write_record(record) })
            .map_err(Error::io(self.file.destination()))
    }

    /// Writes the last row's record, after blank ones for the rows that have none yet.
    fn write_record(&mut self, record: Record) -> io::Result<()> {
        for row in self.records_written..self.rows {
            self.records.write_all(bytemuck::bytes_of(if row + 1 == self.rows { &record } else { &Record::BLANK }))?;
        }
        self.records_written = self.rows;
        Ok(())
    }

    /// Puts the whole file in its place.
    pub fn commit(mut self) -> Result<()> {
        self.assemble().map_err(Error::io(self.file.destination()))?;
        self.file.commit()
    }

    fn assemble(&mut self) -> io::Result<()> {
        let has_details = self.records_written > 0 || !self.legend.centres.is_empty() || self.next_person.is_some();
        let mut centres = BufWriter::new(tempfile::tempfile_in(folder_of(self.file.destination()))?);
        self.legend.centres.iter().try_for_each(|centre| centres.write_all(bytemuck::cast_slice(centre.mean())))?;
        if has_details {
            self.write_record(Record::BLANK)?;
        }
        // Widest first, so that every tensor is aligned.
        let tensors = [
            has_details.then(|| ("details", Dtype::I64, vec![self.rows, Record::COLUMNS], &mut self.records)),
            Some(("source_ends", Dtype::I64, vec![self.rows], &mut self.source_ends)),
            Some(("embeddings", Dtype::F32, vec![self.rows, self.dimension], &mut self.embeddings)),
            has_details.then(|| ("centres", Dtype::F32, vec![self.legend.centres.len(), self.dimension], &mut centres)),
            Some(("sources", Dtype::U8, vec![self.source_bytes], &mut self.sources)),
        ];
        let tensors: Vec<_> = tensors.into_iter().flatten().collect();
        let mut end = 0;
        let infos = tensors.iter().map(|(name, dtype, shape, _)| {
            let start = end;
            end += shape.iter().product::<usize>() * dtype.bitsize() / 8;
            (name.to_string(), TensorInfo { dtype: *dtype, shape: shape.clone(), data_offsets: (start, end) })
        });
        let mut metadata = FORMAT.metadata(if has_details { 2 } else { 1 });
        metadata.extend(has_details.then(|| ("cameras".into(), serde_json::json!(self.legend.cameras).to_string())));
        metadata.insert("model_fingerprint".into(), self.fingerprint.clone());
        metadata.extend(self.policy_revision.map(|revision| ("policy_revision".into(), revision.to_string())));
        metadata.extend(self.next_person.map(|id| ("next_person".into(), id.to_string())));
        let nanoseconds =
            self.embedded_before.and_then(|time| u64::try_from(time.duration_since(UNIX_EPOCH).ok()?.as_nanos()).ok());
        metadata.extend(nanoseconds.map(|time| ("embedded_before".into(), time.to_string())));
        let mut header =
            serde_json::to_vec(&Metadata::new(Some(metadata), infos.collect()).map_err(io::Error::other)?)?;
        header.resize(header.len().next_multiple_of(8), b' ');

        self.file.write_all(&(header.len() as u64).to_le_bytes())?;
        self.file.write_all(&header)?;
        for (.., spool) in tensors {
            spool.rewind()?;
            io::copy(spool.get_mut(), &mut self.file)?;
        }
        Ok(())
    }
}
