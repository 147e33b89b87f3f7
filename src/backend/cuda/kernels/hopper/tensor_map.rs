//! The descriptions through which Hopper's TMA reads feature maps.

use cudarc::driver::sys::{
    self, CUtensorMap, CUtensorMapDataType, CUtensorMapFloatOOBfill, CUtensorMapInterleave, CUtensorMapL2promotion,
    CUtensorMapSwizzle,
};

use crate::backend::cuda::context::Address;
use crate::backend::cuda::driver::driver_version;
use crate::backend::cuda::fault::{DriverResult, Result};
use crate::backend::cuda::kernels::interface::hopper::DEPTH;
use crate::backend::cuda::kernels::interface::{ConvSource, TensorMap};

const HALVES: CUtensorMapDataType = CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_FLOAT16;
const PLAIN: CUtensorMapInterleave = CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE;
const WHOLE_LINES: CUtensorMapL2promotion = CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_128B;
const ZEROS: CUtensorMapFloatOOBfill = CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE;
const TASK: &str = "describing a tensor";

/// Only the boxes that `wgmma` reads are swizzled.
fn swizzle(box_columns: usize) -> CUtensorMapSwizzle {
    match box_columns {
        DEPTH => CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_128B,
        _ => CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_NONE,
    }
}

/// Sizes are columns, then rows.
pub(crate) fn matrix(address: Address, size: [usize; 2], box_size: [usize; 2]) -> Result<TensorMap> {
    let (mut map, size, steps) = (CUtensorMap { opaque: [0; 16] }, size.map(|n| n as u64), [1, 1]);
    let (pitch, swizzle, box_size) = (2 * size[0], swizzle(box_size[0]), box_size.map(|n| n as u32));
    let (address, size, box_size, steps) = (address as *mut _, size.as_ptr(), box_size.as_ptr(), steps.as_ptr());
    // SAFETY: each array has the length that a rank of 2 asks for, and the driver does not follow `address`.
    let status = unsafe {
        sys::cuTensorMapEncodeTiled(
            &mut map,
            HALVES,
            2,
            address,
            size,
            &pitch,
            box_size,
            steps,
            PLAIN,
            swizzle,
            WHOLE_LINES,
            ZEROS,
        )
    };
    status.result().during(TASK).map(|()| TensorMap { opaque: map.opaque })
}

/// The rows of A, `pixels` at a time.
pub(crate) fn windows(source: &ConvSource, batch: usize, pixels: usize) -> Result<TensorMap> {
    let [channels, width, height] = [source.pitch, source.width, source.height].map(|n| n as usize);
    let stride = source.stride_y;
    if source.is_matrix != 0 {
        return matrix(source.map, [channels, batch * height * width], [DEPTH, pixels]);
    }
    let mut map = CUtensorMap { opaque: [0; 16] };
    let size = [channels, width, height, batch].map(|n| n as u64);
    let bytes_within = |axes: usize| 2 * size[..axes].iter().product::<u64>();
    let (pitches, steps) = ([1, 2, 3].map(bytes_within), [1, stride as u32, stride as u32, 1]);
    let lower = [-source.padding_x, -source.padding_y];
    let upper = [source.end_padding_x + 1 - source.kernel_width, source.end_padding_y + 1 - source.kernel_height];
    // SAFETY: each array has the length that a rank of 4 asks for, and the driver does not follow the address.
    let status = unsafe {
        sys::cuTensorMapEncodeIm2col(
            &mut map,
            HALVES,
            4,
            source.map as *mut _,
            size.as_ptr(),
            pitches.as_ptr(),
            lower.as_ptr(),
            upper.as_ptr(),
            DEPTH as u32,
            pixels as u32,
            steps.as_ptr(),
            PLAIN,
            swizzle(DEPTH),
            WHOLE_LINES,
            ZEROS,
        )
    };
    status.result().during(TASK)?;
    // Drivers up to 13.1 set a bit that is wrong for tensors under 128 KiB. NVIDIA's own libraries clear it.
    if bytes_within(4) < 128 * 1024 && driver_version()? <= (13, 1) {
        map.opaque[1] &= !(1 << 21);
    }
    Ok(TensorMap { opaque: map.opaque })
}
