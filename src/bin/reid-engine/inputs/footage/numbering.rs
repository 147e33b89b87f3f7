//! Which of a folder's pictures is which frame.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Result, bail, ensure};

use crate::inputs::files::Input;
use crate::terminal::note;

/// A longer number in a name is a time, not a count.
const MOST_FRAME_DIGITS: usize = 9;
const MOST_STRAYS_NAMED: usize = 3;
const SHIFTS: &str = ", so the frames would be shifted; keep only frames in the folder";

/// By the last numbers in their names, so that a missing picture shifts no other. Without those, in sorted order.
pub fn numbered(folder: &Path, pictures: Vec<Input>, first_frame: usize) -> Result<BTreeMap<usize, Input>> {
    let by_name: BTreeMap<_, _> =
        pictures.iter().filter_map(|picture| Some((number_of(&picture.path)?, picture.path.as_path()))).collect();
    let unnumbered = pictures.iter().filter(|picture| number_of(&picture.path).is_none()).count();
    if by_name.len() + unnumbered < pictures.len() || by_name.len() <= unnumbered {
        check_no_strays(folder, &pictures)?;
        note(format!("{}: the names are not frame numbers, so frames go by sorted order", folder.display()));
        return Ok((first_frame..).zip(pictures).collect());
    }

    let mut lowest = by_name.iter();
    let first_name = usize::from(!by_name.contains_key(&0));
    if let Some((number, path)) = lowest.next().filter(|_| first_name != first_frame) {
        if let Some((_, next)) = lowest.next().filter(|_| *number == 0) {
            let (stray, frame) = (path.display(), next.display());
            ensure!(pattern_of(folder, path) == pattern_of(folder, next), "{stray}: not named like {frame}{SHIFTS}");
        }
        note(format!("taking {} as frame {}", path.display(), number + first_frame - first_name));
    }
    let with_number = |picture: Input| Some((number_of(&picture.path)? + first_frame - first_name, picture));
    Ok(pictures.into_iter().filter_map(with_number).collect())
}

fn number_of(path: &Path) -> Option<usize> {
    let stem = path.file_stem()?.to_str()?;
    let digits = stem.rsplit(|c: char| !c.is_ascii_digit()).find(|digits| !digits.is_empty())?;
    digits.parse::<usize>().ok().filter(|number| number.to_string().len() <= MOST_FRAME_DIGITS)
}

/// A name with a 0 in place of each number.
fn pattern_of(folder: &Path, path: &Path) -> String {
    let name = path.strip_prefix(folder).unwrap_or(path).to_string_lossy().to_lowercase();
    let mut pattern: Vec<_> = name.chars().map(|c| if c.is_ascii_digit() { '0' } else { c }).collect();
    pattern.dedup_by(|a, b| (*a, *b) == ('0', '0'));
    pattern.into_iter().collect()
}

/// Where half of the names or more have one numbered pattern, the others are not frames.
fn check_no_strays(folder: &Path, pictures: &[Input]) -> Result<()> {
    let mut by_pattern = BTreeMap::<_, Vec<_>>::new();
    for Input { path, .. } in pictures {
        by_pattern.entry(pattern_of(folder, path)).or_default().push(path.display());
    }
    let numbered = by_pattern.iter().filter(|(pattern, _)| pattern.contains('0'));
    if let Some((usual, frames)) = numbered.max_by_key(|(pattern, paths)| (paths.len(), Reverse(pattern.len())))
        && (pictures.len().div_ceil(2)..pictures.len()).contains(&frames.len())
    {
        let strays = by_pattern.iter().filter(|(pattern, _)| *pattern != usual).flat_map(|(_, paths)| paths);
        let named: Vec<_> = strays.take(MOST_STRAYS_NAMED).map(ToString::to_string).collect();
        let more = pictures.len() - frames.len() - named.len();
        let more = if more > 0 { format!(" and {more} more") } else { String::new() };
        bail!("{}{more}: not named like {}{SHIFTS}", named.join(", "), frames[0]);
    }
    Ok(())
}
