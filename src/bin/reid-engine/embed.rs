//! `reid-engine embed`

use std::path::PathBuf;

use anyhow::{Result, ensure};

use crate::settings::Settings;
use crate::terminal::note;
use crate::{Outcome, inputs, output, pipeline};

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
    settings: Settings,
}

pub fn run(arguments: &Arguments) -> Result<Outcome> {
    let model = arguments.settings.load_model()?;
    let domain = arguments.domain.as_deref();
    domain.into_iter().try_for_each(|name| model.check_domain(name))?;

    let (mut done, mut failed) = (0, 0);
    output::write(arguments.output.as_deref(), arguments.json, &model, |sink| {
        let mut engine = arguments.settings.start(&model)?;
        let progress = pipeline::progress_bar(|| inputs::walk_all(&arguments.inputs).count())?;
        pipeline::embed_files(
            &mut engine,
            inputs::walk_all(&arguments.inputs),
            domain,
            &progress,
            |path, embedded| {
                *(if embedded.is_ok() { &mut done } else { &mut failed }) += 1;
                sink(&path.to_string_lossy(), &embedded)
            },
        )?;
        ensure!(done + failed > 0, "no images in {:?}", arguments.inputs);
        ensure!(done > 0, "no image could be embedded");
        Ok(())
    })?;

    if let Some(path) = &arguments.output {
        let failures = if failed > 0 { format!("; {failed} failed") } else { String::new() };
        note(format!("wrote {done} of {} embeddings to {}{failures}", done + failed, path.display()));
    }
    Ok(Outcome::with_failures(failed))
}
