//! A gallery file: embeddings, their sources, and the fingerprint of the model that made them.

mod writer;

use std::path::{Path, PathBuf};

use rayon::prelude::*;
use safetensors::Dtype;

use self::writer::FORMAT;
pub use self::writer::GalleryWriter;
use crate::atomic_file::lock_beside;
use crate::container::{self, Container, Tensor};
use crate::error::{Error, FormatError, Result};
use crate::model::Model;
use crate::policy::Policy;
use crate::similarity::similarity;

/// A stored gallery, memory-mapped.
pub struct Gallery {
    path: PathBuf,
    fingerprint: String,
    policy_revision: Option<u64>,
    embeddings: Tensor,
    sources: Vec<String>,
    /// The rows that no policy has hidden.
    visible: Vec<usize>,
}

/// A gallery row that a search found.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize)]
#[non_exhaustive]
pub struct Match<'a> {
    /// Where the row came from.
    pub source: &'a str,
    /// Its cosine with the query.
    pub similarity: f32,
}

impl Gallery {
    /// Opens a gallery for searching with `model`'s embeddings. One that another model made is an error.
    pub fn load(path: impl AsRef<Path>, model: &Model) -> Result<Self> {
        let gallery = Self::open(path.as_ref())?;
        if gallery.fingerprint != model.fingerprint() || gallery.dimension() != model.dimension() {
            let (path, fingerprint) = (gallery.path.display(), &gallery.fingerprint);
            return Err(Error::InvalidInput(format!(
                "{path}: it was made by another model (fingerprint {fingerprint})"
            )));
        }
        Ok(gallery)
    }

    fn open(path: &Path) -> Result<Self> {
        let gallery = Container::open(container::map_file(path)?, &FORMAT).and_then(|file| Self::read(&file, path));
        gallery.map_err(|fault| Error::Format { path: path.into(), fault })
    }

    fn read(file: &Container, path: &Path) -> Result<Self, FormatError> {
        let bad = |name: &str, cause: &str| FormatError::TensorValues { name: name.into(), cause: cause.into() };
        let (embeddings, text, ends) =
            (file.tensor("embeddings")?, file.tensor("sources")?, file.tensor("source_ends")?);
        let rows = ends.len();
        ends.expect("source_ends", Dtype::I64, &[Some(rows)])?;
        embeddings.expect("embeddings", Dtype::F32, &[Some(rows), None])?;
        if bytemuck::try_cast_slice::<u8, f32>(embeddings.bytes()).is_err() || !embeddings.is_finite() {
            return Err(bad("embeddings", "is misaligned, or holds NaN or infinity"));
        }
        let mut start = 0;
        let sources = ends.bytes().as_chunks().0.iter().map(|&end| {
            let range = start..i64::from_le_bytes(end) as usize;
            start = range.end;
            String::from_utf8(text.bytes().get(range)?.to_vec()).ok()
        });
        Ok(Self {
            sources: sources
                .collect::<Option<_>>()
                .ok_or_else(|| bad("sources", "is not UTF-8 where `source_ends` says"))?,
            path: path.into(),
            fingerprint: file.text("model_fingerprint")?.into(),
            policy_revision: file.text("policy_revision").is_ok().then(|| file.json("policy_revision")).transpose()?,
            embeddings,
            visible: (0..rows).collect(),
        })
    }

    fn dimension(&self) -> usize {
        self.embeddings.shape[1]
    }

    fn row(&self, row: usize) -> &[f32] {
        &bytemuck::cast_slice(self.embeddings.bytes())[row * self.dimension()..][..self.dimension()]
    }

    /// Leaves out of every later search the rows that show someone in `policy`. The file does not change.
    pub fn hide(&mut self, policy: &Policy) -> Result<()> {
        self.hide_person(policy, None)
    }

    fn hide_person(&mut self, policy: &Policy, name: Option<&str>) -> Result<()> {
        let shows_them = policy.row_matcher(&self.fingerprint, self.dimension(), name)?;
        self.visible = self.visible.par_iter().copied().filter(|&row| !shows_them(self.row(row))).collect();
        Ok(())
    }

    /// Rewrites the gallery at `path` without the rows that show `name`, or anyone in `policy`. Returns how many went.
    pub fn purge(path: impl AsRef<Path>, policy: &Policy, name: Option<&str>) -> Result<usize> {
        let _lock = lock_beside(path.as_ref())?;
        let mut gallery = Self::open(path.as_ref())?;
        gallery.hide_person(policy, name)?;
        let mut writer = GalleryWriter::start(gallery.path.clone(), gallery.fingerprint.clone(), gallery.dimension())?;
        writer.policy_revision = if name.is_none() { Some(policy.revision()) } else { gallery.policy_revision };
        gallery.visible.iter().try_for_each(|&row| writer.push(&gallery.sources[row], gallery.row(row)))?;
        writer.commit()?;
        Ok(gallery.sources.len() - gallery.visible.len())
    }

    /// The `count` most similar rows, best first. It is exact, and ties keep the gallery's order.
    ///
    /// # Panics
    /// If `query` is not as long as the model's embeddings.
    pub fn search(&self, query: &[f32], count: usize) -> Vec<Match<'_>> {
        let mut scored: Vec<_> = self.visible.par_iter().map(|&row| (similarity(query, self.row(row)), row)).collect();
        let best_first = |a: &(f32, usize), b: &(f32, usize)| b.0.total_cmp(&a.0).then(a.1.cmp(&b.1));
        if count < scored.len() {
            scored.select_nth_unstable_by(count, best_first);
            scored.truncate(count);
        }
        scored.sort_by(best_first);
        scored.into_iter().map(|(similarity, row)| Match { source: &self.sources[row], similarity }).collect()
    }
}

impl std::fmt::Debug for Gallery {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "Gallery({})", self.path.display())
    }
}
