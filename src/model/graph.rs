//! A validated network: every shape is known, and every tensor fits its place.

use crate::container::Tensor;

pub(crate) const NORM_EPSILON: f32 = 1e-5;
pub(crate) const GEM_FLOOR: f32 = 1e-6;
pub(crate) const SPATIAL_KERNEL: usize = 7;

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

/// How a convolution or pooling slides over its input.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Window {
    pub height: usize,
    pub width: usize,
    pub stride: usize,
    pub padding: usize,
}

impl Window {
    /// The output's shape, unless the window is larger than the padded input.
    pub fn slide(self, input: Shape, channels: usize) -> Option<Shape> {
        let steps = |size: usize, kernel| Some((size + 2 * self.padding).checked_sub(kernel)? / self.stride + 1);
        Some(Shape { height: steps(input.height, self.height)?, width: steps(input.width, self.width)?, channels })
    }
}

#[derive(Clone)]
pub(crate) struct Filter {
    /// `[out][in][height][width]`
    pub weight: Tensor,
    pub window: Window,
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

/// Squeeze and excitation: sigmoid(expand(relu(squeeze(means)))).
#[derive(Clone)]
pub(crate) struct Excitation {
    /// Its weight is `[hidden][channels]`.
    pub squeeze: Affine,
    /// Its weight is `[hidden][channels]` too: the transpose of PyTorch's, so that channels are contiguous.
    pub expand: Affine,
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

pub(crate) enum Op {
    Image,
    Conv { filter: Filter, bias: Vec<f32>, residual: Option<usize>, relu: bool },
    MaxPool(Window),
    Cfd(Box<Cfd>),
    Gem { exponent: f32 },
    Embedding { neck: Affine },
}

/// Node 0 is the image, and the last node is the embedding.
pub(crate) struct Node {
    pub name: String,
    pub op: Op,
    pub input: usize,
    pub shape: Shape,
}

/// How many later nodes read each node.
pub(crate) fn reader_counts(nodes: &[Node]) -> Vec<usize> {
    let mut counts = vec![0; nodes.len()];
    for node in &nodes[1..] {
        counts[node.input] += 1;
        if let Op::Conv { residual: Some(residual), .. } = node.op {
            counts[residual] += 1;
        }
    }
    counts
}
