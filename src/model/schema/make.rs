//! Makes operators in the one spelling that writers use. A field of a later format version is left out unless it is needed.

use super::{Activation, Affine, Conv, Linear, Op, Padding};
use crate::model::graph::{self, USUAL_HEAD_SIZE, Window};

impl From<graph::Padding> for Padding {
    fn from(padding: graph::Padding) -> Self {
        let graph::Padding { rows: [top, bottom], columns: [left, right] } = padding;
        if padding == graph::Padding::even(top) { Self::Even(top) } else { Self::Sides([top, left, bottom, right]) }
    }
}

impl Op {
    pub fn conv(Affine { weight, bias }: Affine, window: Window, groups: usize) -> Self {
        let (stride, padding, dilation) =
            (window.stride, window.padding.into(), Some(window.dilation).filter(|&by| by > 1));
        Self::Conv(Conv {
            weight,
            bias,
            stride,
            padding,
            dilation,
            groups: Some(groups),
            residual: None,
            activation: None,
        })
    }

    pub fn linear(Affine { weight, bias }: Affine) -> Self {
        Self::Linear(Linear { weight, bias, residual: None, activation: None })
    }

    pub fn affine(Affine { weight, bias }: Affine) -> Self {
        Self::Affine { weight, bias, residual: None, activation: None }
    }

    pub fn max_pool(window: Window, ceil: bool) -> Self {
        Self::MaxPool { kernel: window.height, stride: window.stride, padding: window.padding.into(), ceil: Some(ceil) }
    }

    pub fn average_pool(window: Window) -> Self {
        Self::AveragePool { kernel: window.height, stride: window.stride, padding: window.padding.into() }
    }

    pub fn instance_norm(Affine { weight, bias }: Affine, epsilon: f32, is_across_channels: bool) -> Self {
        let across_channels = is_across_channels.then_some(true);
        Self::InstanceNorm { weight, bias, epsilon, across_channels, residual: None, activation: None }
    }

    pub fn layer_norm(Affine { weight, bias }: Affine, epsilon: f32) -> Self {
        Self::LayerNorm { weight, bias, epsilon }
    }

    pub fn gate([fc1, fc2]: [Affine; 2], hidden: Activation, is_hard: bool) -> Self {
        let (hidden_activation, hard) =
            (Some(hidden).filter(|hidden| *hidden != Activation::Relu), is_hard.then_some(true));
        Self::Gate { fc1, fc2, hidden_activation, hard, residual: None, activation: None }
    }

    pub fn context_gate(Affine { weight, bias }: Affine, epsilon: f32, groups: usize) -> Self {
        Self::ContextGate { weight, bias, epsilon, groups, residual: None, activation: None }
    }

    pub fn attention(heads: usize, head_size: usize) -> Self {
        Self::Attention { heads, head_size: Some(head_size).filter(|&size| size != USUAL_HEAD_SIZE) }
    }

    /// The operator, followed by a sum with the node `summand` and by `function`. There is none if it cannot take them.
    pub fn followed_by(mut self, summand: Option<String>, function: Option<Activation>) -> Option<Self> {
        match &mut self {
            Self::Conv(Conv { residual, activation, .. })
            | Self::Linear(Linear { residual, activation, .. })
            | Self::Affine { residual, activation, .. }
            | Self::InstanceNorm { residual, activation, .. }
            | Self::Gate { residual, activation, .. }
            | Self::ContextGate { residual, activation, .. } => (*residual, *activation) = (summand, function),
            _ if summand.is_some() || function.is_some() => return None,
            _ => {}
        }
        Some(self)
    }
}
