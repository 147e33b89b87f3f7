//! Launches for `kernels/transformer/`.

use super::interface::attend::WARP_QUERIES;
use super::interface::{ATTENTION_VARIANTS, AttentionArgs, CHUNK, LayerNormArgs, Levels, SelectArgs, TokensArgs, WARP};
use super::primitives::size;
use crate::backend::cuda::context::{Context, Kernel, Launch};
use crate::backend::cuda::fault::Result;
use crate::model::graph::{Affine, Shape, Tokens};

const THREADS: usize = 128;
const VALUES_PER_BLOCK: usize = CHUNK * THREADS;

pub(super) fn tokens(context: &mut Context, tokens: &Tokens, from: Shape, to: Shape) -> Result<Kernel> {
    let constants = TokensArgs {
        offsets: context.upload(&tokens.offsets)?,
        domain_offsets: if tokens.offset_tokens > 0 { context.upload(&tokens.domain_offsets)? } else { 0 },
        tokens: to.pixels() as i32,
        channels: to.channels as i32,
        leading: (to.pixels() - from.pixels()) as i32,
        offset_tokens: tokens.offset_tokens as i32,
        ..bytemuck::Zeroable::zeroed()
    };
    Ok(Box::new(move |bound| {
        let arguments =
            TokensArgs { patches: bound.inputs[0], domain_rows: bound.domain_rows, output: bound.output, ..constants };
        Launch::new("tokens", [to.len().div_ceil(VALUES_PER_BLOCK), bound.batch, 1], THREADS, arguments)
    }))
}

pub(super) fn select(context: &mut Context, selection: &[usize], as_vector: bool, from: Shape) -> Result<Kernel> {
    let (selected, blocks) = (selection.len() as i32, (selection.len() * from.channels).div_ceil(VALUES_PER_BLOCK));
    let selection = context.upload(&selection.iter().map(|&token| token as i32).collect::<Vec<_>>())?;
    let ((tokens, channels), is_output_fp16) = (size(from), (!as_vector).into());
    Ok(Box::new(move |bound| {
        let (input, output) = (bound.inputs[0], bound.output);
        let arguments = SelectArgs { input, selection, output, tokens, channels, selected, is_output_fp16 };
        Launch::new("select_tokens", [blocks, bound.batch, 1], THREADS, arguments)
    }))
}

pub(super) fn layer_norm(
    context: &mut Context,
    affine: &Affine,
    epsilon: f32,
    shape: Shape,
    levels: Levels,
) -> Result<Kernel> {
    let (weight, bias) = (context.upload(&affine.weight)?, context.upload(&affine.bias)?);
    Ok(Box::new(move |bound| {
        let (input, output, rows) = (bound.inputs[0], bound.output, bound.batch * shape.pixels());
        let (channels, epsilon) = (shape.channels as i32, epsilon.into());
        let arguments = LayerNormArgs { input, weight, bias, output, levels, rows: rows as i32, channels, epsilon };
        Launch::new("layer_norm", [rows.div_ceil(THREADS / WARP), 1, 1], THREADS, arguments)
    }))
}

pub(super) fn attention(to: Shape, levels: Levels, head_size: usize, multiprocessors: usize) -> Kernel {
    let variant = ATTENTION_VARIANTS.iter().find(|it| head_size == it.head || head_size < it.head && it.is_padded == 1);
    let variant = variant.expect("the last variant holds the largest head");
    let ((tokens, channels), score_scale) = (size(to), std::f32::consts::LOG2_E / (head_size as f32).sqrt());
    Box::new(move |bound| {
        let (heads, all_warps) = (to.channels / head_size, to.pixels().div_ceil(WARP_QUERIES));
        // Large blocks share the keys, and small ones spread a small batch.
        let shares = all_warps.div_ceil(if heads * bound.batch < multiprocessors { 3 } else { variant.warps });
        let warps = all_warps.div_ceil(shares);
        let (input, output, head_size) = (bound.inputs[0], bound.output, head_size as i32);
        let arguments = AttentionArgs { input, output, levels, tokens, channels, head_size, score_scale };
        // A stage has keys and values.
        let rows = variant.stages * 2 * variant.keys + warps * WARP_QUERIES;
        Launch::new(variant.name, [shares, heads, bound.batch], WARP * warps, arguments)
            .with_shared_bytes(rows * variant.head * size_of::<half::f16>())
    })
}
