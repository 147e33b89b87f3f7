//! A gallery: embeddings, their sources, and the fingerprint of the model that made them.

mod details;
mod file;
mod find;
mod merge;
mod purge;
pub(crate) mod rerank;
mod row;
mod rows;
mod scan;
mod writer;

use std::path::PathBuf;
use std::sync::{Mutex, PoisonError};

use rayon::prelude::*;

pub use self::details::Details;
use self::details::Legend;
pub(crate) use self::find::Results;
pub use self::find::{Filter, Found, Search};
pub use self::merge::Merge;
pub(crate) use self::purge::Rewrite;
pub use self::purge::{Purge, Removal};
pub use self::row::{Row, VisitKey};
use self::rows::Rows;
use self::scan::Scored;
pub use self::writer::GalleryWriter;
use crate::backend::cuda::GpuRows;
use crate::centre::holds_uncentred;
use crate::engine::Device;
use crate::error::{Error, Result};
use crate::model::Model;
use crate::policy::Policy;
use crate::similarity::is_unit;

/// Embeddings to search, each with a text that says where it came from or whom it shows. A file's are memory-mapped.
pub struct Gallery {
    path: Option<PathBuf>,
    fingerprint: String,
    /// Of the policy that every row was embedded or purged under.
    policy_revision: Option<u64>,
    /// In a file of [`Identities`](crate::Identities), the id that the next new person gets.
    next_person: Option<u64>,
    rows: Rows,
    legend: Legend,
    /// Keeps its people out of the rows that are added.
    policy: Option<Policy>,
    gpu: Option<Mutex<GpuRows>>,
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
    /// An empty gallery for `model`'s embeddings.
    pub fn new(model: &Model) -> Self {
        let rows = Rows::new(model.dimension(), None, Vec::new());
        Self {
            path: None,
            fingerprint: model.fingerprint(),
            policy_revision: None,
            next_person: None,
            rows,
            legend: Legend { centres: model.centres().to_vec(), ..Legend::default() },
            policy: None,
            gpu: None,
        }
    }

    /// A gallery of the same kind with no rows.
    fn emptied(&self) -> Self {
        let (path, fingerprint, legend) = (self.path.clone(), self.fingerprint.clone(), self.legend.clone());
        Self {
            path,
            fingerprint,
            rows: Rows::new(self.dimension(), None, Vec::new()),
            legend,
            policy: None,
            gpu: None,
            ..*self
        }
    }

    /// The [fingerprint](Model::fingerprint) of the model that made its rows.
    pub fn fingerprint(&self) -> &str {
        &self.fingerprint
    }

    /// The number of values in each row.
    pub fn dimension(&self) -> usize {
        self.rows.dimension
    }

    /// Whether its rows are [centred](Model::is_centred).
    pub fn is_centred(&self) -> bool {
        !self.legend.centres.is_empty()
    }

    /// The number of rows that a search can find.
    pub fn len(&self) -> usize {
        self.rows.visible_count()
    }

