//! Person re-identification: pictures of people in, embeddings that match across cameras out.
//!
//! Load a [`Model`], make an [`Engine`], and embed a batch of [`Crop`]s.
//!
//! ```no_run
//! use reid_engine::{Crop, Engine, EngineOptions, Image, Model, PixelFormat, Region, similarity};
//!
//! # fn main() -> Result<(), Box<dyn std::error::Error>> {
//! # let pixels = vec![0; 1920 * 1080 * 3];
//! let model = Model::load("cfd-r50.safetensors")?;
//! let mut engine = Engine::new(&model, &EngineOptions::default())?;
//!
//! let frame = Image::new(&pixels, 1920, 1080, PixelFormat::Bgr)?;
//! let first = Crop::new(frame, Region { left: 100, top: 200, width: 64, height: 160 })?;
//! let second = Crop::new(frame, Region { left: 900, top: 180, width: 70, height: 180 })?;
//! let embeddings = engine.embed(&[first, second])?;
//! println!("{}", similarity(embeddings.row(0)?, embeddings.row(1)?));
//! # Ok(())
//! # }
//! ```

mod adapt;
mod atomic_file;
mod backend;
mod container;
mod engine;
mod error;
pub mod eval;
mod gallery;
mod model;
mod pixels;
mod plan;
mod policy;
mod similarity;
pub mod synthetic;
mod system;

pub use adapt::{MIN_ADAPT_CROPS, adapt};
pub use atomic_file::AtomicFile;
pub use backend::MAX_BATCH;
pub use backend::cuda::Gpu;
pub use backend::measure::{StepInfo, Tuning};
pub use engine::{Device, Embeddings, Engine, EngineOptions, MAX_THREADS, Rejection};
pub use error::{Error, FormatError, Result};
pub use gallery::{Gallery, GalleryWriter, Match};
pub use model::{Domain, InputSpec, Model};
pub use pixels::{Crop, Image, MAX_IMAGE_SIDE, PixelFormat, Region, ResizeFilter};
pub use policy::{Enrolment, MAX_PROTOTYPES, Person, Policy};
pub use similarity::similarity;
pub use system::System;
