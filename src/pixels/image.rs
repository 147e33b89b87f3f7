//! A borrowed picture, checked when it is made.

use super::{Conversion, Layout, PixelFormat, Plane, Region};
use crate::error::{Error, Result};

/// The longest side of an [`Image`], in pixels.
pub const MAX_IMAGE_SIDE: usize = 32_768;

/// A borrowed picture with 8 bits a channel.
#[derive(Clone, Copy)]
pub struct Image<'a> {
    /// Those that the layout lacks repeat the last.
    planes: [Plane<'a>; 3],
    width: usize,
    height: usize,
    pub(crate) layout: Layout,
}

fn refuse<T>(width: usize, height: usize, cause: String) -> Result<T> {
    Err(Error::InvalidInput(format!("a {width}x{height} image {cause}")))
}

fn check_sides(width: usize, height: usize) -> Result<()> {
    if [width, height].iter().all(|side| (1..=MAX_IMAGE_SIDE).contains(side)) {
        return Ok(());
    }
    refuse(width, height, format!("is not within 1 to {MAX_IMAGE_SIDE} pixels a side"))
}

impl<'a> Image<'a> {
    /// Wraps rows that follow each other with no padding. `bytes` must be exactly that long.
    pub fn new(bytes: &'a [u8], width: usize, height: usize, format: PixelFormat) -> Result<Self> {
        Self::contiguous(bytes, width, height, Layout::Packed(format))
    }

    /// Wraps rows that start `pitch` bytes apart.
    pub fn with_pitch(bytes: &'a [u8], width: usize, height: usize, pitch: usize, format: PixelFormat) -> Result<Self> {
        Self::from_planes(&[Plane::new(bytes, pitch)], width, height, Layout::Packed(format))
    }

    /// Wraps planes that follow each other with no padding. `bytes` must be exactly that long.
    pub fn contiguous(bytes: &'a [u8], width: usize, height: usize, layout: Layout) -> Result<Self> {
        check_sides(width, height)?;
        // A longer buffer is most likely RGBA or padded, and would be read as noise.
        if bytes.len() != layout.bytes(width, height) {
            return refuse(width, height, format!("has {} bytes, not {}", layout.bytes(width, height), bytes.len()));
        }
        let (mut planes, mut start) = (Vec::new(), 0);
        for (row, rows) in layout.plane_sizes(width, height) {
            planes.push(Plane::new(&bytes[start..], row));
            start += row * rows;
        }
        Self::from_planes(&planes, width, height, layout)
    }

    /// Wraps the layout's planes, each with its own pitch. All are in host memory, or all on the GPU.
    pub fn from_planes(planes: &[Plane<'a>], width: usize, height: usize, layout: Layout) -> Result<Self> {
        let fail = |cause| refuse(width, height, cause);
        check_sides(width, height)?;
        let sizes = layout.plane_sizes(width, height);
        if planes.len() != sizes.len() {
            return fail(format!("in {layout:?} has {} planes, not {}", sizes.len(), planes.len()));
        }
        for (index, (plane, size @ (row, _))) in planes.iter().zip(sizes).enumerate() {
            let place = if planes.len() > 1 { format!(" in plane {index}") } else { String::new() };
            if plane.pitch < row {
                return fail(format!("has rows of {row} bytes{place}, more than its pitch of {}", plane.pitch));
            }
            if let Some(bytes) = plane.host_bytes().filter(|bytes| bytes.len() < plane.span(size)) {
                return fail(format!("has {} bytes{place}, not {}", plane.span(size), bytes.len()));
            }
            if plane.stream().is_some() != planes[0].stream().is_some() {
                return fail("has planes both in host memory and on the GPU".into());
            }
        }
        Ok(Self { planes: std::array::from_fn(|index| planes[index.min(planes.len() - 1)]), width, height, layout })
    }

    /// The number of columns.
    pub fn width(&self) -> usize {
        self.width
    }

    /// The number of rows.
    pub fn height(&self) -> usize {
        self.height
    }

    /// Each plane, with the bytes in its rows and the number of its rows.
    pub(crate) fn planes(self) -> impl Iterator<Item = (Plane<'a>, (usize, usize))> {
        self.planes.into_iter().zip(self.layout.plane_sizes(self.width, self.height))
    }

    pub(crate) fn is_on_gpu(&self) -> bool {
        self.planes[0].stream().is_some()
    }

    /// The same image with no borrow, if it has no host memory to borrow.
    pub(crate) fn if_on_gpu(self) -> Option<Image<'static>> {
        // SAFETY: whoever made the planes vouched for them until the call or its ticket ends.
        let unbound = |plane: Plane| Some(unsafe { Plane::on_gpu(plane.address(), plane.pitch, plane.stream()?) });
        let ([first, second, third], Self { width, height, layout, .. }) = (self.planes.map(unbound), self);
        Some(Image { planes: [first?, second?, third?], width, height, layout })
    }

