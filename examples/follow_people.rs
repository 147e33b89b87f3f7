//! Follows people through a video, and gives someone who comes back their earlier id:
//! `follow_people VIDEO BOXES [MODEL] > tracks.txt`. It needs the `ffmpeg` program, 5.1 or later.
//!
//! `BOXES` is a plain MOTChallenge file. Its ids are not used to track, only to score the result. Tracks go to stdout
//! in the same format, and each return goes to stderr with its similarity.

use std::collections::{BTreeMap, HashMap};
use std::io::{BufRead, BufReader, Read, Write};
use std::process::{Command, Stdio};

use reid_engine::{
    BoundingBox, Colour, ColourMatrix, ColourRange, Engine, EngineOptions, Frame, Gallery, Image, Layout, Model,
    similarity,
};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// A track ends when it has had no box for this many frames.
const PATIENCE: usize = 5;
/// A new track is named after this many frames, when the whole person has come into view.
const SETTLING_FRAMES: usize = 20;
/// It suits the starter model. `reid-engine eval` finds one for another model and other cameras.
const SAME_PERSON: f32 = 0.5;

struct Detection {
    label: i64,
    area: BoundingBox,
}

struct Track {
    person: Option<usize>,
    last_frame: usize,
    /// Its last two boxes.
    areas: [BoundingBox; 2],
    /// The sum of its embeddings.
    appearance: Vec<f32>,
    /// Its frames and boxes, until it has a person to write them under.
    unwritten: Vec<(usize, Detection)>,
}

impl Track {
    /// Where it will be next, if it keeps its pace.
    fn expected(&self) -> BoundingBox {
        let ([old, new], next) = (self.areas, |old: f32, new: f32| 2.0 * new - old);
        let (left, right) = (next(old.left, new.left), next(old.right, new.right));
        BoundingBox::from_corners(left, next(old.top, new.top), right, next(old.bottom, new.bottom))
    }
}

struct Tracker {
    tracks: Vec<Track>,
    /// How the people who have left looked, under their ids.
    absent: Gallery,
    people: usize,
    /// For each id in the input, how many of its boxes each person was given.
    given: HashMap<i64, HashMap<usize, usize>>,
}

fn overlap(a: BoundingBox, b: BoundingBox) -> f32 {
    let size = |area: BoundingBox| (area.right - area.left) * (area.bottom - area.top);
    let width = a.right.min(b.right) - a.left.max(b.left);
    let shared = width.max(0.0) * (a.bottom.min(b.bottom) - a.top.max(b.top)).max(0.0);
    shared / (size(a) + size(b) - shared)
}

fn unit(sum: &[f32]) -> Vec<f32> {
    let length = similarity(sum, sum).sqrt();
    sum.iter().map(|value| value / length).collect()
}

impl Tracker {
    /// Gives each box to the track that it overlaps and resembles most, best pairs first, or starts a track with it.
    fn follow(&mut self, frame: usize, seen: Vec<(Detection, &[f32])>) {
        let mut pairs = Vec::new();
        for (index, track) in self.tracks.iter().enumerate() {
            let appearance = unit(&track.appearance);
            for (which, (detection, embedding)) in seen.iter().enumerate() {
                let overlap = overlap(track.expected(), detection.area);
                pairs.extend(
                    (overlap > 0.2).then(|| (overlap + 0.5 * similarity(&appearance, embedding), index, which)),
                );
            }
        }
        pairs.sort_by(|a, b| b.0.total_cmp(&a.0));
        let mut owners = vec![None; seen.len()];
        for (_, index, which) in pairs {
            if owners[which].is_none() && !owners.contains(&Some(index)) {
                owners[which] = Some(index);
            }
        }
        for ((detection, embedding), owner) in seen.into_iter().zip(owners) {
            let index = owner.unwrap_or_else(|| {
                let appearance = vec![0.0; embedding.len()];
                self.tracks.push(Track {
                    person: None,
                    last_frame: frame,
                    areas: [detection.area; 2],
                    appearance,
                    unwritten: Vec::new(),
                });
                self.tracks.len() - 1
            });
            let track = &mut self.tracks[index];
            (track.last_frame, track.areas) = (frame, [track.areas[1], detection.area]);
            track.appearance.iter_mut().zip(embedding).for_each(|(sum, value)| *sum += value);
            track.unwritten.push((frame, detection));
        }
    }

    /// Names the tracks that have settled, writes what can be written, and moves those that have ended to the gallery.
    fn settle(&mut self, frame: usize) -> Result<()> {
        for mut track in std::mem::take(&mut self.tracks) {
            let has_ended = frame - track.last_frame > PATIENCE;
            if track.person.is_none() && (has_ended || track.unwritten.len() >= SETTLING_FRAMES) {
                track.person = Some(self.recognise(&track)?);
            }
            if let Some(person) = track.person {
                track.unwritten.drain(..).try_for_each(|(frame, detection)| self.write(frame, person, &detection))?;
                if has_ended {
                    self.absent.add(&person.to_string(), &unit(&track.appearance))?;
                    continue;
                }
            }
            self.tracks.push(track);
        }
        Ok(())
    }

