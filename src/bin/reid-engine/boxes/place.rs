//! Where in a video a row came from.

use reid_engine::BoundingBox;

/// A box as its file gives it.
#[derive(Clone, Copy, serde::Serialize)]
pub struct Place {
    pub frame: usize,
    pub id: i64,
    /// Left, top, width and height. The frame's top left pixel is (1, 1).
    #[serde(rename = "box")]
    pub area: [f64; 4],
}

impl Place {
    pub fn bounding_box(&self) -> BoundingBox {
        let [left, top, width, height] = self.area;
        let [left, top, right, bottom] = [left, top, left + width, top + height].map(|edge| (edge - 1.0) as f32);
        BoundingBox::from_corners(left, top, right, bottom)
    }

    /// One text for the file and the place, as a gallery keeps it.
    pub fn label(&self, source: &str) -> String {
        let Self { frame, id, area: [left, top, width, height] } = self;
        format!("{source}#frame={frame}&id={id}&box={left},{top},{width},{height}")
    }

    /// Undoes [`label`](Self::label).
    pub fn from_label(label: &str) -> Option<(&str, Self)> {
        let (source, rest) = label.rsplit_once("#frame=")?;
        let (frame, rest) = rest.split_once("&id=")?;
        let (id, area) = rest.split_once("&box=")?;
        let area: Vec<f64> = area.split(',').map(str::parse).collect::<Result<_, _>>().ok()?;
        Some((source, Self { frame: frame.parse().ok()?, id: id.parse().ok()?, area: area.try_into().ok()? }))
    }
}
