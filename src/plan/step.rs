//! The operators that back ends implement. Each step reads earlier values and writes one of its own.

use std::sync::Arc;

use super::Levels;
use crate::model::graph::{
    Activation, Adapter, Affine, Depthwise, Excitation, Filter, Gate, IMAGE_CHANNELS, InstanceNorm, Norm, Pooling,
    Shape, SpatialGate, Tokens, Window,
};

/// The rows of the tables that carry per-image, per-channel numbers between steps.
///
/// The moment and split tables begin with the coefficients of (scale * x + shift) * sigmoid(gate_scale * x + gate_shift).
/// A line table has only the first two.
pub(crate) mod table {
    pub const SCALE: usize = 0;
    pub const SHIFT: usize = 1;
    pub const LINE_ROWS: usize = 2;
    pub const GATE_SCALE: usize = 2;
    pub const GATE_SHIFT: usize = 3;
    pub const COEFFICIENT_ROWS: usize = 4;

    pub const OUTPUT_MEAN: usize = 4;
    pub const OUTPUT_VARIANCE: usize = 5;
    pub const INPUT_MEAN: usize = 6;
    pub const INPUT_VARIANCE: usize = 7;
    pub const MOMENT_ROWS: usize = 8;

    pub const BYPASS: usize = 4;
    pub const SPLIT_ROWS: usize = 5;
}

/// What routing writes for each image: one of these routes, then its best cosine.
pub(crate) mod route {
    pub const FIELDS: usize = 2;
    pub const RETAIN: f32 = 0.0;
    pub const FORGET: f32 = 1.0;
    pub const SUPPRESS: f32 = 2.0;
    pub const OVERFLOW: f32 = 3.0;
}

#[derive(Clone)]
pub(crate) struct Router {
    /// Unit rows. The first `trained` are of people whom the forget adapter was trained on.
    pub prototypes: Arc<[f32]>,
    pub trained: usize,
    /// A cosine must be strictly above it.
    pub threshold: f32,
}

/// One image's share of a buffer. Value 0 is the image, and step i writes value i + 1.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Value {
    pub index: usize,
    pub shape: Shape,
    /// Feature maps may be held in fp16. Everything else stays in fp32.
    pub is_feature_map: bool,
    /// A feature map has these if it is held in 8 bits.
    pub levels: Option<Levels>,
}

impl Value {
    /// Whether it is the image or the image's norm, which a back end may lay out to suit the first convolution.
    pub fn is_image(self) -> bool {
        self.is_feature_map && self.shape.channels == IMAGE_CHANNELS
    }

    /// The size of one of its numbers, on a back end whose float maps take `float_bytes` for each.
    pub fn number_bytes(self, float_bytes: usize) -> usize {
        match self.levels {
            Some(_) => 1,
            None if self.is_feature_map => float_bytes,
            None => size_of::<f32>(),
        }
    }
}

#[derive(Clone)]
pub(crate) struct Conv {
    /// The main filter, then a projection shortcut's. Their results are summed.
    pub filters: Vec<Filter>,
    pub bias: Vec<f32>,
    pub has_residual: bool,
    pub activation: Option<Activation>,
    /// Retain, then forget. They are used only when the step is given routes.
    pub adapters: Option<[Adapter; 2]>,
}

impl Conv {
    pub fn is_rectified(&self) -> bool {
        self.activation == Some(Activation::Relu)
    }

    /// Where the residual and the routes stand among a step's inputs, if it has them.
    pub fn extra_inputs(&self) -> ExtraInputs {
        let residual = self.has_residual.then_some(self.filters.len());
        ExtraInputs { residual, routes: self.filters.len() + usize::from(self.has_residual) }
    }
}

#[derive(Clone, Copy)]
pub(crate) struct ExtraInputs {
    residual: Option<usize>,
    routes: usize,
}

impl ExtraInputs {
    pub fn residual<T: Copy>(self, inputs: &[T]) -> Option<T> {
        self.residual.map(|index| inputs[index])
    }

    pub fn routes<T: Copy>(self, inputs: &[T]) -> Option<T> {
        inputs.get(self.routes).copied()
    }
}

