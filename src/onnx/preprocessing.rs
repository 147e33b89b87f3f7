//! What an ONNX file does not record: how pictures were prepared for it.

use crate::error::{Error, FormatError, Result};
use crate::model::{InputSpec, check_input};
use crate::pixels::ResizeFilter;

const IMAGENET_MEAN: [f32; 3] = [0.485, 0.456, 0.406];
const IMAGENET_STD: [f32; 3] = [0.229, 0.224, 0.225];
/// The std that leaves levels from 0 to 255, for networks that normalise them themselves.
const RAW_STD: [f32; 3] = [1.0 / 255.0; 3];
const OPENVINO_RETAIL: &str = "openvino-retail";

/// How pictures become an ONNX network's input: (pixel / 255 − mean) / std, after resizing.
///
/// The default is RGB with ImageNet's mean and std, resized by Pillow's bilinear filter to the size in the file.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Preprocessing {
    /// Height and width, in place of the file's. If it fixes none, they are 256 and 128.
    pub size: Option<(usize, usize)>,
    /// For red, green and blue, each within ±1.
    pub mean: Option<[f32; 3]>,
    /// For red, green and blue, each at most 1.
    pub std: Option<[f32; 3]>,
    /// The filter that the network was trained with.
    pub resize: Option<ResizeFilter>,
    /// Whether the network's first channel is blue.
    pub is_bgr: bool,
}

impl Preprocessing {
    /// The names that [`preset`](Self::preset) takes.
    pub const PRESET_NAMES: &[&str] = &["torchreid", "fast-reid", "transreid", "tao", "youtu", OPENVINO_RETAIL];

    /// The first four of them. The length is part of its type, so it cannot grow.
    #[deprecated = "`PRESET_NAMES` has them all"]
    pub const PRESETS: [&str; 4] = ["torchreid", "fast-reid", "tao", "youtu"];

    /// What a project's own exports expect, channel order included.
    pub fn preset(name: &str) -> Result<Self> {
        let (mean, std, resize) = match name {
            "torchreid" => (IMAGENET_MEAN, IMAGENET_STD, ResizeFilter::PillowBilinear),
            "fast-reid" => ([0.0; 3], RAW_STD, ResizeFilter::PillowBicubic),
            "transreid" => ([0.5; 3], [0.5; 3], ResizeFilter::PillowBilinear),
            "tao" => (IMAGENET_MEAN, [0.226; 3], ResizeFilter::PillowBilinear),
            "youtu" => (IMAGENET_MEAN, IMAGENET_STD, ResizeFilter::OpencvLinear),
            OPENVINO_RETAIL => ([0.0; 3], RAW_STD, ResizeFilter::OpencvLinear),
            _ => {
                return Err(Error::InvalidInput(format!(
                    "{name:?} is not one of the presets {:?}",
                    Self::PRESET_NAMES
                )));
            }
        };
        Ok(Self { mean: Some(mean), std: Some(std), resize: Some(resize), is_bgr: name == OPENVINO_RETAIL, size: None })
    }

    /// Configurations often give both for levels from 0 to 255, and either one alone would ruin the embeddings.
    pub(super) fn check_scale(&self) -> Result<()> {
        for (name, values) in [("mean", self.mean), ("std", self.std)] {
            if let Some(values) = values.filter(|values| values.iter().any(|value| value.abs() > 1.0)) {
                return Err(Error::InvalidInput(format!(
                    "the {name} is {values:?}, but mean and std are for pixels scaled to 0..1, so divide them by 255"
                )));
            }
        }
        Ok(())
    }

    pub(super) fn input_spec(&self, (height, width): (usize, usize)) -> Result<InputSpec, FormatError> {
        let (mean, std) = (self.mean.unwrap_or(IMAGENET_MEAN), self.std.unwrap_or(IMAGENET_STD));
        let spec = InputSpec { height, width, mean, std, resize: self.resize.unwrap_or(ResizeFilter::PillowBilinear) };
        check_input(&spec).map(|()| spec)
    }
}
