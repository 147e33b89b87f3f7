//! One camera's threads: one decodes frames, one reads boxes, and one puts the two together.
//!
//! A read from a pipe cannot be interrupted, so the threads are never joined. They end with their input or the process.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError, SyncSender, sync_channel};
use std::thread;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, anyhow};
use image::RgbImage;

use super::POLL;
use crate::inputs::boxes::{self, BoxFlags, Boxes, Camera, Item, MAX_BOXES_PER_FRAME, Row, Sampling};
use crate::inputs::footage::{Findings, Footage, report_doubts};
use crate::inputs::table::is_stdin;
use crate::interrupt;
use crate::pipeline::report_failure;

/// A detector is some frames behind the camera, and whatever feeds both must not be held up meanwhile.
const FRAMES_AHEAD: usize = 32;
const ITEMS_AHEAD: usize = 1024;

type Picture = Arc<Result<RgbImage>>;

pub enum Event {
    Frame(Paired),
    /// Something was wrong, and has been reported. The stream goes on.
    Doubt,
    /// The stream cannot go on.
    Fault(anyhow::Error),
}

pub struct Paired {
    pub camera: usize,
    /// How many frames came before it.
    pub index: usize,
    /// The video's frames a second.
    pub rate: Option<f64>,
    pub path: PathBuf,
    pub picture: Picture,
    /// Each box, and whether it is to be embedded.
    pub rows: Vec<(Row, bool)>,
    pub decoded: SystemTime,
    /// When both the picture and its last box were in.
    pub ready: Instant,
}

struct Decoded {
    number: usize,
    path: PathBuf,
    picture: Picture,
    rate: Option<f64>,
    findings: Findings,
    at: Instant,
    time: SystemTime,
}

/// Why a stream is left before its boxes end.
enum Halt {
    /// A signal came, or nobody listens any more.
    Stop,
    Fault(anyhow::Error),
}

struct Pairing {
    index: usize,
    camera: Camera,
    flags: BoxFlags,
    stall_timeout: Option<Duration>,
    items: Receiver<Result<(Item, Instant)>>,
    pictures: Receiver<Result<Decoded>>,
    events: SyncSender<Event>,
    sampling: Sampling,
    /// The boxes of the frame that has not ended yet.
    open: Vec<Row>,
    /// It stays, since more of its boxes may follow a blank line.
    latest: Option<Decoded>,
    has_doubted_video: bool,
}

pub fn start(
    index: usize,
    camera: &Camera,
    flags: &BoxFlags,
    stall_timeout: Option<Duration>,
    events: SyncSender<Event>,
) -> Result<()> {
    let ((item_sender, items), (picture_sender, pictures)) = (sync_channel(ITEMS_AHEAD), sync_channel(FRAMES_AHEAD));
    let (boxes, video, own_flags, first_frame) =
        (camera.boxes.clone(), camera.video.clone(), flags.clone(), flags.first_frame());
    spawn(move || read_boxes(boxes, &own_flags, &item_sender))?;
    spawn(move || decode(video, first_frame, &picture_sender))?;
    let pairing = Pairing {
        index,
        camera: camera.clone(),
        flags: flags.clone(),
        stall_timeout,
        items,
        pictures,
        events,
        sampling: flags.sampling(),
        open: Vec::new(),
        latest: None,
        has_doubted_video: false,
    };
    spawn(move || pairing.run())
}

fn spawn(work: impl FnOnce() + Send + 'static) -> Result<()> {
    thread::Builder::new().spawn(work).map(drop).context("cannot start a thread")
}

fn read_boxes(path: PathBuf, flags: &BoxFlags, items: &SyncSender<Result<(Item, Instant)>>) {
    let send = |item| items.send(Ok((item, Instant::now()))).is_ok();
    // A file that is whole may be in any order, and is checked before any of it is used.
    let read = match path.is_file() && !is_stdin(&path) {
        true => Boxes::read(&path, flags).map(|all| {
            all.by_frame().rows().iter().copied().map(Item::Box).all(send);
        }),
        false => boxes::read_stream(&path, flags, send).with_context(|| path.display().to_string()),
    };
    let _ = read.map_err(|cause| items.send(Err(cause)));
}

fn decode(path: PathBuf, first_frame: usize, pictures: &SyncSender<Result<Decoded>>) {
    let mut footage = match Footage::live(first_frame, &path) {
        Ok(footage) => footage,
        Err(cause) => return drop(pictures.send(Err(cause))),
    };
    for number in first_frame.. {
        let Some((path, picture)) = footage.read(&[number]).pop() else { return };
        let decoded = match picture {
            Err(cause) if footage.ends_before(number) => Err(anyhow!("{}: {cause}", path.display())),
            picture => {
                let (picture, rate, findings) = (Arc::new(picture), footage.frame_rate(), footage.findings());
                Ok(Decoded { number, path, picture, rate, findings, at: Instant::now(), time: SystemTime::now() })
            }
        };
        let is_last = decoded.is_err();
        if pictures.send(decoded).is_err() || is_last {
            return;
        }
    }
}

