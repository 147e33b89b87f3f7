//! The CUDA kernels, each on buffers of its own so that a stray access is caught.

use bytemuck::Pod;
use half::f16;

use super::cases::{self, BATCH, Case, DOMAIN_ROWS};
use super::{FP16_TOLERANCE, FP32_TOLERANCE, assert_none, mismatch};
use crate::backend::cuda::context::{Address, Bindings, Context, Launch};
use crate::backend::cuda::conv::{Cells, PackedConv};
use crate::backend::cuda::kernel;
use crate::model::graph::Shape;
use crate::plan::Operator;

pub(super) fn run(context: &Context, launch: &Launch) {
    // SAFETY: every test allocates the launch's buffers at their full size.
    unsafe { context.enqueue(&context.function(launch.kernel).unwrap(), launch) }.unwrap();
    context.synchronize().unwrap();
}

pub(super) fn download<T: Pod>(address: Address, len: usize) -> Vec<T> {
    let mut values = vec![T::zeroed(); len];
    // SAFETY: callers allocated `len` values there, and have just used the context on this thread.
    unsafe { cudarc::driver::result::memcpy_dtoh_sync(&mut values, address) }.unwrap();
    values
}

/// Pads the three-channel image into the cells that its convolution reads.
pub(super) fn in_cells(values: &[f32], shape: Shape, cells: Cells) -> Vec<f32> {
    let padded = |values: Vec<f32>, len| values.into_iter().chain(std::iter::repeat(0.0)).take(len);
    let pad_row = |row: &[f32]| {
        let pixels = row.chunks(shape.channels).flat_map(|pixel| padded(pixel.to_vec(), cells.channels_per_pixel));
        padded(pixels.collect(), cells.width * cells.channels())
    };
    values.chunks(shape.width * shape.channels).flat_map(pad_row).collect()
}

fn upload_inputs(context: &mut Context, case: &Case) -> Vec<Address> {
    let upload = |(value, values): (&crate::plan::Value, &Vec<f32>)| match &case.step.operator {
        Operator::Conv(conv) if value.shape.channels == 3 => {
            context.upload_as_fp16(&in_cells(values, value.shape, Cells::new(value.shape, conv.filters[0].window)))
        }
        _ if value.is_feature_map => context.upload_as_fp16(values),
        _ => context.upload(values),
    };
    case.step.inputs.iter().zip(&case.inputs).map(upload).map(Result::unwrap).collect()
}

fn failure(context: &mut Context, case: &Case, launch_into: impl FnOnce(Address) -> Launch) -> Option<String> {
    let (len, is_fp16) = (case.step.output.shape.len(), case.step.output.is_feature_map);
    let unwritten = vec![f32::INFINITY; BATCH * len];
    let output = if is_fp16 { context.upload_as_fp16(&unwritten) } else { context.upload(&unwritten) }.unwrap();
    let launch = launch_into(output);
    run(context, &launch);
    // These round their weights or their low-rank sums to fp16 on the way, too.
    let roundings = if launch.kernel == "attention" || launch.kernel.starts_with("lora") { 3.0 } else { 1.0 };
    let (found, tolerance) = match is_fp16 {
        true => (download::<f16>(output, BATCH * len).into_iter().map(f32::from).collect(), roundings * FP16_TOLERANCE),
        false => (download::<f32>(output, BATCH * len), FP32_TOLERANCE),
    };
    let mismatch = found.chunks(len).enumerate().find_map(|(image, found)| mismatch(case, image, found, tolerance));
    mismatch.map(|mismatch| format!("{}: {mismatch}", launch.kernel))
}

fn failures(cases: &[Case]) -> Vec<String> {
    let mut context = Context::open(0).unwrap();
    let domain_rows = context.upload(&DOMAIN_ROWS.map(|row| row as i32)).unwrap();
    let of_case = |case: &Case| {
        let (inputs, kernel) = (upload_inputs(&mut context, case), kernel::prepare(&mut context, &case.step).unwrap());
        failure(&mut context, case, |output| kernel(&Bindings { batch: BATCH, inputs: &inputs, output, domain_rows }))
    };
    cases.iter().filter_map(of_case).collect()
}

#[test]
#[ignore = "needs a CUDA driver"]
fn kernels_match_the_reference() {
    assert_none(&failures(&cases::all()));
}

#[test]
#[ignore = "needs a CUDA driver"]
fn kernels_pass_an_overflow_on() {
    assert_none(&failures(&cases::with_overflow()));
}

#[test]
#[ignore = "needs a CUDA driver"]
fn every_convolution_tile_matches_the_reference() {
    let mut context = Context::open(0).unwrap();
    let (mut failures, mut runs) = (Vec::new(), std::collections::HashMap::<_, usize>::new());
    for case in cases::all() {
        let Operator::Conv(conv) = &case.step.operator else { continue };
        let packed = PackedConv::new(&mut context, conv, &case.step.inputs, case.step.output.shape).unwrap();
        let inputs = upload_inputs(&mut context, &case);
        for &tile in packed.tiles(&inputs) {
            failures.extend(failure(&mut context, &case, |output| packed.launch_tile(tile, BATCH, &inputs, output)));
            *runs.entry(format!("{tile:?}")).or_default() += 1;
        }
    }
    assert_none(&failures);
    assert_eq!(runs.len(), 7, "{runs:?}");
}
