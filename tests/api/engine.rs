//! What camera software relies on, through the public API and on both back ends.

#![expect(deprecated, reason = "the engine's steps and their times are exported for this")]

use crate::common::{ModelFile, Picture, crops, distance, embed, engine, narrow, pictures};
use reid_engine::internal::synthetic;
use reid_engine::{Crop, Device, Engine, EngineOptions, Error, Image, PixelFormat, Region, Rejection};

crate::on_both_devices!(
    any_number_of_crops_gives_the_rows_that_each_gives_alone,
    a_bgr_buffer_with_padded_rows_equals_its_rgb_twin,
    a_region_equals_the_same_crop_cut_beforehand,
    a_batch_may_mix_domains,
    flat_images_are_finite,
    an_overflow_is_reported_in_its_own_slot,
    engines_move_between_threads_and_eight_equal_one,
    every_step_can_be_timed_without_harm,
);

fn any_number_of_crops_gives_the_rows_that_each_gives_alone(device: Device) {
    const MAX: usize = 11;
    let (mut engine, pictures) = (narrow(device, MAX), pictures(3 * MAX + 1));
    let crops = crops(&pictures);
    let alone: Vec<_> = crops.iter().flat_map(|&crop| embed(&mut engine, &[crop])).collect();
    assert!(alone.windows(2).all(|pair| distance(&pair[0], &pair[1]) > 0.01));
    // Nine pads to a bucket of ten, and the small batches at the end follow a large one.
    for count in [0, 1, 9, MAX, MAX + 1, 3 * MAX + 1, 2, 1] {
        let start = crops.len() - count;
        assert!(embed(&mut engine, &crops[start..]) == alone[start..], "{count} crops");
    }
}

fn a_bgr_buffer_with_padded_rows_equals_its_rgb_twin(device: Device) {
    let rgb = Picture::new(1, 31, 60);
    let swap =
        |row: &[u8]| row.chunks(3).flat_map(|pixel| [pixel[2], pixel[1], pixel[0]]).chain([9; 7]).collect::<Vec<_>>();
    let bgr: Vec<u8> = rgb.pixels.chunks(93).flat_map(swap).collect();
    let read_as = |format| Crop::whole(Image::with_pitch(&bgr[..bgr.len() - 7], 31, 60, 100, format).unwrap());
    let rows = embed(&mut narrow(device, 4), &[rgb.crop(), read_as(PixelFormat::Bgr), read_as(PixelFormat::Rgb)]);
    assert!(rows[0] == rows[1] && distance(&rows[0], &rows[2]) > 0.05);
}

fn a_region_equals_the_same_crop_cut_beforehand(device: Device) {
    let frame = Picture::new(2, 120, 90);
    let regions = [(1, 3, 100, 87), (7, 9, 11, 33), (119, 89, 1, 1), (50, 0, 24, 48)];
    let regions = regions.map(|(left, top, width, height)| Region { left, top, width, height });
    let cut = regions.map(|region| frame.cut(region));
    let in_frame = regions.map(|region| Crop::new(frame.image(), region).unwrap());
    let mut engine = narrow(device, 4);
    let expected = embed(&mut engine, &crops(&cut));
    assert!(embed(&mut engine, &in_frame) == expected);
    assert!(embed(&mut engine, &in_frame[1..]) == expected[1..]);
}

