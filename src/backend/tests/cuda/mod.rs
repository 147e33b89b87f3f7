//! The CUDA kernels, each on buffers of its own so that a stray access is caught.

mod fusion;
mod properties;

use std::collections::BTreeSet;

use bytemuck::Pod;
use half::f16;

use super::cases::{self, BATCH, Case, DOMAIN_ROWS};
use super::{FP16_TOLERANCE, FP32_TOLERANCE, assert_none, mismatch};
use crate::backend::cuda::context::{Address, Bindings, CodePath, Context, Launch};
use crate::backend::cuda::kernels::{self, products::Cells};
use crate::model::graph::Shape;
use crate::plan::{Operator, Step, Value};

pub(super) fn run(context: &Context, launch: &Launch) {
    // SAFETY: every test allocates the launch's buffers at their full size.
    unsafe { context.run(launch) }.unwrap();
}

pub(super) fn download<T: Pod>(context: &Context, address: Address, len: usize) -> Vec<T> {
    // SAFETY: callers allocated `len` values there.
    unsafe { context.read(address, len) }.unwrap()
}

/// Pads the three-channel image into the cells that its convolution reads.
pub(super) fn in_cells(values: &[f32], shape: Shape, cells: Cells) -> Vec<f32> {
    let mut padded = vec![0.0; values.len() / shape.len() * cells.len(shape.height)];
    let stacked = Shape { height: values.len() / shape.len() * shape.height, ..shape };
    cells.places(stacked).zip(values).for_each(|(place, &value)| padded[place] = value);
    padded
}

/// How the image is laid out, if `step` reads it.
fn cells_of(step: &Step) -> Option<Cells> {
    let window = match &step.operator {
        Operator::Conv(conv) => conv.filters[0].window,
        Operator::NormaliseImage { stem, .. } => *stem,
        _ => return None,
    };
    step.inputs[0].is_image().then(|| Cells::new(step.inputs[0].shape, window))
}

/// `reader` decides how the image is laid out.
fn upload(context: &mut Context, reader: &Step, value: Value, values: &[f32]) -> Address {
    if let Some(levels) = value.levels {
        return context.upload(&levels.round(values)).unwrap();
    }
    match cells_of(reader) {
        Some(cells) if value.is_image() => context.upload_as_fp16(&in_cells(values, value.shape, cells)),
        _ if value.is_feature_map => context.upload_as_fp16(values),
        _ => context.upload(values),
    }
    .unwrap()
}

/// Overwrites a value with infinities, or their bytes, so that what a kernel skips is seen.
fn poison(context: &Context, value: Value, address: Address) {
    let len = BATCH * value.shape.len();
    let (halves, floats) = (vec![f16::INFINITY; len], vec![f32::INFINITY; len]);
    let bytes: &[u8] = if value.is_feature_map { bytemuck::cast_slice(&halves) } else { bytemuck::cast_slice(&floats) };
    // SAFETY: callers allocated the value for a batch there.
    unsafe { context.write(address, &bytes[..len * value.number_bytes(2)]) }.unwrap();
}

fn reserve(context: &mut Context, value: Value) -> Address {
    let address = context.reserve(BATCH * value.shape.len() * value.number_bytes(2)).unwrap();
    context.synchronize().unwrap();
    address
}

fn read(context: &Context, value: Value, address: Address) -> Vec<f32> {
    let len = BATCH * value.shape.len();
    if let Some(levels) = value.levels {
        levels.values(&download(context, address, len))
    } else if value.is_feature_map {
        download::<f16>(context, address, len).into_iter().map(f32::from).collect()
    } else {
        download(context, address, len)
    }
}

/// Runs every variant of every case. Returns the names of the kernels.
fn check(cases: &[Case]) -> BTreeSet<&'static str> {
    let mut context = Context::open(0).unwrap();
    // Persistent blocks then take several tiles.
    context.gpu.multiprocessors = 2;
    let domain_rows = context.upload(&DOMAIN_ROWS.map(|row| row as i32)).unwrap();
    let (mut failures, mut kernels) = (Vec::new(), BTreeSet::new());
    for case @ Case { step, .. } in cases {
        let variants = kernels::prepare(&mut context, step).unwrap();
        let inputs: Vec<_> = step
            .inputs
            .iter()
            .zip(&case.inputs)
            .map(|(&value, values)| upload(&mut context, step, value, values))
            .collect();
        let cells = cells_of(step).filter(|_| step.output.is_image());
        let in_memory = |cells: Cells| Shape { width: cells.width, channels: cells.channels(), ..step.output.shape };
        let stored = Value { shape: cells.map_or(step.output.shape, in_memory), ..step.output };
        let (output, mut first_bits) = (reserve(&mut context, stored), None);
        for launch in variants(&[Bindings { batch: BATCH, inputs: &inputs, output, domain_rows }]).unwrap() {
            poison(&context, stored, output);
            run(&context, &launch);
            let mut found = read(&context, stored, output);
            if let Some(cells) = cells {
                let stacked = Shape { height: BATCH * stored.shape.height, ..step.output.shape };
                let pixels: Vec<_> = cells.places(stacked).map(|place| found[place]).collect();
                assert_eq!(bits(&found), bits(&in_cells(&pixels, stacked, cells)), "the rest of each cell is zeros");
                found = pixels;
            }
            let failure = match first_bits.replace(bits(&found)) {
                Some(earlier) => {
                    (earlier != bits(&found)).then(|| format!("{}: differs from another variant", step.node))
                }
                None => {
                    let mut images = found.chunks(step.output.shape.len()).enumerate();
                    images.find_map(|(image, found)| mismatch(case, image, found, tolerance(step, &launch)))
                }
            };
            failures.extend(failure.map(|failure| format!("{}: {failure}", launch.kernel)));
            kernels.insert(launch.kernel);
        }
    }
    assert_none(&failures);
    kernels
}

fn bits(values: &[f32]) -> Vec<u32> {
    values.iter().map(|value| value.to_bits()).collect()
}

fn tolerance(step: &Step, launch: &Launch) -> f64 {
    // These round their weights or their low-rank sums to fp16 on the way, too.
    let roundings = if launch.kernel.starts_with("attention") || launch.kernel.starts_with("lora") { 3.0 } else { 1.0 };
    if step.output.is_feature_map { roundings * FP16_TOLERANCE } else { FP32_TOLERANCE }
}

#[test]
#[ignore = "needs a CUDA driver"]
fn every_variant_of_every_kernel_matches_the_reference() {
    let kernels = check(&cases::all());
    let products = kernels.iter().filter(|kernel| kernel.starts_with("conv") || kernel.starts_with("lora")).count();
    assert_eq!(products, if Context::open(0).unwrap().code_path == CodePath::Hopper { 26 } else { 10 }, "{kernels:?}");
    assert_eq!(kernels.iter().filter(|kernel| kernel.starts_with("integer_conv")).count(), 4, "{kernels:?}");
    assert!(kernels.contains("csbn") && kernels.contains("csbn_narrow"));
}

#[test]
#[ignore = "needs a CUDA driver"]
fn kernels_pass_an_overflow_on() {
    check(&cases::with_overflow());
}
