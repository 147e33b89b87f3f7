//! `reid_engine._native`, which the Python package beside it wraps. Nothing here holds the GIL while it works or waits.

mod dlpack;
mod engine;
mod errors;
mod frame;
mod gallery;
mod identities;

use pyo3::prelude::*;

#[pymodule]
fn _native(module: &Bound<PyModule>) -> PyResult<()> {
    // Levels are not cached, so that logging can be set up after the import. A logger that is there already stays.
    let _ = pyo3_log::Logger::new(module.py(), pyo3_log::Caching::Loggers)?.filter(log::LevelFilter::Info).install();
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    module.add_class::<engine::Service>()?;
    module.add_class::<engine::Ticket>()?;
    module.add_class::<gallery::Gallery>()?;
    module.add_class::<identities::Identities>()?;
    module.add_function(wrap_pyfunction!(dlpack::describe_dlpack, module)?)?;
    module.add_function(wrap_pyfunction!(gallery::archive_files, module)?)?;
    module.add_function(wrap_pyfunction!(gallery::expire_archive, module)?)?;
    errors::add_to(module)
}
