//! `reid-engine embed`

mod cataloguing;

use std::path::PathBuf;

use anyhow::{Result, anyhow, ensure};
use reid_engine::Engine;

use self::cataloguing::{Catalogue, CatalogueFlags};
use crate::commands::settings::{DomainChoice, Forget, Settings, centred_for};
use crate::inputs::boxes::{self, BoxFlags, Boxes, Camera, check_stdin};
use crate::inputs::files::check_present;
use crate::outcome::{AfterWriting, Outcome, promises_no_change};
use crate::outputs::crops::CropFolder;
use crate::outputs::overwrite::Overwrite;
use crate::outputs::rows::{self, Content, OutputFile};
use crate::pipeline::live::{Consumer, LiveFlags, LiveFrame, Run};
use crate::pipeline::votes::HeldRows;
use crate::pipeline::{self, Journal, embed_boxes};
use crate::record::{Embedded, Origin, Tally};
use crate::terminal::note;

#[derive(clap::Args)]
pub struct Arguments {
    /// JPEG, PNG, BMP or WebP files, and folders of them; with --boxes, one video (which may be a named pipe or -) or one folder of frames
    #[arg(required = true, value_name = "INPUT")]
    inputs: Vec<PathBuf>,
    /// Embed these boxes: a MOTChallenge file of frame, id, left, top, width and height, all counted from 1, a table with a header, or JSON Lines. It may be a named pipe or -
    #[arg(long, value_name = "FILE")]
    boxes: Option<PathBuf>,
    /// Write .jsonl, .npy (with a .csv that names its rows) or .safetensors (a gallery), in place of stdout
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Add the rows to the gallery, in place of replacing it. Several runs may do that at once
    #[arg(long, requires = "output", conflicts_with = "force")]
    append: bool,
    /// Keep finished rows in FILE.resume, so that the same command goes on where it was cut off
    #[arg(long, requires = "output", conflicts_with = "live")]
    resume: bool,
    #[command(flatten)]
    overwrite: Overwrite,
    #[command(flatten)]
    domain: DomainChoice,
    /// Print JSON Lines on a terminal too
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    forget: Forget,
    #[command(flatten)]
    settings: Settings,
    #[command(flatten)]
    box_flags: BoxFlags,
    /// Write each embedded crop as a PNG into this new or empty folder
    #[arg(long, help_heading = boxes::HEADING, value_name = "DIR", requires = "boxes", conflicts_with = "live")]
    save_crops: Option<PathBuf>,
    #[command(flatten)]
    live: LiveFlags,
    #[command(flatten)]
    catalogue: CatalogueFlags,
}

impl Arguments {
    fn claim_output(&self) -> Result<Option<OutputFile<'_>>> {
        if self.resume {
            check_present(&self.inputs).map_err(|cause| anyhow!("{cause:#}; --resume needs every input"))?;
        }
        let others = [self.boxes.as_deref(), self.settings.source.path(), self.forget.path()];
        let inputs: Vec<_> = self.inputs.iter().map(PathBuf::as_path).chain(others.into_iter().flatten()).collect();
        self.output.as_deref().map(|path| OutputFile::claim(path, &self.overwrite, &inputs)).transpose()
    }

    /// Says too whether anything but a box failed.
    fn embed_live(
        &self,
        boxes: PathBuf,
        engine: &mut Engine,
        domain: Option<&str>,
        catalogue: &mut Catalogue,
    ) -> Result<(Tally, bool)> {
        let cameras =
            &[Camera { name: String::new(), video: self.inputs[0].clone(), boxes, domain: domain.map(String::from) }];
        let run = Run { cameras, flags: &self.live, box_flags: &self.box_flags, timing: self.catalogue.timing };
        let ending = run.go(engine, catalogue)?;
        Ok((
            Tally { inputs: ending.counters.boxes() as usize, failed: ending.counters.failed as usize },
            ending.has_faults,
        ))
    }

    /// Says too whether boxes may have met the wrong pixels.
    fn embed_recording(
        &self,
        boxes: &Boxes,
        engine: &mut Engine,
        domain: Option<&str>,
        (journal, crops): (Option<&Journal>, Option<&CropFolder>),
        catalogue: &mut Catalogue,
    ) -> Result<(Tally, bool)> {
        let (footage, timing) = (boxes.footage(&self.inputs[0])?, self.catalogue.timing);
        let rate = footage.frame_rate();
        let mut write = |origin: Origin, result: &Embedded| {
            let frames = origin.place.filter(|_| result.error().is_none()).map(|place| place.frame_from_one() - 1);
            let time = timing.start.zip(frames).map(|(start, frames)| timing.time_of(start, frames, rate));
            catalogue.push(origin, time.transpose()?, result)
        };
        let Some(mut held) = HeldRows::for_policy_of(engine)? else {
            return embed_boxes(boxes, engine, footage, domain, journal, crops, &mut write);
        };
        let ending = embed_boxes(boxes, engine, footage, domain, journal, crops, &mut |origin, result| {
            held.hold(origin, result)
        })?;
        for row in held.release(engine, domain, &mut write)? {
            crops.map_or(Ok(()), |crops| crops.discard(&boxes.rows()[row]))?;
        }
        Ok(ending)
    }
}

