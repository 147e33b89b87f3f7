//! `reid-engine doctor`

use anyhow::{Result, bail};
use reid_engine::internal::synthetic;
use reid_engine::{
    Crop, Device, Embeddings, Engine, EngineOptions, Image, KernelReport, Model, PixelFormat, Precision, System,
    check_kernels,
};
use serde_json::json;

use crate::commands::settings::Settings;
use crate::outcome::Outcome;
use crate::terminal::{print_fields, print_json};

/// The largest distance between a GPU's unit embedding and the CPU's.
const PARITY_BOUND: f32 = 1e-2;
/// Widths and heights: one is enlarged, one shrunk and one both.
const PICTURE_SIZES: [(usize, usize); 3] = [(19, 41), (150, 401), (200, 30)];
/// They change what a GPU runs, so a bug report needs them.
const VARIABLES: [&str; 6] = [
    "REID_CPU_PATH",
    "REID_CUDA_PATH",
    "CUDA_VISIBLE_DEVICES",
    "CUDA_MODULE_LOADING",
    "CUDA_FORCE_PTX_JIT",
    "CUDA_DISABLE_PTX_JIT",
];

#[derive(clap::Args)]
#[command(mut_arg("model", |model| model.help("The model to check with [default: a small synthetic one]")))]
pub struct Arguments {
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    settings: Settings,
}

#[derive(serde::Serialize)]
struct Check {
    device: String,
    passed: bool,
    #[serde(rename = "int8_checked")]
    checks_8_bits: bool,
    distance: Option<f32>,
    error: Option<String>,
    kernels: Vec<KernelReport>,
}

pub fn run(arguments: &Arguments) -> Result<Outcome> {
    let system = System::probe();
    let model = if arguments.settings.source.model.is_some() {
        arguments.settings.load_model()?
    } else {
        synthetic::narrow_model()?
    };
    // An engine that stepped down would hide what is wrong.
    let asked = arguments.settings.options().frozen().verify(false);
    embed_pictures(&model, asked.clone().device(Device::Cpu))?;
    let options = asked.precision(Precision::Float);
    let on_cpu = embed_pictures(&model, options.clone().device(Device::Cpu))?;
    let checks_8_bits = model.is_quantised() && arguments.settings.hardware.precision != Precision::Float;
    let ordinals = match arguments.settings.hardware.device {
        Device::Cuda(ordinal) => vec![ordinal],
        Device::Auto => system.gpus.iter().map(|gpu| gpu.ordinal).collect(),
        _ => Vec::new(),
    };
    let check = |&ordinal: &usize| {
        // This goes first because it names the kernel, if a fault ends CUDA for the process.
        let kernels = check_kernels(ordinal);
        let on_gpu = embed_pictures(&model, options.clone().device(Device::Cuda(ordinal)));
        let distance = on_gpu.and_then(|on_gpu| largest_distance(&on_cpu, &on_gpu));
        let distance = distance.and_then(|distance| match checks_8_bits {
            true => check_8_bits(&model, options.clone().device(Device::Cuda(ordinal))).map(|()| distance),
            false => Ok(distance),
        });
        Check {
            checks_8_bits,
            device: format!("cuda:{ordinal}"),
            passed: distance.as_ref().is_ok_and(|&distance| distance <= PARITY_BOUND)
                && kernels.as_ref().is_ok_and(|reports| reports.iter().all(KernelReport::is_sound)),
            error: (distance.as_ref().err().map(ToString::to_string))
                .or(kernels.as_ref().err().map(ToString::to_string)),
            kernels: kernels.unwrap_or_default(),
            distance: distance.ok(),
        }
    };
    let checks: Vec<_> = ordinals.iter().map(check).collect();

    if arguments.json {
        let version = env!("CARGO_PKG_VERSION");
        print_json(&json!({"version": version, "system": system, "parity_bound": PARITY_BOUND, "parity": checks}))?;
    } else {
        print_fields(&describe(&system, &checks))?;
    }
    Ok(Outcome::with_failures(checks.iter().filter(|check| !check.passed).count()))
}