/// Each variant's comment lists its inputs, and what it writes.
#[derive(Clone)]
pub(crate) enum Operator {
    /// A map for each filter, perhaps a residual, and perhaps routes → map. Linear layers are 1×1 convolutions over tokens
    Conv(Conv),
    /// The same with no routes, where the filters read 8-bit maps
    IntegerConv(Conv),
    /// Map → the same map in 8 bits
    Round,
    /// Image → image, for the convolution whose window is `stem`
    NormaliseImage { norm: InstanceNorm, stem: Window },
    /// Map → map
    MaxPool(Window),
    /// Map → moment table: the norm's coefficients for this image, and the moments before and after it
    Csbn(Norm),
    /// Moment table → split table: `cin`'s coefficients, and the share that goes round it
    Split { excitations: Vec<Excitation>, cin: Norm },
    /// Map, moment table, split table → the CFD module's output
    Cin,
    /// Map, moment table, and perhaps a residual → the norm's output
    Normalise,
    /// Map → each pixel's maximum and mean
    PixelSummary,
    /// Map, split table whose scale is the channel gate, pixel summary → what the mask passes, or its complement
    SpatialMask { gate: SpatialGate, is_complement: bool },
    /// Map, and perhaps a residual → map
    Depthwise(Depthwise),
    /// Map → line table
    Standardise(InstanceNorm),
    /// Map → line table
    Gate(Gate),
    /// Map, line table, and perhaps a residual → map
    Rescale(Option<Activation>),
    /// Map of θ, φ and g → the mean over pixels of φᵀ·g
    Gram,
    /// Map of θ, φ and g, and their Gram matrix → θ times that matrix
    Spread,
    /// Two maps → map
    Concat,
    /// Map → one pixel, as a map or as a vector
    Pool { pooling: Pooling, as_vector: bool },
    /// Patches → the leading tokens, then the patches, each plus its offsets
    Tokens(Tokens),
    /// Tokens → tokens
    LayerNorm { affine: Affine, epsilon: f32 },
    /// Tokens of queries, keys and values → tokens
    Attention { head_size: usize },
    /// Tokens → some of them, as a map or in fp32
    Select { tokens: Vec<usize>, as_vector: bool },
    /// Unit vector → routes
    Route(Router),
    /// Vector → unit vector
    Embedding { neck: Affine },
}

impl Operator {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Conv(_) => "conv",
            Self::IntegerConv(_) => "integer_conv",
            Self::Round => "round",
            Self::NormaliseImage { .. } => "normalise_image",
            Self::MaxPool(_) => "max_pool",
            Self::Csbn(_) => "csbn",
            Self::Split { .. } => "split",
            Self::Cin => "cin",
            Self::Normalise => "normalise",
            Self::PixelSummary => "pixel_summary",
            Self::SpatialMask { .. } => "spatial_mask",
            Self::Depthwise(_) => "depthwise",
            Self::Standardise(_) => "standardise",
            Self::Gate(_) => "gate",
            Self::Rescale(_) => "rescale",
            Self::Gram => "gram",
            Self::Spread => "spread",
            Self::Concat => "concat",
            Self::Pool { pooling: Pooling::Gem { .. }, .. } => "gem",
            Self::Pool { .. } => "pool",
            Self::Tokens(_) => "tokens",
            Self::LayerNorm { .. } => "layer_norm",
            Self::Attention { .. } => "attention",
            Self::Select { .. } => "select",
            Self::Route(_) => "route",
            Self::Embedding { .. } => "embedding",
        }
    }

    /// Whether every back end can write its output in 8 bits.
    pub fn can_round(&self) -> bool {
        matches!(
            self,
            Self::IntegerConv(_) | Self::MaxPool(_) | Self::Cin | Self::LayerNorm { .. } | Self::Attention { .. }
        )
    }

    pub fn writes_feature_map(&self) -> bool {
        match self {
            Self::IntegerConv(_) | Self::Round => true,
            Self::Conv(_) | Self::MaxPool(_) | Self::Cin | Self::Normalise | Self::SpatialMask { .. } => true,
            Self::Tokens(_) | Self::LayerNorm { .. } | Self::Attention { .. } => true,
            Self::Depthwise(_) | Self::Rescale(_) | Self::Spread | Self::Concat | Self::NormaliseImage { .. } => true,
            Self::Select { as_vector, .. } | Self::Pool { as_vector, .. } => !as_vector,
            Self::Csbn(_) | Self::Split { .. } | Self::PixelSummary => false,
            Self::Standardise(_) | Self::Gate(_) | Self::Gram | Self::Embedding { .. } | Self::Route(_) => false,
        }
    }
}

#[derive(Clone)]
pub(crate) struct Step {
    /// The graph node that it came from.
    pub node: String,
    pub operator: Operator,
    pub inputs: Vec<Value>,
    pub output: Value,
    /// The earlier step that it runs again on other inputs, and whose packed weights it shares.
    pub repeats: Option<usize>,
}

impl Step {
    /// Its convolution, in either precision.
    pub fn conv(&self) -> Option<&Conv> {
        if let Operator::Conv(conv) | Operator::IntegerConv(conv) = &self.operator { Some(conv) } else { None }
    }

    pub fn is_integer(&self) -> bool {
        matches!(self.operator, Operator::IntegerConv(_))
    }

    /// The size of its filters, on a back end that takes `float_bytes` for each weight in float.
    pub fn weight_bytes(&self, float_bytes: usize) -> usize {
        self.weights() * if self.is_integer() { 1 } else { float_bytes }
    }

    /// The number of values in its filters.
    pub fn weights(&self) -> usize {
        match &self.operator {
            Operator::Conv(conv) | Operator::IntegerConv(conv) => {
                conv.filters.iter().map(|filter| filter.weight.len()).sum()
            }
            Operator::Depthwise(filter) => filter.affine.weight.len(),
            _ => 0,
        }
    }

    /// The multiplications and additions of one image's matrix products.
    pub fn flops(&self) -> u64 {
        let output = self.output.shape;
        let products_per_pixel =
            if let Operator::Attention { .. } = self.operator { 2 * output.len() } else { self.weights() };
        2 * products_per_pixel as u64 * output.pixels() as u64
    }
}