    pub(crate) fn is_same(&self, other: &Image) -> bool {
        let key = |image: &Image| {
            let planes = image.planes.map(|plane| (plane.address(), plane.pitch, plane.stream()));
            (planes, image.width, image.height, image.layout)
        };
        key(self) == key(other)
    }

    /// The least region that holds `regions` and starts on a chroma sample, so that a copy of it is an image too.
    pub(crate) fn window(&self, regions: impl Iterator<Item = Region>) -> Option<Region> {
        let bounds = regions.reduce(Region::union)?;
        let (left, top) = if self.layout.colour().is_some() { (bounds.left % 2, bounds.top % 2) } else { (0, 0) };
        Some(bounds.union(Region { left: bounds.left - left, top: bounds.top - top, width: 1, height: 1 }))
    }

    /// A [`window`](Self::window)'s rows, plane after plane. The image must be in host memory.
    pub(crate) fn rows(self, window: Region) -> impl Iterator<Item = &'a [u8]> {
        let starts = self.layout.plane_sizes(window.left, window.top);
        let ends = self.layout.plane_sizes(window.right(), window.bottom());
        (starts.zip(ends).enumerate()).flat_map(move |(plane, ((left, top), (right, bottom)))| {
            (top..bottom).map(move |y| &self.bytes_from(plane, y)[left..right])
        })
    }

    fn bytes_from(&self, plane: usize, y: usize) -> &'a [u8] {
        let plane = self.planes[plane];
        &plane.host_bytes().expect("pixels on a GPU cannot be read by the host")[y * plane.pitch..]
    }

    /// Fills `pixels` with row `y`, from column `left` on. The image must be in host memory.
    pub(super) fn read_rgb(&self, left: usize, y: usize, pixels: &mut [[u8; 3]]) {
        let channels = self.layout.channels();
        let row = |index: usize, y| &self.bytes_from(channels[index].plane, y)[channels[index].offset..];
        let (columns, step) = (pixels.iter_mut().zip(left..), channels[1].step);
        match self.layout.colour().map(Conversion::from) {
            None => {
                let [red, green, blue] = [0, 1, 2].map(|index| row(index, y));
                columns.for_each(|(pixel, x)| *pixel = [red[x * step], green[x * step], blue[x * step]]);
            }
            Some(conversion) => {
                let (luma, u, v) = (row(0, y), row(1, y / 2), row(2, y / 2));
                columns.for_each(|(pixel, x)| *pixel = conversion.to_rgb([luma[x], u[x / 2 * step], v[x / 2 * step]]));
            }
        }
    }
}

impl std::fmt::Debug for Image<'_> {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self.layout {
            Layout::Packed(format) => write!(formatter, "Image({}x{} {format:?})", self.width, self.height),
            layout => write!(formatter, "Image({}x{} {layout:?})", self.width, self.height),
        }
    }
}
