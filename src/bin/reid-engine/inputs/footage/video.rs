//! A video's frames, in order, from the `ffmpeg` program.

use std::ffi::OsString;
use std::io::{BufRead, BufReader, ErrorKind};
use std::path::Path;
use std::process::{Child, ChildStderr, ChildStdout, Command, Stdio};
use std::sync::mpsc::{Sender, channel};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use image::RgbImage;

use super::ffmpeg_log::{Findings, LOG_FILTER, LOG_OPTIONS, Log};
use crate::inputs::decode::check_size;
use crate::inputs::table::is_stdin;

/// ffmpeg draws files of these formats as a terminal would show them.
const TEXT_FORMATS: [&str; 5] = ["tty", "bin", "xbin", "adf", "idf"];
/// The format is in the log before the first frame is out, so only a log of an unknown form is waited for this long.
const LOG_PATIENCE: Duration = Duration::from_secs(5);
/// ffmpeg would otherwise study some seconds of a stream first, and give each of its threads a frame to hold.
const LIVE_INPUT_OPTIONS: [&str; 6] = ["-analyzeduration", "1", "-fpsprobesize", "0", "-thread_type", "slice"];
const LIVE_OUTPUT_OPTIONS: [&str; 4] = ["-threads", "1", "-flush_packets", "1"];

#[derive(Clone, Copy)]
pub enum Extent {
    /// No later frame is decoded.
    Through(usize),
    Live,
}

pub struct Video {
    ffmpeg: Child,
    /// The pipe, or why nothing more comes from it.
    pictures: Result<BufReader<ChildStdout>, End>,
    /// A thread, because a log that nobody reads would stall ffmpeg.
    log_reader: Option<JoinHandle<()>>,
    log: Arc<Mutex<Log>>,
    next_frame: usize,
    pub frame_rate: Option<f64>,
}

enum End {
    OfVideo,
    Fault(String),
}

impl Video {
    /// Fails unless there is a first frame.
    pub fn open(path: &Path, first_frame: usize, extent: Extent) -> Result<Self> {
        if !is_stdin(path) {
            path.metadata()?;
        }
        // Before 5.1, as on JetPack 6, ffmpeg knows the option only by its older name.
        let start = |timing_option| Self::start(path, first_frame, extent, timing_option);
        start("-fps_mode")
            .or_else(|cause| if cause.to_string().contains("'fps_mode'") { start("-vsync") } else { Err(cause) })
    }

    fn start(path: &Path, next_frame: usize, extent: Extent, timing_option: &str) -> Result<Self> {
        let last_frame = if let Extent::Through(last) = extent { Some(last) } else { None };
        let count = last_frame.map(|last| last.saturating_sub(next_frame).saturating_add(1));
        let mut ffmpeg = command(path, count, timing_option).spawn().map_err(|cause| match cause.kind() {
            ErrorKind::NotFound => anyhow!(
                "reading video needs the ffmpeg program, which is not on the PATH; install it, or give a folder"
            ),
            _ => anyhow!("cannot run ffmpeg: {cause}"),
        })?;
        let (pictures, messages) = ffmpeg.stdout.take().zip(ffmpeg.stderr.take()).context("ffmpeg has no output")?;
        let ((sender, probed), log) =
            (channel(), Arc::new(Mutex::new(Log::new(next_frame..=last_frame.unwrap_or(usize::MAX)))));
        let log_reader = Some(std::thread::spawn({
            let log = log.clone();
            move || read_log(messages, &log, sender)
        }));
        let mut pictures = BufReader::new(pictures);
        let is_empty = pictures.fill_buf().map(<[u8]>::is_empty);
        let mut video = Self { ffmpeg, pictures: Ok(pictures), log_reader, log, next_frame, frame_rate: None };
        if is_empty? {
            let status = video.ffmpeg.wait()?;
            ensure!(status.code().is_some(), "ffmpeg stopped before the first frame ({status})");
            let cause = video.finish().first_error.unwrap_or("it has no frames".into());
            bail!("it is not a video that ffmpeg reads: {cause}");
        }
        let _ = probed.recv_timeout(LOG_PATIENCE);
        let is_text = lock(&video.log).format.as_deref().is_some_and(|format| TEXT_FORMATS.contains(&format));
        let frame_rate = lock(&video.log).frame_rate;
        video.frame_rate = frame_rate;
        ensure!(!is_text, "it is text, not a video; the box file goes after --boxes");
        Ok(video)
    }

