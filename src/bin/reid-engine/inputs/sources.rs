//! Finds the pixels that sources name: whole pictures, and boxes in frames.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use image::RgbImage;
use rayon::prelude::*;
use reid_engine::{InputSpec, Rejection};

use crate::inputs::decode::{decode, decode_for};
use crate::inputs::files::walk;
use crate::inputs::footage::{Footage, is_picture};
use reid_engine::source::{self, Place};

const PICTURES_AT_ONCE: usize = 32;

/// The flags that make an input one box of a frame.
#[derive(clap::Args)]
pub struct BoxChoice {
    /// Take this box from the picture or video: left, top, width and height, counted from 1
    #[arg(long = "box", value_name = "L,T,W,H", value_parser = area, allow_hyphen_values = true)]
    area: Option<[f64; 4]>,
    /// The video's frame that has the box, counted from 1
    #[arg(long, value_name = "N", requires = "area", value_parser = clap::value_parser!(u32).range(1..))]
    frame: Option<u32>,
}

fn area(text: &str) -> Result<[f64; 4]> {
    let values = text.split(',').map(|value| value.trim().parse()).collect::<Result<Vec<f64>, _>>();
    values.ok().and_then(|values| values.try_into().ok()).context("expected four numbers, with commas")
}

fn is_box(input: &Path) -> bool {
    !input.exists() && input.to_str().and_then(Place::from_label).is_some()
}

impl BoxChoice {
    /// Whether any of `inputs` is a box, and not a picture or a folder.
    pub fn has_boxes(&self, inputs: &[PathBuf]) -> bool {
        self.area.is_some() || inputs.iter().any(|input| is_box(input))
    }

    /// A source for each box and each picture among `inputs`.
    pub fn sources(&self, inputs: &[PathBuf]) -> Result<Vec<String>> {
        if let Some(area) = self.area {
            let [input] = inputs else { return Err(anyhow!("--box goes with one picture or video")) };
            ensure!(
                self.frame.is_some() != is_picture(input),
                "--box goes with a picture, or with a video and --frame"
            );
            let place =
                Place { frame: self.frame.unwrap_or(1) as usize, id: -1, area, score: None, units: Default::default() };
            return Ok(vec![place.label(&source::name_of(input))]);
        }
        let of_input = |input: &PathBuf| match is_box(input) {
            true => vec![input.to_string_lossy().into_owned()],
            false => walk(input).map(|found| source::name_of(&found.path).into_owned()).collect(),
        };
        let sources: Vec<_> = inputs.iter().flat_map(of_input).collect();
        ensure!(!sources.is_empty(), "no images in {inputs:?}");
        Ok(sources)
    }
}

/// The file that a source names, and the box in it if there is one.
pub fn locate(source: &str) -> Option<(PathBuf, Option<Place>)> {
    let boxed = Place::from_label(source).map(|(file, place)| (source::path_of(file), Some(place)));
    // A gallery's sources are any text, and a pipe or a device could be read for ever.
    [(source::path_of(source), None)].into_iter().chain(boxed).find(|(path, _)| path.is_file())
}

/// Gives `take` each source's index and pixels, in no fixed order. A video is decoded once, however many of its boxes there
/// are. With a `spec`, large pictures may come resized for it.
pub fn for_each_crop(
    sources: &[&str],
    spec: Option<&InputSpec>,
    mut take: impl FnMut(usize, Result<RgbImage>) -> Result<()>,
) -> Result<()> {
    let (mut whole, mut boxed) = (Vec::new(), BTreeMap::<_, BTreeMap<_, Vec<_>>>::new());
    for (index, source) in sources.iter().enumerate() {
        match locate(source) {
            None => take(index, Err(anyhow!("its file cannot be found")))?,
            Some((path, None)) => whole.push((index, path)),
            Some((path, Some(place))) => {
                // A folder's frame is named by its own file.
                let frame = if is_picture(&path) { 1 } else { place.frame_from_one() };
                boxed.entry(path).or_default().entry(frame).or_default().push((index, place));
            }
        }
    }
    for some in whole.chunks(PICTURES_AT_ONCE) {
        let read = |(index, path): &(usize, PathBuf)| {
            (*index, spec.map_or_else(|| decode(path), |spec| decode_for(spec, path)))
        };
        some.par_iter()
            .map(read)
            .collect::<Vec<_>>()
            .into_iter()
            .try_for_each(|(index, picture)| take(index, picture))?;
    }
    for (path, frames) in boxed {
        let mut footage = Footage::open(&path, frames.keys().copied().max().unwrap_or(1));
        for (number, boxes) in frames {
            let frame = match &mut footage {
                Ok(footage) => footage.read(&[number]).pop().context("it has no frames").and_then(|(_, frame)| frame),
                Err(cause) => Err(anyhow!("{cause:#}")),
            };
            for (index, place) in boxes {
                let frame = frame.as_ref().map_err(|cause| anyhow!("{cause:#}"));
                take(index, frame.and_then(|frame| Ok(cut(frame, place)?)))?;
            }
        }
    }
    Ok(())
}

/// The pixels that are embedded for a place.
pub fn cut(frame: &RgbImage, place: Place) -> Result<RgbImage, Rejection> {
    let region = place.region(frame.dimensions())?;
    let [left, top, width, height] = [region.left, region.top, region.width, region.height].map(|pixels| pixels as u32);
    Ok(image::imageops::crop_imm(frame, left, top, width, height).to_image())
}
