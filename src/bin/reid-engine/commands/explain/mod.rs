//! `reid-engine explain`

mod sheet;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use image::ImageFormat;
use reid_engine::explain::Explainer;
use reid_engine::internal::AtomicFile;
use serde_json::json;

use self::sheet::Strip;
use crate::commands::model_source::ModelSource;
use crate::commands::settings::DomainChoice;
use crate::inputs::files::{Input, walk_all};
use crate::outcome::Outcome;
use crate::outputs::overwrite::Overwrite;
use crate::pipeline::{decode_all, report_failure};
use crate::terminal::{Printout, note, print_json};
use reid_engine::source;

/// Past this, one picture is too tall to look at.
const MOST_IMAGES: usize = 120;

#[derive(clap::Args)]
pub struct Arguments {
    /// Crops of people: files, and folders of them
    #[arg(required = true, value_name = "IMAGE")]
    images: Vec<PathBuf>,
    /// The .png to write
    #[arg(short, long, value_name = "FILE", required_unless_present = "json")]
    output: Option<PathBuf>,
    #[command(flatten)]
    overwrite: Overwrite,
    /// Which of the model's CFD modules, counted from 1 [default: the last]
    #[arg(long, value_name = "N")]
    module: Option<usize>,
    /// Print each image's maps, unscaled, as a line of JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    domain: DomainChoice,
    #[command(flatten)]
    source: ModelSource,
}

pub fn run(arguments: &Arguments) -> Result<Outcome> {
    let model = arguments.source.load()?;
    arguments.domain.check(&model)?;
    let mut explainer = Explainer::new(&model, arguments.module)?;
    let inputs: Vec<_> = walk_all(&arguments.images).take(MOST_IMAGES + 1).collect();
    ensure!(!inputs.is_empty(), "no images in {:?}", arguments.images);
    ensure!(
        inputs.len() <= MOST_IMAGES,
        "there are more than {MOST_IMAGES} images, which is the most that it explains"
    );
    let output = arguments.output.as_deref().map(|path| create_picture(path, &inputs, arguments)).transpose()?;
    let mut printout = Printout::beside(arguments.output.as_deref());

    let mut strips = Vec::new();
    for (input, image) in inputs.iter().zip(decode_all(model.input(), &inputs)) {
        let explained = image.and_then(|image| {
            let maps = arguments.domain.crop(&image).and_then(|crop| explainer.maps(crop));
            Ok(Strip {
                name: source::name_of(&input.path).into(),
                maps: maps.map_err(|cause| cause.to_string())?,
                image,
            })
        });
        if arguments.json {
            printout.print(|| print_json(&record(&input.path, &explained)))?;
        }
        match explained {
            Ok(strip) => strips.push(strip),
            Err(cause) => report_failure(source::name_of(&input.path), &cause),
        }
    }
    ensure!(!strips.is_empty(), "no image could be explained");

    if let Some(mut file) = output {
        let name = file.destination().display().to_string();
        sheet::draw(&strips).write_to(&mut file, ImageFormat::Png).context(name.clone())?;
        file.commit()?;
        note(format!("wrote {name}, of CFD module {}", explainer.module()));
    }
    printout.finish()?;
    Ok(Outcome::with_failures(inputs.len() - strips.len()))
}

fn create_picture(path: &Path, inputs: &[Input], arguments: &Arguments) -> Result<AtomicFile> {
    ensure!(ImageFormat::from_path(path).ok() == Some(ImageFormat::Png), "{}: name the picture .png", path.display());
    let inputs = inputs.iter().map(|input| input.path.as_path()).chain(arguments.source.path());
    arguments.overwrite.check(path, inputs, sheet::recognise)?;
    Ok(AtomicFile::create(path)?)
}

fn record(source: &Path, explained: &Result<Strip, String>) -> serde_json::Value {
    let source = source::name_of(source);
    match explained {
        Ok(Strip { maps, .. }) => {
            let [input, identity, domain] =
                [&maps.input, &maps.identity, &maps.domain].map(|map| map.chunks(maps.width).collect::<Vec<_>>());
            json!({"source": source, "input": input, "identity": identity, "domain": domain})
        }
        Err(cause) => json!({"source": source, "error": cause}),
    }
}