    /// Whether a search can find nothing.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Each row's source and embedding, in the order that they were added.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &[f32])> {
        self.rows().map(|row| (row.source, row.embedding))
    }

    /// The same rows, with their details.
    pub fn rows(&self) -> impl Iterator<Item = Row<'_>> {
        self.rows.visible().map(|row| self.row(row))
    }

    fn row(&self, row: usize) -> Row<'_> {
        let (details, run) = (self.legend.details(self.rows.record(row)), self.rows.run_of(row));
        let embedded_before = self.rows.runs[run].embedded_before;
        Row { source: self.rows.source(row), embedding: self.rows.embedding(row), details, embedded_before, run }
    }

    /// A row's embedding as it was before it was centred. If the row does not say which camera's it is, that is a guess.
    pub fn uncentred(&self, row: &Row) -> Vec<f32> {
        self.legend
            .centres_of(&row.details)
            .first()
            .map_or_else(|| row.embedding.into(), |centre| centre.restore(row.embedding))
    }

    /// Adds a unit embedding. Many rows may share a source, such as a track's id.
    ///
    /// Returns false, and keeps nothing, if it shows someone in the policy last given to [`hide`](Self::hide).
    pub fn add(&mut self, source: &str, embedding: &[f32]) -> Result<bool> {
        self.add_with(source, embedding, &Details::default())
    }

    /// As [`add`](Self::add), for a row that has a camera, a time or a track.
    pub fn add_with(&mut self, source: &str, embedding: &[f32], details: &Details) -> Result<bool> {
        self.check_addition(source, embedding)?;
        self.legend.check_kind(source, details)?;
        if let Some(policy) = &self.policy {
            let shows_them = policy.row_matcher(&self.fingerprint, self.dimension(), None)?;
            if holds_uncentred(self.legend.centres_of(details), embedding, shows_them) {
                return Ok(false);
            }
        }
        self.rows.push(source, embedding, self.legend.record(details)?);
        self.policy_revision = None;
        Ok(true)
    }

    /// Adds a row of `embeddings` for each source, or none if any is refused. Returns how many [`add`](Self::add) kept.
    pub fn add_many(&mut self, sources: &[impl AsRef<str>], embeddings: &[f32]) -> Result<usize> {
        self.add_many_with(&Vec::from_iter(sources.iter().map(|source| (source, Details::default()))), embeddings)
    }

    /// The same, for rows that have details.
    pub fn add_many_with(&mut self, labels: &[(impl AsRef<str>, Details)], embeddings: &[f32]) -> Result<usize> {
        let (count, dimension, found) = (labels.len(), self.dimension(), embeddings.len());
        if found != count * dimension {
            return Err(Error::InvalidInput(format!(
                "{count} sources need rows of {dimension} values, not {found} in all"
            )));
        }
        let mut rows = labels.iter().zip(embeddings.chunks(dimension));
        rows.clone().try_for_each(|((source, _), embedding)| self.check_addition(source.as_ref(), embedding))?;
        rows.try_fold(0, |kept, ((source, details), row)| {
            Ok(kept + usize::from(self.add_with(source.as_ref(), row, details)?))
        })
    }

    /// A shorter row would slip under a policy's threshold, and a rejected box's zeros would match everyone alike.
    fn check_addition(&self, source: &str, embedding: &[f32]) -> Result<()> {
        if is_unit(embedding, self.dimension()) {
            return Ok(());
        }
        Err(Error::InvalidInput(format!("{source}: it is not a unit-length embedding of {} values", self.dimension())))
    }

    /// Removes every row with this source, and returns how many there were.
    pub fn remove(&mut self, source: &str) -> usize {
        let rows = self.rows_where(|row| row.source == source);
        self.drop_rows(&rows);
        rows.len()
    }

    /// Leaves out of every later search and save the rows that show someone in `policy`. The file does not change.
    pub fn hide(&mut self, policy: &Policy) -> Result<()> {
        self.drop_rows(&self.rows_showing(policy, None)?);
        self.policy = Some(policy.clone());
        Ok(())
    }

    fn rows_where(&self, test: impl Fn(&Row) -> bool + Sync) -> Vec<usize> {
        let is_visible = self.rows.is_visible();
        (0..is_visible.len())
            .into_par_iter()
            .with_min_len(256)
            .filter(|&row| is_visible[row] && test(&self.row(row)))
            .collect()
    }

    fn drop_rows(&mut self, rows: &[usize]) {
        self.rows.drop_rows(rows);
        let have_moved = self.rows.compact();
        if let Some(gpu) = self.gpu.as_mut().filter(|_| !rows.is_empty()) {
            let gpu = gpu.get_mut().unwrap_or_else(PoisonError::into_inner);
            if have_moved { gpu.rows_moved() } else { gpu.visibility_changed() }
        }
    }

    /// Chooses where searches run; at first that is the CPU. A GPU keeps a copy of the rows, and finds the same matches
    /// to the bit. [`Device::Auto`] takes GPU 0 if it has room. On an error nothing changes.
    pub fn set_device(&mut self, device: Device) -> Result<()> {
        self.gpu = match device {
            Device::Cpu => None,
            Device::Auto => return self.set_device(Device::Cuda(0)).or_else(|_| self.set_device(Device::Cpu)),
            Device::Cuda(ordinal) => {
                let mut gpu = GpuRows::new(ordinal, self.dimension())?;
                gpu.update(self.rows.parts(), self.rows.is_visible())?;
                Some(Mutex::new(gpu))
            }
        };
        Ok(())
    }

    /// Moves another gallery's place on a GPU to this one, which is quicker than making a new one.
    pub(crate) fn take_device_of(&mut self, other: &mut Self) {
        self.gpu = other.gpu.take();
        self.gpu.iter_mut().for_each(|gpu| gpu.get_mut().unwrap_or_else(PoisonError::into_inner).rows_moved());
    }

    /// Where searches run; never [`Device::Auto`].
    pub fn device(&self) -> Device {
        let ordinal = |gpu: &Mutex<GpuRows>| gpu.lock().unwrap_or_else(PoisonError::into_inner).ordinal();
        self.gpu.as_ref().map(ordinal).map_or(Device::Cpu, Device::Cuda)
    }

    /// The `count` most similar rows, best first. It is exact, and ties keep the gallery's order. If the GPU fails,
    /// that is logged and the CPU answers.
    ///
    /// # Panics
    /// If `query` is not as long as the model's embeddings.
    pub fn search(&self, query: &[f32], count: usize) -> Vec<Match<'_>> {
        assert!(
            self.is_empty() || query.len() == self.dimension(),
            "embeddings of different models cannot be compared"
        );
        let found = self.top(query, self.rows.is_visible(), count.min(self.len()));
        self.matches(found.into_iter().flatten())
    }

    /// A [`search`](Self::search) for each of the embeddings that follow each other in `queries`. That is much quicker
    /// than one at a time, and it reports bad queries and a GPU's failure as errors.
    pub fn search_many(&self, queries: &[f32], count: usize) -> Result<Vec<Vec<Match<'_>>>> {
        check_queries(queries, self.dimension())?;
        let (is_visible, count) = (self.rows.is_visible(), count.min(self.len()));
        let found =
            self.top_on_gpu(queries, is_visible, count)?.unwrap_or_else(|| self.top_on_cpu(queries, is_visible, count));
        Ok(found.into_iter().map(|rows| self.matches(rows)).collect())
    }

    /// The `count` best of the rows that `is_admitted` marks, of which there are at least so many. If the GPU fails, that is
    /// logged and the CPU answers.
    fn top(&self, queries: &[f32], is_admitted: &[bool], count: usize) -> Vec<Vec<Scored>> {
        let on_gpu = self
            .top_on_gpu(queries, is_admitted, count)
            .inspect_err(|cause| log::warn!("searching on the CPU: {cause}"));
        on_gpu.ok().flatten().unwrap_or_else(|| self.top_on_cpu(queries, is_admitted, count))
    }

    fn top_on_cpu(&self, queries: &[f32], is_admitted: &[bool], count: usize) -> Vec<Vec<Scored>> {
        match count {
            0 => vec![Vec::new(); queries.len() / self.dimension()],
            count => scan::top(self.rows.parts(), is_admitted, self.dimension(), queries, count),
        }
    }

    /// None if the search is not one for a GPU.
    fn top_on_gpu(&self, queries: &[f32], is_admitted: &[bool], count: usize) -> Result<Option<Vec<Vec<Scored>>>> {
        let Some(gpu) = self.gpu.as_ref().filter(|_| (1..=GpuRows::MAX_COUNT).contains(&count)) else {
            return Ok(None);
        };
        let mut gpu = gpu.lock().unwrap_or_else(PoisonError::into_inner);
        // The GPU keeps the marks of the visible rows from one search to the next, but not those of a filter.
        let is_filtered = !std::ptr::eq(is_admitted, self.rows.is_visible());
        if is_filtered {
            gpu.visibility_changed();
        }
        let found = gpu.update(self.rows.parts(), is_admitted).and_then(|()| gpu.search(queries, count));
        if is_filtered {
            gpu.visibility_changed();
        }
        found.map(Some)
    }

    fn matches(&self, rows: impl IntoIterator<Item = Scored>) -> Vec<Match<'_>> {
        rows.into_iter().map(|(similarity, row)| Match { source: self.rows.source(row), similarity }).collect()
    }
}

fn check_queries(queries: &[f32], dimension: usize) -> Result<()> {
    if !queries.len().is_multiple_of(dimension) || !queries.iter().all(|value| value.is_finite()) {
        return Err(Error::InvalidInput(format!("each query must be {dimension} finite values")));
    }
    Ok(())
}

/// For each query, the scores and indices of its `count` nearest `rows`, best first.
pub(crate) fn nearest_rows(rows: &[f32], dimension: usize, queries: &[f32], count: usize) -> Vec<Vec<Scored>> {
    scan::top([rows, &[]], &vec![true; rows.len() / dimension], dimension, queries, count)
}

impl std::fmt::Debug for Gallery {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match &self.path {
            Some(path) => write!(formatter, "Gallery({})", path.display()),
            None => write!(formatter, "Gallery({}x{})", self.len(), self.dimension()),
        }
    }
}
