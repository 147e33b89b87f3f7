//! The survey of the kernels that are no step of a network. Each must give the host's very bits.

use bytemuck::Pod;
use half::f16;

use super::survey::KernelReport;
use crate::backend::Job;
use crate::backend::cuda::PinnedBuffer;
use crate::backend::cuda::context::{Address, Context, Launch};
use crate::backend::cuda::fault::Result;
use crate::backend::cuda::kernels::input::{Locator, Resizer, Whereabouts, fetch};
use crate::backend::cuda::kernels::interface::{KeepArgs, PEAK_THREADS, SORT_KEYS, ScoreArgs};
use crate::backend::cuda::kernels::matching::{self, score_and_row};
use crate::backend::cuda::kernels::products::{Cells, peak};
use crate::model::InputSpec;
use crate::model::graph::{Shape, Window};
use crate::pixels::{
    Colour, ColourMatrix, ColourRange, Crop, Image, Layout, PixelFormat, Plane, Region, ResizeFilter, picture,
};
use crate::similarity::similarity;

const WIDTH: usize = 50;
const HEIGHT: usize = 40;
const REGION: Region = Region { left: 3, top: 5, width: 29, height: 35 };

pub(super) fn check(context: &mut Context, report: &mut KernelReport) -> Result<()> {
    use ResizeFilter::{OpencvCubic, OpencvLinear, PillowBicubic, PillowBilinear};
    for filter in [PillowBilinear, PillowBicubic, OpencvLinear, OpencvCubic] {
        resize(context, report, filter)?;
    }
    [fetch_pinned, score_rows, keep_best, peak_products].into_iter().try_for_each(|check| check(context, report))
}

/// Runs the launch that `writing_to` makes for an output of `len` values, and notes whether those are right.
fn judge<T: Pod>(
    context: &mut Context,
    report: &mut KernelReport,
    len: usize,
    writing_to: impl FnOnce(&mut Context, Address) -> Result<Launch>,
    is_right: impl FnOnce(Address, Vec<T>) -> bool,
) -> Result<()> {
    let output = context.upload(&vec![u8::MAX; len * size_of::<T>()])?;
    let launch = writing_to(context, output)?;
    // SAFETY: callers give their kernels whole inputs, and room for all that they write.
    let found = unsafe { context.run(&launch).and_then(|()| context.read(output, len)) };
    let problem = found.map(|found| (!is_right(output, found)).then(|| "its result is not the CPU's".into()));
    report.note(context, &launch, problem).map(drop)
}

fn resize(context: &mut Context, report: &mut KernelReport, resize: ResizeFilter) -> Result<()> {
    let pixels = picture(1, WIDTH, HEIGHT);
    let nv12 = Layout::Nv12(Colour { matrix: ColourMatrix::Bt709, range: ColourRange::Limited });
    let job = |layout: Layout| {
        let image = Image::contiguous(&pixels[..layout.bytes(WIDTH, HEIGHT)], WIDTH, HEIGHT, layout)?;
        Ok(Job { crop: Crop::new(image, REGION)?, domain_row: 0 })
    };
    let jobs = [Layout::Packed(PixelFormat::Bgr), nv12].into_iter().map(job).collect::<Result<Vec<_>>>()?;
    // With this mean and std the output is the level itself.
    let input = InputSpec { height: 48, width: 13, mean: [0.0; 3], std: [1.0 / 255.0; 3], resize };
    let shape = Shape { height: input.height, width: input.width, channels: 3 };
    let resizer = Resizer::new(input, Cells::new(shape, Window { stride: 2, ..Window::POINT }));
    let launch = |context: &mut Context, output| {
        let mut bytes = vec![0; resizer.capacity(jobs.len())];
        let used = resizer.stage(&jobs, &mut bytes, 0, |_| Ok(Whereabouts::Host))?.bytes;
        let (upload, domain_rows) = (context.reserve(used)?, context.upload(&[0i32; 2])?);
        resizer.stage(&jobs, &mut bytes, upload, |_| Ok(Whereabouts::Host))?;
        // SAFETY: that much has just been reserved there.
        unsafe { context.write(upload, &bytes[..used]) }?;
        Ok(resizer.launch(upload, jobs.len(), jobs.len(), output, domain_rows))
    };
    judge(context, report, jobs.len() * resizer.image_len(), launch, |_, found: Vec<f16>| {
        jobs.iter().zip(found.chunks(resizer.image_len())).all(|(job, found)| {
            let levels = resizer.input.resized(&job.crop).into_iter().map(f16::from);
            resizer.cells.places(shape).map(|place| found[place]).eq(levels)
        })
    })
}

