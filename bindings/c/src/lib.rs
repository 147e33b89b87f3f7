//! The C library. cbindgen makes `include/reid.h` from these declarations and their comments.
#![allow(clippy::missing_safety_doc, reason = "the header opens with the rules that every function shares")]
#![allow(clippy::enum_variant_names, reason = "C has one namespace")]

mod archive;
mod arguments;
mod engine;
mod frame;
mod gallery;
mod identities;
mod logger;
mod setting;
mod status;
mod ticket;
