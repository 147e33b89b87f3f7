//! Person re-identification: pictures of people in, embeddings that match across cameras out.
//!
//! Load a [`Model`], make an [`Engine`], and embed the boxes of some [`Frame`]s, or ready-made [`Crop`]s. A [`Service`]
//! shares one engine between threads, a [`Gallery`] finds matches, and [`Identities`] gives each
//! person one lasting id.
//!
//! ```
//! use reid_engine::{BoundingBox, Engine, EngineOptions, Frame, Gallery, Image, Model, PixelFormat};
//!
//! # fn main() -> Result<(), Box<dyn std::error::Error>> {
//! # let folder = tempfile::tempdir()?;
//! # std::env::set_current_dir(&folder)?;
//! # let stand_in = reid_engine::internal::synthetic::narrow_model()?;
//! # stand_in.save("cfd-r50.safetensors")?;
//! # Gallery::new(&stand_in).save("gallery.safetensors")?;
//! # let pixels = vec![0; 1920 * 1080 * 3];
//! let model = Model::load("cfd-r50.safetensors")?;
//! let mut engine = Engine::new(&model, &EngineOptions::default())?;
//! let gallery = Gallery::load("gallery.safetensors", &model)?;
//!
//! let image = Image::new(&pixels, 1920, 1080, PixelFormat::Bgr)?;
//! let boxes = [BoundingBox::from_size(100.0, 200.0, 64.0, 160.0), BoundingBox::from_size(900.5, 180.0, 70.0, 180.0)];
//! for row in engine.embed_frames(&[Frame::new(image, &boxes)])?.iter() {
//!     match row {
//!         Ok(embedding) => println!("{:?}", gallery.search(embedding, 5)),
//!         Err(rejection) => println!("{rejection}"),
//!     }
//! }
//! # Ok(())
//! # }
//! ```

mod adapt;
mod archive;
mod atomic_file;
mod backend;
mod calibration;
mod centre;
mod container;
mod counters;
mod deprecated;
mod engine;
mod error;
pub mod eval;
pub mod explain;
mod file_stamp;
mod foreign;
mod gallery;
#[cfg(feature = "hub")]
pub mod hub;
mod identities;
#[doc(hidden)]
pub mod internal;
mod likeness;
mod loading;
mod model;
pub mod onnx;
mod pixels;
mod plan;
mod policy;
mod quantisation;
mod service;
mod similarity;
mod site_sample;
pub mod source;
mod strangers;
mod system;
mod views;

pub use adapt::{Adaptation, MIN_ADAPT_CROPS, adapt};
pub use archive::{Archive, Traversal};
pub use backend::MAX_BATCH;
pub use backend::cuda::{Gpu, KernelReport, PinnedBuffer, check_kernels};
pub use backend::measure::{TunedBatch, Tuning};
pub use calibration::Calibration;
pub use counters::Counters;
#[allow(deprecated)]
pub use deprecated::{AtomicFile, StepInfo, synthetic};
pub use engine::{BoundingBox, Device, Embeddings, Engine, EngineOptions, Frame, MAX_THREADS, Precision, Rejection};
pub use error::{Error, FormatError, Result};
pub use file_stamp::FileStamp;
pub use gallery::{
    Details, Filter, Found, Gallery, GalleryWriter, Match, Merge, Purge, Removal, Row, Search, VisitKey,
};
pub use identities::{Identities, Identity, IdentityOptions, IdentityStatistics, Sighting, Visit};
pub use likeness::Likeness;
pub use model::{Camera, Domain, InputSpec, Model};
pub use pixels::{
    Colour, ColourMatrix, ColourRange, Crop, Image, Layout, MAX_IMAGE_SIDE, PixelFormat, Plane, Region, ResizeFilter,
};
pub use policy::{Enrolment, MAX_PROTOTYPES, Person, Policy, TrackVote};
pub use quantisation::Quantisation;
pub use service::{Service, ServiceOptions, ServiceStatistics, Shared, SharedGallery, SharedIdentities, Ticket};
pub use similarity::similarity;
pub use site_sample::{SiteCalibration, SiteSample};
pub use strangers::Strangers;
pub use system::System;
pub use views::Views;

#[cfg(all(doctest, feature = "starter-model"))]
#[doc = include_str!("../docs/library.md")]
struct LibraryPage;
