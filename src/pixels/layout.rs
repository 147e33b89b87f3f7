//! How a picture's samples are arranged in its planes.

use super::Colour;

/// The order of a pixel's bytes. It has no default, because a wrong guess gives plausible, wrong embeddings.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum PixelFormat {
    /// Red, green, blue.
    Rgb,
    /// Blue, green, red, as OpenCV stores them.
    Bgr,
    /// Red, green, blue, and a byte that is ignored.
    Rgba,
    /// Blue, green, red, and a byte that is ignored.
    Bgra,
}

impl PixelFormat {
    pub(crate) fn bytes_per_pixel(self) -> usize {
        if matches!(self, Self::Rgb | Self::Bgr) { 3 } else { 4 }
    }
}

/// The planes of an [`Image`](super::Image). Chroma has half the width and height, rounded up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Layout {
    /// One plane of whole pixels.
    Packed(PixelFormat),
    /// A plane of Y, and a plane of U, V pairs. Hardware decoders give this.
    Nv12(Colour),
    /// Planes of Y, U and V. FFmpeg calls it `yuv420p`.
    I420(Colour),
}

/// Where one of R, G and B, or of Y, U and V, is found.
#[derive(Clone, Copy)]
pub(crate) struct Channel {
    pub plane: usize,
    /// The byte of a row that holds its first sample.
    pub offset: usize,
    /// The bytes from one sample to the next.
    pub step: usize,
}

impl Layout {
    /// For each plane of a `width` by `height` image, the bytes in a row and the number of rows.
    pub fn plane_sizes(self, width: usize, height: usize) -> impl ExactSizeIterator<Item = (usize, usize)> {
        let (across, down) = (width.div_ceil(2), height.div_ceil(2));
        let (sizes, planes) = match self {
            Self::Packed(format) => ([(width.saturating_mul(format.bytes_per_pixel()), height); 3], 1),
            Self::Nv12(_) => ([(width, height), (across.saturating_mul(2), down), (0, 0)], 2),
            Self::I420(_) => ([(width, height), (across, down), (across, down)], 3),
        };
        sizes.into_iter().take(planes)
    }

    /// The size of an image with no padding.
    pub(crate) fn bytes(self, width: usize, height: usize) -> usize {
        self.plane_sizes(width, height).map(|(row, rows)| row * rows).sum()
    }

    pub(crate) fn colour(self) -> Option<Colour> {
        match self {
            Self::Packed(_) => None,
            Self::Nv12(colour) | Self::I420(colour) => Some(colour),
        }
    }

    pub(crate) fn channels(self) -> [Channel; 3] {
        let at = |plane, offset, step| Channel { plane, offset, step };
        match self {
            Self::Packed(format) => {
                let is_bgr = matches!(format, PixelFormat::Bgr | PixelFormat::Bgra);
                (if is_bgr { [2, 1, 0] } else { [0, 1, 2] }).map(|offset| at(0, offset, format.bytes_per_pixel()))
            }
            Self::Nv12(_) => [at(0, 0, 1), at(1, 0, 2), at(1, 1, 2)],
            Self::I420(_) => [at(0, 0, 1), at(1, 0, 1), at(2, 0, 1)],
        }
    }
}
