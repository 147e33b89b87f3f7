//! The host's side of `kernels/`, with a module for each of its folders.
//!
//! Each step is bound to its kernel: its constants are uploaded once, and then a launch can be described for any batch.

mod cfd;
mod hopper;
pub(crate) mod input;
pub(crate) mod integer;
pub(crate) mod interface;
pub(crate) mod maps;
pub(crate) mod matching;
mod primitives;
pub(crate) mod products;
mod transformer;

use self::interface::Levels;
use self::maps::{pool, rescale};
use super::context::{Context, Kernel, Variants};
use super::fault::Result;
use crate::model::graph::Shape;
use crate::plan::{Operator, Step};

pub(crate) fn prepare(context: &mut Context, step: &Step) -> Result<Variants> {
    let (from, to, levels) = (step.inputs[0].shape, step.output.shape, Levels::of(step.output));
    let only: Kernel = match &step.operator {
        Operator::Conv(product) => return products::prepare(context, product, step),
        Operator::IntegerConv(product) => return integer::conv(context, product, step),
        Operator::Round => maps::round(to, levels),
        &Operator::MaxPool(window) => pool::max_pool(window, from, to, levels),
        Operator::Csbn(norm) => cfd::csbn(context, norm, from)?,
        Operator::Split { excitations, cin } => cfd::split(context, excitations, cin)?,
        Operator::Cin => cfd::cin(from, levels),
        Operator::Normalise => cfd::normalise(from, levels),
        Operator::PixelSummary => cfd::pixel_summary(from),
        Operator::SpatialMask { gate, is_complement } => cfd::spatial_mask(context, gate, *is_complement, from)?,
        &Operator::Pool { pooling, as_vector } => pool::global(pooling, as_vector, from),
        Operator::Depthwise(filter) => maps::depthwise(context, filter, from, to)?,
        Operator::Standardise(norm) => rescale::standardise(context, norm, from)?,
        Operator::Gate(gate) => rescale::gate(context, gate, from)?,
        Operator::Rescale(activation) => rescale::apply(context, activation.as_ref(), from)?,
        Operator::NormaliseImage { norm, stem } => input::normalise(norm, products::Cells::new(from, *stem), from),
        Operator::Gram => maps::gram(Shape { channels: to.channels, ..from }),
        Operator::Spread => maps::spread(to),
        Operator::Concat => maps::concat(from, to),
        Operator::Tokens(tokens) => transformer::tokens(context, tokens, from, to)?,
        Operator::LayerNorm { affine, epsilon } => transformer::layer_norm(context, affine, *epsilon, to, levels)?,
        &Operator::Attention { head_size } => {
            transformer::attention(to, levels, head_size, context.gpu.multiprocessors)
        }
        Operator::Select { tokens, as_vector } => transformer::select(context, tokens, *as_vector, from)?,
        Operator::Route(router) => matching::route(context, router, from.channels)?,
        Operator::Embedding { neck } => maps::embedding(context, neck)?,
    };
    Ok(Box::new(move |bound| Ok(vec![only(&bound[0])])))
}
