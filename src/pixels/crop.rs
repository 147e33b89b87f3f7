//! A region of a picture that shows one person.

use super::Image;
use crate::error::{Error, Result};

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
    pub(super) fn right(self) -> usize {
        self.left.saturating_add(self.width)
    }

    pub(super) fn bottom(self) -> usize {
        self.top.saturating_add(self.height)
    }

    /// The same pixels, counted from the corner of a region that holds them.
    pub(crate) fn within(self, outer: Self) -> Self {
        Self { left: self.left - outer.left, top: self.top - outer.top, ..self }
    }

    /// The smallest region that holds both.
    pub(super) fn union(self, other: Self) -> Self {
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
        Self { image, region: Region { left: 0, top: 0, width: image.width(), height: image.height() }, domain: None }
    }

    /// A region, which must lie inside the image and not be empty.
    pub fn new(image: Image<'a>, region: Region) -> Result<Self> {
        if region.width == 0 || region.height == 0 || region.right() > image.width() || region.bottom() > image.height()
        {
            return Err(Error::InvalidInput(format!("{region:?} is empty or not inside {image:?}")));
        }
        Ok(Self { image, region, domain: None })
    }

    /// Uses the statistics of one of the model's domains, in place of the mean path. A batch may mix domains.
    pub fn in_domain(self, name: &'a str) -> Self {
        Self { domain: Some(name), ..self }
    }
}
