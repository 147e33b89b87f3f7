//! A gallery that follows its service's policy. Rows cross as the bytes of float32 arrays.

use std::path::PathBuf;

use bytemuck::pod_collect_to_vec;
use pyo3::prelude::*;
use reid_engine::{Match, SharedGallery};

use crate::errors::detached;

#[pyclass(frozen)]
pub struct Gallery(pub SharedGallery);

#[pymethods]
impl Gallery {
    fn size(&self, python: Python) -> PyResult<usize> {
        detached(python, || self.0.read(|gallery| Ok(gallery.len())))
    }

    fn add(&self, python: Python, sources: Vec<String>, rows: &[u8]) -> PyResult<usize> {
        detached(python, || self.0.write(|gallery| gallery.add_many(&sources, &pod_collect_to_vec(rows))))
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
}
