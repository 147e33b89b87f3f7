//! `reid-engine info`

use std::path::PathBuf;

use anyhow::Result;
use serde_json::json;

use crate::commands::model_source::ModelSource;
use crate::outcome::Outcome;
use crate::terminal::{print_fields, print_json};

#[derive(clap::Args)]
pub struct Arguments {
    /// The same as -m
    #[arg(value_name = "MODEL", conflicts_with = "model")]
    path: Option<PathBuf>,
    #[command(flatten)]
    source: ModelSource,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

/// Thresholds are measured to four places.
fn rounded(threshold: f32) -> f64 {
    (f64::from(threshold) * 1e4).round() / 1e4
}

pub fn run(arguments: &Arguments) -> Result<Outcome> {
    let model = arguments.source.preprocessing.load(arguments.path.as_deref().or(arguments.source.model.as_deref()))?;
    let input = model.input();
    if arguments.json {
        print_json(&json!({
            "architecture": model.architecture(),
            // Through text, since `json!` would widen 0.485 to 0.48500001430511475.
            "input": serde_json::to_string(input)?.parse::<serde_json::Value>()?,
            "dimension": model.dimension(),
            "parameters": model.parameter_count(),
            "domains": model.domains(),
            "cameras": model.cameras().iter().map(|camera| json!({
                "name": camera.name, "domain": camera.domain,
                "threshold": camera.threshold.map(rounded), "uncentred_threshold": camera.uncentred_threshold.map(rounded),
            })).collect::<Vec<_>>(),
            "adapters": model.has_adapters(),
            "int8_layers": model.is_quantised().then(|| model.quantised_layers().collect::<Vec<_>>()),
            "fingerprint": model.fingerprint(),
        }))?;
        return Ok(Outcome::Complete);
    }
    let describe =
        |domain: &reid_engine::Domain| format!("{}{}", domain.name, if domain.trained { "" } else { " (adapted)" });
    let centred = model.cameras().iter().map(|camera| {
        let threshold = camera.threshold.map(|threshold| format!(", threshold {threshold:.3}"));
        format!("{} (centred{})", camera.name, threshold.unwrap_or_default())
    });
    let domains: Vec<_> = model.domains().iter().map(describe).chain(centred).collect();
    let mut fields = vec![
        ("architecture", model.architecture().into()),
        ("input", format!("{} high, {} wide, RGB", input.height, input.width)),
        ("resize", json!(input.resize).as_str().unwrap_or_default().into()),
        ("mean, std", format!("{:?}, {:?}", input.mean, input.std)),
        ("embedding", format!("{} values", model.dimension())),
        ("parameters", format!("{:.1} million", model.parameter_count() as f64 / 1e6)),
        ("domains", if domains.is_empty() { "none".into() } else { domains.join(", ") }),
        ("adapters", if model.has_adapters() { "forget and retain" } else { "none" }.into()),
        ("fingerprint", model.fingerprint()),
    ];
    fields.extend(model.is_quantised().then(|| ("8 bits", format!("{} layers", model.quantised_layers().count()))));
    print_fields(&fields)?;
    Ok(Outcome::Complete)
}
