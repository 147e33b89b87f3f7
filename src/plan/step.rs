//! The operators that back ends implement. Each step reads earlier values and writes one of its own.

use crate::model::graph::{Affine, Excitation, Filter, Norm, Shape, SpatialGate, Window};

/// The rows of the tables that carry per-image, per-channel numbers between steps. `kernels/norm.cuh` has the same.
///
/// Both tables begin with the coefficients of (scale * x + shift) * sigmoid(gate_scale * x + gate_shift).
pub(crate) mod table {
    pub const SCALE: usize = 0;
    pub const SHIFT: usize = 1;
    pub const GATE_SCALE: usize = 2;
    pub const GATE_SHIFT: usize = 3;

    pub const OUTPUT_MEAN: usize = 4;
    pub const OUTPUT_VARIANCE: usize = 5;
    pub const INPUT_MEAN: usize = 6;
    pub const INPUT_VARIANCE: usize = 7;
    pub const MOMENT_ROWS: usize = 8;

    pub const BYPASS: usize = 4;
    pub const SPLIT_ROWS: usize = 5;
}

/// One image's share of a buffer. Value 0 is the image, and step i writes value i + 1.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Value {
    pub index: usize,
    pub shape: Shape,
    /// Feature maps may be held in fp16. Everything else stays in fp32.
    pub is_feature_map: bool,
}

#[derive(Clone)]
pub(crate) struct Conv {
    /// The main filter, then a projection shortcut's. Their results are summed.
    pub filters: Vec<Filter>,
    pub bias: Vec<f32>,
    pub relu: bool,
}

/// Each variant's comment lists its inputs, and what it writes.
#[derive(Clone)]
pub(crate) enum Operator {
    /// A map for each filter, and perhaps a residual → map
    Conv(Conv),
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
    /// Map → vector
    Gem { exponent: f32 },
    /// Vector → unit vector
    Embedding { neck: Affine },
}

impl Operator {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Conv(_) => "conv",
            Self::MaxPool(_) => "max_pool",
            Self::Csbn(_) => "csbn",
            Self::Split { .. } => "split",
            Self::Cin => "cin",
            Self::Normalise => "normalise",
            Self::PixelSummary => "pixel_summary",
            Self::SpatialMask { .. } => "spatial_mask",
            Self::Gem { .. } => "gem",
            Self::Embedding { .. } => "embedding",
        }
    }

    pub fn writes_feature_map(&self) -> bool {
        matches!(self, Self::Conv(_) | Self::MaxPool(_) | Self::Cin | Self::Normalise | Self::SpatialMask { .. })
    }
}

#[derive(Clone)]
pub(crate) struct Step {
    /// The graph node that it came from.
    pub node: String,
    pub operator: Operator,
    pub inputs: Vec<Value>,
    pub output: Value,
}

impl Step {
    /// The multiplications and additions of one image's matrix products.
    pub fn flops(&self) -> u64 {
        let Operator::Conv(conv) = &self.operator else { return 0 };
        let weights: usize = conv.filters.iter().map(|filter| filter.weight.len()).sum();
        2 * weights as u64 * self.output.shape.pixels() as u64
    }
}
