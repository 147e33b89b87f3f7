//! `reid-engine gallery`

mod info;
mod reindex;

use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use reid_engine::{Filter, Merge, Removal};
use serde_json::json;

use crate::commands::archive;
use crate::interrupt;
use crate::outcome::{AfterWriting, Outcome};
use crate::terminal::{Printout, note, print_json};
use crate::time::{format_time, parse_duration, parse_time};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Say what a gallery or a folder of them holds, or list its rows
    Info(info::Arguments),
    /// Add the rows of galleries to one
    Merge(Merging),
    /// Drop the rows that are too old
    Expire(Expiring),
    /// Embed the rows' sources again with another model
    Reindex(Box<reindex::Arguments>),
}

#[derive(clap::Args)]
pub struct Merging {
    /// Galleries, and folders of them
    #[arg(required = true, value_name = "GALLERY")]
    inputs: Vec<PathBuf>,
    /// The gallery to add them to; it is made if it does not exist
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
    /// Then delete the inputs, as is wanted if the output is in the same archive
    #[arg(long)]
    remove_inputs: bool,
    /// Say what would be written, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// Print the counts as JSON too
    #[arg(long)]
    json: bool,
}

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("age").required(true))]
pub struct Expiring {
    /// A gallery, or a folder of them
    gallery: PathBuf,
    /// Drop rows whose pictures were taken longer ago than this, such as 30d. A row with no time counts from when it was stored
    #[arg(long, value_name = "TIME", value_parser = age, group = "age")]
    older_than: Option<Duration>,
    /// Drop rows from before this time instead
    #[arg(long, value_name = "TIME", value_parser = parse_time, group = "age")]
    before: Option<SystemTime>,
    /// Only rows of this camera; give it again for more
    #[arg(long = "camera", value_name = "NAME")]
    cameras: Vec<String>,
    /// Say how many rows would go, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// Print the counts as JSON too
    #[arg(long)]
    json: bool,
}

/// Elsewhere a bare number is seconds. Here 30 would most likely mean days, and would empty the archive.
fn age(text: &str) -> Result<Duration> {
    anyhow::ensure!(text.parse::<f64>().is_err(), "give it a unit, as in 30d or 12h");
    parse_duration(text)
}

pub fn run(command: &Command) -> Result<Outcome> {
    match command {
        Command::Info(arguments) => info::run(arguments),
        Command::Merge(arguments) => merge(arguments),
        Command::Expire(arguments) => expire(arguments),
        Command::Reindex(arguments) => reindex::run(arguments),
    }
}

fn merge(Merging { inputs, output, remove_inputs, dry_run, json }: &Merging) -> Result<Outcome> {
    let archives = inputs.iter().map(|input| archive::open(input)).collect::<Result<Vec<_>>>()?;
    let files: Vec<_> = archives.iter().flat_map(|archive| archive.files()).cloned().collect();
    anyhow::ensure!(
        output.extension().is_some_and(|kind| kind.eq_ignore_ascii_case("safetensors")),
        "{}: the output must end in .safetensors",
        output.display()
    );
    let merge = if *dry_run { Merge::preview(&files, output) } else { Merge::run(&files, output) }?;
    let repeated = if merge.repeated > 0 {
        format!(", leaving out {} that it has already", merge.repeated)
    } else {
        String::new()
    };
    let verb = if *dry_run { "would write" } else { "wrote" };
    note(format!("{verb} {} with {} rows, from {} galleries{repeated}", output.display(), merge.rows, files.len()));
    let kept = match *remove_inputs && !dry_run {
        true => {
            interrupt::all_or_nothing(|| Merge::remove_inputs(&files, output)).context(AfterWriting(output.clone()))?
        }
        false => Vec::new(),
    };
    kept.iter().for_each(|path| {
        note(format!("error: {}: it gained rows meanwhile, so it is kept; merge again", path.display()))
    });
    if *json {
        Printout::after(Some(output.as_path()).filter(|_| !dry_run), || print_json(&json!(merge)))?;
    }
    Ok(Outcome::with_failures(kept.len()))
}

fn expire(Expiring { gallery, older_than, before, cameras, dry_run, json }: &Expiring) -> Result<Outcome> {
    let time = before.or_else(|| SystemTime::now().checked_sub((*older_than)?)).context("that is too long ago")?;
    let mut filter = Filter::default();
    filter.cameras.clone_from(cameras);
    // A folder whose last gallery has expired is no mistake.
    let expired = reid_engine::Archive::open(gallery)?.remove(Removal::Before(time, &filter), *dry_run, |_, _| {})?;
    let (failed, counts) = (archive::report(&expired.failures), expired.result);
    let verb = if *dry_run { "would drop" } else { "dropped" };
    note(format!(
        "{verb} {} of {} rows from {}, from before {}",
        counts.dropped,
        counts.rows,
        gallery.display(),
        format_time(time)
    ));
    if *json {
        Printout::after(Some(gallery.as_path()).filter(|_| !dry_run), || print_json(&json!(counts)))?;
    }
    Ok(Outcome::with_failures(failed))
}
