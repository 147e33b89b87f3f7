//! The launch for `stem.cu`.

use super::Rectified;
use crate::backend::cuda::context::{Context, Launch, Variants};
use crate::backend::cuda::fault::Result;
use crate::backend::cuda::kernels::interface::gemm::SLAB;
use crate::backend::cuda::kernels::interface::stem::{CHANNELS, MAX_HEIGHT, POOLED_HEIGHT, POOLED_WIDTH, THREADS};
use crate::backend::cuda::kernels::interface::{CHUNK, ConvArgs, ConvSource, Levels, StemArgs};
use crate::model::graph::Window;
use crate::plan::Value;

pub(crate) fn suits(conv: Rectified, pool: Window) -> bool {
    let source = ConvSource::new(conv.step.inputs[0].shape, conv.window(0));
    let has_a_slab_in_each_row = (source.channels as usize, source.kernel_width as usize) == (CHUNK, SLAB / CHUNK);
    has_a_slab_in_each_row
        && source.kernel_height as usize <= MAX_HEIGHT
        && source.dilation.value == 1
        && conv.channels() == CHANNELS
        && matches!(pool, Window { height: 3, width: 3, stride: 2, .. })
}

pub(crate) fn with_pool(context: &mut Context, conv: Rectified, pool: Window, pooled: Value) -> Result<Variants> {
    let (levels, pooled) = (Levels::of(pooled), pooled.shape);
    let constants = ConvArgs::upload(context, conv.conv, conv.step, CHANNELS)?;
    Ok(Box::new(move |bound| {
        let arguments = StemArgs {
            conv: ConvArgs { output: bound[1].output, ..constants.bind(&bound[0]) },
            levels,
            pooled_height: pooled.height as i32,
            pooled_width: pooled.width as i32,
            pool_padding_y: pool.padding.top() as i32,
            pool_padding_x: pool.padding.left() as i32,
        };
        let grid = [pooled.width.div_ceil(POOLED_WIDTH), pooled.height.div_ceil(POOLED_HEIGHT), bound[0].batch];
        Ok(vec![Launch::new("stem_pool", grid, THREADS, arguments)])
    }))
}