fn fetch_pinned(context: &mut Context, report: &mut KernelReport) -> Result<()> {
    let mut pixels = PinnedBuffer::new(context.gpu.ordinal, 3 * WIDTH * HEIGHT)?;
    pixels.copy_from_slice(&picture(2, WIDTH, HEIGHT));
    let image =
        Image::from_planes(&[Plane::pinned(&pixels, 3 * WIDTH)], WIDTH, HEIGHT, Layout::Packed(PixelFormat::Rgb))?;
    let mut locator = Locator::new(context)?;
    locator.shares_host_memory = true;
    let Whereabouts::Pinned(planes) = locator.locate(context, image)? else { return Ok(()) };
    fetch::windows(image, planes, REGION).try_for_each(|window| {
        let launch = |context: &mut Context, output| {
            let table = [window.copied_to(output).0];
            Ok(fetch::launch(context.upload(&table)?, &table))
        };
        judge(context, report, window.room(), launch, |output, found: Vec<u8>| {
            let copy = window.copied_to(output).1;
            let rows = found[(copy.samples - output) as usize..].chunks(copy.pitch as usize);
            image.rows(REGION).zip(rows).all(|(row, found)| found.starts_with(row))
        })
    })
}

fn score_rows(context: &mut Context, report: &mut KernelReport) -> Result<()> {
    const ROWS: usize = 45;
    const QUERIES: usize = 5;
    const DIMENSION: usize = 72;
    let mut random = fastrand::Rng::with_seed(0);
    let rows: Vec<_> = (0..ROWS * DIMENSION).map(|_| (random.f32() - 0.5) / 8.0).collect();
    let launch = |context: &mut Context, keys| {
        let (rows, is_visible) = (context.upload(&rows)?, context.upload(&[1u8; ROWS])?);
        let (row_count, query_count, dimension) = (ROWS as i64, QUERIES as i32, DIMENSION as i32);
        Ok(matching::score_rows(ScoreArgs { rows, is_visible, queries: rows, keys, row_count, query_count, dimension }))
    };
    judge(context, report, QUERIES * ROWS, launch, |_, keys: Vec<u64>| {
        let row = |index: usize| &rows[index * DIMENSION..][..DIMENSION];
        let expected = (0..keys.len()).map(|key| Some((similarity(row(key / ROWS), row(key % ROWS)), key % ROWS)));
        keys.iter().map(|&key| score_and_row(key)).eq(expected)
    })
}

fn keep_best(context: &mut Context, report: &mut KernelReport) -> Result<()> {
    const KEPT: usize = 20;
    let mut random = fastrand::Rng::with_seed(0);
    let keys: Vec<_> = (0..SORT_KEYS + 300).map(|_| random.u64(1..)).collect();
    let launch = |context: &mut Context, kept| {
        let arguments =
            KeepArgs { keys: context.upload(&keys)?, kept, key_count: keys.len() as i64, count: KEPT as i64 };
        Ok(matching::keep_best(arguments, 1))
    };
    judge(context, report, 2 * KEPT, launch, |_, kept: Vec<u64>| {
        keys.chunks(SORT_KEYS).zip(kept.chunks(KEPT)).all(|(chunk, kept)| {
            let mut sorted = chunk.to_vec();
            sorted.sort_unstable_by(|a, b| b.cmp(a));
            sorted.starts_with(kept)
        })
    })
}

fn peak_products(context: &mut Context, report: &mut KernelReport) -> Result<()> {
    const ROUNDS: usize = 3;
    let launch = |_: &mut Context, output| Ok(peak::launch(1, ROUNDS, output));
    judge(context, report, PEAK_THREADS, launch, |_, totals: Vec<f32>| {
        totals.iter().all(|&total| total == (ROUNDS * peak::TOTAL_OF_A_ROUND) as f32)
    })
}
