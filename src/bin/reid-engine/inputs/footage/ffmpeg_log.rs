//! Sorts out what ffmpeg says about a video. Its levels alone will not do: it only warns of lost packets, and it calls
//! a webcam's odd metadata an error.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

/// These make ffmpeg write the lines that are read here. `showinfo` gives each frame's size before it is scaled.
pub const LOG_OPTIONS: [&str; 4] = ["-hide_banner", "-nostats", "-loglevel", "level+info"];
pub const LOG_FILTER: &str = "showinfo=checksum=0";

/// Damage that is reported below the level of an error.
const QUIET_DAMAGE: [&str; 3] = ["corrupt input packet", "corrupt decoded frame", " MV errors in "];
/// Errors about metadata and about the pipe's timestamps, which change no pixel.
const HARMLESS_ERRORS: [&str; 6] =
    ["unable to decode APP fields", "EXIF", "ICC ", "SEI ", "monotonically increasing dts", "Invalid pts"];

#[derive(Clone, Default)]
pub struct Findings {
    /// The first of any kind, which tells why ffmpeg could not start.
    pub first_error: Option<String>,
    pub damage: Option<String>,
    pub change_of_size: Option<String>,
}

pub struct Log {
    pub findings: Findings,
    /// The container's name, once ffmpeg has probed the file.
    pub format: Option<String>,
    /// What the first video stream states.
    pub frame_rate: Option<f64>,
    /// Whether ffmpeg has said all that it found by probing.
    pub has_probed: bool,
    /// The frames that are wanted and have not been decoded yet.
    frames: RangeInclusive<usize>,
    first_size: Option<String>,
    /// The first error of each part of ffmpeg during probing.
    probing_errors: BTreeMap<String, String>,
    /// The first line about lost packets for each stream.
    losses: BTreeMap<String, String>,
    video_stream: Option<String>,
}

impl Log {
    pub fn new(frames: RangeInclusive<usize>) -> Self {
        let (findings, probing_errors, losses) = Default::default();
        Self {
            findings,
            format: None,
            frame_rate: None,
            has_probed: false,
            frames,
            first_size: None,
            probing_errors,
            losses,
            video_stream: None,
        }
    }

    /// A line is like `[h264 @ 0x55a4d1c1bc40] [error] slice mismatch`.
    pub fn read(&mut self, line: &str) {
        // What comes after the last wanted frame has changed none of them.
        if self.frames.is_empty() {
            return;
        }
        if let Some(size) = between(line, " s:", " i:").filter(|_| line.contains("pts_time:")) {
            self.count_frame(size);
        } else if let Some(format) = between(line, "Input #0, ", ", from '").filter(|_| self.format.is_none()) {
            // Probing decodes the sound too, and the pictures that it decodes are decoded again.
            let of_container = self.probing_errors.iter().find(|(part, _)| part.ends_with(format));
            self.findings.damage = of_container.map(|(_, error)| error.clone());
            self.format = Some(format.into());
        } else if let Some(stream) = between(line, "Stream #0:", " -> #0:0") {
            (self.video_stream, self.has_probed) = (Some(stream.into()), true);
        } else if line.contains(": Video: ") && !line.contains("(attached pic)") && !self.has_probed {
            let stated = |unit| line.split(", ").find_map(|part| part.trim().strip_suffix(unit)?.parse().ok());
            self.frame_rate = self.frame_rate.or(stated(" fps").or(stated(" tbr")).filter(|&rate: &f64| rate > 0.0));
        } else if let Some(stream) = between(line, "Packet corrupt (stream = ", ",") {
            self.losses.entry(stream.into()).or_insert_with(|| message_of(line));
        } else if ["[error] ", "[fatal] ", "[panic] "].iter().any(|level| line.contains(level)) {
            self.take_error(line);
        } else if self.format.is_some() && QUIET_DAMAGE.iter().any(|sign| line.contains(sign)) {
            self.findings.damage.get_or_insert_with(|| message_of(line));
        }
        if self.findings.damage.is_none() {
            self.findings.damage = self.video_stream.as_ref().and_then(|stream| self.losses.get(stream)).cloned();
        }
    }

    fn count_frame(&mut self, size: &str) {
        let first = self.first_size.get_or_insert_with(|| size.into());
        if let Some(frame) = self.frames.next().filter(|_| first != size) {
            let change = || format!("its size changes from {first} to {size} at frame {frame}");
            self.findings.change_of_size.get_or_insert_with(change);
        }
    }

    fn take_error(&mut self, line: &str) {
        let part = between(line, "[", " @ ").unwrap_or_default();
        if part.contains("showinfo") || (!part.is_empty() && HARMLESS_ERRORS.iter().any(|sign| line.contains(sign))) {
            return;
        }
        self.findings.first_error.get_or_insert_with(|| message_of(line));
        match self.format {
            Some(_) => self.findings.damage.get_or_insert_with(|| message_of(line)),
            None => self.probing_errors.entry(part.into()).or_insert_with(|| message_of(line)),
        };
    }
}

fn between<'a>(line: &'a str, before: &str, after: &str) -> Option<&'a str> {
    Some(line.split_once(before)?.1.split_once(after)?.0)
}

/// Without the addresses and the level in front of it.
fn message_of(mut line: &str) -> String {
    while let Some((_, rest)) = line.split_once("] ").filter(|_| line.starts_with('[')) {
        line = rest;
    }
    line.trim().into()
}
