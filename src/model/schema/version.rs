//! Which version of the format a node needs. Writers take the lowest, and readers hold a file to the one that it states.

use super::{Activation, LARGE_PATCH, Node, Op, Padding};

impl Node {
    /// The first thing that it uses of version 2, if any.
    pub fn needs_version_2(&self) -> Option<&'static str> {
        let first = |uses: &[(bool, &'static str)]| uses.iter().find(|(is_used, _)| *is_used).map(|&(_, what)| what);
        let uneven = |padding: &Padding| (matches!(padding, Padding::Sides(_)), "a list of paddings");
        let beyond = |old: &[Activation], activation: &Option<Activation>| {
            (activation.as_ref().is_some_and(|activation| !old.contains(activation)), "its activation")
        };
        let (of_products, of_others) = (&[Activation::Relu, Activation::Gelu][..], &[Activation::Relu][..]);
        match &self.op {
            Op::Conv(conv) => first(&[
                uneven(&conv.padding),
                (conv.dilation.is_some(), "`dilation`"),
                (conv.stride == LARGE_PATCH, "its stride"),
                beyond(if conv.groups.unwrap_or(1) > 1 { of_others } else { of_products }, &conv.activation),
            ]),
            Op::Linear(linear) => first(&[beyond(of_products, &linear.activation)]),
            Op::MaxPool { padding, .. } | Op::AveragePool { padding, .. } => first(&[uneven(padding)]),
            Op::Affine { activation, .. } => first(&[beyond(of_others, activation)]),
            Op::InstanceNorm { across_channels, activation, .. } => first(&[
                (across_channels.is_some(), "`across_channels`"),
                (self.input == "image", "a norm of the image"),
                beyond(of_others, activation),
            ]),
            Op::Gate { hidden_activation, hard, activation, .. } => first(&[
                (hidden_activation.is_some(), "`hidden_activation`"),
                (hard.is_some(), "`hard`"),
                beyond(&[], activation),
            ]),
            Op::Tokens(tokens) => first(&[
                (tokens.prefix.is_some(), "`prefix`"),
                (tokens.class_token.is_none(), "leaving out `class_token`"),
                (tokens.domain_offsets.is_some(), "`domain_offsets`"),
            ]),
            Op::Attention { head_size, .. } => head_size.map(|_| "`head_size`"),
            Op::ContextGate { .. } | Op::Select { .. } => Some("its operator"),
            Op::NonLocal {} | Op::Concat { .. } | Op::GlobalPool { .. } | Op::Cfd { .. } | Op::Gem { .. } => None,
            Op::LayerNorm { .. } | Op::ClassToken {} | Op::Embedding { .. } => None,
        }
    }
}
