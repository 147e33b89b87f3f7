//! `reid-engine convert`

mod probe;
mod trial;

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use reid_engine::Model;

use self::trial::Trial;
use crate::commands::model_source::{PreprocessingFlags, is_onnx};
use crate::commands::settings::Hardware;
use crate::outcome::Outcome;
use crate::outputs::overwrite::Overwrite;
use crate::terminal::{Printout, note};

#[derive(clap::Args)]
pub struct Arguments {
    /// An .onnx file, or hf:OWNER/REPO/FILE.onnx
    file: PathBuf,
    /// The .safetensors file to write
    #[arg(short, long, value_name = "MODEL")]
    output: PathBuf,
    #[command(flatten)]
    overwrite: Overwrite,
    /// Score each preset and channel order on a small labelled set, as `eval` reads them, and take the best
    #[arg(long = "try", value_name = "DATASET", conflicts_with_all = ["preset", "mean", "std", "bgr", "rgb"])]
    dataset: Option<PathBuf>,
    /// Print the scores as JSON
    #[arg(long, requires = "dataset")]
    json: bool,
    #[command(flatten)]
    hardware: Hardware,
    #[command(flatten)]
    preprocessing: PreprocessingFlags,
}

pub fn run(
    Arguments { file, output, overwrite, dataset, json, hardware, preprocessing }: &Arguments,
) -> Result<Outcome> {
    ensure!(is_onnx(file), "{}: not an .onnx file; `reid-train import` reads PyTorch checkpoints", file.display());
    ensure!(!is_onnx(output), "{}: the output is not ONNX, so name it .safetensors", output.display());
    overwrite.check(output, std::iter::once(file).chain(dataset), recognise)?;
    let Some(dataset) = dataset else {
        let model = preprocessing.load(Some(file))?;
        probe::warn_if_blind(&model, hardware);
        return save(&model, output).map(|()| Outcome::Complete);
    };
    let trial = Trial::run(file, preprocessing, dataset, hardware)?;
    save(&trial.best(file, preprocessing)?, output)?;
    Printout::after(Some(output), || trial.print(*json))?;
    Ok(Outcome::with_failures(trial.unreadable))
}

fn save(model: &Model, output: &Path) -> Result<()> {
    model.save(output)?;
    let input = model.input();
    note(format!("wrote {}: {}x{} in, {} values out", output.display(), input.height, input.width, model.dimension()));
    Ok(())
}

fn recognise(path: &Path) -> Result<()> {
    let is_converted = Model::load(path).is_ok_and(|old| old.architecture().starts_with("onnx:"));
    ensure!(is_converted, "it is not a model that `convert` wrote");
    Ok(())
}
