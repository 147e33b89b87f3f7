//! Converts ReID networks from ONNX into [`Model`]s, which then run as any other does.
//!
//! ```no_run
//! use reid_engine::onnx::{self, Preprocessing};
//!
//! # fn main() -> reid_engine::Result<()> {
//! let model = onnx::convert("osnet.onnx", &Preprocessing::preset("torchreid")?)?;
//! model.save("osnet.safetensors")
//! # }
//! ```

// `translate` turns ONNX's nodes into a `network` of small layers, `fuse` gathers those by the table in `patterns`,
// and `write` stores the result. A model's fingerprint is a hash of that, down to the names and order of its nodes. So
// a file that lowers today must always lower to the same, and better fusions belong in the planner.

mod budget;
mod call;
mod constant;
mod ends;
#[cfg(feature = "hub")]
mod external;
mod fold;
mod fuse;
mod image;
mod layout;
mod narrow;
mod network;
mod order;
mod outline;
mod patterns;
mod preprocessing;
mod reshape;
mod translate;
mod write;

use std::path::Path;

use rten_onnx::onnx::ModelProto;

use self::budget::Budget;
use self::constant::Constant;
#[cfg(feature = "hub")]
pub(crate) use self::external::external_files;
pub use self::preprocessing::Preprocessing;
use self::translate::Translator;
use crate::container::map_file;
use crate::error::{Error, FormatError, Result};
use crate::model::Model;

const OPSETS: std::ops::RangeInclusive<i64> = 9..=23;
/// For files that leave their height and width open.
const USUAL_SIZE: (usize, usize) = (256, 128);

/// Reads an ONNX file of opset 9 to 23 that has one output. A node that cannot be run is an error that names it.
pub fn convert(path: impl AsRef<Path>, preprocessing: &Preprocessing) -> Result<Model> {
    convert_output(path, None, preprocessing)
}

/// As [`convert`], where `output` may name the embedding: one of several outputs, or the output of any node.
///
/// Nodes that it does not depend on are ignored.
pub fn convert_output(path: impl AsRef<Path>, output: Option<&str>, preprocessing: &Preprocessing) -> Result<Model> {
    let path = path.as_ref();
    preprocessing.check_scale()?;
    let bytes = lower(path, (*map_file(path)?).as_ref(), output, preprocessing)
        .map_err(|fault| Error::Format { path: path.into(), fault })?;
    Model::from_bytes(bytes, &path.to_string_lossy())
}

fn lower(
    path: &Path,
    file: &[u8],
    output: Option<&str>,
    preprocessing: &Preprocessing,
) -> Result<Vec<u8>, FormatError> {
    let not_whole = |cause: String| FormatError::Onnx(format!("not a whole ONNX file ({cause})"));
    outline::check(file).map_err(not_whole)?;
    let model = ModelProto::parse_buf(file).map_err(|cause| not_whole(cause.to_string()))?;
    let graph = model.graph.ok_or_else(|| not_whole("it has no graph".into()))?;
    let opset = model.opset_import.iter().find(|opset| call::is_standard(&opset.domain));
    let opset = opset.and_then(|opset| opset.version).ok_or_else(|| not_whole("it names no opset".into()))?;
    if !OPSETS.contains(&opset) {
        let (first, last) = OPSETS.into_inner();
        return Err(FormatError::Onnx(format!(
            "its opset is {opset}; export it again with one from {first} to {last}"
        )));
    }

    let (input, output) = (ends::input(&graph)?, ends::output(&graph, output)?);
    let stored_size = (input.height.unwrap_or(USUAL_SIZE.0), input.width.unwrap_or(USUAL_SIZE.1));
    let mut spec = preprocessing.input_spec(preprocessing.size.unwrap_or(stored_size))?;
    let mut budget = Budget::new();
    budget.add_file(path.into(), file.len());
    let mut translator = Translator::new(&input, &spec, opset, &mut budget);
    for tensor in &graph.initializer {
        let name = tensor.name.as_deref().unwrap_or_default();
        let constant = Constant::read(tensor, path.parent().map(|folder| (folder, &mut *translator.budget)));
        translator.define(name, constant.map_err(|cause| FormatError::TensorValues { name: name.into(), cause })?);
    }
    let mut network = translator.translate(&graph.node, output)?;
    fuse::fuse(&mut network, &mut budget)?;
    image::take_in_preprocessing(&mut network, &mut spec, preprocessing)?;
    narrow::to_needed_token(&mut network);
    write::model_file(network, &format!("onnx:{}", path.file_stem().unwrap_or_default().display()), &spec)
}
