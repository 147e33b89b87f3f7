//! The resize kernel against the host.

use half::f16;

use super::cuda::{download, in_cells, run};
use crate::PinnedBuffer;
use crate::backend::Job;
use crate::backend::cuda::context::Context;
use crate::backend::cuda::kernels::input::{Locator, Resizer, Whereabouts};
use crate::backend::cuda::kernels::products::Cells;
use crate::internal::synthetic;
use crate::model::InputSpec;
use crate::model::graph::{Shape, Window};
use crate::pixels::{Colour, ColourMatrix, ColourRange, Crop, Image, Layout, PixelFormat, Plane, Region, ResizeFilter};

#[test]
#[ignore = "needs a CUDA driver"]
fn the_resize_kernel_matches_the_host_bit_for_bit() {
    let mut context = Context::open(0).unwrap();
    let (small, huge) = (synthetic::picture(1, 90, 70), synthetic::picture(2, 2400, 1200));
    let frame = Image::with_pitch(&small, 85, 70, 270, PixelFormat::Bgr).unwrap();
    let cut = |left, top, width, height| Crop::new(frame, Region { left, top, width, height }).unwrap();
    let too_large_to_upload = Crop::whole(Image::new(&huge, 2400, 1200, PixelFormat::Rgb).unwrap());
    let overlapping = [cut(3, 5, 80, 60), cut(10, 1, 13, 31), cut(20, 20, 5, 50)];
    let mut crops = [&overlapping[..], &[too_large_to_upload, cut(0, 0, 1, 1), cut(60, 61, 25, 9)]].concat();
    let colour = |matrix, range| Colour { matrix, range };
    for layout in [
        Layout::Packed(PixelFormat::Rgba),
        Layout::Packed(PixelFormat::Bgra),
        Layout::Nv12(colour(ColourMatrix::Bt709, ColourRange::Limited)),
        Layout::I420(colour(ColourMatrix::Bt601, ColourRange::Full)),
    ] {
        let image = Image::contiguous(&small[..layout.bytes(31, 45)], 31, 45, layout).unwrap();
        crops.push(Crop::new(image, Region { left: 3, top: 5, width: 28, height: 40 }).unwrap());
    }
    let jobs: Vec<_> = crops.iter().enumerate().map(|(domain_row, &crop)| Job { crop, domain_row }).collect();

    for (resize, stride) in [
        (ResizeFilter::PillowBilinear, 2),
        (ResizeFilter::PillowBicubic, 1),
        (ResizeFilter::OpencvLinear, 2),
        (ResizeFilter::OpencvCubic, 2),
    ] {
        // With this mean and std the output is the level itself.
        let input = InputSpec { height: 31, width: 13, mean: [0.0; 3], std: [1.0 / 255.0; 3], resize };
        let shape = Shape { height: 31, width: 13, channels: 3 };
        let resizer = Resizer::new(input, Cells::new(shape, Window::square(3, stride, 1)));
        let mut staged = vec![0; resizer.capacity(jobs.len())];
        let upload = context.reserve(staged.len()).unwrap();
        let used = resizer.stage(&jobs, &mut staged, upload, |_| Ok(Whereabouts::Host)).unwrap().bytes;
        assert!(used < 50_000, "overlapping crops share their pixels, and the large one shrinks: {used}");
        // SAFETY: `upload` is as long as `staged`.
        unsafe { context.write(upload, &staged[..used]) }.unwrap();

        let (bucket, len) = (jobs.len() + 1, resizer.image_len());
        let (output, rows) = (context.reserve(2 * bucket * len).unwrap(), context.reserve(4 * bucket).unwrap());
        run(&context, &resizer.launch(upload, jobs.len(), bucket, output, rows));

        assert_eq!(download::<i32>(&context, rows, bucket), [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 9]);
        for (crop, found) in crops.iter().zip(download::<f16>(&context, output, bucket * len).chunks(len)) {
            let levels: Vec<_> = resizer.input.resized(crop).into_iter().map(f32::from).collect();
            let found: Vec<_> = found.iter().copied().map(f32::from).collect();
            assert!(found == in_cells(&levels, shape, resizer.cells), "{resize:?} of {crop:?}");
        }
    }
}

#[test]
#[ignore = "needs a CUDA driver"]
fn pinned_frames_are_fetched_once_at_any_alignment_and_resize_to_the_same_bits() {
    let mut context = Context::open(0).unwrap();
    let mut locator = Locator::new(&context).unwrap();
    locator.shares_host_memory = true;
    let input =
        InputSpec { height: 9, width: 7, mean: [0.0; 3], std: [1.0 / 255.0; 3], resize: ResizeFilter::PillowBilinear };
    let shape = Shape { height: 9, width: 7, channels: 3 };
    let resizer = Resizer::new(input, Cells::new(shape, Window::POINT));
    let (mut staged, len) = (vec![0; resizer.capacity(3)], resizer.image_len());
    let [upload, output, rows] = [staged.len(), 2 * 3 * len, 4 * 3].map(|bytes| context.reserve(bytes).unwrap());
    let colour = Colour { matrix: ColourMatrix::Bt601, range: ColourRange::Full };
    let layouts = [
        Layout::Packed(PixelFormat::Bgr),
        Layout::Packed(PixelFormat::Rgba),
        Layout::Nv12(colour),
        Layout::I420(colour),
    ];

    let mut random = fastrand::Rng::with_seed(0);
    for layout in layouts.into_iter().cycle().take(120) {
        // Each plane ends where its allocation does, so a read past it is caught.
        let (width, height) = (random.usize(1..90), random.usize(1..20));
        let buffers: Vec<_> = (layout.plane_sizes(width, height))
            .map(|(row, rows)| {
                let (lead, pitch) = (random.usize(..16), row + random.usize(..3) * random.usize(..20));
                let mut buffer = PinnedBuffer::new(0, lead + pitch * (rows - 1) + row).unwrap();
                random.fill(&mut buffer);
                (buffer, lead, pitch)
            })
            .collect();
        let planes: Vec<_> =
            buffers.iter().map(|(buffer, lead, pitch)| Plane::pinned(&buffer[*lead..], *pitch)).collect();
        let image = Image::from_planes(&planes, width, height, layout).unwrap();
        let jobs = [(); 3].map(|()| {
            let (left, top) = (random.usize(..width) * random.usize(..2), random.usize(..height));
            let region = Region { left, top, width: random.usize(1..=width - left), height: height - top };
            Job { crop: Crop::new(image, region).unwrap(), domain_row: 0 }
        });
        let batch = resizer.stage(&jobs, &mut staged, upload, |image| locator.locate(&context, image)).unwrap();
        // SAFETY: `upload` is as long as `staged`.
        unsafe { context.poison(upload, staged.len()).and_then(|()| context.write(upload, &staged[..batch.bytes])) }
            .unwrap();
        run(&context, &batch.fetch.unwrap());
        // Had the resize still read the frame, it would now find zeros.
        let expected: Vec<_> = jobs.iter().flat_map(|job| resizer.input.resized(&job.crop)).map(f32::from).collect();
        let mut buffers = buffers;
        buffers.iter_mut().for_each(|(buffer, ..)| buffer.fill(0));
        run(&context, &resizer.launch(upload, 3, 3, output, rows));
        let found: Vec<_> = download::<f16>(&context, output, 3 * len).into_iter().map(f32::from).collect();
        assert!(found == in_cells(&expected, shape, resizer.cells), "{layout:?} at {width}x{height}");
    }
}
