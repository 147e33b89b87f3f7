//! `--live`: embeds each frame as soon as its boxes are in, until the streams end, stall or are told to stop.

mod pairing;

use std::path::Path;
use std::sync::Arc;
use std::sync::mpsc::{RecvTimeoutError, sync_channel};
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result};
use reid_engine::{Counters, Engine, Policy};
use serde_json::json;

use self::pairing::{Event, Paired};
use crate::boxes::{BoxFlags, Camera, Row, Shot, embed_shots};
use crate::pipeline::{Embedded, report_failure};
use crate::terminal::{self, note};
use crate::time::{Timing, parse_duration};
use crate::votes::LiveVotes;
use crate::{interrupt, source_name};

/// How soon a signal or a due log line is noticed.
const POLL: Duration = Duration::from_millis(50);
const HEADING: &str = "Live";

#[derive(clap::Args)]
pub struct LiveFlags {
    /// Give each frame's rows as soon as its boxes are in. SIGTERM or Ctrl-C then finishes the output
    #[arg(long, help_heading = HEADING, requires = "boxes")]
    pub live: bool,
    /// End the run, with status 1, when a camera's frames or boxes stop for this long, such as 10s
    #[arg(long, help_heading = HEADING, value_name = "TIME", value_parser = parse_duration, requires = "live")]
    stall_timeout: Option<Duration>,
    /// The form of the messages on stderr
    #[arg(long, help_heading = HEADING, value_name = "FORM", default_value = "text")]
    pub log: terminal::LogForm,
    /// How often `--log json` gives the counts, the rate and the delay
    #[arg(long, help_heading = HEADING, value_name = "TIME", value_parser = parse_duration, default_value = "10s")]
    log_interval: Duration,
}

/// A frame that has been embedded. It may have no boxes.
pub struct LiveFrame<'a> {
    /// An index into the cameras.
    pub camera: usize,
    pub source: &'a str,
    pub time: SystemTime,
    /// The policy that it was embedded under.
    pub policy: Option<Arc<Policy>>,
    /// A box that `--every` passes over has no result.
    pub rows: &'a [(Row, Option<Embedded>)],
}

struct Progress {
    whole: Counters,
    recent: Counters,
    started: Instant,
    logged: Instant,
    /// For each camera.
    votes: Vec<LiveVotes>,
}

impl Progress {
    fn count(&mut self, rows: &[(Row, Option<Embedded>)], delay: Duration) {
        let results = || rows.iter().filter_map(|(_, result)| result.as_ref());
        let [embedded, suppressed] =
            [|result: &&Embedded| result.row().is_some(), |result: &&Embedded| result.is_suppressed()]
                .map(|test| results().filter(test).count());
        for counters in [&mut self.whole, &mut self.recent] {
            counters.count(1, [embedded, suppressed, results().count() - embedded - suppressed], delay);
        }
    }

    /// Counts are since the start. Rates and delays are since the last line, except in the final one.
    fn log(&mut self, event: &str, more: serde_json::Value) {
        (self.whole.elapsed, self.recent.elapsed) = (self.started.elapsed(), self.logged.elapsed());
        let (whole, recent) = (self.whole, std::mem::take(&mut self.recent));
        let paced = if event == "end" { whole } else { recent };
        let rounded = |value: f64| (value * 100.0).round() / 100.0;
        let milliseconds = |delay: Duration| rounded(delay.as_secs_f64() * 1e3);
        let mut fields = json!({
            "event": event, "frames": whole.frames, "boxes": whole.boxes(), "embedded": whole.embedded,
            "suppressed": whole.suppressed, "failed": whole.failed,
            "frames_per_second": rounded(paced.frames_per_second()), "boxes_per_second": rounded(paced.boxes_per_second()),
            "mean_delay_ms": milliseconds(paced.mean_delay()), "longest_delay_ms": milliseconds(paced.longest_delay),
        });
        more.as_object().into_iter().flatten().for_each(|(key, value)| fields[key] = value.clone());
        terminal::log_fields(fields);
        self.logged = Instant::now();
    }
}

/// What a command does with a live run's frames.
pub trait Consumer {
    fn take(&mut self, frame: LiveFrame) -> Result<()>;

    /// More fields for the log's lines.
    fn figures(&self) -> serde_json::Value {
        serde_json::Value::Null
    }
}

/// How a run ended.
pub struct Ending {
    pub counters: Counters,
    /// Whether a line, a box or a stream failed.
    pub has_faults: bool,
}

