//! Times and durations as users write and read them.

use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};
use jiff::tz::TimeZone;
use jiff::{Span, SpanRelativeTo, Timestamp, civil};

/// ffmpeg's own guess for a stream that states none.
const USUAL_FRAME_RATE: f64 = 25.0;

/// With no offset, it is in this machine's time zone.
pub fn parse_time(text: &str) -> Result<SystemTime> {
    let local = || text.parse::<civil::DateTime>().and_then(|time| TimeZone::system().to_timestamp(time));
    let time = text.parse::<Timestamp>().or_else(|_| local()).ok().and_then(|time| time.try_into().ok());
    time.context("expected a time such as 2026-03-01T09:00:00Z, or 2026-03-01T09:00 in local time")
}

/// A number alone is seconds.
pub fn parse_duration(text: &str) -> Result<Duration> {
    let with_units = || text.parse::<Span>().and_then(|span| span.to_duration(SpanRelativeTo::days_are_24_hours()));
    let seconds = text.parse().ok().or_else(|| Some(with_units().ok()?.as_secs_f64()));
    let duration = seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    duration.filter(|duration| !duration.is_zero()).context("expected a length of time, such as 5s, 10m, 12h or 30d")
}

/// In UTC, to the millisecond.
pub fn format_time(time: SystemTime) -> String {
    Timestamp::try_from(time).map_or("an impossible time".into(), |time| format!("{time:.3}"))
}

/// In this machine's time zone, to the second.
pub fn readable_time(time: SystemTime) -> String {
    let local = Timestamp::try_from(time).map(|time| time.to_zoned_datetime(TimeZone::system()));
    local.map_or(format_time(time), |time| time.strftime("%Y-%m-%d %H:%M:%S %Z").to_string())
}

/// The flags that give frames their times.
#[derive(Clone, Copy, clap::Args)]
pub struct Timing {
    /// When the first frame was taken, such as 2026-03-01T09:00:00Z; with no offset it is local time
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    pub start: Option<SystemTime>,
    /// Frames a second [default: the video's, or 25]
    #[arg(long, value_name = "RATE", value_parser = frame_rate)]
    pub fps: Option<f64>,
}

fn frame_rate(text: &str) -> Result<f64> {
    let rate = text.parse()?;
    ensure!((1e-5..=1e5).contains(&rate), "expected a number of frames a second");
    Ok(rate)
}

impl Timing {
    /// The time of the frame that comes `frames` after the one at `start`. `stated_rate` is the video's own.
    pub fn time_of(&self, start: SystemTime, frames: usize, stated_rate: Option<f64>) -> Result<SystemTime> {
        let seconds = frames as f64 / self.fps.or(stated_rate).unwrap_or(USUAL_FRAME_RATE);
        let time = Duration::try_from_secs_f64(seconds).ok().and_then(|since| start.checked_add(since));
        time.with_context(|| format!("{frames} frames take too long to have a time"))
    }
}
