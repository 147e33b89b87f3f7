//! Opens a model from either kind of file.

use std::path::Path;

use crate::error::{Error, Result};
use crate::model::Model;
use crate::onnx::{self, Preprocessing};

impl Model {
    /// [Converts](onnx::convert_output) a file whose name ends in `.onnx`, and [loads](Self::load) any other.
    ///
    /// `preset` names an ONNX file's [preprocessing](Preprocessing::preset), and `output` its embedding if it has several
    /// outputs. A model file takes neither, since it records both.
    pub fn load_or_convert(path: impl AsRef<Path>, preset: Option<&str>, output: Option<&str>) -> Result<Self> {
        let path = path.as_ref();
        if !path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("onnx")) {
            return match preset.or(output) {
                None => Self::load(path),
                Some(_) => Err(Error::InvalidInput(format!(
                    "{}: only an .onnx model takes a preset or an output",
                    path.display()
                ))),
            };
        }
        if preset.is_none() {
            log::warn!(
                "{}: ONNX does not record preprocessing, so assuming Torchreid's; name a preset",
                path.display()
            );
        }
        onnx::convert_output(path, output, &preset.map_or_else(|| Ok(Preprocessing::default()), Preprocessing::preset)?)
    }
}