impl Pairing {
    fn run(mut self) {
        let halt = self.pair_all().err();
        // Boxes that are in are not lost for want of a mark after them.
        self.stall_timeout = self.stall_timeout.map(|timeout| if halt.is_some() { POLL } else { timeout });
        let last = self.end_frame(None, Instant::now()).err();
        if let Some(Halt::Fault(cause)) = halt.or(last).filter(|_| !interrupt::has_arrived()) {
            let _ = self.events.send(Event::Fault(cause));
        }
    }

    fn pair_all(&mut self) -> Result<(), Halt> {
        while let Some((item, at)) = self.wait(&self.items, &self.camera.boxes, "box or end of a frame")? {
            match item {
                Item::EndOfFrame(number) => self.end_frame(number, at)?,
                Item::BadLine(cause) => self.doubt(&format!("{cause:#}"))?,
                Item::Box(row) => self.add(row, at)?,
            }
            if interrupt::has_arrived() && self.open.is_empty() {
                return Err(Halt::Stop);
            }
        }
        Ok(())
    }

    fn add(&mut self, row: Row, at: Instant) -> Result<(), Halt> {
        let (Row { line, place }, open) = (row, self.open.first().map(|row| row.place.frame));
        if let Some(present) =
            open.or(self.latest.as_ref().map(|latest| latest.number)).filter(|&frame| frame > place.frame)
        {
            return self.doubt(&format!("line {line}: its frame is {}, and the stream is at {present}", place.frame));
        }
        if open.is_some_and(|frame| frame < place.frame) {
            self.end_frame(None, at)?;
            if interrupt::has_arrived() {
                return Err(Halt::Stop);
            }
        }
        if self.open.len() == MAX_BOXES_PER_FRAME {
            return self.doubt(&format!("line {line}: its frame is past the limit of {MAX_BOXES_PER_FRAME} boxes"));
        }
        self.open.push(row);
        Ok(())
    }

    /// Sends every frame up to `number`, or up to the open one.
    fn end_frame(&mut self, number: Option<usize>, at: Instant) -> Result<(), Halt> {
        if let Some(open) =
            self.open.first().map(|row| row.place.frame).filter(|&open| number.is_none_or(|n| n >= open))
        {
            let rows = std::mem::take(&mut self.open);
            self.send_through(open, rows, at)?;
        }
        number.map_or(Ok(()), |number| self.send_through(number, Vec::new(), at))
    }

    /// The frames before `number` are empty.
    fn send_through(&mut self, number: usize, mut rows: Vec<Row>, at: Instant) -> Result<(), Halt> {
        let mut is_fresh = false;
        loop {
            if let Some(latest) = self.latest.as_ref().filter(|latest| is_fresh || latest.number >= number) {
                let is_last = latest.number >= number;
                let own = if is_last { std::mem::take(&mut rows) } else { Vec::new() };
                if is_fresh || !own.is_empty() {
                    let frame = Paired {
                        camera: self.index,
                        index: latest.number - self.flags.first_frame(),
                        rate: latest.rate,
                        path: latest.path.clone(),
                        picture: latest.picture.clone(),
                        rows: own.into_iter().map(|row| (row, self.sampling.is_due(&row.place))).collect(),
                        decoded: latest.time,
                        ready: latest.at.max(at),
                    };
                    self.send(Event::Frame(frame))?;
                }
                if is_last {
                    return Ok(());
                }
                if interrupt::has_arrived() && number - latest.number > FRAMES_AHEAD {
                    return Err(Halt::Stop);
                }
            }
            let decoded = self.wait(&self.pictures, &self.camera.video, "frame")?.ok_or(Halt::Stop)?;
            if !self.has_doubted_video && report_doubts(&self.camera.video, &decoded.findings, self.flags.units()) {
                self.has_doubted_video = true;
                self.send(Event::Doubt)?;
            }
            (self.latest, is_fresh) = (Some(decoded), true);
        }
    }

    /// There is none once the other thread has ended.
    fn wait<T>(&self, channel: &Receiver<Result<T>>, input: &std::path::Path, what: &str) -> Result<Option<T>, Halt> {
        let since = Instant::now();
        loop {
            match channel.recv_timeout(POLL) {
                Ok(received) => return received.map(Some).map_err(Halt::Fault),
                Err(RecvTimeoutError::Disconnected) => return Ok(None),
                Err(RecvTimeoutError::Timeout) if interrupt::has_arrived() => return Err(Halt::Stop),
                Err(RecvTimeoutError::Timeout) => {}
            }
            if let Some(timeout) = self.stall_timeout.filter(|&timeout| since.elapsed() >= timeout) {
                return Err(Halt::Fault(anyhow!(
                    "{}: it has stalled, with no {what} for {timeout:?}",
                    input.display()
                )));
            }
        }
    }

    fn doubt(&self, cause: &str) -> Result<(), Halt> {
        report_failure(self.camera.boxes.display(), cause);
        self.send(Event::Doubt)
    }

    fn send(&self, event: Event) -> Result<(), Halt> {
        self.events.send(event).map_err(|_| Halt::Stop)
    }
}
