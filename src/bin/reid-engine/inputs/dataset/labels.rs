//! Slips in a user's labels that would change the scores in silence.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};

use crate::spelling::folded;
use crate::terminal::note;

/// A path, its person and its camera.
pub type Labelled = (PathBuf, String, String);

/// An image that is listed twice is its own perfect match. `place` says where an index is in the user's data.
pub fn check_no_repeats(images: &[Labelled], place: impl Fn(usize) -> String) -> Result<()> {
    let mut seen = HashMap::new();
    for (index, (path, ..)) in images.iter().enumerate() {
        if let Some(earlier) = seen.insert(path.canonicalize().unwrap_or_else(|_| path.clone()), index) {
            bail!("{} repeats the image of {}: {}", place(index), place(earlier), path.display());
        }
    }
    Ok(())
}

/// Two spellings of one label would be two people, or two cameras.
pub fn check_spelling(images: &[Labelled], place: impl Fn(usize) -> String) -> Result<()> {
    let mut seen = HashMap::new();
    for (index, (_, person, camera)) in images.iter().enumerate() {
        for (kind, label) in [("person", person), ("camera", camera)] {
            let (earlier, spelling) = *seen.entry((kind, folded(label))).or_insert((index, label));
            ensure!(
                spelling == label,
                "the {kind} is {spelling:?} in {} and {label:?} in {}, which differ only in case, spacing, zeros or \
                 Unicode form; spell them alike, or tell them apart",
                place(earlier),
                place(index)
            );
        }
    }
    Ok(())
}

pub fn note_no_cameras(dataset: &Path, reason: &str) {
    let effect = "so no camera is used: matches from a query's own camera count, which raises the scores";
    note(format!("{}: {reason}, {effect}", dataset.display()));
}
