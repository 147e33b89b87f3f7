//! `--live`: embeds each frame as soon as its boxes are in, until the streams end, stall or are told to stop.

mod pairing;
mod progress;

use std::path::Path;
use std::sync::Arc;
use std::sync::mpsc::{RecvTimeoutError, sync_channel};
use std::time::{Duration, SystemTime};

use anyhow::Result;
use reid_engine::{Counters, Engine, Policy};

use self::pairing::{Event, Paired};
use self::progress::Progress;
use crate::inputs::boxes::{BoxFlags, Camera, Row};
use crate::interrupt;
use crate::outcome::Midway;
use crate::pipeline::frames::{Shot, embed_shots};
use crate::pipeline::report_failure;
use crate::pipeline::votes::LiveVotes;
use crate::record::Embedded;
use crate::terminal::{self, note};
use crate::time::{Timing, parse_duration};
use reid_engine::source;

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

/// A box and its result. One that `--every` passes over has none.
type Answer = (Row, Option<Embedded>);

/// A frame that has been embedded. It may have no boxes.
pub struct LiveFrame<'a> {
    /// An index into the cameras.
    pub camera: usize,
    pub source: &'a str,
    pub time: SystemTime,
    /// The policy that it was embedded under.
    pub policy: Option<Arc<Policy>>,
    pub rows: &'a [Answer],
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
        let (start, mut progress) = (self.timing.start.unwrap_or_else(SystemTime::now), Progress::start());
        let mut votes: Vec<_> = self.cameras.iter().map(|_| LiveVotes::default()).collect();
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
            match self.embed(engine, &frames, &mut votes) {
                Err(cause) => fault = Some(cause),
                Ok(results) => {
                    for (frame, rows) in frames.iter().zip(&results) {
                        let (source, time) = (&source::name_of(&frame.path), self.time_of(frame, start)?);
                        // An output that has failed cannot be finished.
                        let taken = consumer.take(LiveFrame {
                            camera: frame.camera,
                            source,
                            time,
                            policy: engine.policy(),
                            rows,
                        });
                        taken
                            .map_err(|cause| if progress.whole.frames == 0 { cause } else { cause.context(Midway) })?;
                        progress.count(rows, frame.ready.elapsed());
                    }
                }
            }
            match fault {
                Some(cause) if progress.whole.frames == 0 => return Err(cause),
                Some(cause) => {
                    note(format!("error: {cause:#}"));
                    has_faults = true;
                    break;
                }
                None if progress.since_last_line() >= self.flags.log_interval => {
                    progress.log("progress", consumer.figures())
                }
                None => {}
            }
        }
        progress.log("end", consumer.figures());
        Ok(Ending { counters: progress.whole, has_faults: has_faults || progress.whole.failed > 0 })
    }

    /// Each frame's boxes with their results. `votes` are each camera's.
    fn embed(&self, engine: &mut Engine, frames: &[Paired], votes: &mut [LiveVotes]) -> Result<Vec<Vec<Answer>>> {
        let shots = frames.iter().map(|frame| Shot {
            picture: &frame.picture,
            places: frame.rows.iter().filter(|(_, is_due)| *is_due).map(|(row, _)| row.place).collect(),
            domain: self.cameras[frame.camera].domain.as_deref(),
        });
        let mut results = embed_shots(engine, &shots.collect::<Vec<_>>())?.into_iter();
        let answer = |frame: &Paired| {
            let mut rows: Vec<_> =
                frame.rows.iter().map(|&(row, is_due)| (row, is_due.then(|| results.next()).flatten())).collect();
            let (boxes, source) = (self.cameras[frame.camera].boxes.display(), source::name_of(&frame.path));
            for (Row { line, .. }, result) in &rows {
                let cause = result.as_ref().and_then(Embedded::error);
                cause.inspect(|cause| report_failure(format_args!("{boxes}: line {line}: {source}"), cause));
            }
            let results = rows.iter_mut().filter_map(|(row, result)| Some((row.place, result.as_mut()?)));
            votes[frame.camera].judge(engine.policy(), results);
            rows
        };
        Ok(frames.iter().map(answer).collect())
    }

    /// A camera's stated rate is seldom its true one, so a pipe's frames are timed as they come.
    fn time_of(&self, frame: &Paired, start: SystemTime) -> Result<SystemTime> {
        match self.timing.start.is_some()
            || self.timing.fps.is_some()
            || is_recording(&self.cameras[frame.camera].video)
        {
            true => self.timing.time_of(start, frame.index, frame.rate),
            false => Ok(frame.decoded),
        }
    }
}

fn is_recording(video: &Path) -> bool {
    !crate::inputs::table::is_stdin(video) && (video.is_file() || video.is_dir())
}
