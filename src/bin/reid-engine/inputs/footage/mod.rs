//! Numbered frames: a video's, or a folder's pictures.

mod ffmpeg_log;
mod numbering;
mod video;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use image::{ImageFormat, RgbImage};
use rayon::prelude::*;

pub use self::ffmpeg_log::Findings;
use self::numbering::numbered;
use self::video::{Extent, Video};
use crate::inputs::decode::decode;
use crate::inputs::files::{Input, walk};
use crate::inputs::table::is_stdin;
use crate::terminal::note;
use reid_engine::source::Units;

pub enum Footage {
    Pictures(PathBuf, BTreeMap<usize, Input>),
    Video(PathBuf, Box<Video>),
}

/// The file that holds a frame, and the frame or why it could not be read.
pub type Decoded = (PathBuf, Result<RgbImage>);

pub fn is_picture(path: &Path) -> bool {
    ImageFormat::from_path(path).is_ok_and(|format| format.reading_enabled())
}

/// A MOTChallenge sequence keeps its frames in `img1`.
pub fn folder_of_frames(path: &Path) -> PathBuf {
    Some(path.join("img1")).filter(|inner| inner.is_dir()).unwrap_or(path.into())
}

impl Footage {
    /// Frames count from 1.
    pub fn open(path: &Path, last_frame: usize) -> Result<Self> {
        Self::counting_from(1, path, last_frame)
    }

    pub fn counting_from(first_frame: usize, path: &Path, last_frame: usize) -> Result<Self> {
        Self::start(first_frame, path, Extent::Through(last_frame))
    }

    /// Frames are held back no longer than their format needs.
    pub fn live(first_frame: usize, path: &Path) -> Result<Self> {
        Self::start(first_frame, path, Extent::Live)
    }

    fn start(first_frame: usize, path: &Path, extent: Extent) -> Result<Self> {
        if path.is_dir() && !is_stdin(path) {
            let folder = folder_of_frames(path);
            let pictures: Vec<_> = walk(&folder).collect();
            ensure!(!pictures.is_empty(), "{}: it has no images", folder.display());
            return Ok(Self::Pictures(path.into(), numbered(&folder, pictures, first_frame)?));
        }
        if is_picture(path) {
            return Ok(Self::Pictures(path.into(), BTreeMap::from([(first_frame, path.to_owned().into())])));
        }
        let video = Video::open(path, first_frame, extent).with_context(|| path.display().to_string())?;
        Ok(Self::Video(path.into(), Box::new(video)))
    }

    /// The file that holds a frame.
    pub fn path_of(&self, number: usize) -> Option<&Path> {
        match self {
            Self::Video(path, _) => Some(path),
            Self::Pictures(_, pictures) => pictures.get(&number).map(|picture| picture.path.as_path()),
        }
    }

    /// `numbers` rise, within a call and from one to the next.
    pub fn read(&mut self, numbers: &[usize]) -> Vec<Decoded> {
        match self {
            Self::Video(path, video) => numbers.iter().map(|&number| (path.clone(), video.frame(number))).collect(),
            Self::Pictures(root, pictures) => {
                let [first, last] =
                    [pictures.keys().next(), pictures.keys().next_back()].map(|end| end.map_or(0, |&n| n));
                let read = |number| match pictures.get(number) {
                    None => (root.clone(), Err(anyhow!("there is no frame {number} among frames {first} to {last}"))),
                    Some(Input { path, problem: Some(problem) }) => (path.clone(), Err(anyhow!("{problem}"))),
                    Some(Input { path, .. }) => (path.clone(), decode(path)),
                };
                numbers.par_iter().map(read).collect()
            }
        }
    }

    /// Whether neither this frame, which could not be read, nor any later one will come.
    pub fn ends_before(&self, number: usize) -> bool {
        if let Self::Pictures(_, pictures) = self { pictures.range(number..).next().is_none() } else { true }
    }

    /// The frames a second that a video states.
    pub fn frame_rate(&self) -> Option<f64> {
        if let Self::Video(_, video) = self { video.frame_rate } else { None }
    }

    /// What a video's decoder has reported so far.
    pub fn findings(&self) -> Findings {
        if let Self::Video(_, video) = self { video.findings() } else { Findings::default() }
    }

    /// Ends a video's decoder, and says whether boxes may have met the wrong pixels.
    pub fn finish(self, units: Units) -> bool {
        if let Self::Video(path, mut video) = self { report_doubts(&path, &video.finish(), units) } else { false }
    }
}

/// Says whether boxes may have met the wrong pixels.
pub fn report_doubts(video: &Path, Findings { damage, change_of_size, .. }: &Findings, units: Units) -> bool {
    let damage = damage.as_ref().map(|fault| format!("it is damaged, so boxes may have met the wrong pixels: {fault}"));
    // Boxes that are scaled to the frame fit it at any size.
    let change = change_of_size.as_ref().filter(|_| units.size.is_none()).map(|change| {
        format!(
            "{change}, and ffmpeg scales every frame to the first size, so later boxes may have met the wrong pixels; \
             split the video there, or give --boxes-size if all the boxes are of one size"
        )
    });
    damage.iter().chain(&change).inspect(|doubt| note(format!("error: {}: {doubt}", video.display()))).count() > 0
}
