//! Writes a gallery file, a row at a time.

use std::fs::File;
use std::io::{self, BufWriter, Seek, Write};
use std::path::{Path, PathBuf};
use std::time::{SystemTime, UNIX_EPOCH};

use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};

use super::Gallery;
use crate::atomic_file::{AtomicFile, folder_of};
use crate::container::Format;
use crate::error::{Error, FormatError, Result};
use crate::model::Model;
use crate::policy::Policy;

pub(super) const FORMAT: Format = Format { name: "reid-engine-gallery", newest: 1 };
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
    pub(super) policy_revision: Option<u64>,
    pub(super) embedded_before: Option<SystemTime>,
    dimension: usize,
    rows: usize,
    source_bytes: usize,
    // The header gives every tensor's size and comes first, so the tensors wait in nameless files.
    source_ends: BufWriter<File>,
    embeddings: BufWriter<File>,
    sources: BufWriter<File>,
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
        Self::start(path.into(), model.fingerprint(), model.dimension())
    }

    /// Records that the rows were embedded under this revision of `policy`.
    pub fn record_policy(&mut self, policy: &Policy) {
        self.policy_revision = Some(policy.revision());
    }

    pub(super) fn start(path: PathBuf, fingerprint: String, dimension: usize) -> Result<Self> {
        let spool = || tempfile::tempfile_in(folder_of(&path)).map(BufWriter::new).map_err(Error::io(&path));
        Ok(Self {
            file: AtomicFile::create(&path)?,
            fingerprint,
            policy_revision: None,
            embedded_before: None,
            dimension,
            rows: 0,
            source_bytes: 0,
            source_ends: spool()?,
            embeddings: spool()?,
            sources: spool()?,
        })
    }

    /// Adds a row. `source` says where it came from, such as an image's path.
    pub fn push(&mut self, source: &str, embedding: &[f32]) -> Result<()> {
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
            .map_err(Error::io(self.file.destination()))
    }

    /// Puts the whole file in its place.
    pub fn commit(mut self) -> Result<()> {
        self.assemble().map_err(Error::io(self.file.destination()))?;
        self.file.commit()
    }

    fn assemble(&mut self) -> io::Result<()> {
        // Widest first, so that every tensor is aligned.
        let tensors = [
            ("source_ends", Dtype::I64, vec![self.rows], &mut self.source_ends),
            ("embeddings", Dtype::F32, vec![self.rows, self.dimension], &mut self.embeddings),
            ("sources", Dtype::U8, vec![self.source_bytes], &mut self.sources),
        ];
        let mut end = 0;
        let infos = tensors.iter().map(|(name, dtype, shape, _)| {
            let start = end;
            end += shape.iter().product::<usize>() * dtype.bitsize() / 8;
            (name.to_string(), TensorInfo { dtype: *dtype, shape: shape.clone(), data_offsets: (start, end) })
        });
        let mut metadata = FORMAT.metadata(1);
        metadata.insert("model_fingerprint".into(), self.fingerprint.clone());
        metadata.extend(self.policy_revision.map(|revision| ("policy_revision".into(), revision.to_string())));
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