impl Consumer for Catalogue<'_, '_> {
    fn take(&mut self, LiveFrame { source, time, rows, .. }: LiveFrame) -> Result<()> {
        let mut results = rows.iter().filter_map(|(row, result)| Some((row.place, result.as_ref()?)));
        results.try_for_each(|(place, result)| self.push(Origin::new(source, Some(place)), Some(time), result))
    }
}

pub fn run(arguments: &Arguments) -> Result<Outcome> {
    let Arguments { inputs, output, json, settings, .. } = arguments;
    arguments.live.log.take_effect();
    check_stdin(inputs.iter().chain(&arguments.boxes).map(PathBuf::as_path).filter(|_| arguments.boxes.is_some()))?;
    ensure!(arguments.boxes.is_none() || inputs.len() == 1, "--boxes goes with one video or one folder of frames");
    let file = arguments.claim_output()?;
    ensure!(
        !arguments.append || file.as_ref().is_some_and(OutputFile::is_gallery),
        "--append adds to a .safetensors gallery"
    );
    let (has_boxes, is_live, catalogue) = (arguments.boxes.is_some(), arguments.live.live, &arguments.catalogue);
    let in_order = |boxes: Boxes| if catalogue.per_track.is_some() { boxes.by_frame() } else { boxes };
    let read_boxes = |path| Boxes::read(path, &arguments.box_flags).map(Boxes::sampled).map(in_order);
    let boxes = arguments.boxes.as_deref().filter(|_| !is_live).map(read_boxes).transpose()?;
    let claim_crops = |path| CropFolder::claim(path, &inputs[0], arguments.resume);
    let crops = arguments.save_crops.as_deref().map(claim_crops).transpose()?;
    let model = settings.load_model()?;
    let domain = arguments.domain.or_camera(&model, catalogue.camera.as_deref());
    let model = centred_for(&model, [domain])?;
    let policy = arguments.forget.load_for(&model, [domain])?;
    let (mut tally, mut is_damaged, mut journal) = (Tally::default(), false, None);
    let (policy_file, appends, has_details) = (arguments.forget.path(), arguments.append, catalogue.asks_for_details());
    let content = Content {
        model: &model,
        domain,
        policy: policy.as_ref(),
        policy_file,
        has_boxes,
        has_details,
        appends,
        is_live,
    };
    let written = rows::write(file, *json, content, |sink| {
        let mut engine = settings.start_following(&model, policy.as_ref(), &arguments.forget)?;
        if let Some(path) = output.as_deref().filter(|_| arguments.resume) {
            journal = Some(Journal::open(path, &mut engine, domain, policy.as_ref())?);
        }
        let (mut rows, kept) = (Catalogue::new(catalogue, has_details, sink), (journal.as_ref(), crops.as_ref()));
        (tally, is_damaged) = match (&boxes, &arguments.boxes) {
            (Some(boxes), _) => arguments.embed_recording(boxes, &mut engine, domain, kept, &mut rows)?,
            (None, Some(stream)) => arguments.embed_live(stream.clone(), &mut engine, domain, &mut rows)?,
            (None, None) => {
                let receive = |source: &str, result| rows.push(Origin::whole(source), catalogue.timing.start, &result);
                (pipeline::resume_all(&mut engine, inputs, domain, journal.as_ref(), receive)?, false)
            }
        };
        rows.finish()
    });
    if let Some(crops) = crops.filter(|_| !written.as_ref().is_err_and(promises_no_change)) {
        crops.keep();
    }
    written?;
    pipeline::sum_up_failures();

    if let Some(path) = output {
        let failures = if tally.failed > 0 { format!(", of which {} failed", tally.failed) } else { String::new() };
        let kind = if has_boxes { "boxes" } else { "images" };
        note(format!("wrote {} from {} {kind}{failures}", path.display(), tally.inputs));
        let closed = journal.map_or(Ok(()), |journal| journal.close(tally.inputs, tally.failed > 0 || is_damaged));
        closed.map_err(|cause| cause.context(AfterWriting(path.clone())))?;
    }
    Ok(Outcome::with_failures(tally.failed + usize::from(is_damaged)))
}
