//! The launch for `kernels/stem.cu`.

use bytemuck::{Pod, Zeroable};

use super::packing::{CHUNK, SLAB, Source};
use super::{Arguments, Rectified};
use crate::backend::cuda::context::{Context, Launch, Variants};
use crate::error::Result;
use crate::model::graph::{Shape, Window};

const CHANNELS: usize = 64;
const THREADS: usize = 256;
const POOLED_HEIGHT: usize = 7;
const POOLED_WIDTH: usize = 8;

pub(crate) fn suits(conv: Rectified, pool: Window) -> bool {
    let source = Source::new(conv.step.inputs[0].shape, conv.window(0));
    let has_a_slab_in_each_row = (source.channels as usize, source.kernel_width as usize) == (CHUNK, SLAB / CHUNK);
    has_a_slab_in_each_row
        && conv.channels() == CHANNELS
        && matches!(pool, Window { height: 3, width: 3, stride: 2, .. })
}

pub(crate) fn with_pool(context: &mut Context, conv: Rectified, pool: Window, pooled: Shape) -> Result<Variants> {
    #[repr(C)]
    #[derive(Clone, Copy, Pod, Zeroable)]
    struct StemArguments {
        conv: Arguments,
        pooled_size: [u32; 2],
        pool_padding: u64,
    }
    let constants = Arguments::upload(context, conv.conv, conv.step, CHANNELS)?;
    Ok(Box::new(move |bound| {
        let arguments = StemArguments {
            conv: Arguments { output: bound[1].output, ..constants.bind(&bound[0]) },
            pooled_size: [pooled.height as u32, pooled.width as u32],
            pool_padding: pool.padding as u64,
        };
        let grid = [pooled.width.div_ceil(POOLED_WIDTH), pooled.height.div_ceil(POOLED_HEIGHT), bound[0].batch];
        Ok(vec![Launch::new("stem_pool", grid, THREADS, arguments)])
    }))
}
