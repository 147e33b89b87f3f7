//! `reid-engine convert`

use std::path::PathBuf;

use anyhow::{Result, ensure};
use reid_engine::Model;

use crate::Outcome;
use crate::model_source::{PreprocessingFlags, is_onnx};
use crate::terminal::note;

#[derive(clap::Args)]
pub struct Arguments {
    /// An .onnx file, or hf:OWNER/REPO/FILE.onnx
    file: PathBuf,
    /// The .safetensors file to write
    #[arg(short, long, value_name = "MODEL")]
    output: PathBuf,
    #[command(flatten)]
    preprocessing: PreprocessingFlags,
}

pub fn run(Arguments { file, output, preprocessing }: &Arguments) -> Result<Outcome> {
    ensure!(is_onnx(file), "{}: not an .onnx file; `reid-train import` reads PyTorch checkpoints", file.display());
    ensure!(!is_onnx(output), "{}: the output is not ONNX, so name it .safetensors", output.display());
    let is_replaceable =
        !output.exists() || Model::load(output).is_ok_and(|old| old.architecture().starts_with("onnx:"));
    ensure!(is_replaceable, "{}: it exists, and is not a model that `convert` wrote", output.display());
    let model = preprocessing.load(Some(file))?;
    model.save(output)?;
    let input = model.input();
    note(format!("wrote {}: {}x{} in, {} values out", output.display(), input.height, input.width, model.dimension()));
    Ok(Outcome::Complete)
}
