//! The flags that name a model: one of our files or an ONNX file, on disk or on the hub.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use clap::builder::PossibleValuesParser;
use reid_engine::onnx::{self, Preprocessing};
use reid_engine::{Error, FormatError, Model, ResizeFilter};
use serde_json::json;

use crate::terminal::note;

#[derive(clap::Args)]
pub struct ModelSource {
    /// A .safetensors or .onnx file, or hf:OWNER/REPO/FILE [default: the built-in starter model]
    #[arg(short, long)]
    pub model: Option<PathBuf>,
    #[command(flatten)]
    pub preprocessing: PreprocessingFlags,
}

#[derive(clap::Args, Clone, Default, PartialEq)]
pub struct PreprocessingFlags {
    /// What this project's exports expect; the flags below override it [default: torchreid's]
    #[arg(long, help_heading = HEADING, value_parser = PossibleValuesParser::new(Preprocessing::PRESET_NAMES))]
    preset: Option<String>,
    /// The size that crops are stretched to [default: the file's, or 256x128]
    #[arg(long, help_heading = HEADING, value_name = "HxW", value_parser = size)]
    size: Option<(usize, usize)>,
    /// Subtracted from pixels that are scaled to 0..1
    #[arg(long, help_heading = HEADING, value_name = "R,G,B", value_parser = colours)]
    mean: Option<[f32; 3]>,
    /// Divides them after that
    #[arg(long, help_heading = HEADING, value_name = "R,G,B", value_parser = colours)]
    std: Option<[f32; 3]>,
    /// pillow-bilinear, pillow-bicubic, opencv-linear or opencv-cubic
    #[arg(long, help_heading = HEADING, value_name = "FILTER", value_parser = filter)]
    resize: Option<ResizeFilter>,
    /// The network's first channel is blue
    #[arg(long, help_heading = HEADING)]
    bgr: bool,
    /// Its first channel is red, whatever the preset says
    #[arg(long, help_heading = HEADING, conflicts_with = "bgr")]
    rgb: bool,
    /// The embedding, in a file with several outputs; any node's output will do
    #[arg(long, help_heading = HEADING, value_name = "NAME")]
    onnx_output: Option<String>,
}

const HEADING: &str = "Preprocessing, which an ONNX file does not record";

fn size(text: &str) -> Result<(usize, usize)> {
    let (height, width) = text.split_once(['x', 'X', '×']).context("expected HEIGHTxWIDTH, such as 256x128")?;
    Ok((height.parse()?, width.parse()?))
}

fn colours(text: &str) -> Result<[f32; 3]> {
    let values = text.split(',').map(|value| value.trim().parse()).collect::<Result<Vec<f32>, _>>()?;
    values.try_into().ok().context("expected three numbers, with commas")
}

fn filter(text: &str) -> Result<ResizeFilter> {
    Ok(serde_json::from_value(json!(text))?)
}

impl ModelSource {
    pub fn path(&self) -> Option<&Path> {
        self.model.as_deref()
    }

    pub fn load(&self) -> Result<Model> {
        self.preprocessing.load(self.model.as_deref())
    }
}

impl PreprocessingFlags {
    pub fn load(&self, name: Option<&Path>) -> Result<Model> {
        if let Some(name) = name.filter(|name| is_onnx(name)) {
            return self.convert(&locate(name)?);
        }
        ensure!(*self == Self::default(), "only an .onnx model takes preprocessing flags; this one records its own");
        #[cfg(feature = "starter-model")]
        if name.is_none() {
            note("using the built-in starter model, trained on research-only data; choose another with -m");
            return Ok(Model::starter()?);
        }
        Model::load(locate(name.context("this build has no built-in model, so name one with -m")?)?).map_err(advise)
    }

    /// These flags, with a preset and a channel order.
    pub fn trying(&self, preset: &str, is_bgr: bool) -> Self {
        Self { preset: Some(preset.into()), bgr: is_bgr, rgb: !is_bgr, ..self.clone() }
    }

    fn convert(&self, path: &Path) -> Result<Model> {
        let mut chosen = self.preset.as_deref().map_or_else(|| Ok(Preprocessing::default()), Preprocessing::preset)?;
        (chosen.mean, chosen.std) = (self.mean.or(chosen.mean), self.std.or(chosen.std));
        (chosen.size, chosen.resize) = (self.size, self.resize.or(chosen.resize));
        chosen.is_bgr = self.bgr || chosen.is_bgr && !self.rgb;
        let model = onnx::convert_output(path, self.onnx_output.as_deref(), &chosen)?;
        let assumptions = [
            (chosen.mean.is_none(), "ImageNet's mean"),
            (chosen.std.is_none(), "ImageNet's std"),
            (chosen.resize.is_none(), "Pillow's bilinear filter"),
        ];
        let assumed: Vec<_> = assumptions.iter().filter(|(is_assumed, _)| *is_assumed).map(|(_, what)| *what).collect();
        if !assumed.is_empty() {
            let (input, order) = (model.input(), if self.bgr { "BGR" } else { "RGB" });
            note(format!(
                "ONNX does not record preprocessing, so assuming {order} at {}x{} with {}; see --preset, and `convert --try`",
                input.height,
                input.width,
                assumed.join(", ")
            ));
        }
        Ok(model)
    }
}

/// Other projects' weights come as safetensors too.
fn advise(error: Error) -> anyhow::Error {
    match &error {
        Error::Format { fault: FormatError::WrongKind { found, .. }, .. } if !found.contains("reid-engine-") => {
            anyhow!("{error}; `reid-train import` turns a checkpoint into a model file")
        }
        _ => error.into(),
    }
}

pub fn is_onnx(name: &Path) -> bool {
    name.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("onnx"))
}

fn locate(name: &Path) -> Result<PathBuf> {
    match name.to_str().and_then(|name| name.strip_prefix("hf:")) {
        None => Ok(name.into()),
        #[cfg(feature = "hub")]
        Some(on_hub) => Ok(reid_engine::hub::fetch(on_hub)?),
        #[cfg(not(feature = "hub"))]
        Some(on_hub) => anyhow::bail!("hf:{on_hub}: this build lacks the `hub` feature, so download the file yourself"),
    }
}

/// The model at `path`, if a changed copy of `model` would have its weights and all its cameras but `replaced`.
pub fn older_copy(path: &Path, model: &Model, replaced: Option<&String>) -> Result<Model> {
    let old = Model::load(path).context("it is not a whole model")?;
    ensure!(old.fingerprint() == model.fingerprint(), "it is not the model that is being adapted");
    let cameras =
        old.domains().iter().map(|domain| &domain.name).chain(old.cameras().iter().map(|camera| &camera.name));
    let lost: Vec<_> = cameras.filter(|&name| Some(name) != replaced && model.check_domain(name).is_err()).collect();
    ensure!(lost.is_empty(), "it has cameras that the new model would lack, {lost:?}");
    Ok(old)
}
