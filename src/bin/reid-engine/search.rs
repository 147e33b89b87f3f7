//! `reid-engine search`

use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::Result;
use reid_engine::Gallery;

use crate::output::Record;
use crate::settings::{Forget, Settings};
use crate::terminal::printable;
use crate::{Outcome, pipeline};

#[derive(clap::Args)]
pub struct Arguments {
    /// A .safetensors that `embed` wrote with the same model
    gallery: PathBuf,
    /// Images, and folders of them
    #[arg(required = true, value_name = "QUERY")]
    queries: Vec<PathBuf>,
    /// How many matches to print for each query
    #[arg(long, value_name = "K", default_value = "10")]
    top: std::num::NonZeroUsize,
    /// Use this domain's statistics for the queries
    #[arg(long, value_name = "NAME")]
    domain: Option<String>,
    /// Print JSON Lines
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
    let mut gallery = Gallery::load(&arguments.gallery, &model)?;
    let mut engine = arguments.settings.start(&model, policy.as_ref())?;
    policy.iter().try_for_each(|policy| gallery.hide(policy))?;

    let tally =
        pipeline::embed_all(&mut engine, &arguments.queries, arguments.domain.as_deref(), |source, embedded| {
            let (mut out, matches) =
                (io::stdout().lock(), embedded.row().map(|query| gallery.search(query, arguments.top.get())));
            if arguments.json {
                Record::new(source, &embedded, "matches", matches).write(&mut out)?;
            } else if embedded.error().is_none() {
                writeln!(out, "{}{}", printable(source), if embedded.is_suppressed() { ": suppressed" } else { "" })?;
                for (found, rank) in matches.iter().flatten().zip(1..) {
                    writeln!(out, "{rank:4}  {:6.3}  {}", found.similarity, printable(found.source))?;
                }
            }
            Ok(())
        })?;
    Ok(Outcome::with_failures(tally.failed))
}