fn embed_pictures(model: &Model, options: EngineOptions) -> Result<Embeddings> {
    let pictures =
        PICTURE_SIZES.map(|(width, height)| (synthetic::picture(width as u64, width, height), width, height));
    let images = pictures.iter().map(|(pixels, width, height)| Image::new(pixels, *width, *height, PixelFormat::Rgb));
    let crops = images.map(|image| image.map(Crop::whole)).collect::<Result<Vec<_>, _>>()?;
    Ok(Engine::new(model, &options)?.embed(&crops)?)
}

/// One level's difference early on moves an embedding further than the bound, so the steps are compared one by one.
fn check_8_bits(model: &Model, options: EngineOptions) -> Result<()> {
    match Engine::new(model, &options.precision(Precision::Int8).verify(true))?.step_down_reason() {
        Some(reason) => bail!("in 8 bits, {reason}"),
        None => Ok(()),
    }
}

fn largest_distance(a: &Embeddings, b: &Embeddings) -> Result<f32> {
    a.iter().zip(b.iter()).try_fold(0.0, |largest: f32, rows| match rows {
        (Ok(a), Ok(b)) => Ok(largest.max(a.iter().zip(b).map(|(a, b)| (a - b).powi(2)).sum::<f32>().sqrt())),
        (Err(rejection), _) | (_, Err(rejection)) => bail!(rejection),
    })
}

fn describe(system: &System, checks: &[Check]) -> Vec<(&'static str, String)> {
    let kernels = match system.cuda_toolkit {
        Some(toolkit) => {
            let assembler = system.cuda_blackwell_assembler.map(|version| format!(" (Blackwell's by ptxas {version})"));
            let (architectures, assembler) = (system.cuda_architectures.join(" "), assembler.unwrap_or_default());
            format!("CUDA {toolkit}, for {architectures}{assembler}, build {}", system.cuda_build)
        }
        None => "none: this build is CPU-only, because nvcc was not found".into(),
    };
    let driver_build = system.cuda_driver_build.as_ref().map(|build| format!(", version {build}")).unwrap_or_default();
    let mut fields = vec![
        ("version", env!("CARGO_PKG_VERSION").into()),
        ("system", format!("{} on {}", std::env::consts::OS, std::env::consts::ARCH)),
        ("cpu", system.cpu_instructions.into()),
        ("8 bits", system.cpu_integer_instructions.into()),
        ("kernels", kernels),
        (
            "driver",
            system.cuda_driver.as_ref().map_or("none".into(), |release| format!("CUDA {release}{driver_build}")),
        ),
    ];
    fields.extend(system.cuda_problem.clone().map(|problem| ("gpu", problem)));
    let is_set = |name: &&str| std::env::var_os(name).is_some();
    let value = |name| format!("{name}={}", std::env::var_os(name).unwrap_or_default().display());
    fields.extend(VARIABLES.into_iter().filter(is_set).map(|name| ("setting", value(name))));
    for gpu in &system.gpus {
        let ((major, minor), gigabytes) = (gpu.capability, gpu.memory as f64 / f64::from(1 << 30));
        let size = format!("{} multiprocessors, {gigabytes:.1} GiB", gpu.multiprocessors);
        fields.push(("gpu", format!("cuda:{} is {}, sm_{major}{minor}, {size}", gpu.ordinal, gpu.name)));
    }
    for Check { device, passed, checks_8_bits, distance, error, kernels } in checks {
        for KernelReport { code_path, passed, failed, error, .. } in kernels {
            let counts = format!("{} of {} kernels agree with the CPU", passed.len(), passed.len() + failed.len());
            fields.push(("check", format!("{device}, {code_path} path: {counts}")));
            fields.extend(failed.iter().map(|(kernel, problem)| ("check", format!("{kernel} FAILED: {problem}"))));
            fields.extend(error.iter().map(|error| ("check", format!("the rest were not run: {error}"))));
        }
        let measured = distance.map(|distance| format!("{distance:.1e} from the CPU, of at most {PARITY_BOUND:.0e}"));
        let in_8_bits = (*checks_8_bits && *passed).then(|| "each step agrees in 8 bits too".into());
        let has_bad_kernels = !kernels.iter().all(KernelReport::is_sound);
        let details = [has_bad_kernels.then(|| "see the kernels above".into()), measured, in_8_bits, error.clone()];
        let detail = details.into_iter().flatten().collect::<Vec<_>>().join("; ");
        fields.push(("parity", format!("{device} {}: {detail}", if *passed { "passed" } else { "FAILED" })));
    }
    fields
}
