//! A video's frames, in order, from the `ffmpeg` program.

use std::ffi::OsString;
use std::fs::File;
use std::io::{BufRead, BufReader, ErrorKind, Read, Seek};
use std::path::Path;
use std::process::{Child, ChildStdout, Command, Stdio};

use anyhow::{Context, Result, anyhow, bail};
use image::RgbImage;

use crate::decode::check_size;

pub struct Video {
    ffmpeg: Child,
    pictures: BufReader<ChildStdout>,
    /// A file, because a pipe that nobody reads would stall a video with many faults.
    messages: File,
    frames_read: usize,
}

impl Video {
    /// Fails unless there is a first frame. Frames after `last_frame` are not decoded.
    pub fn open(path: &Path, last_frame: usize) -> Result<Self> {
        path.metadata()?;
        // Before 5.1, as on JetPack 6, ffmpeg knows the option only by its older name.
        Self::start(path, last_frame, "-fps_mode").or_else(|cause| match cause.to_string().contains("'fps_mode'") {
            true => Self::start(path, last_frame, "-vsync"),
            false => Err(cause),
        })
    }

    fn start(path: &Path, last_frame: usize, timing_option: &str) -> Result<Self> {
        // Without the prefix, a name with a colon would be taken for a protocol.
        let input = OsString::from_iter(["file:".as_ref(), path.as_os_str()]);
        let messages = tempfile::tempfile()?;
        let mut command = Command::new("ffmpeg");
        // Timestamps are replaced and then ignored, so that no frame is dropped or repeated.
        command.args(["-nostdin", "-loglevel", "error", "-protocol_whitelist", "file", "-r", "25", "-i"]).arg(input);
        command.args([
            "-map",
            "0:V:0",
            timing_option,
            "passthrough",
            "-frames:v",
            &last_frame.min(i32::MAX as usize).to_string(),
        ]);
        command.args(["-f", "image2pipe", "-c:v", "ppm", "-pix_fmt", "rgb24", "pipe:1"]);
        let started = command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(messages.try_clone()?).spawn();
        let mut ffmpeg = started.map_err(|cause| match cause.kind() {
            ErrorKind::NotFound => anyhow!(
                "reading video needs the ffmpeg program, which is not on the PATH; install it, or give a folder"
            ),
            _ => anyhow!("cannot run ffmpeg: {cause}"),
        })?;
        let pictures = BufReader::new(ffmpeg.stdout.take().context("ffmpeg has no output")?);
        let mut video = Self { ffmpeg, pictures, messages, frames_read: 0 };
        if video.pictures.fill_buf()?.is_empty() {
            bail!("it is not a video that ffmpeg reads: {}", video.finish().unwrap_or("it has no frames".into()));
        }
        Ok(video)
    }

    /// Frames count from 1, and are asked for in rising order.
    pub fn frame(&mut self, number: usize) -> Result<RgbImage> {
        loop {
            if self.pictures.fill_buf()?.is_empty() {
                bail!("there is no frame {number}: the video ends at frame {}", self.frames_read);
            }
            self.frames_read += 1;
            let picture = self.next_picture()?;
            if self.frames_read >= number {
                return Ok(picture);
            }
        }
    }

    /// A PPM is three lines (`P6`, the size and `255`), and then the pixels.
    fn next_picture(&mut self) -> Result<RgbImage> {
        let header: Vec<_> = self.pictures.by_ref().lines().take(3).collect::<Result<_, _>>()?;
        let (width, height) =
            header.get(1).and_then(|size| size.split_once(' ')).context("ffmpeg stopped in a frame")?;
        let (width, height) = (width.parse()?, height.parse()?);
        check_size(width as usize, height as usize).inspect_err(|_| drop(self.ffmpeg.kill()))?;
        let mut picture = RgbImage::new(width, height);
        self.pictures.read_exact(&mut picture).context("ffmpeg stopped in a frame")?;
        Ok(picture)
    }

    /// Ends ffmpeg, and returns the first fault that it reported.
    pub fn finish(&mut self) -> Option<String> {
        let _ = self.ffmpeg.kill().and_then(|()| self.ffmpeg.wait());
        self.messages.rewind().ok()?;
        let line = BufReader::new(&self.messages).split(b'\n').next()?.ok()?;
        Some(String::from_utf8_lossy(&line).trim().into())
    }
}

impl Drop for Video {
    fn drop(&mut self) {
        self.finish();
    }
}
