//! A validated network: every shape is known, and every tensor fits its place.

mod activation;
mod window;

pub(crate) use self::activation::Activation;
pub(crate) use self::window::{Filter, Padding, Window};
use crate::container::Tensor;

pub(crate) const NORM_EPSILON: f32 = 1e-5;
pub(crate) const GEM_FLOOR: f32 = 1e-6;
pub(crate) const SPATIAL_KERNEL: usize = 7;
pub(crate) const USUAL_HEAD_SIZE: usize = 64;
pub(crate) const MAX_HEAD_SIZE: usize = 128;
pub(crate) const IMAGE_CHANNELS: usize = 3;
pub(crate) const MAX_RANK: usize = 16;

/// One image's feature map, channels last.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Shape {
    pub height: usize,
    pub width: usize,
    pub channels: usize,
}

impl Shape {
    /// A table of per-channel numbers.
    pub fn rows(rows: usize, channels: usize) -> Self {
        Self { height: rows, width: 1, channels }
    }

    pub fn pixels(self) -> usize {
        self.height * self.width
    }

    pub fn len(self) -> usize {
        self.pixels() * self.channels
    }
}

/// LoRA's low-rank term: scale * (x * downᵀ) * upᵀ.
#[derive(Clone)]
pub(crate) struct Adapter {
    /// `[rank][in]`
    pub down: Tensor,
    /// `[out][rank]`
    pub up: Tensor,
    pub scale: f32,
}

impl Adapter {
    pub fn rank(&self) -> usize {
        self.down.shape[0]
    }

    /// `up`, with zeros after each row's end up to `rank`.
    pub fn padded_up(&self, rank: usize) -> Vec<f32> {
        let padding = std::iter::repeat_n(0.0, rank - self.rank());
        self.up.values().chunks(self.rank()).flat_map(|row| row.iter().copied().chain(padding.clone())).collect()
    }
}

/// A convolution or a linear layer: activation(filter + adapter + bias + residual).
pub(crate) struct Product {
    pub filter: Filter,
    pub bias: Vec<f32>,
    pub activation: Option<Activation>,
    /// Retain, then forget.
    pub adapters: Option<[Adapter; 2]>,
}

#[derive(Clone)]
pub(crate) struct Affine {
    pub weight: Vec<f32>,
    pub bias: Vec<f32>,
}

impl Affine {
    pub fn uniform(channels: usize, weight: f32, bias: f32) -> Self {
        Self { weight: vec![weight; channels], bias: vec![bias; channels] }
    }

    /// A gate whose sigmoid is exactly 1 in fp32.
    pub fn open_gate(channels: usize) -> Self {
        Self::uniform(channels, 0.0, 40.0)
    }
}

/// CSBN, CIN, or a plainer norm in their place. Parts that it lacks are filled in so that they do nothing.
#[derive(Clone)]
pub(crate) struct Norm {
    pub statistics: Statistics,
    pub centre: Vec<f32>,
    pub gate: Affine,
}

impl Norm {
    pub fn identity(channels: usize) -> Self {
        let statistics = Statistics::Folded(Affine::uniform(channels, 1.0, 0.0));
        Self { statistics, centre: vec![0.0; channels], gate: Affine::open_gate(channels) }
    }
}

#[derive(Clone)]
pub(crate) enum Statistics {
    /// Folded rows: the mean path, then each domain.
    Domain(Vec<Affine>),
    Instance(Affine),
    Folded(Affine),
}

/// Squeeze and excitation: sigmoid(expand(activation(squeeze(means)))).
#[derive(Clone)]
pub(crate) struct Excitation {
    /// Its weight is `[hidden][channels]`.
    pub squeeze: Affine,
    /// Its weight is `[hidden][channels]` too: the transpose of PyTorch's, so that channels are contiguous.
    pub expand: Affine,
    pub activation: Activation,
    /// Whether the sigmoid is a ramp from -3 to 3.
    pub is_hard: bool,
}

/// What turns a map's channel means into a factor for each channel.
#[derive(Clone)]
pub(crate) enum Gate {
    Excitation(Excitation),
    /// The sigmoid of their group norm.
    Context {
        affine: Affine,
        epsilon: f32,
        groups: usize,
    },
}

#[derive(Clone)]
pub(crate) struct SpatialGate {
    /// `[maximum, mean][7][7]`
    pub weight: Vec<f32>,
    pub bias: f32,
}

pub(crate) struct Cfd {
    pub csbn: Norm,
    pub splits: Vec<Excitation>,
    /// Empty, or one for each split.
    pub spatial_gates: Vec<SpatialGate>,
    pub cin: Norm,
}

/// A filter for each channel by itself. Average pooling and per-channel affines are such filters too.
#[derive(Clone)]
pub(crate) struct Depthwise {
    pub window: Window,
    /// Its weight is `[height][width][channels]`.
    pub affine: Affine,
    pub activation: Option<Activation>,
}

impl Depthwise {
    pub fn only_activates(&self) -> bool {
        let Affine { weight, bias } = &self.affine;
        self.window == Window::POINT && weight.iter().all(|&it| it == 1.0) && bias.iter().all(|&it| it == 0.0)
    }
}

/// Instance norm of as many leading channels as `affine` has. The others pass unchanged.
#[derive(Clone)]
pub(crate) struct InstanceNorm {
    pub affine: Affine,
    pub epsilon: f32,
    /// Whether all channels share one mean and variance. `affine` then covers them all.
    pub is_across_channels: bool,
}

/// What is added to the patches, once rows of zeros stand before them for the class token and its like.
#[derive(Clone)]
pub(crate) struct Tokens {
    /// The position embeddings, with those leading tokens added to theirs.
    pub offsets: Vec<f32>,
    /// `[row][channel]`: the mean path, then each domain.
    pub domain_offsets: Vec<f32>,
    /// How many tokens, from the first, take their domain's offset.
    pub offset_tokens: usize,
}

/// How each channel's pixels become one number.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Pooling {
    Gem { exponent: f32 },
    Mean,
    Max,
}

pub(crate) enum Op {
    Image,
    Product(Box<Product>),
    MaxPool(Window),
    Cfd(Box<Cfd>),
    Depthwise(Depthwise),
    InstanceNorm { norm: InstanceNorm, activation: Option<Activation> },
    Gate { gate: Gate, activation: Option<Activation> },
    NonLocal,
    Concat,
    Pool(Pooling),
    Tokens(Tokens),
    LayerNorm { affine: Affine, epsilon: f32 },
    Attention { head_size: usize },
    Select(Vec<usize>),
    Embedding { neck: Affine },
}

/// Node 0 is the image, and the last node is the embedding.
pub(crate) struct Node {
    pub name: String,
    pub op: Op,
    pub input: usize,
    /// Its residual, or what it concatenates.
    pub second: Option<usize>,
    pub shape: Shape,
}

/// How many later nodes read each node.
pub(crate) fn reader_counts(nodes: &[Node]) -> Vec<usize> {
    let mut counts = vec![0; nodes.len()];
    for node in &nodes[1..] {
        [node.input].into_iter().chain(node.second).for_each(|read| counts[read] += 1);
    }
    counts
}
