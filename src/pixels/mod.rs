//! The caller's 8-bit pixels, and how they are resized.

mod resample;

pub use self::resample::ResizeFilter;
pub(crate) use self::resample::{Taps, resize_to_rgb};
use crate::error::{Error, Result};

/// The longest side of an [`Image`], in pixels.
pub const MAX_IMAGE_SIDE: usize = 32_768;

pub(crate) const BYTES_PER_PIXEL: usize = 3;

/// The order of a pixel's bytes. It has no default, because a wrong guess gives plausible, wrong embeddings.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum PixelFormat {
    /// Red, green, blue.
    Rgb,
    /// Blue, green, red, as OpenCV stores them.
    Bgr,
}

/// A borrowed picture with 8 bits a channel.
#[derive(Clone, Copy)]
pub struct Image<'a> {
    pub(crate) bytes: &'a [u8],
    width: usize,
    height: usize,
    pitch: usize,
    pub(crate) format: PixelFormat,
}

impl<'a> Image<'a> {
    /// Wraps rows that follow each other with no padding. `bytes` must be exactly that long.
    pub fn new(bytes: &'a [u8], width: usize, height: usize, format: PixelFormat) -> Result<Self> {
        let image = Self::with_pitch(bytes, width, height, width.saturating_mul(BYTES_PER_PIXEL), format)?;
        // A longer buffer is most likely RGBA or padded, and would be read as noise.
        if bytes.len() != image.pitch * height {
            let (found, needed) = (bytes.len(), image.pitch * height);
            return Err(Error::InvalidInput(format!("a {width}x{height} image has {needed} bytes, not {found}")));
        }
        Ok(image)
    }

    /// Wraps rows that start `pitch` bytes apart.
    pub fn with_pitch(bytes: &'a [u8], width: usize, height: usize, pitch: usize, format: PixelFormat) -> Result<Self> {
        let fail = |cause: String| Err(Error::InvalidInput(format!("a {width}x{height} image {cause}")));
        if ![width, height].iter().all(|side| (1..=MAX_IMAGE_SIDE).contains(side)) {
            return fail(format!("is not within 1 to {MAX_IMAGE_SIDE} pixels a side"));
        }
        let row = width * BYTES_PER_PIXEL;
        if pitch < row {
            return fail(format!("has rows of {row} bytes, more than its pitch of {pitch}"));
        }
        let needed = pitch.saturating_mul(height - 1).saturating_add(row);
        if bytes.len() < needed {
            return fail(format!("has {needed} bytes, not {}", bytes.len()));
        }
        Ok(Self { bytes, width, height, pitch, format })
    }

    /// The rows of a region that lies inside the image.
    pub(crate) fn rows(self, region: Region) -> impl Iterator<Item = &'a [u8]> {
        (region.top..region.bottom()).map(move |y| {
            &self.bytes[y * self.pitch + region.left * BYTES_PER_PIXEL..][..region.width * BYTES_PER_PIXEL]
        })
    }

    pub(crate) fn is_same(&self, other: &Image) -> bool {
        std::ptr::eq(self.bytes, other.bytes)
            && (self.width, self.height, self.pitch, self.format)
                == (other.width, other.height, other.pitch, other.format)
    }
}

impl std::fmt::Debug for Image<'_> {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "Image({}x{} {:?})", self.width, self.height, self.format)
    }
}

/// A rectangle of whole pixels, counted from 0 at the top left.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Region {
    /// The first column.
    pub left: usize,
    /// The first row.
    pub top: usize,
    /// The number of columns.
    pub width: usize,
    /// The number of rows.
    pub height: usize,
}

impl Region {
    fn right(self) -> usize {
        self.left.saturating_add(self.width)
    }

    fn bottom(self) -> usize {
        self.top.saturating_add(self.height)
    }

    pub(crate) fn bytes(self) -> usize {
        self.width * self.height * BYTES_PER_PIXEL
    }

    /// The smallest region that holds both.
    pub(crate) fn union(self, other: Self) -> Self {
        let (left, top) = (self.left.min(other.left), self.top.min(other.top));
        Self {
            left,
            top,
            width: self.right().max(other.right()) - left,
            height: self.bottom().max(other.bottom()) - top,
        }
    }
}

/// One person to embed: an image, or a region of one.
#[derive(Clone, Copy, Debug)]
pub struct Crop<'a> {
    pub(crate) image: Image<'a>,
    pub(crate) region: Region,
    pub(crate) domain: Option<&'a str>,
}

impl<'a> Crop<'a> {
    /// The whole of an image.
    pub fn whole(image: Image<'a>) -> Self {
        Self { image, region: Region { left: 0, top: 0, width: image.width, height: image.height }, domain: None }
    }

    /// A region, which must lie inside the image and not be empty.
    pub fn new(image: Image<'a>, region: Region) -> Result<Self> {
        if region.width == 0 || region.height == 0 || region.right() > image.width || region.bottom() > image.height {
            return Err(Error::InvalidInput(format!("{region:?} is empty or not inside {image:?}")));
        }
        Ok(Self { image, region, domain: None })
    }

    /// Uses the statistics of one of the model's domains, in place of the mean path. A batch may mix domains.
    pub fn in_domain(self, name: &'a str) -> Self {
        Self { domain: Some(name), ..self }
    }
}
