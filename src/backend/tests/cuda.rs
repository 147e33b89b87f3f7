//! The CUDA kernels, each on buffers of its own so that a stray access is caught.

use bytemuck::Pod;
use half::f16;

use super::cases::{self, BATCH, Case, DOMAIN_ROWS};
use super::{FP16_TOLERANCE, FP32_TOLERANCE, assert_none, mismatch};
use crate::backend::Job;
use crate::backend::cuda::context::{Address, Bindings, Context, Launch};
use crate::backend::cuda::conv::{Cells, PackedConv};
use crate::backend::cuda::kernel;
use crate::backend::cuda::resize::Resizer;
use crate::model::InputSpec;
use crate::model::graph::{Shape, Window};
use crate::pixels::{Crop, Image, PixelFormat, Region, ResizeFilter};
use crate::plan::Operator;
use crate::synthetic;

fn run(context: &Context, launch: &Launch) {
    // SAFETY: every test allocates the launch's buffers at their full size.
    unsafe { context.enqueue(&context.function(launch.kernel).unwrap(), launch) }.unwrap();
    context.synchronize().unwrap();
}

fn download<T: Pod>(address: Address, len: usize) -> Vec<T> {
    let mut values = vec![T::zeroed(); len];
    // SAFETY: callers allocated `len` values there, and have just used the context on this thread.
    unsafe { cudarc::driver::result::memcpy_dtoh_sync(&mut values, address) }.unwrap();
    values
}

/// Pads the three-channel image into the cells that its convolution reads.
fn in_cells(values: &[f32], shape: Shape, cells: Cells) -> Vec<f32> {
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

#[test]
#[ignore = "needs a CUDA driver"]
fn the_resize_kernel_matches_the_host_bit_for_bit() {
    let mut context = Context::open(0).unwrap();
    let (small, huge) = (synthetic::picture(1, 90, 70), synthetic::picture(2, 2000, 1200));
    let frame = Image::with_pitch(&small, 85, 70, 270, PixelFormat::Bgr).unwrap();
    let cut = |left, top, width, height| Crop::new(frame, Region { left, top, width, height }).unwrap();
    let too_large_to_upload = Crop::whole(Image::new(&huge, 2000, 1200, PixelFormat::Rgb).unwrap());
    let overlapping = [cut(3, 5, 80, 60), cut(10, 1, 13, 31), cut(20, 20, 5, 50)];
    let crops = [&overlapping[..], &[too_large_to_upload, cut(0, 0, 1, 1), cut(60, 61, 25, 9)]].concat();
    let jobs: Vec<_> = crops.iter().enumerate().map(|(domain_row, &crop)| Job { crop, domain_row }).collect();

    for (resize, stride) in [(ResizeFilter::PillowBilinear, 2), (ResizeFilter::PillowBicubic, 1)] {
        // With this mean and std the output is the level itself.
        let input = InputSpec { height: 31, width: 13, mean: [0.0; 3], std: [1.0 / 255.0; 3], resize };
        let shape = Shape { height: 31, width: 13, channels: 3 };
        let resizer = Resizer { cells: Cells::new(shape, Window { height: 3, width: 3, stride, padding: 1 }), input };
        let mut staged = vec![0; resizer.capacity(jobs.len())];
        let used = resizer.stage(&jobs, &mut staged).unwrap();
        assert!(used < 40_000, "overlapping crops share their pixels, and the large one shrinks: {used}");

        let (bucket, len) = (jobs.len() + 1, resizer.image_len());
        let upload = context.upload(&staged[..used]).unwrap();
        let (output, rows) = (context.reserve(2 * bucket * len).unwrap(), context.reserve(4 * bucket).unwrap());
        run(&context, &resizer.launch(upload, jobs.len(), bucket, output, rows));

        assert_eq!(download::<i32>(rows, bucket), [0, 1, 2, 3, 4, 5, 5]);
        for (crop, found) in crops.iter().zip(download::<f16>(output, bucket * len).chunks(len)) {
            let levels: Vec<_> = resizer.input.resized(crop).into_iter().map(f32::from).collect();
            let found: Vec<_> = found.iter().copied().map(f32::from).collect();
            assert!(found == in_cells(&levels, shape, resizer.cells), "{resize:?} of {crop:?}");
        }
    }
}