    /// Frames are asked for in rising order.
    pub fn frame(&mut self, number: usize) -> Result<RgbImage> {
        loop {
            let outcome = match &mut self.pictures {
                Ok(pictures) => next_picture(pictures),
                Err(End::OfVideo) => {
                    bail!("there is no frame {number}: the video ends at frame {}", self.next_frame.saturating_sub(1))
                }
                Err(End::Fault(fault)) => bail!("{fault}"),
            };
            match outcome {
                Ok(Some(picture)) => {
                    self.next_frame += 1;
                    if self.next_frame > number {
                        return Ok(picture);
                    }
                }
                Ok(None) => self.pictures = Err(self.why_it_ended()),
                Err(cause) => self.pictures = Err(End::Fault(cause.to_string())),
            }
        }
    }

    /// The pipe closes alike at the video's end and when ffmpeg is killed or gives up.
    fn why_it_ended(&mut self) -> End {
        match self.ffmpeg.wait() {
            Ok(status) if status.success() => End::OfVideo,
            Ok(status) => End::Fault(format!("ffmpeg stopped at frame {} ({status})", self.next_frame)),
            Err(cause) => End::Fault(format!("cannot wait for ffmpeg: {cause}")),
        }
    }

    pub fn findings(&self) -> Findings {
        lock(&self.log).findings.clone()
    }

    /// Ends ffmpeg, and returns what it reported.
    pub fn finish(&mut self) -> Findings {
        // Closing the pipe also ends an ffmpeg that a wrapper script started.
        self.pictures = Err(End::OfVideo);
        let _ = self.ffmpeg.kill().and_then(|()| self.ffmpeg.wait());
        let _ = self.log_reader.take().map(JoinHandle::join);
        self.findings()
    }
}

impl Drop for Video {
    fn drop(&mut self) {
        self.finish();
    }
}

/// With no count of frames, it is live.
fn command(path: &Path, frames: Option<usize>, timing_option: &str) -> Command {
    let mut command = Command::new("ffmpeg");
    command.args(LOG_OPTIONS).env("AV_LOG_FORCE_NOCOLOR", "1");
    // A file loses nothing by being studied, and some need it.
    if frames.is_none() && (is_stdin(path) || !path.is_file()) {
        command.args(LIVE_INPUT_OPTIONS);
    }
    // Without the prefix, a name with a colon would be taken for a protocol.
    let (protocol, name, stdin) = match is_stdin(path) {
        true => ("pipe", "0".as_ref(), Stdio::inherit()),
        false => ("file", path.as_os_str(), Stdio::null()),
    };
    // Timestamps are replaced and then ignored, so that no frame is dropped or repeated.
    command.args(["-nostdin", "-protocol_whitelist", protocol, "-r", "25", "-i"]);
    command.arg(OsString::from_iter([protocol.as_ref(), ":".as_ref(), name]));
    command.args(["-map", "0:V:0", timing_option, "passthrough", "-vf", LOG_FILTER]);
    match frames {
        Some(frames) => command.args(["-frames:v", &frames.min(i32::MAX as usize).to_string()]),
        None => end_with_this_thread(command.args(LIVE_OUTPUT_OPTIONS)),
    };
    command.args(["-f", "image2pipe", "-c:v", "ppm", "-pix_fmt", "rgb24", "pipe:1"]);
    command.stdin(stdin).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

/// An ffmpeg that waits on a silent pipe would never notice that we have gone, and would take the next run's frames.
fn end_with_this_thread(command: &mut Command) -> &mut Command {
    #[cfg(target_os = "linux")]
    // SAFETY: the closure makes one system call, which is safe between fork and exec and touches no memory.
    unsafe {
        std::os::unix::process::CommandExt::pre_exec(command, || {
            libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL);
            Ok(())
        })
    };
    command
}

fn lock(log: &Mutex<Log>) -> MutexGuard<'_, Log> {
    log.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Dropping `probed` tells that the log has what ffmpeg found by probing.
fn read_log(messages: ChildStderr, log: &Mutex<Log>, probed: Sender<()>) {
    let mut probed = Some(probed);
    for line in BufReader::new(messages).split(b'\n').map_while(Result::ok) {
        let mut log = lock(log);
        log.read(&String::from_utf8_lossy(&line));
        probed.take_if(|_| log.has_probed);
    }
}

/// A PPM is three lines (`P6`, the size and `255`), and then the pixels. There is none if the pipe closes first.
fn next_picture(pictures: &mut impl BufRead) -> Result<Option<RgbImage>> {
    let header: Vec<_> = pictures.lines().take(3).collect::<Result<_, _>>()?;
    let [_, size, _] = header.as_slice() else { return Ok(None) };
    let (width, height) = size.split_once(' ').context("ffmpeg did not write a picture")?;
    let (width, height) = (width.parse()?, height.parse()?);
    check_size(width as usize, height as usize)?;
    let mut picture = RgbImage::new(width, height);
    match pictures.read_exact(&mut picture) {
        Err(cause) if cause.kind() == ErrorKind::UnexpectedEof => Ok(None),
        read => Ok(read.map(|()| Some(picture))?),
    }
}
