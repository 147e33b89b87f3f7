//! Where in a video a row came from.

use crate::engine::{BoundingBox, Rejection};
use crate::pixels::Region;

/// The picture size that makes a box's numbers fractions of the frame.
const FRACTIONS: [u16; 2] = [1, 1];

/// How a file's numbers differ from MOTChallenge's, which count frames from 1 and are in the frame's own pixels.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Units {
    /// Whether frames count from 0.
    pub has_frame_zero: bool,
    /// The width and height of the picture that the boxes were found in. With 1×1 they are fractions of the frame.
    pub size: Option<[u16; 2]>,
}

impl Units {
    /// The number of the first frame.
    pub fn first_frame(self) -> usize {
        usize::from(!self.has_frame_zero)
    }

    /// Reads a [`size`](Self::size) that is written as `WIDTHxHEIGHT`.
    pub fn parse_size(text: &str) -> Option<[u16; 2]> {
        let (width, height) = text.split_once(['x', 'X', '×'])?;
        Some([width.parse().ok()?, height.parse().ok()?]).filter(|size| !size.contains(&0))
    }
}

/// A box in its file's own units.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize)]
pub struct Place {
    /// The frame's number.
    pub frame: usize,
    /// The tracker's id. One below 0 is no track.
    pub id: i64,
    /// Left, top, width and height. The top left pixel is (1, 1), but fractions count from 0.
    #[serde(rename = "box")]
    pub area: [f64; 4],
    /// The detector's confidence. A label does not keep it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub score: Option<f64>,
    /// What `frame` and `area` count in.
    #[serde(skip)]
    pub units: Units,
}

impl Place {
    /// The frame's number, if frames count from 1.
    pub fn frame_from_one(&self) -> usize {
        self.frame.saturating_add(usize::from(self.units.has_frame_zero))
    }

    /// In the pixels of a frame of this size.
    pub fn bounding_box(&self, (frame_width, frame_height): (u32, u32)) -> BoundingBox {
        let origin = if self.units.size == Some(FRACTIONS) { 0.0 } else { 1.0 };
        let [across, down] = self.units.size.map_or([1.0; 2], |[width, height]| {
            [f64::from(frame_width) / f64::from(width), f64::from(frame_height) / f64::from(height)]
        });
        let (edge, [left, top, width, height]) = (|at: f64, scale: f64| ((at - origin) * scale) as f32, self.area);
        BoundingBox::from_corners(
            edge(left, across),
            edge(top, down),
            edge(left + width, across),
            edge(top + height, down),
        )
    }

    /// The box in its own units, which is enough to measure overlaps.
    pub fn unscaled_box(&self) -> BoundingBox {
        let [left, top, width, height] = self.area.map(|value| value as f32);
        BoundingBox::from_size(left, top, width, height)
    }

    /// The pixels that are embedded from a frame of this size.
    pub fn region(&self, size: (u32, u32)) -> Result<Region, Rejection> {
        self.bounding_box(size).clip(size.0 as usize, size.1 as usize)
    }

    /// One text for the file and the place, as a gallery keeps it. It holds all that decides the pixels.
    pub fn label(&self, source: &str) -> String {
        let Self { frame, id, area: [left, top, width, height], units, .. } = self;
        let size = units.size.map_or(String::new(), |[width, height]| format!("&size={width}x{height}"));
        let first = if units.has_frame_zero { "&first=0" } else { "" };
        format!("{source}#frame={frame}&id={id}&box={left},{top},{width},{height}{size}{first}")
    }

    /// Undoes [`label`](Self::label).
    pub fn from_label(label: &str) -> Option<(&str, Self)> {
        let (source, rest) = label.rsplit_once("#frame=")?;
        let (rest, has_frame_zero) = rest.strip_suffix("&first=0").map_or((rest, false), |rest| (rest, true));
        let (rest, size) = match rest.split_once("&size=") {
            Some((rest, size)) => (rest, Some(Units::parse_size(size)?)),
            None => (rest, None),
        };
        let (frame, rest) = rest.split_once("&id=")?;
        let (id, area) = rest.split_once("&box=")?;
        let area: Vec<f64> = area.split(',').map(str::parse).collect::<Result<_, _>>().ok()?;
        let (frame, id, area) = (frame.parse().ok()?, id.parse().ok()?, area.try_into().ok()?);
        Some((source, Self { frame, id, area, score: None, units: Units { has_frame_zero, size } }))
    }
}
