//! The flags that say how to read a box file, and which of its boxes to embed.

use std::num::NonZeroUsize;

use anyhow::{Context, Result, bail, ensure};

use super::columns::BoxFormat;
use super::rows::Row;
use super::sampling::Sampling;
use reid_engine::source::Units;

pub const HEADING: &str = "With --boxes";

#[derive(Clone, clap::Args)]
#[group(requires = "boxes")]
pub struct BoxFlags {
    /// What a box's numbers are: left, top, width and height; corners; or centre and size [default: the header's, or ltwh]
    #[arg(long, help_heading = HEADING, value_name = "FORMAT")]
    pub(super) box_format: Option<BoxFormat>,
    /// The number that the file gives the first frame: 0 or 1 [default: 1]
    #[arg(long, help_heading = HEADING, value_name = "N", value_parser = clap::value_parser!(u8).range(0..=1))]
    first_frame: Option<u8>,
    /// The boxes were found in pictures of this size, so scale them to the frames; 1x1 for fractions
    #[arg(long, help_heading = HEADING, value_name = "WxH", value_parser = size)]
    boxes_size: Option<[u16; 2]>,
    /// Leave out boxes with a lower score
    #[arg(long, help_heading = HEADING, value_name = "SCORE", value_parser = finite, allow_negative_numbers = true)]
    min_score: Option<f64>,
    /// Leave out boxes that are less high, in the file's own units
    #[arg(long, help_heading = HEADING, value_name = "HEIGHT", value_parser = finite)]
    min_height: Option<f64>,
    /// Embed each track only in every Nth frame
    #[arg(long, help_heading = HEADING, value_name = "N")]
    every: Option<NonZeroUsize>,
}

impl clap::ValueEnum for BoxFormat {
    fn value_variants<'a>() -> &'a [Self] {
        &Self::ALL
    }

    fn to_possible_value(&self) -> Option<clap::builder::PossibleValue> {
        Some(self.name().into())
    }
}

fn size(text: &str) -> Result<[u16; 2]> {
    Units::parse_size(text).context("expected WIDTHxHEIGHT, such as 640x360")
}

fn finite(text: &str) -> Result<f64> {
    text.parse().ok().filter(|value: &f64| value.is_finite()).context("expected a number")
}

impl BoxFlags {
    pub fn units(&self) -> Units {
        Units { has_frame_zero: self.first_frame == Some(0), size: self.boxes_size }
    }

    pub fn first_frame(&self) -> usize {
        self.units().first_frame()
    }

    pub fn every(&self) -> usize {
        self.every.map_or(1, NonZeroUsize::get)
    }

    pub fn sampling(&self) -> Sampling {
        Sampling::new(self.every())
    }

    /// Drops the rows that are under `--min-score` or `--min-height`.
    pub(super) fn filter(&self, rows: &mut Vec<Row>) -> Result<()> {
        if let Some(least) = self.min_score {
            if let Some(Row { line, .. }) = rows.iter().find(|row| row.place.score.is_none()) {
                bail!("line {line} has no score, which --min-score needs");
            }
            rows.retain(|row| row.place.score >= Some(least));
        }
        if let Some(least) = self.min_height {
            ensure!(
                self.boxes_size.is_none_or(|[_, height]| least <= height.into()),
                "--min-height is in the file's own units, and {least} is more than the height of --boxes-size"
            );
            // A height that is not a number stays, to be reported.
            rows.retain(|row| row.place.area[3] >= least || row.place.area[3].is_nan());
        }
        Ok(())
    }
}
