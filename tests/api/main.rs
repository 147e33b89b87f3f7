//! The library through its public API.

mod adapt;
#[path = "../common/mod.rs"]
mod common;
mod engine;
mod forget;
mod model_file;
