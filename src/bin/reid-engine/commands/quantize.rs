//! `reid-engine quantize`

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use reid_engine::internal::AtomicFile;
use reid_engine::{Precision, Quantisation, System};
use serde_json::json;

use crate::commands::model_source::older_copy;
use crate::commands::settings::{DomainChoice, Settings, warn_of};
use crate::outcome::Outcome;
use crate::outputs::overwrite::Overwrite;
use crate::pipeline::decode_sample;
use crate::terminal::{Printout, note, print_fields, print_json};

#[derive(clap::Args)]
#[command(mut_arg("precision", |precision| precision.hide(true)))]
pub struct Arguments {
    /// Crops of many people from your cameras: files, and folders of them. Of more than 2,000, an even sample is used
    #[arg(required = true, value_name = "INPUT")]
    inputs: Vec<PathBuf>,
    /// The model to write, which may be the one that is read
    #[arg(short, long, value_name = "MODEL")]
    output: PathBuf,
    /// Keep layers in float until no held-out crop's embedding is further than this from its embedding in float
    #[arg(long, value_name = "DISTANCE", default_value_t = Quantisation::USUAL_MAX_DISTANCE)]
    max_distance: f32,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    domain: DomainChoice,
    #[command(flatten)]
    overwrite: Overwrite,
    #[command(flatten)]
    settings: Settings,
}

pub fn run(arguments: &Arguments) -> Result<Outcome> {
    let Arguments { inputs, output, settings, domain, .. } = arguments;
    ensure!(settings.hardware.precision == Precision::Auto, "quantize compares both precisions, so it takes neither");
    let model = settings.load_model()?;
    domain.check(&model)?;
    let check_output = || arguments.overwrite.check(output, inputs, |path| older_copy(path, &model, None));
    check_output()?;
    // An output that cannot be written should fail before the work, not after.
    drop(AtomicFile::create(output)?);
    settings.hardware.start_decoders()?;

    let (images, failed) = decode_sample(&model, inputs);
    let crops = images.iter().map(|image| domain.crop(image)).collect::<Result<Vec<_>, _>>()?;
    let more = if inputs.len() > 1 { format!(" and {} more", inputs.len() - 1) } else { String::new() };
    let found = Quantisation::measure(&model, &settings.options(), &crops, arguments.max_distance)
        .with_context(|| format!("{}{more}", inputs[0].display()))?;
    settings.hardware.announce(&found.device_description, found.fallback_reason.as_deref());
    warn_of(found.step_down_reason.as_deref());
    // Another run may have added a camera in the meantime.
    check_output()?;
    found.model.save(output)?;
    note(format!("wrote {}", output.display()));
    if !found.suits_a_gpu && !found.suits_this_cpu {
        let advice = if found.kept_in_float.is_empty() { "" } else { ". A larger --max-distance would leave more" };
        note(format!(
            "warning: too little is in 8 bits to be faster on a GPU or on this CPU, so it runs in float{advice}"
        ));
    }
    let print = || {
        if arguments.json {
            print_json(&as_json(&found, crops.len()))
        } else {
            print_fields(&fields(&found, crops.len()))
        }
    };
    Printout::after(Some(output), print)?;
    Ok(Outcome::with_failures(failed))
}

fn as_json(found: &Quantisation, crops: usize) -> serde_json::Value {
    json!({
        "measured_crops": crops - found.held_out,
        "held_out_crops": found.held_out,
        "int8_layers": found.model.quantised_layers().collect::<Vec<_>>(),
        "kept_in_float": found.kept_in_float,
        "int8_share": found.share_in_8_bits,
        "median_cosine": found.median_cosine,
        "worst_cosine": found.worst_cosine,
        "same_neighbour_share": found.same_neighbour as f64 / found.held_out as f64,
        "clipped_share": found.clipped_share,
        "suits_a_gpu": found.suits_a_gpu,
        "suits_this_cpu": found.suits_this_cpu,
    })
}

fn fields(found: &Quantisation, crops: usize) -> Vec<(&'static str, String)> {
    let Quantisation { held_out, median_cosine, worst_cosine, same_neighbour, .. } = found;
    let (layers, percent) = (found.model.quantised_layers().count(), 100.0 * found.share_in_8_bits);
    let runs = |suits| if suits { "in 8 bits" } else { "in float, since 8 bits would not be faster" };
    vec![
        ("crops", format!("{} measured, {held_out} held out", crops - held_out)),
        ("in 8 bits", format!("{layers} layers, with {percent:.0}% of the multiplications")),
        ("kept in float", if found.kept_in_float.is_empty() { "none".into() } else { found.kept_in_float.join(", ") }),
        ("cosine to float", format!("median {median_cosine:.4}, worst {worst_cosine:.4}")),
        ("nearest neighbour", format!("the same for {same_neighbour} of {held_out}")),
        ("clipped", format!("{:.1} values in a million", 1e6 * found.clipped_share)),
        ("a GPU runs it", runs(found.suits_a_gpu).into()),
        ("this CPU runs it", format!("{} ({})", runs(found.suits_this_cpu), System::probe().cpu_integer_instructions)),
    ]
}
