//! Times `embed` from host pixels to host embeddings: `time_batches MODEL DEVICE THREADS`.
//!
//! For each batch size on a line of stdin it prints the seconds that one call took, so that another program can take
//! turns with it. The line `steps` prints each step's time for one image.

use reid_engine::{Crop, Engine, EngineOptions, Image, Model, PixelFormat, synthetic};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [model, device, threads] = arguments.as_slice() else {
        return Err("usage: time_batches MODEL DEVICE THREADS".into());
    };
    let options = EngineOptions::default().device(device.parse()?).threads(threads.parse()?);
    let mut engine = Engine::new(&Model::load(model)?, &options)?;
    let pixels = synthetic::picture(0, 64, 128);
    let crop = Crop::whole(Image::new(&pixels, 64, 128, PixelFormat::Rgb)?);

    for line in std::io::stdin().lines() {
        match line?.trim() {
            "steps" => print_steps(&mut engine)?,
            batch => {
                let crops = vec![crop; batch.parse()?];
                let start = std::time::Instant::now();
                engine.embed(&crops)?;
                println!("{}", start.elapsed().as_secs_f64());
            }
        }
    }
    Ok(())
}

fn print_steps(engine: &mut Engine) -> reid_engine::Result<()> {
    let steps = engine.steps().to_vec();
    let mut fastest = vec![f64::INFINITY; steps.len()];
    for _ in 0..10 {
        for (step, seconds) in fastest.iter_mut().enumerate() {
            *seconds = seconds.min(engine.time_step(step, 1)?.as_secs_f64());
        }
    }
    for (step, seconds) in steps.iter().zip(fastest) {
        let rate = step.flops as f64 / seconds / 1e9;
        println!("{:28} {:10} {:8.3} ms {rate:7.1} GFLOP/s", step.node, step.operator, 1e3 * seconds);
    }
    Ok(())
}
