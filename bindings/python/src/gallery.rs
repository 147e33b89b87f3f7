//! A gallery that follows its service's policy, and archives. Rows cross as the bytes of float32 arrays.

use std::path::PathBuf;

use bytemuck::pod_collect_to_vec;
use pyo3::prelude::*;
use reid_engine::internal::unix_time;
use reid_engine::{Archive, Details, Filter, Found, Match, Removal, Result, Search, SharedGallery};

use crate::errors::detached;

/// Cameras, and the first and last time.
#[derive(FromPyObject)]
pub struct Where(Vec<String>, Option<f64>, Option<f64>);

/// How many, where, the least similarity, and whether to re-rank.
#[derive(FromPyObject)]
pub struct Wanted(usize, Where, Option<f32>, bool);

/// The fields of Python's `Row`.
pub type Listed = (String, f32, Option<String>, Option<f64>, Option<(f64, f64)>, Option<i64>, Option<PathBuf>);

impl Where {
    fn filter(&self) -> Result<Filter> {
        let (mut filter, time) =
            (Filter::default(), |seconds: Option<f64>| seconds.map(unix_time::from_seconds).transpose());
        (filter.cameras, filter.from, filter.to) = (self.0.clone(), time(self.1)?, time(self.2)?);
        Ok(filter)
    }
}

impl Wanted {
    pub fn search(&self) -> Result<Search> {
        let mut search = Search::top(self.0);
        (search.filter, search.min_similarity, search.rerank) = (self.1.filter()?, self.2, self.3);
        Ok(search)
    }
}

pub fn listed(rows: impl IntoIterator<Item = Found>) -> Vec<Listed> {
    let plain = |row: Found| {
        let visit = row.visit.map(|visit| visit.map(unix_time::to_seconds).into());
        (row.source, row.similarity, row.camera, row.time.map(unix_time::to_seconds), visit, row.track, row.gallery)
    };
    rows.into_iter().map(plain).collect()
}

#[pyclass(frozen)]
pub struct Gallery(pub SharedGallery);

#[pymethods]
impl Gallery {
    fn size(&self, python: Python) -> PyResult<usize> {
        detached(python, || self.0.read(|gallery| Ok(gallery.len())))
    }

    /// Each label is a source, a time and a track.
    fn add(
        &self,
        python: Python,
        labels: Vec<(String, Option<f64>, Option<i64>)>,
        camera: Option<&str>,
        rows: &[u8],
    ) -> PyResult<usize> {
        let label = |(source, time, track): &(String, Option<f64>, Option<i64>)| {
            let mut details = Details::default();
            (details.camera, details.track) = (camera, track.filter(|&id| id >= 0));
            details.time = time.map(unix_time::from_seconds).transpose()?;
            Ok((source.clone(), details))
        };
        detached(python, || {
            let labels = labels.iter().map(label).collect::<Result<Vec<_>>>()?;
            self.0.write(|gallery| gallery.add_many_with(&labels, &pod_collect_to_vec(rows)))
        })
    }

    fn remove(&self, python: Python, source: &str) -> PyResult<usize> {
        detached(python, || self.0.write(|gallery| Ok(gallery.remove(source))))
    }

    fn save(&self, python: Python, path: PathBuf) -> PyResult<()> {
        detached(python, || self.0.read(|gallery| gallery.save(path)))
    }

    fn search(&self, python: Python, queries: &[u8], top: usize) -> PyResult<Vec<Vec<(String, f32)>>> {
        let owned = |rows: &Vec<Match>| rows.iter().map(|found| (found.source.into(), found.similarity)).collect();
        detached(python, || {
            self.0
                .read(|gallery| Ok(gallery.search_many(&pod_collect_to_vec(queries), top)?.iter().map(owned).collect()))
        })
    }

    fn find(&self, python: Python, queries: &[u8], wanted: Wanted) -> PyResult<Vec<Vec<Listed>>> {
        let found =
            detached(python, || self.0.read(|gallery| gallery.find(&pod_collect_to_vec(queries), &wanted.search()?)));
        Ok(found?.into_iter().map(listed).collect())
    }

    fn rows(&self, python: Python, among: Where) -> PyResult<Vec<Listed>> {
        detached(python, || {
            let filter = among.filter()?;
            self.0.read(|gallery| Ok(listed(gallery.rows().filter(|row| filter.admits(&row.details)).map(Found::from))))
        })
    }

    fn expire(&self, python: Python, before: f64, among: Where) -> PyResult<usize> {
        detached(python, || {
            self.0.write(|gallery| Ok(gallery.expire(unix_time::from_seconds(before)?, &among.filter()?)))
        })
    }
}

#[pyfunction]
pub fn archive_files(python: Python, path: PathBuf) -> PyResult<Vec<PathBuf>> {
    detached(python, || Ok(Archive::open(path)?.files().into()))
}

#[pyfunction]
pub fn expire_archive(python: Python, path: PathBuf, before: f64, among: Where, is_dry_run: bool) -> PyResult<usize> {
    detached(python, || {
        let removal = Removal::Before(unix_time::from_seconds(before)?, &among.filter()?);
        Ok(Archive::open(path)?.remove(removal, is_dry_run, |_, _| {})?.whole()?.dropped)
    })
}
