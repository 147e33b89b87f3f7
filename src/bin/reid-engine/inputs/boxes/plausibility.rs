//! Notices boxes that parse, but cannot be in the format or the units that they were taken for.

use std::collections::HashSet;

use anyhow::{Result, ensure};

use super::columns::BoxFormat;
use super::rows::Row;

/// In MOTChallenge's files, under a quarter of the rows look like corners.
const BOXES_THAT_PROVE_CORNERS: usize = 8;
/// Of a tracker's corners, one row in this many may be empty or inverted.
const ROWS_PER_ODD_ONE: usize = 20;
/// A box may hang over the frame's edge.
const LARGEST_FRACTION: f64 = 2.0;

fn areas(rows: &[Row]) -> impl Iterator<Item = [f64; 4]> + Clone {
    rows.iter().map(|row| row.place.area).filter(|area| area.iter().all(|value| value.is_finite()))
}

/// `has_guessed` says that the file does not state its format. Returns a warning if the rows cannot tell.
pub fn check(rows: &[Row], has_guessed: bool, given: Option<BoxFormat>) -> Result<Option<String>> {
    if rows.first().is_some_and(|row| row.place.units.size.is_none()) {
        check_in_pixels(rows)?;
    }
    if has_guessed && given.is_none() { check_not_corners(rows) } else { Ok(None) }
}

fn check_in_pixels(rows: &[Row]) -> Result<()> {
    let mut values = areas(rows).flatten();
    let are_small = values.clone().all(|value| value.abs() < LARGEST_FRACTION);
    ensure!(
        !(are_small && values.any(|value| value.fract() != 0.0)),
        "its boxes are fractions of the frame, so give --boxes-size 1x1 (and --box-format cxcywh if they are centres)"
    );
    Ok(())
}

/// For rows that were taken for widths and heights with nothing to say so. Returns a warning if they cannot tell.
fn check_not_corners(rows: &[Row]) -> Result<Option<String>> {
    let like_corners = areas(rows).filter(|[left, top, width, height]| width > left && height > top);
    let (all, others) = (areas(rows).count(), areas(rows).count() - like_corners.clone().count());
    if all == 0 || others > all / ROWS_PER_ODD_ONE {
        return Ok(None);
    }
    // A right edge moves with the left one, and the width of someone near the camera does not.
    let [left, width] = [0, 2].map(|column| spread(like_corners.clone().map(|area| area[column])));
    let mut seen = HashSet::new();
    let different = like_corners.filter(|area| seen.insert(area.map(f64::to_bits))).take(BOXES_THAT_PROVE_CORNERS);
    ensure!(
        different.count() < BOXES_THAT_PROVE_CORNERS || width < left / 2.0,
        "its boxes look like corners, since the fifth column exceeds the third and the sixth the fourth; give \
         --box-format xyxy, or --box-format ltwh if they are widths and heights"
    );
    Ok(Some("taking its boxes for left, top, width and height; if they are corners, give --box-format xyxy".into()))
}

fn spread(values: impl Iterator<Item = f64> + Clone) -> f64 {
    values.clone().fold(f64::MIN, f64::max) - values.fold(f64::MAX, f64::min)
}
