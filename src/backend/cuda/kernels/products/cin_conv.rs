//! Launches for `cin_conv.cu`, here and in `hopper/`.

use super::tiles::Family;
use super::{Rectified, chain};
use crate::backend::cuda::context::{Bindings, CodePath, Context, Variants};
use crate::backend::cuda::fault::Result;
use crate::backend::cuda::kernels::hopper::{Operand, tensor_map};
use crate::backend::cuda::kernels::interface::chain::WARP_ROWS;
use crate::backend::cuda::kernels::interface::gemm::{CHANNEL_GROUP, SLAB};
use crate::backend::cuda::kernels::interface::hopper::{DEPTH, WARPGROUP_ROWS};
use crate::backend::cuda::kernels::interface::{CinConvArgs, ConvArgs, HopperCinConvArgs};
use crate::plan::table;

pub(crate) fn tiles(context: &Context, conv: Rectified) -> Option<Family> {
    let family = Family::cin_conv(context.code_path == CodePath::Hopper, conv.channels())?;
    // The rows of a warp, or of a warpgroup, share one image's coefficients.
    let (rows, depth) = if family.is_hopper { (WARPGROUP_ROWS, DEPTH) } else { (WARP_ROWS, SLAB) };
    let input = conv.step.inputs[0].shape;
    (input.pixels().is_multiple_of(rows) && input.channels.is_multiple_of(depth)).then_some(family)
}

impl CinConvArgs {
    pub(crate) fn bind(conv: ConvArgs, bound: &[Bindings], stores_even_pixels_only: bool) -> Self {
        Self {
            conv: ConvArgs { output: bound[1].output, ..conv.bind(&bound[0]) },
            moments: bound[0].inputs[1],
            split: bound[0].inputs[2],
            module_output: bound[0].output,
            skipped_bits: stores_even_pixels_only.into(),
        }
    }
}

pub(crate) fn prepare(
    context: &mut Context,
    family: Family,
    conv: Rectified,
    stores_even_pixels_only: bool,
) -> Result<Variants> {
    let weights = chain::weights(context, conv, Operand::Registers);
    let constants = ConvArgs::with_weights(context, conv.conv, conv.step, &weights, conv.channels())?;
    let (channels, multiprocessors) = (conv.step.inputs[0].shape.channels, context.gpu.multiprocessors);
    Ok(Box::new(move |bound| {
        let fused = CinConvArgs::bind(constants, bound, stores_even_pixels_only);
        let first_rows = |table, rows: usize, used: usize| {
            tensor_map::matrix(table, [2 * channels, bound[0].batch * rows], [2 * DEPTH, used])
        };
        chain::launches(&family, multiprocessors, &fused.conv, fused, |rows| {
            Ok(HopperCinConvArgs {
                input: tensor_map::matrix(
                    fused.conv.main.map,
                    [channels, fused.conv.rows as usize],
                    [CHANNEL_GROUP, rows],
                )?,
                moments: first_rows(fused.moments, table::MOMENT_ROWS, table::COEFFICIENT_ROWS)?,
                split: first_rows(fused.split, table::SPLIT_ROWS, table::SPLIT_ROWS)?,
                fused,
            })
        })
    }))
}
