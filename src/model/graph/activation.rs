//! The functions that end a layer. `docs/model-format.md` has their formulas.

use std::sync::Arc;

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Activation {
    Relu,
    Relu6,
    /// Each channel's slope below zero.
    Leaky(Arc<[f32]>),
    Elu {
        alpha: f32,
    },
    Gelu,
    /// x * sigmoid(linear * x + cubic * x³)
    Swish {
        linear: f32,
        cubic: f32,
    },
    HardSwish,
}

impl Activation {
    pub const SILU: Self = Self::Swish { linear: 1.0, cubic: 0.0 };
    pub const QUICK_GELU: Self = Self::Swish { linear: 1.702, cubic: 0.0 };
    /// (1 + tanh(z)) / 2 is sigmoid(2z), and z is √(2 / π) * (x + 0.044715 * x³).
    pub const GELU_TANH: Self = Self::Swish { linear: 1.595_769_2, cubic: 1.595_769_2 * 0.044_715 };

    /// The least value that `activation` lets through, if a lower bound is all that it is.
    pub fn as_floor(activation: Option<&Self>) -> Option<f32> {
        match activation {
            None => Some(f32::NEG_INFINITY),
            Some(Self::Relu) => Some(0.0),
            Some(_) => None,
        }
    }
}
