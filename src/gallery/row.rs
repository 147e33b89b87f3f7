//! One row of a gallery, and the visit that it belongs to.

use std::path::Path;
use std::time::SystemTime;

use super::Details;
use crate::source::Place;

/// A folder's frames are files of these kinds.
const PICTURES: [&str; 5] = ["jpg", "jpeg", "png", "bmp", "webp"];

/// One row of a gallery.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Row<'a> {
    /// Where it came from.
    pub source: &'a str,
    /// Its unit-length embedding.
    pub embedding: &'a [f32],
    /// Its camera, time and track, as far as they are known.
    pub details: Details<'a>,
    /// When it was first stored. There is none until it has been.
    pub embedded_before: Option<SystemTime>,
    /// Rows that were first stored together share it.
    pub(super) run: usize,
}

/// The footage that a row is from, within one gallery. A track's id means something only there.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Clip<'a> {
    run: usize,
    camera: Option<&'a str>,
    file: Option<&'a Path>,
}

/// Equal for the rows of one track.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct VisitKey<'a>(Clip<'a>, i64, Option<[SystemTime; 2]>);

impl<'a> Row<'a> {
    /// Its file and its box, if its source is a box's.
    fn label(&self) -> Option<(&'a Path, Place)> {
        Place::from_label(self.source).map(|(file, place)| (file.as_ref(), place))
    }

    pub(crate) fn frame(&self) -> Option<u64> {
        self.label().map(|(_, place)| place.frame as u64)
    }

    pub(crate) fn clip(&self) -> Clip<'a> {
        let is_picture = |file: &Path| {
            file.extension().is_some_and(|kind| PICTURES.iter().any(|one| kind.eq_ignore_ascii_case(one)))
        };
        let file = self.label().and_then(|(file, ..)| if is_picture(file) { file.parent() } else { Some(file) });
        Clip { run: self.run, camera: self.details.camera, file }
    }

    /// Its tracker's id, from its details or else from its source. An id below 0 is no track.
    pub fn track(&self) -> Option<i64> {
        self.details.track.or_else(|| self.label().map(|(_, place)| place.id)).filter(|&id| id >= 0)
    }

    /// Tells its [track](Self::track) from those with the same id in other clips of its gallery.
    pub fn visit(&self) -> Option<VisitKey<'a>> {
        Some(VisitKey(self.clip(), self.track()?, self.details.visit))
    }

    /// When its picture was taken or, if that is not known, when it was first stored.
    pub fn age(&self) -> Option<SystemTime> {
        self.details.time.or(self.embedded_before)
    }
}
