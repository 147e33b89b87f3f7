//! A camera's picture, with a detector's boxes.

use super::Rejection;
use crate::pixels::{Crop, Image, Region};

/// A detector's box, in pixels from the frame's top left corner, which is (0, 0). Any values are safe to give.
#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(C)]
pub struct BoundingBox {
    /// The left edge.
    pub left: f32,
    /// The top edge.
    pub top: f32,
    /// The right edge: the left one plus the width.
    pub right: f32,
    /// The bottom edge: the top one plus the height.
    pub bottom: f32,
}

impl BoundingBox {
    /// From `x1, y1, x2, y2`.
    pub fn from_corners(left: f32, top: f32, right: f32, bottom: f32) -> Self {
        Self { left, top, right, bottom }
    }

    /// From `x, y, w, h`.
    pub fn from_size(left: f32, top: f32, width: f32, height: f32) -> Self {
        Self { left, top, right: left + width, bottom: top + height }
    }

    /// The area that two boxes share, as a share of the area that they cover.
    pub fn overlap(self, other: Self) -> f32 {
        let size = |area: Self| (area.right - area.left) * (area.bottom - area.top);
        let width = self.right.min(other.right) - self.left.max(other.left);
        let shared = width.max(0.0) * (self.bottom.min(other.bottom) - self.top.max(other.top)).max(0.0);
        // A box with no area, or with an edge that is not a number, overlaps nothing.
        (shared / (size(self) + size(other) - shared)).max(0.0)
    }

    /// The pixels that are embedded from a `width` by `height` frame. Each edge is rounded as Pillow's `crop` rounds
    /// it, to the nearest whole number and a half to the even one, and then moved inside the frame.
    pub fn clip(self, width: usize, height: usize) -> Result<Region, Rejection> {
        let edges = [self.left, self.top, self.right, self.bottom];
        if !edges.iter().all(|edge| edge.is_finite()) {
            return Err(Rejection::NonFiniteBox);
        }
        if self.right < self.left || self.bottom < self.top {
            return Err(Rejection::InvertedBox);
        }
        let [left, top, right, bottom] = edges.map(f32::round_ties_even);
        if left == right || top == bottom {
            return Err(Rejection::EmptyBox);
        }
        // The casts saturate, so what is negative becomes 0.
        let [left, right] = [left, right].map(|x| (x as usize).min(width));
        let [top, bottom] = [top, bottom].map(|y| (y as usize).min(height));
        if left == right || top == bottom {
            return Err(Rejection::OutsideFrame);
        }
        Ok(Region { left, top, width: right - left, height: bottom - top })
    }
}

/// A picture, and the boxes to embed from it.
#[derive(Clone, Copy, Debug)]
pub struct Frame<'a> {
    pub(crate) image: Image<'a>,
    pub(crate) boxes: &'a [BoundingBox],
    pub(crate) domain: Option<&'a str>,
}

/// What a box comes to: a crop to embed, or why there is none.
pub(crate) type Slot<'a> = Result<Crop<'a>, Rejection>;

impl<'a> Frame<'a> {
    /// There may be any number of boxes, or none.
    pub fn new(image: Image<'a>, boxes: &'a [BoundingBox]) -> Self {
        Self { image, boxes, domain: None }
    }

    /// Uses the statistics of one of the model's domains, in place of the mean path. A call may mix domains.
    pub fn in_domain(self, name: &'a str) -> Self {
        Self { domain: Some(name), ..self }
    }

    pub(crate) fn regions(self) -> impl Iterator<Item = Result<Region, Rejection>> {
        self.boxes.iter().map(move |found| found.clip(self.image.width(), self.image.height()))
    }

    pub(crate) fn slots(self) -> impl Iterator<Item = Slot<'a>> {
        self.regions().map(move |region| Ok(Crop { image: self.image, region: region?, domain: self.domain }))
    }
}
