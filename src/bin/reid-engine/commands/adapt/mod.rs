//! `reid-engine adapt`

mod centring;

use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, ensure};
use os_display::Quotable;
use reid_engine::internal::AtomicFile;
use reid_engine::{Adaptation, Model};

use crate::commands::model_source::older_copy;
use crate::commands::settings::Settings;
use crate::inputs::boxes::{BoxFlags, check_stdin};
use crate::inputs::decode::as_crop;
use crate::outcome::Outcome;
use crate::outputs::overwrite::Overwrite;
use crate::pipeline::decode_sample;
use crate::terminal::note;

/// A suggested command does not repeat every file that a `*` stood for.
const MOST_INPUTS_REPEATED: usize = 20;

#[derive(clap::Args)]
pub struct Arguments {
    /// Crops of people from one camera: files, and folders of them. Of more than 2,000, an even sample is used. With --boxes, one video
    #[arg(required = true, value_name = "INPUT")]
    inputs: Vec<PathBuf>,
    /// What `--domain` will call the camera
    #[arg(long, value_name = "CAMERA")]
    name: String,
    /// Store the camera's mean embedding, to be subtracted from its embeddings. This works for any model
    #[arg(long, alias = "center")]
    centre: bool,
    /// With --centre, take the crops from a video with these boxes, which also gives a match threshold
    #[arg(long, value_name = "FILE", requires = "centre")]
    boxes: Option<PathBuf>,
    /// With --centre, run the camera with this domain's statistics
    #[arg(long, value_name = "NAME", requires = "centre")]
    domain: Option<String>,
    /// With --centre, go on even if the crops seem to show too few different people
    #[arg(long, requires = "centre")]
    few_people: bool,
    /// The model to write; to add a camera to an adapted model, name that model both here and with -m
    #[arg(short, long, value_name = "MODEL")]
    output: PathBuf,
    #[command(flatten)]
    overwrite: Overwrite,
    #[command(flatten)]
    settings: Settings,
    #[command(flatten)]
    box_flags: BoxFlags,
}

impl Arguments {
    /// The model that is read is not held to be an input, since adding to it is what the command is for.
    fn check_output(&self, model: &Model) -> Result<()> {
        let checked = self
            .overwrite
            .check(&self.output, self.inputs.iter().chain(&self.boxes), |path| self.recognise(path, model));
        let takes_the_camera =
            |old: Model| (self.centre || !old.domains().is_empty()) && old.check_domain(&self.name).is_err();
        checked.map(drop).map_err(|refusal| match Model::load(&self.output).is_ok_and(takes_the_camera) {
            true => anyhow!("{refusal}. To add the camera to it, run: {}", self.command_that_adds()),
            false => refusal,
        })
    }

    /// An older file is of our kind if the new one will have its weights and all its cameras.
    fn recognise(&self, path: &Path, model: &Model) -> Result<()> {
        let old = older_copy(path, model, Some(&self.name))?;
        ensure!(
            model.is_quantised() || !old.is_quantised(),
            "it has ranges for 8 bits, which the new model would lack"
        );
        Ok(())
    }

    fn command_that_adds(&self) -> String {
        let inputs = match self.inputs.len() <= MOST_INPUTS_REPEATED {
            true => self.inputs.iter().map(|input| input.maybe_quote().to_string()).collect::<Vec<_>>().join(" "),
            false => "INPUT...".into(),
        };
        let (name, output) = (self.name.maybe_quote(), self.output.maybe_quote());
        let boxes = self.boxes.iter().map(|path| format!(" --boxes={}", path.maybe_quote()));
        let domain = self.domain.iter().map(|name| format!(" --domain={}", name.maybe_quote()));
        let flags: String = self.centre.then(|| " --centre".into()).into_iter().chain(boxes).chain(domain).collect();
        format!("reid-engine adapt{flags} --name={name} --model={output} --output={output} -- {inputs}")
    }
}

/// The adapted model, how many crops were used, and how many failed.
fn measure_statistics(arguments: &Arguments, model: &Model) -> Result<(Model, usize, usize)> {
    let (images, failed) = decode_sample(model, &arguments.inputs);
    let crops = images.iter().map(as_crop).collect::<Result<Vec<_>, _>>()?;
    let adapted = Adaptation::measure(model, &arguments.settings.options(), &arguments.name, &crops)?;
    arguments.settings.hardware.announce(&adapted.device_description, adapted.fallback_reason.as_deref());
    super::settings::warn_of(adapted.step_down_reason.as_deref());
    Ok((adapted.model, crops.len(), failed))
}

pub fn run(arguments: &Arguments) -> Result<Outcome> {
    let Arguments { inputs, boxes, name, output, .. } = arguments;
    ensure!(boxes.is_none() || inputs.len() == 1, "--boxes goes with one video or one folder of frames");
    check_stdin(inputs.iter().chain(boxes).map(PathBuf::as_path))?;
    let model = arguments.settings.load_model()?;
    arguments.check_output(&model)?;
    // An output that cannot be written should fail before the work, not after.
    drop(AtomicFile::create(output)?);
    arguments.settings.hardware.start_decoders()?;

    let measure = if arguments.centre { centring::measure } else { measure_statistics };
    let (adapted, crops, failed) = measure(arguments, &model)?;
    // Another run may have added a camera in the meantime.
    arguments.check_output(&model)?;
    adapted.save(output)?;
    let kind = if arguments.centre { "centred camera" } else { "domain" };
    note(format!("wrote {} with the {kind} {name:?}, from {crops} crops", output.display()));
    Ok(Outcome::with_failures(failed))
}