pub struct Run<'a> {
    pub cameras: &'a [Camera],
    pub flags: &'a LiveFlags,
    pub box_flags: &'a BoxFlags,
    pub timing: Timing,
}

impl Run<'_> {
    /// A fault before the first frame is an error. A later one ends the run with all that was done kept.
    pub fn go(&self, engine: &mut Engine, consumer: &mut impl Consumer) -> Result<Ending> {
        interrupt::finish_on_signal();
        let (sender, events) = sync_channel(0);
        for (index, camera) in self.cameras.iter().enumerate() {
            pairing::start(index, camera, self.box_flags, self.flags.stall_timeout, sender.clone())?;
        }
        drop(sender);
        let (start, started) = (SystemTime::now(), Instant::now());
        let mut progress = Progress {
            whole: Counters::default(),
            recent: Counters::default(),
            started,
            logged: started,
            votes: self.cameras.iter().map(|_| LiveVotes::default()).collect(),
        };
        let mut has_faults = false;
        loop {
            let first = match events.recv_timeout(POLL) {
                Err(RecvTimeoutError::Disconnected) => break,
                first => first.ok(),
            };
            // Frames that are ready together share a call, which is how a run that has fallen behind catches up.
            let (mut frames, mut fault) = (Vec::new(), None);
            for event in first.into_iter().chain(events.try_iter().take(self.cameras.len() * 4)) {
                match event {
                    Event::Frame(frame) => frames.push(frame),
                    Event::Doubt => has_faults = true,
                    Event::Fault(cause) => fault = fault.or(Some(cause)),
                }
            }
            let done = self.embed(engine, frames, (start, started), consumer, &mut progress);
            match done.err().or(fault) {
                Some(cause) if progress.whole.frames == 0 || terminal::is_closed_pipe(&cause) => return Err(cause),
                Some(cause) => {
                    note(format!("error: {cause:#}"));
                    has_faults = true;
                    break;
                }
                None if progress.logged.elapsed() >= self.flags.log_interval => {
                    progress.log("progress", consumer.figures())
                }
                None => {}
            }
        }
        progress.log("end", consumer.figures());
        Ok(Ending { counters: progress.whole, has_faults: has_faults || progress.whole.failed > 0 })
    }

    fn embed(
        &self,
        engine: &mut Engine,
        frames: Vec<Paired>,
        (start, started): (SystemTime, Instant),
        consumer: &mut impl Consumer,
        progress: &mut Progress,
    ) -> Result<()> {
        let shots = frames.iter().map(|frame| Shot {
            picture: &frame.picture,
            places: frame.rows.iter().filter(|(_, is_due)| *is_due).map(|(row, _)| row.place).collect(),
            domain: self.cameras[frame.camera].domain.as_deref(),
        });
        let mut results = embed_shots(engine, &shots.collect::<Vec<_>>())?.into_iter();
        for frame in frames {
            let (camera, source) = (&self.cameras[frame.camera], source_name::of(&frame.path));
            let mut rows: Vec<_> =
                frame.rows.iter().map(|&(row, is_due)| (row, is_due.then(|| results.next()).flatten())).collect();
            for (Row { line, .. }, cause) in
                rows.iter().filter_map(|(row, result)| Some((row, result.as_ref()?.error()?)))
            {
                report_failure(format_args!("{}: line {line}: {source}", camera.boxes.display()), cause);
            }
            let results = rows.iter_mut().filter_map(|(row, result)| Some((row.place, result.as_mut()?)));
            progress.votes[frame.camera].judge(engine.policy(), results);
            // A camera's stated rate is seldom its true one, so a pipe's frames are timed as they come.
            let time = match self.timing.start.is_some() || self.timing.fps.is_some() || is_recording(&camera.video) {
                true => self.timing.time_of(self.timing.start.unwrap_or(start), frame.index, frame.rate)?,
                false => start
                    .checked_add(frame.decoded.saturating_duration_since(started))
                    .context("the clock has run out")?,
            };
            consumer.take(LiveFrame {
                camera: frame.camera,
                source: &source,
                time,
                policy: engine.policy(),
                rows: &rows,
            })?;
            progress.count(&rows, frame.ready.elapsed());
        }
        Ok(())
    }
}

fn is_recording(video: &Path) -> bool {
    !crate::table::is_stdin(video) && (video.is_file() || video.is_dir())
}
