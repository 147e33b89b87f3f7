//! Frames and boxes going in, and embeddings and statuses coming out.

use std::ffi::{c_char, c_void};
use std::mem::MaybeUninit;

use reid_engine::{
    BoundingBox, Colour, ColourMatrix, ColourRange, Embeddings, Error, Frame, Image, Layout, PixelFormat, Plane,
    Rejection, Result,
};

use crate::arguments::{array, output, refuse, text};

/// Red, green, blue, in one plane.
pub const REID_FORMAT_RGB: u32 = 1;
/// Blue, green, red, as OpenCV stores them.
pub const REID_FORMAT_BGR: u32 = 2;
/// Red, green, blue, and a byte that is ignored.
pub const REID_FORMAT_RGBA: u32 = 3;
/// Blue, green, red, and a byte that is ignored.
pub const REID_FORMAT_BGRA: u32 = 4;
/// A plane of Y, and a plane of U, V pairs at half the width and height, rounded up.
pub const REID_FORMAT_NV12: u32 = 5;
/// Planes of Y, U and V.
pub const REID_FORMAT_I420: u32 = 6;

/// Standard-definition video, and JPEG.
pub const REID_MATRIX_BT601: u32 = 1;
/// Most high-definition video.
pub const REID_MATRIX_BT709: u32 = 2;

/// Y from 16 to 235, as in most video.
pub const REID_RANGE_LIMITED: u32 = 1;
/// Y from 0 to 255, as in JPEG.
pub const REID_RANGE_FULL: u32 = 2;

/// Host memory.
pub const REID_MEMORY_HOST: u32 = 0;
/// Page-locked host memory, which a Jetson's GPU fetches itself.
pub const REID_MEMORY_PINNED: u32 = 1;
/// Memory of the engine's GPU, in the primary context that the CUDA runtime uses. It is read in place.
pub const REID_MEMORY_GPU: u32 = 2;

/// A detector's box, in pixels from the frame's top left corner, which is (0, 0). It is clipped to the frame.
#[repr(C)]
pub struct ReidBox {
    pub left: f32,
    pub top: f32,
    pub right: f32,
    pub bottom: f32,
}

/// A picture, and the boxes to embed from it. Start from zeros.
#[repr(C)]
pub struct ReidFrame {
    /// As many as the format has.
    pub planes: [*const c_void; 3],
    /// For each plane, the bytes from one row to the next.
    pub pitches: [usize; 3],
    pub width: usize,
    pub height: usize,
    /// A `REID_FORMAT_`. There is no default.
    pub format: u32,
    /// A `REID_MATRIX_`, for NV12 and I420. There is no default.
    pub matrix: u32,
    /// A `REID_RANGE_`, for NV12 and I420. There is no default.
    pub range: u32,
    /// A `REID_MEMORY_`.
    pub memory: u32,
    /// For `REID_MEMORY_GPU`, the `cudaStream_t` or `CUstream` that writes the frame. Not `cudaStreamPerThread`.
    pub stream: *mut c_void,
    pub boxes: *const ReidBox,
    pub box_count: usize,
    /// One of the model's domains or centred cameras, or NULL for the mean path.
    pub domain: *const c_char,
}

/// What became of a box. Its embedding is zeros unless this is `REID_BOX_OK`.
#[repr(C)]
pub enum ReidBoxStatus {
    /// It has an embedding.
    ReidBoxOk = 0,
    /// It has no width or no height, once its edges are rounded.
    ReidBoxEmpty = 1,
    /// Its width or height is negative.
    ReidBoxInverted = 2,
    /// An edge is NaN or infinite.
    ReidBoxNotFinite = 3,
    /// None of it is in the frame.
    ReidBoxOutside = 4,
    /// It shows someone whom the policy forgets.
    ReidBoxSuppressed = 5,
    /// A value in the network grew past what the device's numbers hold.
    ReidBoxOverflow = 6,
}

impl From<Option<Rejection>> for ReidBoxStatus {
    fn from(rejection: Option<Rejection>) -> Self {
        match rejection {
            None => Self::ReidBoxOk,
            Some(Rejection::EmptyBox) => Self::ReidBoxEmpty,
            Some(Rejection::InvertedBox) => Self::ReidBoxInverted,
            Some(Rejection::NonFiniteBox) => Self::ReidBoxNotFinite,
            Some(Rejection::OutsideFrame) => Self::ReidBoxOutside,
            Some(Rejection::Suppressed) => Self::ReidBoxSuppressed,
            Some(_) => Self::ReidBoxOverflow,
        }
    }
}