fn a_batch_may_mix_domains(device: Device) {
    let (mut engine, picture) = (narrow(device, 4), Picture::new(3, 20, 50));
    let [indoor, outdoor] = synthetic::DOMAINS.map(|name| picture.crop().in_domain(name));
    let mixed = [outdoor, picture.crop(), indoor];
    let rows = embed(&mut engine, &mixed);
    for (index, crop) in mixed.into_iter().enumerate() {
        assert!(embed(&mut engine, &[crop])[0] == rows[index]);
        assert!(distance(&rows[index], &rows[(index + 1) % 3]) > 0.05);
    }
    let unknown = engine.embed(&[picture.crop().in_domain("attic")]).unwrap_err();
    assert_eq!(unknown.to_string(), r#"the model has no domain "attic"; it has ["indoor", "outdoor"]"#);
}

fn flat(level: u8) -> Picture {
    Picture { pixels: vec![level; 3 * 10 * 20], width: 10, height: 20 }
}

fn flat_images_are_finite(device: Device) {
    for row in embed(&mut narrow(device, 4), &crops(&[0, 128, 255].map(flat))) {
        assert!((reid_engine::similarity(&row, &row) - 1.0).abs() < 1e-5);
    }
}

fn an_overflow_is_reported_in_its_own_slot(device: Device) {
    // Mid-grey normalises to about 0.008 and white to 2, so only white leaves the range of fp32, or of fp16.
    let weight = if device == Device::Cpu { 1e38 } else { 3e4 };
    let mut file = ModelFile::tiny();
    file.set("weight", &[8, 3, 1, 1], |_| weight);
    let embeddings = engine(&file.load().unwrap(), device, 4).embed(&crops(&[128, 255, 128].map(flat))).unwrap();
    assert_eq!(embeddings.row(1), Err(Rejection::Overflow));
    assert!(embeddings.row(0).is_ok() && embeddings.row(0) == embeddings.row(2));
}

fn engines_move_between_threads_and_eight_equal_one(device: Device) {
    let pictures = pictures(8);
    let serial = embed(&mut narrow(device, 2), &crops(&pictures));
    std::thread::scope(|scope| {
        for (picture, expected) in pictures.iter().zip(&serial) {
            scope.spawn(move || {
                let mut engine = narrow(device, 2);
                let user = scope.spawn(move || (embed(&mut engine, &[picture.crop()]), engine));
                let (rows, engine) = user.join().unwrap();
                assert!(&rows[0] == expected);
                scope.spawn(move || drop(engine));
            });
        }
    });
}

fn every_step_can_be_timed_without_harm(device: Device) {
    let (mut engine, pictures) = (narrow(device, 2), pictures(2));
    let before = embed(&mut engine, &crops(&pictures));
    let steps = engine.steps().len();
    (0..steps).for_each(|step| assert!(engine.time_step(step, 2).is_ok()));
    assert!(engine.time_step(steps, 1).is_err() && engine.time_step(0, 3).is_err());
    assert!(embed(&mut engine, &crops(&pictures)) == before);
}

#[test]
#[ignore = "needs a CUDA driver"]
fn cuda_matches_the_cpu_on_pictures_that_lie_far_apart() {
    let pictures = pictures(4);
    let [cpu, cuda] = [Device::Cpu, Device::Cuda(0)].map(|device| embed(&mut narrow(device, 4), &crops(&pictures)));
    for index in 0..4 {
        assert!(distance(&cpu[index], &cuda[index]) <= 1e-2);
        assert!(distance(&cpu[index], &cpu[(index + 1) % 4]) >= 1e-1);
    }
}

#[test]
fn the_number_of_threads_does_not_change_a_bit() {
    let (model, pictures) = (synthetic::narrow_model().unwrap(), pictures(3));
    let with = |threads| Engine::new(&model, &EngineOptions::default().device(Device::Cpu).threads(threads)).unwrap();
    assert!(embed(&mut with(1), &crops(&pictures)) == embed(&mut with(5), &crops(&pictures)));
}

#[test]
fn projection_shortcuts_are_merged_and_cfd_takes_three_steps() {
    let engine = narrow(Device::Cpu, 1);
    let count = |operator| engine.steps().iter().filter(|step| step.operator == operator).count();
    assert_eq!((count("conv"), engine.steps().len()), (1 + 4 * 3, 13 + 1 + 4 * 3 + 2));
}

#[test]
fn a_gpu_that_is_not_there_never_falls_back() {
    let options = EngineOptions::default().device(Device::Cuda(99));
    assert!(matches!(Engine::new(&ModelFile::tiny().load().unwrap(), &options), Err(Error::CudaUnavailable(_))));
}

#[test]
fn unusable_pixels_regions_and_options_are_refused() {
    let (bytes, rgb) = ([0; 4 * 6], PixelFormat::Rgb);
    assert!(Image::new(&bytes, 3, 2, rgb).is_err(), "RGBA is not RGB");
    assert!(Image::new(&bytes, 5, 2, rgb).is_err() && Image::new(&[], 0, 0, rgb).is_err());
    assert!(Image::new(&bytes, usize::MAX, 1, rgb).is_err());
    assert!(
        Image::with_pitch(&bytes, 3, 2, 8, rgb).is_err() && Image::with_pitch(&bytes, 3, 3, usize::MAX, rgb).is_err()
    );
    let image = Image::new(&bytes, 4, 2, rgb).unwrap();
    for (left, top, width, height) in [(0, 0, 0, 1), (3, 0, 2, 1), (0, 2, 1, 1), (usize::MAX, 0, 2, 1)] {
        assert!(Crop::new(image, Region { left, top, width, height }).is_err());
    }
    let (model, options) = (ModelFile::tiny().load().unwrap(), EngineOptions::default);
    for options in [options().max_batch(0), options().max_batch(reid_engine::MAX_BATCH + 1), options().threads(0)] {
        assert!(matches!(Engine::new(&model, &options), Err(Error::InvalidInput(_))));
    }
}
