//! The engine's errors as Python's exceptions.

use pyo3::exceptions::{PyRuntimeError, PyValueError};
use pyo3::prelude::*;
use pyo3::{create_exception, import_exception};
use reid_engine::Error;

create_exception!(reid_engine, FormatError, PyValueError, "A model, gallery or policy file is not valid.");
create_exception!(reid_engine, PolicyError, PyValueError, "The forget policy is missing, or does not suit the model.");
create_exception!(reid_engine, DeviceError, PyRuntimeError, "The GPU cannot be used, or it or a thread failed.");
import_exception!(queue, Full);

pub fn add_to(module: &Bound<PyModule>) -> PyResult<()> {
    module.add("FormatError", module.py().get_type::<FormatError>())?;
    module.add("PolicyError", module.py().get_type::<PolicyError>())?;
    module.add("DeviceError", module.py().get_type::<DeviceError>())
}

pub fn exception(error: &Error) -> PyErr {
    let message = error.to_string();
    match error {
        Error::Io { cause, .. } => std::io::Error::new(cause.kind(), message).into(),
        Error::Format { .. } => FormatError::new_err(message),
        Error::Policy(_) => PolicyError::new_err(message),
        Error::InvalidInput(_) | Error::UnknownDomain { .. } => PyValueError::new_err(message),
        Error::QueueFull => Full::new_err(message),
        _ => DeviceError::new_err(message),
    }
}

/// Runs `work` without the GIL.
pub fn detached<T: Send>(python: Python, work: impl FnOnce() -> reid_engine::Result<T> + Send) -> PyResult<T> {
    python.detach(work).map_err(|error| exception(&error))
}