impl ReidFrame {
    fn colour(&self) -> Result<Colour> {
        let matrix = match self.matrix {
            REID_MATRIX_BT601 => ColourMatrix::Bt601,
            REID_MATRIX_BT709 => ColourMatrix::Bt709,
            other => return refuse(format!("`matrix` is {other}, which is no REID_MATRIX_")),
        };
        let range = match self.range {
            REID_RANGE_LIMITED => ColourRange::Limited,
            REID_RANGE_FULL => ColourRange::Full,
            other => return refuse(format!("`range` is {other}, which is no REID_RANGE_")),
        };
        Ok(Colour { matrix, range })
    }

    fn layout(&self) -> Result<Layout> {
        Ok(match self.format {
            REID_FORMAT_RGB => Layout::Packed(PixelFormat::Rgb),
            REID_FORMAT_BGR => Layout::Packed(PixelFormat::Bgr),
            REID_FORMAT_RGBA => Layout::Packed(PixelFormat::Rgba),
            REID_FORMAT_BGRA => Layout::Packed(PixelFormat::Bgra),
            REID_FORMAT_NV12 => Layout::Nv12(self.colour()?),
            REID_FORMAT_I420 => Layout::I420(self.colour()?),
            other => return refuse(format!("`format` is {other}, which is no REID_FORMAT_")),
        })
    }

    /// Its pointers must be as the header asks.
    unsafe fn view(&self) -> Result<Frame<'_>> {
        let (layout, mut planes) = (self.layout()?, Vec::new());
        for ((row, rows), (start, pitch)) in
            layout.plane_sizes(self.width, self.height).zip(self.planes.into_iter().zip(self.pitches))
        {
            let len = pitch.saturating_mul(rows.saturating_sub(1)).saturating_add(row);
            // SAFETY: the caller's promise.
            planes.push(unsafe {
                match self.memory {
                    REID_MEMORY_HOST => Plane::new(array(start.cast(), len, "planes")?, pitch),
                    REID_MEMORY_PINNED => Plane::pinned(array(start.cast(), len, "planes")?, pitch),
                    REID_MEMORY_GPU => Plane::on_gpu(start as u64, pitch, self.stream as usize),
                    other => return refuse(format!("`memory` is {other}, which is no REID_MEMORY_")),
                }
            });
        }
        // SAFETY: the caller's promise. Both kinds of box are `repr(C)` with the same fields.
        let (boxes, domain) = unsafe {
            (array(self.boxes.cast::<BoundingBox>(), self.box_count, "boxes")?, text(self.domain, "domain")?)
        };
        let frame = Frame::new(Image::from_planes(&planes, self.width, self.height, layout)?, boxes);
        Ok(domain.into_iter().fold(frame, Frame::in_domain))
    }
}

/// The frames, and how many boxes they have in all. Their pointers must be as the header asks.
pub unsafe fn views<'a>(frames: *const ReidFrame, count: usize) -> Result<(Vec<Frame<'a>>, usize)> {
    // SAFETY: the caller's promise.
    let frames = unsafe { array(frames, count, "frames") }?;
    let view = |(index, frame): (usize, &'a ReidFrame)| {
        // SAFETY: the caller's promise.
        unsafe { frame.view() }.map_err(|cause| Error::InvalidInput(format!("frame {index}: {cause}")))
    };
    Ok((frames.iter().enumerate().map(view).collect::<Result<_>>()?, frames.iter().map(|frame| frame.box_count).sum()))
}

/// The caller's room for a call's results.
pub struct Results<'a> {
    embeddings: &'a mut [MaybeUninit<f32>],
    statuses: &'a mut [MaybeUninit<ReidBoxStatus>],
}

impl Results<'_> {
    /// Both arrays must have room for `capacity` boxes.
    pub unsafe fn new(
        embeddings: *mut f32,
        statuses: *mut ReidBoxStatus,
        capacity: usize,
        boxes: usize,
        dimension: usize,
    ) -> Result<Self> {
        if capacity < boxes {
            return refuse(format!("`capacity` is {capacity}, and there are {boxes} boxes"));
        }
        // SAFETY: the caller's promise.
        Ok(unsafe {
            Self {
                embeddings: output(embeddings, boxes.saturating_mul(dimension), "embeddings")?,
                statuses: output(statuses, boxes, "statuses")?,
            }
        })
    }

    pub fn fill(self, found: &Embeddings) {
        self.embeddings.iter_mut().zip(found.values()).for_each(|(place, &value)| _ = place.write(value));
        self.statuses.iter_mut().zip(found.iter()).for_each(|(place, row)| _ = place.write(row.err().into()));
    }
}
