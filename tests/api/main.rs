//! The library through its public API.

mod adapt;
#[path = "../common/mod.rs"]
mod common;
mod deprecated;
mod engine;
mod forget;
mod frames;
mod gallery;
mod identities;
mod model_file;
mod round_trips;
mod samples;
mod service;
