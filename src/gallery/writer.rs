//! Writes a gallery file, a row at a time.

use std::fs::File;
use std::io::{self, BufWriter, Seek, Write};
use std::path::{Path, PathBuf};
use std::time::{SystemTime, UNIX_EPOCH};

use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};

use super::details::{Legend, Record};
use super::rows::Run;
use super::{Details, Gallery, Row};
use crate::atomic_file::{AtomicFile, folder_of, lock_briefly};
use crate::centre::Centre;
use crate::container::{self, Format};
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
    pub(super) policy_fingerprint: Option<String>,
    pub(super) policy_file: Option<PathBuf>,
    pub(super) appends: bool,
    runs: Vec<Run>,
    /// The run that the last row had in the gallery that it was copied from.
    copied_run: Option<usize>,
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

    /// Starts rows that [`commit`](Self::commit) adds to the gallery at `path`, which is made if need be. Any number of
    /// writers may do that at once. A row that is there already is not added again.
    pub fn append(path: impl Into<PathBuf>, model: &Model) -> Result<Self> {
        let path = path.into();
        check_replaceable(&path)?;
        if path.metadata().is_ok_and(|old| old.is_file() && old.len() > 0) {
            let (old, new) = (Gallery::open(&path)?, Gallery::new(model));
            new.check_serves(&old).and_then(|()| old.check_joins(&new))?;
        }
        Ok(Self { appends: true, ..Self::overwrite(path, model)? })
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
        (self.policy_revision, self.policy_fingerprint) = (Some(policy.revision()), Some(policy.fingerprint()));
    }

    /// Has [`commit`](Self::commit) read the policy at `path` under the gallery's lock, and drop the rows of anyone who was
    /// added to it since the [recorded](Self::record_policy) one. Otherwise a long run could undo a purge.
    pub fn follow_policy(&mut self, path: impl Into<PathBuf>) {
        self.policy_file = Some(path.into());
    }

    pub(super) fn destination(&self) -> &Path {
        self.file.destination()
    }

    fn start(file: AtomicFile, fingerprint: String, dimension: usize, centres: &[Centre]) -> Result<Self> {
        let path = file.destination().to_owned();
        let spool = || tempfile::tempfile_in(folder_of(&path)).map(BufWriter::new).map_err(Error::io(&path));
        Ok(Self {
            file,
            fingerprint,
            policy_revision: None,
            policy_fingerprint: None,
            policy_file: None,
            appends: false,
            runs: Vec::new(),
            copied_run: None,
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
        self.push_record(source, embedding, record, None)
    }

    /// Adds another gallery's row with a new embedding. It keeps its source, its details and its age.
    pub fn push_again(&mut self, row: &Row, embedding: &[f32]) -> Result<()> {
        let record = self.legend.record(&Details { centre: self.centre.as_ref(), ..row.details })?;
        self.push_record(row.source, embedding, record, Some(row))
    }

    /// `gallery` is of the same model, and centred if this one is.
    pub(super) fn push_all(&mut self, gallery: &Gallery) -> Result<()> {
        self.legend.include_centres(&gallery.legend.centres)?;
        (self.policy_revision, self.copied_run) = (self.policy_revision.min(gallery.policy_revision()), None);
        gallery.rows().try_for_each(|row| {
            let record = self.legend.record(&row.details)?;
            self.push_record(row.source, row.embedding, record, Some(&row))
        })
    }

    fn push_record(&mut self, source: &str, embedding: &[f32], record: Record, original: Option<&Row>) -> Result<()> {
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
        let (run, embedded_before) = (original.map(|row| row.run), original.and_then(|row| row.embedded_before));
        if std::mem::replace(&mut self.copied_run, run) == run {
            self.runs.pop();
        }
        self.runs.push(Run { end: self.rows, embedded_before });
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
    pub fn commit(self) -> Result<()> {
        if self.appends || self.policy_file.is_some() {
            return self.commit_with_others();
        }
        let file = self.into_file()?;
        // A purge that has read the old file must not then put it back.
        let _lock = file.destination().is_file().then(|| lock_briefly(file.destination())).transpose()?;
        file.commit()
    }

    /// The caller holds the file's lock.
    pub(crate) fn commit_unlocked(self) -> Result<()> {
        self.into_file()?.commit()
    }

    fn into_file(mut self) -> Result<AtomicFile> {
        self.lay_out()?.write_to(&mut self.file).map_err(Error::io(self.file.destination()))?;
        self.file.sync().map(|()| self.file)
    }

    /// Its rows so far, in a file with no name.
    pub(super) fn into_gallery(mut self) -> Result<Gallery> {
        let (path, mut tensors) = (self.destination().to_owned(), self.lay_out()?);
        let mut file = tempfile::tempfile_in(folder_of(&path)).map_err(Error::io(&path))?;
        let bytes =
            tensors.write_to(&mut file).and_then(|()| container::map_open_file(&file)).map_err(Error::io(&path))?;
        Gallery::from_bytes(bytes, &path, None)
    }

    fn lay_out(&mut self) -> Result<Parts> {
        let parts = self.parts().map_err(Error::io(self.destination()))?;
        // A file that cannot be opened again must not replace one that can.
        container::check_header_length(parts.header.len() as u64)
            .map_err(|fault| Error::Format { path: self.destination().into(), fault })?;
        Ok(parts)
    }

    fn parts(&mut self) -> io::Result<Parts> {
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
        let nanoseconds = |time: SystemTime| time.duration_since(UNIX_EPOCH).map_or(0, |since| since.as_nanos() as u64);
        let times: Option<Vec<_>> = self.runs.iter().map(|run| run.embedded_before).collect();
        let latest = times.and_then(|times| times.into_iter().max());
        metadata.extend(latest.map(|time| ("embedded_before".into(), nanoseconds(time).to_string())));
        if self.runs.len() > 1 {
            let runs =
                self.runs.iter().map(|run| (run.end, nanoseconds(run.embedded_before.unwrap_or_else(SystemTime::now))));
            metadata.insert("embedded_runs".into(), serde_json::json!(runs.collect::<Vec<_>>()).to_string());
        }
        let mut header =
            serde_json::to_vec(&Metadata::new(Some(metadata), infos.collect()).map_err(io::Error::other)?)?;
        header.resize(header.len().next_multiple_of(8), b' ');

        let spools = tensors.into_iter().map(|(.., spool)| spool.rewind().and_then(|()| spool.get_ref().try_clone()));
        Ok(Parts { header, tensors: spools.collect::<io::Result<_>>()? })
    }
}

/// A file that is ready to be put together.
struct Parts {
    header: Vec<u8>,
    tensors: Vec<File>,
}

impl Parts {
    fn write_to(&mut self, file: &mut impl Write) -> io::Result<()> {
        file.write_all(&(self.header.len() as u64).to_le_bytes())?;
        file.write_all(&self.header)?;
        self.tensors.iter_mut().try_for_each(|tensor| io::copy(tensor, file).map(drop))
    }
}
