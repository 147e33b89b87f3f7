//! The caller's 8-bit pixels, and how they are converted and resized.

mod colour;
mod crop;
mod drawn;
mod image;
mod layout;
mod plane;
mod resample;
mod taps;

pub use self::colour::{Colour, ColourMatrix, ColourRange};
pub(crate) use self::colour::{Conversion, FRACTION_BITS};
pub use self::crop::{Crop, Region};
pub use self::drawn::picture;
pub use self::image::{Image, MAX_IMAGE_SIDE};
pub use self::layout::{Layout, PixelFormat};
pub(crate) use self::plane::Memory;
pub use self::plane::Plane;
pub(crate) use self::resample::resize_to_rgb;
pub use self::taps::ResizeFilter;
pub(crate) use self::taps::{Taps, WEIGHT_BITS};

/// Of the RGB that resizing gives.
pub(crate) const BYTES_PER_PIXEL: usize = 3;
