//! The service, and its tickets.

use std::mem::ManuallyDrop;
use std::path::PathBuf;
use std::sync::{Mutex, OnceLock, PoisonError};
use std::time::Duration;

use pyo3::prelude::*;
use reid_engine::{Archive, Embeddings, EngineOptions, Error, Model, Policy, Result, ServiceOptions};

use crate::errors::{detached, exception};
use crate::frame::{Described, Rows, rows, views};
use crate::gallery::{Gallery, Listed, Wanted, listed};
use crate::identities::{self, Identities};

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
struct Settings {
    model: Option<PathBuf>,
    device: String,
    precision: String,
    policy: Option<PathBuf>,
    max_batch: Option<usize>,
    threads: Option<usize>,
    max_queued: usize,
    max_wait: f64,
    verify: bool,
    centre: bool,
    preset: Option<String>,
    onnx_output: Option<String>,
}

impl Settings {
    fn model(&self) -> Result<Model> {
        #[cfg(feature = "starter-model")]
        if self.model.is_none() && self.preset.is_none() && self.onnx_output.is_none() {
            return Model::starter();
        }
        let path = self.model.as_ref().ok_or(Error::InvalidInput("name a model file".into()))?;
        Model::load_or_convert(path, self.preset.as_deref(), self.onnx_output.as_deref())
    }

    fn start(&self) -> Result<reid_engine::Service> {
        let engine = EngineOptions::default().device(self.device.parse()?).precision(self.precision.parse()?);
        let engine = engine.verify(self.verify);
        let engine = self.max_batch.into_iter().fold(engine, EngineOptions::max_batch);
        let engine = self.threads.into_iter().fold(engine, EngineOptions::threads);
        let engine =
            self.policy.as_ref().map(Policy::load).transpose()?.into_iter().fold(engine, EngineOptions::forget);
        let service = ServiceOptions::default().max_queued(self.max_queued).max_wait(seconds(self.max_wait)?);
        reid_engine::Service::start(&self.model()?.with_centring(self.centre), &engine, &service)
    }
}

pub fn seconds(value: f64) -> Result<Duration> {
    Duration::try_from_secs_f64(value)
        .map_err(|_| Error::InvalidInput(format!("{value} is not a wait or a length of time in seconds")))
}

#[pyclass(frozen)]
pub struct Service(ManuallyDrop<reid_engine::Service>);

impl Drop for Service {
    fn drop(&mut self) {
        // SAFETY: nothing uses it after this.
        let service = unsafe { ManuallyDrop::take(&mut self.0) };
        // Dropping it waits for the queued calls.
        Python::try_attach(|python| python.detach(|| drop(service)));
    }
}

#[pymethods]
impl Service {
    #[new]
    fn new(python: Python, settings: Settings) -> PyResult<Self> {
        detached(python, || settings.start()).map(ManuallyDrop::new).map(Self)
    }

    fn dimension(&self) -> usize {
        self.0.model().dimension()
    }

    fn device(&self) -> &str {
        self.0.device_description()
    }

    fn embed<'py>(&self, python: Python<'py>, frames: Vec<Described>) -> PyResult<Rows<'py>> {
        Ok(rows(python, &detached(python, || self.0.embed(&views(&frames)?))?))
    }

    fn submit(&self, python: Python, frames: Vec<Described>, block: bool, owners: Py<PyAny>) -> PyResult<Ticket> {
        let submit = if block { reid_engine::Service::submit } else { reid_engine::Service::try_submit };
        let ticket = detached(python, || submit(&self.0, &views(&frames)?))?;
        Ok(Ticket { ticket: Mutex::new(Some(ticket)), result: OnceLock::new(), _owners: owners })
    }

    fn set_policy(&self, python: Python, path: PathBuf) -> PyResult<()> {
        detached(python, || self.0.set_policy(Policy::load(path)?))
    }

    fn open_gallery(&self, python: Python, path: Option<PathBuf>) -> PyResult<Gallery> {
        detached(python, || self.0.open_gallery(path.as_deref())).map(Gallery)
    }

    fn open_identities(
        &self,
        python: Python,
        path: Option<PathBuf>,
        settings: identities::Settings,
    ) -> PyResult<Identities> {
        detached(python, || self.0.open_identities(path.as_deref(), &settings.options()?)).map(Identities)
    }

    fn find_in_archive(
        &self,
        python: Python,
        path: PathBuf,
        queries: &[u8],
        wanted: Wanted,
    ) -> PyResult<Vec<Vec<Listed>>> {
        let queries = bytemuck::pod_collect_to_vec(queries);
        let found =
            detached(python, || self.0.search_archive(&Archive::open(path)?, &queries, &wanted.search()?)?.whole());
        Ok(found?.into_iter().map(listed).collect())
    }

    /// Returns the person's recall.
    fn enrol(
        &self,
        python: Python,
        path: PathBuf,
        name: &str,
        frames: Vec<Described>,
        threshold: Option<f32>,
    ) -> PyResult<Option<f64>> {
        detached(python, || self.0.enrol(&path, name, &views(&frames)?, threshold)).map(|person| person.recall)
    }

    fn remove_person(&self, python: Python, path: PathBuf, name: &str) -> PyResult<()> {
        detached(python, || self.0.remove_from_policy(&path, name))
    }

    fn counters(&self) -> ([u64; 4], [f64; 3]) {
        let all = self.0.counters();
        let times = [all.total_delay, all.longest_delay, all.elapsed].map(|time| time.as_secs_f64());
        ([all.frames, all.embedded, all.suppressed, all.failed], times)
    }
}

#[pyclass(frozen)]
pub struct Ticket {
    /// Dropped first, which waits until frames on the GPU have been read.
    ticket: Mutex<Option<reid_engine::Ticket>>,
    result: OnceLock<Result<Embeddings>>,
    _owners: Py<PyAny>,
}

#[pymethods]
impl Ticket {
    /// Waits up to `timeout` seconds, and says whether the call has ended.
    fn wait(&self, python: Python, timeout: f64) -> PyResult<bool> {
        detached(python, || {
            let (timeout, mut ticket) = (seconds(timeout)?, self.ticket.lock().unwrap_or_else(PoisonError::into_inner));
            if let Some(ready) = ticket.take_if(|ticket| ticket.is_ready_within(timeout)) {
                self.result.get_or_init(|| ready.wait());
            }
            Ok(ticket.is_none())
        })
    }

    /// Only after `wait` has returned true.
    fn rows<'py>(&self, python: Python<'py>) -> PyResult<Rows<'py>> {
        Ok(rows(python, self.result.wait().as_ref().map_err(exception)?))
    }
}