    fn recognise(&mut self, track: &Track) -> Result<usize> {
        let (frame, best) = (track.unwritten[0].0, self.absent.search(&unit(&track.appearance), 1).pop());
        if let Some(found) = best.filter(|found| found.similarity >= SAME_PERSON) {
            let person: usize = found.source.parse()?;
            eprintln!("frame {frame}: person {person} is back, with a similarity of {:.3}", found.similarity);
            self.absent.remove(&person.to_string());
            return Ok(person);
        }
        self.people += 1;
        let nearest =
            best.map(|found| format!(" (the nearest is person {}, at {:.3})", found.source, found.similarity));
        eprintln!("frame {frame}: person {} is new{}", self.people, nearest.unwrap_or_default());
        Ok(self.people)
    }

    fn write(&mut self, frame: usize, person: usize, &Detection { label, area }: &Detection) -> std::io::Result<()> {
        *self.given.entry(label).or_default().entry(person).or_default() += 1;
        let (left, top, width, height) =
            (area.left + 1.0, area.top + 1.0, area.right - area.left, area.bottom - area.top);
        writeln!(std::io::stdout(), "{frame},{person},{left:.2},{top:.2},{width:.2},{height:.2},1,-1,-1,-1")
    }

    fn report(&self) {
        eprintln!("{} people", self.people);
        let labelled: Vec<_> = self.given.iter().filter(|&(&label, _)| label >= 0).map(|(_, given)| given).collect();
        let boxes: usize = labelled.iter().flat_map(|given| given.values()).sum();
        let kept: usize = labelled.iter().filter_map(|given| given.values().max()).sum();
        if boxes > 0 {
            eprintln!(
                "{kept} of {boxes} boxes have the main id of their labelled track, of which there are {}",
                labelled.len()
            );
        }
    }
}

fn read_boxes(path: &str) -> Result<BTreeMap<usize, Vec<Detection>>> {
    let mut frames = BTreeMap::<_, Vec<_>>::new();
    for line in std::fs::read_to_string(path)?.lines().filter(|line| !line.trim().is_empty()) {
        let values = line.split(',').map(|cell| cell.trim().parse()).collect::<std::result::Result<Vec<f32>, _>>()?;
        let [frame, id, left, top, width, height, ..] = values[..] else {
            return Err(format!("{line:?} is short").into());
        };
        let area = BoundingBox::from_size(left - 1.0, top - 1.0, width, height);
        frames.entry(frame as usize).or_default().push(Detection { label: id as i64, area });
    }
    Ok(frames)
}

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let (video, boxes, model) = match arguments.as_slice() {
        [video, boxes] => (video, boxes, Model::starter()?),
        [video, boxes, model] => (video, boxes, Model::load(model)?),
        _ => return Err("usage: follow_people VIDEO BOXES [MODEL]".into()),
    };
    let mut detections = read_boxes(boxes).map_err(|cause| format!("{boxes}: {cause}"))?;
    let mut engine = Engine::new(&model, &EngineOptions::default())?;
    let mut tracker = Tracker { tracks: Vec::new(), absent: Gallery::new(&model), people: 0, given: HashMap::new() };

    // YUV4MPEG is a line that gives the size, and then a line and three planes for each frame.
    let layout = Layout::I420(Colour { matrix: ColourMatrix::Bt601, range: ColourRange::Limited });
    let mut command = Command::new("ffmpeg");
    command.args(["-nostdin", "-loglevel", "error", "-r", "25", "-i", &format!("file:{video}"), "-pix_fmt", "yuv420p"]);
    command.args([
        "-vf",
        "scale=out_color_matrix=bt601:out_range=limited",
        "-fps_mode",
        "passthrough",
        "-f",
        "yuv4mpegpipe",
        "pipe:1",
    ]);
    let mut ffmpeg = command.stdout(Stdio::piped()).spawn().map_err(|cause| format!("cannot run ffmpeg: {cause}"))?;
    let mut stream = BufReader::new(ffmpeg.stdout.take().ok_or("ffmpeg has no output")?);
    let header = stream.by_ref().lines().next().ok_or(format!("{video}: ffmpeg cannot read it"))??;
    let side =
        |key| header.split(' ').find_map(|field| field.strip_prefix(key)?.parse().ok()).ok_or("the video has no size");
    let (width, height) = (side('W')?, side('H')?);
    let mut pixels = vec![0; layout.plane_sizes(width, height).map(|(row, rows)| row * rows).sum()];

    let mut frame = 0;
    while stream.skip_until(b'\n')? > 0 {
        frame += 1;
        stream.read_exact(&mut pixels)?;
        let found = detections.remove(&frame).unwrap_or_default();
        let (image, areas): (_, Vec<_>) = (
            Image::contiguous(&pixels, width, height, layout)?,
            found.iter().map(|detection| detection.area).collect(),
        );
        let embeddings = engine.embed_frames(&[Frame::new(image, &areas)])?;
        let seen = found.into_iter().zip(embeddings.iter()).filter_map(|(detection, row)| Some((detection, row.ok()?)));
        tracker.follow(frame, seen.collect());
        tracker.settle(frame)?;
    }
    tracker.settle(usize::MAX)?;
    tracker.report();
    if ffmpeg.wait()?.success() { Ok(()) } else { Err(format!("{video}: ffmpeg failed").into()) }
}
