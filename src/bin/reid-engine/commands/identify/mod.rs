//! `reid-engine identify`

mod following;
mod page;
mod people_file;
mod recorded;
mod report;

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use clap::builder::{OsStringValueParser, TypedValueParser};
use reid_engine::{Engine, Identities, IdentityOptions, Model, Rejection, Sighting};

use self::page::Page;
use self::people_file::PeopleFile;
use self::report::Report;
use crate::commands::settings::{Forget, Settings, centred_for};
use crate::inputs::boxes::{BoxFlags, Camera};
use crate::outcome::{AfterWriting, Outcome};
use crate::outputs::html;
use crate::outputs::overwrite::Overwrite;
use crate::pipeline;
use crate::pipeline::live::LiveFlags;
use crate::record::Embedded;
use crate::terminal::note;
use crate::time::{Timing, parse_duration};
use reid_engine::source::Place;

/// How many frames a track is watched for before it is matched, and the fewest embeddings that `--every` makes of that.
const EVIDENCE_FRAMES: usize = 10;
const LEAST_EVIDENCE: usize = 3;

#[derive(clap::Args)]
pub struct Arguments {
    /// Each camera's name, its video or folder of frames, and its boxes. Either file may be a named pipe or -
    #[arg(id = "boxes", required = true, value_name = "NAME=VIDEO:BOXES")]
    #[arg(value_parser = OsStringValueParser::new().try_map(Camera::parse))]
    cameras: Vec<Camera>,
    /// Remember people in this .safetensors from one run to the next; it is made if it does not exist
    #[arg(long, value_name = "FILE")]
    people: Option<PathBuf>,
    /// Write .csv or .jsonl, in place of stdout
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Also write one self-contained page that shows each person with their visits
    #[arg(long, value_name = "FILE", conflicts_with = "live")]
    html: Option<PathBuf>,
    #[command(flatten)]
    overwrite: Overwrite,
    /// The similarity that one pair of strangers in a thousand reaches [default: the model's, or measured]
    #[arg(long, value_name = "T", allow_negative_numbers = true)]
    threshold: Option<f32>,
    /// Forget people who have not been seen for this long
    #[arg(long, value_name = "TIME", value_parser = parse_duration, default_value = "1d")]
    forget_after: Duration,
    /// Past this many people, forget those who were seen longest ago
    #[arg(long, value_name = "N", default_value = "10000")]
    max_people: usize,
    #[command(flatten)]
    timing: Timing,
    /// Print JSON Lines, in place of CSV
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    forget: Forget,
    #[command(flatten)]
    settings: Settings,
    #[command(flatten)]
    box_flags: BoxFlags,
    #[command(flatten)]
    live: LiveFlags,
}

impl Arguments {
    fn inputs(&self) -> Vec<&Path> {
        let files = self.cameras.iter().flat_map(|camera| [camera.video.as_path(), &camera.boxes]);
        files.chain([self.settings.source.path(), self.forget.path()].into_iter().flatten()).collect()
    }

    /// A camera is in the model's domain of the same name, if there is one.
    fn cameras_in(&self, model: &Model) -> Vec<Camera> {
        let domain = |camera: &Camera| Some(camera.name.clone()).filter(|name| model.check_domain(name).is_ok());
        self.cameras.iter().map(|camera| Camera { domain: domain(camera), ..camera.clone() }).collect()
    }

    fn options(&self) -> IdentityOptions {
        let options = IdentityOptions::default()
            .evidence(EVIDENCE_FRAMES.div_ceil(self.box_flags.every()).max(LEAST_EVIDENCE))
            .forget_after(self.forget_after)
            .max_people(self.max_people)
            .hindsight(!self.live.live);
        self.threshold.into_iter().fold(options, IdentityOptions::threshold)
    }
}

fn sighting<'a>(place: &Place, result: Option<&'a Embedded>) -> Sighting<'a> {
    let sighting = Sighting::of_track(place.id).at(place.unscaled_box());
    match result {
        Some(Embedded::Row { embedding, .. }) => sighting.embedded(Ok(embedding)),
        Some(Embedded::Suppressed) => sighting.embedded(Err(Rejection::Suppressed)),
        Some(Embedded::Failed(_)) | None => sighting,
    }
}

/// Applies the policy as its file is now.
fn obey(identities: &mut Identities, engine: &mut Engine) -> Result<()> {
    engine.refresh_policy()?;
    Ok(engine.policy().map_or(Ok(()), |policy| identities.hide(&policy))?)
}

pub fn run(arguments: &Arguments) -> Result<Outcome> {
    let Arguments { people, output, html, overwrite, settings, live, .. } = arguments;
    live.log.take_effect();
    Camera::check_together(&arguments.cameras)?;
    let model = settings.load_model()?;
    let cameras = arguments.cameras_in(&model);
    let model = centred_for(&model, cameras.iter().map(|camera| camera.domain.as_deref()))?;
    let policy = arguments.forget.load_for(&model, cameras.iter().map(|camera| camera.domain.as_deref()))?;

    let outputs: Vec<_> =
        [people, output, html].into_iter().flatten().map(std::path::absolute).collect::<Result<_, _>>()?;
    ensure!((1..outputs.len()).all(|at| !outputs[..at].contains(&outputs[at])), "two outputs have one name");
    let inputs = arguments.inputs();
    html.iter().try_for_each(|path| overwrite.check(path, &inputs, html::recognise).map(drop))?;
    let page = html.as_deref().map(Page::create).transpose()?;
    let mut report = Report::claim(output.as_deref(), arguments.json, live.live, overwrite, &inputs)?;
    let file = PeopleFile::claim(people.as_deref(), &model, &arguments.options())?;

    let mut engine = settings.start_following(&model, policy.as_ref(), &arguments.forget)?;
    let (mut identities, has_faults, found) = match live.live {
        true => following::run(arguments, &cameras, &mut engine, &file, &mut report)
            .map(|(ids, faults)| (ids, faults, None))?,
        false => recorded::run(arguments, &cameras, &mut engine, &file)
            .map(|(ids, faults, found)| (ids, faults, Some(found)))?,
    };
    pipeline::sum_up_failures();
    obey(&mut identities, &mut engine)?;
    // Ids that are printed but not remembered would be given to others next time.
    file.save(&identities, 0)?;
    let mut written = people.clone().or(output.clone().filter(|_| live.live));
    let after_writing = |written: &Option<PathBuf>, cause: anyhow::Error| match written {
        Some(path) if !crate::outcome::is_closed_pipe(&cause) => cause.context(AfterWriting(path.clone())),
        _ => cause,
    };
    if let Some((page, found)) = page.zip(found.as_ref()) {
        page.write(found).map_err(|cause| after_writing(&written, cause))?;
        written = written.or(html.clone());
    }
    let rows = found.iter().flatten().try_for_each(|camera| camera.write_to(&mut report));
    rows.and_then(|()| report.finish()).map_err(|cause| after_writing(&written, anyhow!(cause)))?;

    let counts = identities.statistics();
    let destination = output.as_ref().map(|path| format!("wrote {}: ", path.display())).unwrap_or_default();
    note(format!("{destination}{} new people, and {} later visits of known ones", counts.new_people, counts.returns));
    Ok(Outcome::with_failures(has_faults.into()))
}
