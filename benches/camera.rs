//! What camera software pays beyond the network: `cargo bench --bench camera [-- MODEL]`, by default for `cfd-r50`.
//!
//! The rows take turns, so that a change in the machine's speed falls on all alike, and each is the median of its
//! turns.
//! `REID_BENCH_DEVICE` names the device.

#![expect(deprecated, reason = "the engine's steps and their times are exported for this")]

use std::hint::black_box;
use std::time::{Duration, Instant};

use reid_engine::internal::synthetic;
use reid_engine::{
    BoundingBox, Colour, ColourMatrix, ColourRange, Crop, Engine, EngineOptions, Frame, Image, Layout, Model,
    PixelFormat, Result, Service, ServiceOptions,
};

const WIDTH: usize = 1920;
const HEIGHT: usize = 1080;
const BOXES: usize = 30;
const CALLERS: usize = 8;
/// Each caller's calls in one turn.
const CALLS: usize = 4;
const TABLE_TIME: Duration = Duration::from_secs(45);

type Row<'a> = (&'a str, &'a mut dyn FnMut() -> Result<()>);

/// Prints each row's time, and its ratio to the first row's time in the same turn.
fn table(title: &str, rows: &mut [Row]) -> Result<()> {
    rows.iter_mut().try_for_each(|(_, work)| work())?;
    let (start, mut turns) = (Instant::now(), Vec::new());
    while turns.len() < 5 || start.elapsed() < TABLE_TIME {
        let time = |(_, work): &mut Row| {
            let start = Instant::now();
            work().map(|()| start.elapsed().as_secs_f64())
        };
        turns.push(rows.iter_mut().map(time).collect::<Result<Vec<_>>>()?);
    }
    let median = |measure: &dyn Fn(&Vec<f64>) -> f64| {
        let mut values: Vec<_> = turns.iter().map(measure).collect();
        values.sort_by(f64::total_cmp);
        values[values.len() / 2]
    };
    println!("{title} ({} turns)", turns.len());
    for (row, (name, _)) in rows.iter().enumerate() {
        println!(
            "  {name:44} {:9.2} ms  {:6.3}x",
            1e3 * median(&|turn| turn[row]),
            median(&|turn| turn[row] / turn[0])
        );
    }
    Ok(())
}

fn one_frame(engine: &mut Engine, [bgr, nv12]: [Image; 2], boxes: &[BoundingBox]) -> Result<()> {
    let input = engine.model().input().clone();
    let resize_all = |image| {
        let regions = boxes.iter().flat_map(|found| found.clip(WIDTH, HEIGHT));
        regions.map(|region| Ok(input.resized(&Crop::new(image, region)?))).collect::<Result<Vec<_>>>()
    };
    let resized = resize_all(bgr)?;
    let ready =
        resized.iter().map(|pixels| Image::new(pixels, input.width, input.height, PixelFormat::Rgb).map(Crop::whole));
    let (ready, engine) = (ready.collect::<Result<Vec<_>>>()?, std::cell::RefCell::new(engine));
    let embed_frame = |image| engine.borrow_mut().embed_frames(&[Frame::new(image, boxes)]).map(drop);
    table(
        "A 1080p frame with 30 boxes",
        &mut [
            ("the network alone", &mut || engine.borrow_mut().time_network(BOXES).map(drop)),
            ("crops of the network's own size", &mut || engine.borrow_mut().embed(&ready).map(drop)),
            ("BGR frame", &mut || embed_frame(bgr)),
            ("NV12 frame", &mut || embed_frame(nv12)),
            ("BGR crop and resize, on one host thread", &mut || resize_all(bgr).map(black_box).map(drop)),
            ("NV12 crop, convert and resize, likewise", &mut || resize_all(nv12).map(black_box).map(drop)),
        ],
    )
}

fn many_callers(engine: &mut Engine, service: &Service, image: Image, boxes: &[BoundingBox]) -> Result<()> {
    let boxes: Vec<_> = boxes.iter().copied().cycle().take(CALLERS * CALLS).collect();
    let call =
        |boxes: &[BoundingBox]| boxes.chunks(1).try_for_each(|one| service.embed(&[Frame::new(image, one)]).map(drop));
    let mut from_threads = || {
        std::thread::scope(|scope| {
            let callers: Vec<_> = boxes.chunks(CALLS).map(|boxes| scope.spawn(move || call(boxes))).collect();
            callers.into_iter().try_for_each(|caller| caller.join().expect("a caller panicked"))
        })
    };
    table(
        "32 boxes",
        &mut [
            ("one call to an engine", &mut || engine.embed_frames(&[Frame::new(image, &boxes)]).map(drop)),
            ("eight threads, a box a call, to a service", &mut from_threads),
        ],
    )?;
    let statistics = service.statistics();
    println!("  the service's mean batch was {:.1} boxes", statistics.boxes as f64 / statistics.batches as f64);
    Ok(())
}

fn main() -> Result<()> {
    let path = std::env::args().skip(1).find(|argument| !argument.starts_with("--"));
    let model = path.map_or_else(synthetic::cfd_r50, Model::load)?;
    let options =
        EngineOptions::default().device(std::env::var("REID_BENCH_DEVICE").as_deref().unwrap_or("auto").parse()?);
    let mut engine = Engine::new(&model, &options)?;
    println!("{engine:?}");

    // People from 100 to 400 pixels tall, anywhere in the frame.
    let (pixels, mut random) = (synthetic::picture(0, WIDTH, HEIGHT), fastrand::Rng::with_seed(0));
    let boxes = [(); BOXES].map(|()| {
        let height = 100.0 + 300.0 * random.f32();
        let (left, top) = (random.f32() * (WIDTH as f32 - 0.4 * height), random.f32() * (HEIGHT as f32 - height));
        BoundingBox::from_size(left, top, 0.4 * height, height)
    });
    let nv12 = Layout::Nv12(Colour { matrix: ColourMatrix::Bt709, range: ColourRange::Limited });
    let bgr = Image::new(&pixels, WIDTH, HEIGHT, PixelFormat::Bgr)?;
    one_frame(&mut engine, [bgr, Image::contiguous(&pixels[..WIDTH * HEIGHT * 3 / 2], WIDTH, HEIGHT, nv12)?], &boxes)?;
    many_callers(&mut engine, &Service::start(&model, &options, &ServiceOptions::default())?, bgr, &boxes)
}
