//! The host's time for each crop of a call to a GPU: `cargo bench --bench staging`. No kernel runs while it is timed.

use std::time::Duration;

use reid_engine::internal::synthetic;
use reid_engine::{
    Crop, Device, Engine, EngineOptions, Image, Layout, PinnedBuffer, PixelFormat, Plane, Region, Result,
};

const WIDTH: usize = 1920;
const HEIGHT: usize = 1080;
const BOXES: usize = 30;
const CALLS: usize = 2000;

/// People from 100 to 400 pixels tall, of other sizes in every call.
fn time_call(engine: &mut Engine, image: Image, random: &mut fastrand::Rng) -> Result<Duration> {
    let crop = |_| {
        let height = random.usize(100..=400);
        let width = height * random.usize(30..50) / 100;
        Crop::new(
            image,
            Region { left: random.usize(..WIDTH - width), top: random.usize(..HEIGHT - height), width, height },
        )
    };
    engine.time_staging(&(0..BOXES).map(crop).collect::<Result<Vec<_>>>()?)
}

fn main() -> Result<()> {
    let (model, mut pixels) = (synthetic::cfd_r50()?, PinnedBuffer::new(0, 3 * WIDTH * HEIGHT)?);
    pixels.copy_from_slice(&synthetic::picture(0, WIDTH, HEIGHT));
    let frames = [
        ("a pinned frame, which a Jetson's GPU fetches", Plane::pinned(&pixels, 3 * WIDTH)),
        ("a frame whose pixels the host copies", Plane::new(&pixels, 3 * WIDTH)),
    ];
    for (name, plane) in frames {
        let mut engine = Engine::new(&model, &EngineOptions::default().device(Device::Cuda(0)).verify(false))?;
        let image = Image::from_planes(&[plane], WIDTH, HEIGHT, Layout::Packed(PixelFormat::Bgr))?;
        let mut random = fastrand::Rng::with_seed(0);
        let mut times = (0..CALLS).map(|_| time_call(&mut engine, image, &mut random)).collect::<Result<Vec<_>>>()?;
        let first = times[0];
        times.sort_unstable();
        let [first, median] = [first, times[CALLS / 2]].map(|time| 1e6 * time.as_secs_f64() / BOXES as f64);
        println!("{name}: {median:.2} µs a crop in the median call, and {first:.1} in the first");
    }
    Ok(())
}
