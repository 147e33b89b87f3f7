//! Frames as `reid_engine/_frame.py` describes them, and embeddings as it reads them.

use pyo3::prelude::*;
use pyo3::types::PyByteArray;
use reid_engine::{
    BoundingBox, Colour, ColourMatrix, ColourRange, Embeddings, Error, Frame, Image, Layout, PixelFormat, Plane,
    Rejection, Result,
};

#[derive(FromPyObject)]
pub struct Described {
    /// Each plane's address and pitch.
    planes: Vec<(usize, usize)>,
    width: usize,
    height: usize,
    format: String,
    matrix: Option<String>,
    range: Option<String>,
    memory: String,
    stream: usize,
    #[pyo3(from_py_with = bounding_boxes)]
    boxes: Vec<BoundingBox>,
    domain: Option<String>,
}

fn bounding_boxes(rows: &Bound<PyAny>) -> PyResult<Vec<BoundingBox>> {
    let corners = |[left, top, right, bottom]: [f32; 4]| BoundingBox::from_corners(left, top, right, bottom);
    Ok(rows.extract::<Vec<_>>()?.into_iter().map(corners).collect())
}

impl Described {
    fn colour(&self) -> Result<Colour> {
        let matrix = match self.matrix.as_deref() {
            Some("bt601") => Some(ColourMatrix::Bt601),
            Some("bt709") => Some(ColourMatrix::Bt709),
            _ => None,
        };
        let range = match self.range.as_deref() {
            Some("limited") => Some(ColourRange::Limited),
            Some("full") => Some(ColourRange::Full),
            _ => None,
        };
        let cause = || format!(r#"{} needs matrix="bt601" or "bt709", and range="limited" or "full""#, self.format);
        matrix.zip(range).map(|(matrix, range)| Colour { matrix, range }).ok_or_else(|| Error::InvalidInput(cause()))
    }

    fn view(&self) -> Result<Frame<'_>> {
        let layout = match self.format.as_str() {
            "rgb" => Layout::Packed(PixelFormat::Rgb),
            "bgr" => Layout::Packed(PixelFormat::Bgr),
            "rgba" => Layout::Packed(PixelFormat::Rgba),
            "bgra" => Layout::Packed(PixelFormat::Bgra),
            "nv12" => Layout::Nv12(self.colour()?),
            "i420" => Layout::I420(self.colour()?),
            other => return Err(Error::InvalidInput(format!("{other:?} is not a pixel format"))),
        };
        let plane = |(&(address, pitch), (row, rows)): (&(usize, usize), (usize, usize))| {
            // SAFETY: `_frame.py` checked that a live array has these rows, and keeps it until the call or ticket ends.
            unsafe {
                let bytes = || std::slice::from_raw_parts(address as *const u8, pitch * (rows - 1) + row);
                match self.memory.as_str() {
                    "gpu" => Plane::on_gpu(address as u64, pitch, self.stream),
                    "pinned" => Plane::pinned(bytes(), pitch),
                    _ => Plane::new(bytes(), pitch),
                }
            }
        };
        let planes: Vec<_> = self.planes.iter().zip(layout.plane_sizes(self.width, self.height)).map(plane).collect();
        let frame = Frame::new(Image::from_planes(&planes, self.width, self.height, layout)?, &self.boxes);
        Ok(self.domain.as_deref().into_iter().fold(frame, Frame::in_domain))
    }
}

pub fn views(frames: &[Described]) -> Result<Vec<Frame<'_>>> {
    frames.iter().map(Described::view).collect()
}

/// The values' bytes, and each box's status.
pub type Rows<'py> = (Bound<'py, PyByteArray>, Vec<&'static str>);

pub fn rows<'py>(python: Python<'py>, embeddings: &Embeddings) -> Rows<'py> {
    let status = |row: Result<&[f32], Rejection>| match row {
        Ok(_) => "ok",
        Err(Rejection::EmptyBox) => "empty",
        Err(Rejection::InvertedBox) => "inverted",
        Err(Rejection::NonFiniteBox) => "not_finite",
        Err(Rejection::OutsideFrame) => "outside",
        Err(Rejection::Suppressed) => "suppressed",
        Err(_) => "overflow",
    };
    (PyByteArray::new(python, bytemuck::cast_slice(embeddings.values())), embeddings.iter().map(status).collect())
}
