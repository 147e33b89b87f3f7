//! `reid-engine embed`

use std::path::PathBuf;

use anyhow::Result;

use crate::settings::{Forget, Settings};
use crate::terminal::note;
use crate::{Outcome, output, pipeline};

#[derive(clap::Args)]
pub struct Arguments {
    /// JPEG, PNG, BMP or WebP files, and folders of them
    #[arg(required = true, value_name = "INPUT")]
    inputs: Vec<PathBuf>,
    /// Write .jsonl, .npy (with a .csv that names its rows) or .safetensors (a gallery), in place of stdout
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Use this domain's statistics, in place of the mean of the training domains'
    #[arg(long, value_name = "NAME")]
    domain: Option<String>,
    /// Print JSON Lines on a terminal too
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    forget: Forget,
    #[command(flatten)]
    settings: Settings,
}

pub fn run(arguments: &Arguments) -> Result<Outcome> {
    let model = arguments.settings.load_model()?;
    let policy = arguments.forget.load(&model)?;
    let mut tally = pipeline::Tally::default();
    output::write(arguments.output.as_deref(), arguments.json, &model, policy.as_ref(), |sink| {
        let mut engine = arguments.settings.start(&model, policy.as_ref())?;
        let domain = arguments.domain.as_deref();
        tally =
            pipeline::embed_all(&mut engine, &arguments.inputs, domain, |source, embedded| sink(source, &embedded))?;
        Ok(())
    })?;

    if let Some(path) = &arguments.output {
        let failures = if tally.failed > 0 { format!(", of which {} failed", tally.failed) } else { String::new() };
        note(format!("wrote {} from {} images{failures}", path.display(), tally.inputs));
    }
    Ok(Outcome::with_failures(tally.failed))
}
