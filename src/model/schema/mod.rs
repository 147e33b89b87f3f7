//! The JSON in a model's metadata, as `docs/model-format.md` specifies it. Strings here are names of tensors or nodes.

mod make;
mod version;

use serde::{Deserialize, Serialize};

use crate::pixels::{Crop, ResizeFilter, resize_to_rgb};

/// What a model expects of its input. The engine does all of this itself.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct InputSpec {
    /// The height that every crop is stretched to.
    pub height: usize,
    /// The width that every crop is stretched to.
    pub width: usize,
    /// Subtracted from red, green and blue after they are scaled to 0..1.
    pub mean: [f32; 3],
    /// Divides red, green and blue after that.
    pub std: [f32; 3],
    /// The filter that the model was trained with.
    pub resize: ResizeFilter,
}

impl InputSpec {
    /// The packed RGB pixels that the network sees for `crop`. Embedding them gives the same bits as embedding `crop`.
    ///
    /// # Panics
    /// If the crop is in GPU memory.
    pub fn resized(&self, crop: &Crop) -> Vec<u8> {
        resize_to_rgb(crop, self.resize, self.width, self.height)
    }

    /// Normalisation as level * scale + shift.
    pub(crate) fn scale_and_shift(&self) -> ([f32; 3], [f32; 3]) {
        (self.std.map(|std| 1.0 / (255.0 * std)), std::array::from_fn(|i| -self.mean[i] / self.std[i]))
    }
}

/// A data set or camera with its own CSBN statistics.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Domain {
    /// What [`Crop::in_domain`](crate::Crop::in_domain) calls it.
    pub name: String,
    /// Whether it was a training domain, and so is part of the mean path.
    pub trained: bool,
}

#[derive(Deserialize, Serialize)]
pub(crate) struct Node {
    pub name: String,
    pub input: String,
    #[serde(flatten)]
    pub op: Op,
}

#[derive(Deserialize, Serialize)]
#[serde(tag = "op", rename_all = "snake_case", deny_unknown_fields)]
pub(crate) enum Op {
    Conv(Conv),
    MaxPool {
        kernel: usize,
        stride: usize,
        padding: Padding,
        ceil: Option<bool>,
    },
    AveragePool {
        kernel: usize,
        stride: usize,
        padding: Padding,
    },
    Affine {
        weight: String,
        bias: String,
        residual: Option<String>,
        activation: Option<Activation>,
    },
    InstanceNorm {
        weight: String,
        bias: String,
        epsilon: f32,
        across_channels: Option<bool>,
        residual: Option<String>,
        activation: Option<Activation>,
    },
    Gate {
        fc1: Affine,
        fc2: Affine,
        hidden_activation: Option<Activation>,
        hard: Option<bool>,
        residual: Option<String>,
        activation: Option<Activation>,
    },
    ContextGate {
        weight: String,
        bias: String,
        epsilon: f32,
        groups: usize,
        residual: Option<String>,
        activation: Option<Activation>,
    },
    NonLocal {},
    Concat {
        second: String,
    },
    GlobalPool {
        kind: PoolKind,
    },
    Cfd {
        csbn: Option<Norm>,
        splits: Vec<Split>,
        cin: Option<Norm>,
    },
    Gem {
        p: String,
    },
    Tokens(Tokens),
    LayerNorm {
        weight: String,
        bias: String,
        epsilon: f32,
    },
    Linear(Linear),
    Attention {
        heads: usize,
        head_size: Option<usize>,
    },
    ClassToken {},
    Select {
        tokens: Vec<usize>,
    },
    Embedding {
        neck: Option<Affine>,
    },
}

impl Op {
    /// The node that it reads beside its input.
    pub fn second(&self) -> Option<&str> {
        match self {
            Self::Conv(Conv { residual, .. })
            | Self::Linear(Linear { residual, .. })
            | Self::Affine { residual, .. }
            | Self::InstanceNorm { residual, .. }
            | Self::Gate { residual, .. }
            | Self::ContextGate { residual, .. } => residual.as_deref(),
            Self::Concat { second } => Some(second),
            _ => None,
        }
    }
}

/// The one kernel and stride above the usual limit: a ViT's patches.
pub(crate) const LARGE_PATCH: usize = 32;

#[derive(Clone, Copy, Deserialize, Serialize)]
#[serde(untagged, expecting = "`padding` must be a whole number, or a list of four")]
pub(crate) enum Padding {
    Even(usize),
    /// Top, left, bottom and right.
    Sides([usize; 4]),
}

#[derive(PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Activation {
    Relu,
    Gelu,
    GeluTanh,
    QuickGelu,
    Silu,
    Relu6,
    HardSwish,
    LeakyRelu(f32),
    Prelu(String),
    Elu(f32),
}

#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Tokens {
    pub class_token: Option<String>,
    pub prefix: Option<String>,
    pub positions: String,
    pub domain_offsets: Option<DomainOffsets>,
}

#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct DomainOffsets {
    pub weight: String,
    pub class_token_only: bool,
}

#[derive(Clone, Copy, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum PoolKind {
    Mean,
    Max,
}

#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Conv {
    pub weight: String,
    pub bias: String,
    pub stride: usize,
    pub padding: Padding,
    pub dilation: Option<usize>,
    pub groups: Option<usize>,
    pub residual: Option<String>,
    pub activation: Option<Activation>,
}

#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Linear {
    pub weight: String,
    pub bias: String,
    pub residual: Option<String>,
    pub activation: Option<Activation>,
}

#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Adapters {
    pub retain: Adapter,
    pub forget: Adapter,
}

#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Adapter {
    pub down: String,
    pub up: String,
    pub scale: f32,
}

#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Affine {
    pub weight: String,
    pub bias: String,
}

#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Norm {
    pub statistics: Statistics,
    pub centre: Option<String>,
    pub gate: Option<Affine>,
}

#[derive(Deserialize, Serialize)]
#[serde(tag = "kind", rename_all = "snake_case", deny_unknown_fields)]
pub(crate) enum Statistics {
    Domain(DomainTensors),
    Instance(Affine),
    Folded(Affine),
}

#[derive(Clone, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct DomainTensors {
    pub weight: String,
    pub bias: String,
    pub mean: String,
    pub variance: String,
}

impl DomainTensors {
    pub fn names(&self) -> [&String; 4] {
        [&self.weight, &self.bias, &self.mean, &self.variance]
    }
}

#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Split {
    pub fc1: Affine,
    pub fc2: Affine,
    pub spatial: Option<Affine>,
}
