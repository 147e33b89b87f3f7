//! `cfd-r50` as a whole and operator by operator, on the device that `REID_BENCH_DEVICE` names (`auto` by default).

#![expect(deprecated, reason = "the engine's steps and their times are exported for this")]

use std::time::Duration;

use criterion::{Criterion, Throughput};
use reid_engine::internal::synthetic;
use reid_engine::{Crop, Engine, EngineOptions, Image, PixelFormat};

const BATCHES: [usize; 2] = [1, 8];

fn network(criterion: &mut Criterion, engine: &mut Engine, crop: Crop) {
    let mut group = criterion.benchmark_group("network");
    for batch in BATCHES {
        let crops = vec![crop; batch];
        group.throughput(Throughput::Elements(batch as u64));
        group.bench_function(format!("batch {batch}"), |bencher| bencher.iter(|| engine.embed(&crops).unwrap()));
    }
}

/// One benchmark for all steps of each kind, on one image.
fn operators(criterion: &mut Criterion, engine: &mut Engine) {
    let steps = engine.steps().to_vec();
    let mut kinds: Vec<_> = steps.iter().map(|step| step.operator).collect();
    kinds.sort_unstable();
    kinds.dedup();
    let mut group = criterion.benchmark_group("operator");
    for kind in kinds {
        let of_kind: Vec<_> = (0..steps.len()).filter(|&step| steps[step].operator == kind).collect();
        group.bench_function(kind, |bencher| {
            bencher.iter_custom(|runs| {
                (0..runs).flat_map(|_| &of_kind).map(|&step| engine.time_step(step, 1).unwrap()).sum()
            });
        });
    }
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let device = std::env::var("REID_BENCH_DEVICE").as_deref().unwrap_or("auto").parse()?;
    let model = synthetic::cfd_r50()?;
    let mut engine = Engine::new(&model, &EngineOptions::default().device(device).max_batch(8))?;
    eprintln!("running on {}", engine.device_description());
    let pixels = synthetic::picture(0, 64, 128);
    let crop = Crop::whole(Image::new(&pixels, 64, 128, PixelFormat::Rgb)?);
    engine.embed(&[crop])?;

    let criterion = Criterion::default().sample_size(10).warm_up_time(Duration::from_secs(1));
    let mut criterion = criterion.configure_from_args();
    criterion.bench_function("resize on the host", |bencher| bencher.iter(|| model.input().resized(&crop)));
    operators(&mut criterion, &mut engine);
    network(&mut criterion, &mut engine, crop);
    criterion.final_summary();
    Ok(())
}
