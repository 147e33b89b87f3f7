//! Finds the pictures that sources name: whole files, and boxes in frames.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::Result;
use maud::{Markup, html};
use rayon::prelude::*;

use crate::boxes::{Footage, Place, cut, is_picture};
use crate::decode::decode;
use crate::html::thumbnail;
use crate::source_name;
use crate::terminal::note;

type BoxesByFrame<'a> = BTreeMap<usize, Vec<(&'a str, Place)>>;

pub struct Pictures<'a> {
    pub thumbnails: HashMap<&'a str, String>,
    /// The sources whose files may no longer show what was embedded.
    pub changed: BTreeSet<&'a str>,
    pub unreadable: usize,
}

impl<'a> Pictures<'a> {
    /// A video is decoded once, however many of its boxes there are.
    pub fn read(sources: &BTreeSet<&'a str>, embedded_before: Option<SystemTime>) -> Self {
        let has_changed = |path: &Path| {
            let modified = path.metadata().and_then(|file| file.modified()).ok();
            modified.zip(embedded_before).is_some_and(|(modified, embedded)| modified > embedded)
        };
        let (mut whole, mut boxed, mut changed) = (Vec::new(), BTreeMap::<_, BoxesByFrame>::new(), BTreeSet::new());
        for &source in sources {
            match locate(source) {
                Some((path, _)) if has_changed(&path) => changed.extend([source]),
                Some((path, None)) => whole.push((source, path)),
                Some((path, Some(place))) => {
                    boxed.entry(path).or_default().entry(place.frame_from_one()).or_default().push((source, place));
                }
                None => {}
            }
        }
        let of_file = |(source, path): (&'a str, PathBuf)| Some((source, thumbnail(&decode(&path).ok()?)?));
        let of_boxes = |(path, frames): (PathBuf, _)| {
            cut_boxes(&path, frames).inspect_err(|cause| note(format!("{cause:#}"))).unwrap_or_default()
        };
        let thumbnails: HashMap<_, _> =
            whole.into_par_iter().filter_map(of_file).chain(boxed.into_par_iter().flat_map_iter(of_boxes)).collect();
        Self { unreadable: sources.len() - thumbnails.len() - changed.len(), thumbnails, changed }
    }

    pub fn markup(&self, source: &str) -> Markup {
        html! {
            @match self.thumbnails.get(source) {
                Some(address) => img src=(address) alt=(source);,
                None if self.changed.contains(source) => .missing { "file is newer than the gallery" },
                None => .missing { "no picture" },
            }
        }
    }
}

/// The file that a source names, and the box in it if there is one.
fn locate(source: &str) -> Option<(PathBuf, Option<Place>)> {
    let boxed = Place::from_label(source).map(|(file, place)| (source_name::to_path(file), Some(place)));
    // A gallery's sources are any text, and a pipe or a device could be read for ever.
    [(source_name::to_path(source), None)].into_iter().chain(boxed).find(|(path, _)| path.is_file())
}

fn cut_boxes<'a>(path: &Path, frames: BoxesByFrame<'a>) -> Result<Vec<(&'a str, String)>> {
    let mut footage = Footage::open(path, frames.keys().copied().max().unwrap_or(1))?;
    let mut thumbnails = Vec::new();
    for (number, boxes) in frames {
        // A folder's frame is named by its own file.
        if let Some((_, Ok(frame))) = footage.read(&[if is_picture(path) { 1 } else { number }]).pop() {
            thumbnails.extend(
                boxes.into_iter().filter_map(|(source, place)| Some((source, thumbnail(&cut(&frame, place)?)?))),
            );
        }
    }
    Ok(thumbnails)
}
