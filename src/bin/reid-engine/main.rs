//! The `reid-engine` command: a thin layer over the library.

mod adapt;
mod archive;
mod bench;
mod boxes;
mod completions;
mod convert;
mod decode;
mod doctor;
mod embed;
mod eval;
mod explain;
mod forget;
mod gallery;
mod html;
mod identify;
mod info;
mod inputs;
mod interrupt;
mod live;
mod model_source;
mod output;
mod overwrite;
mod pictures;
mod pipeline;
mod search;
mod settings;
mod source_name;
mod sources;
mod spelling;
mod table;
mod terminal;
mod time;
mod votes;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::{CommandFactory, Parser};

/// Turns pictures of people into embeddings that match across cameras.
#[derive(Parser)]
#[command(
    version,
    after_help = "Exit status: 0 all done; 1 done in part, as when some inputs failed; 2 nothing changed."
)]
enum Command {
    /// Embed images and folders of them, or a detector's boxes in a video
    Embed(embed::Arguments),
    /// Give each person in one or more cameras a lasting id
    Identify(identify::Arguments),
    /// Find each query's best matches in a gallery that `embed` wrote, or a folder of them
    Search(search::Arguments),
    /// Describe, merge, expire or reindex galleries
    #[command(subcommand)]
    Gallery(gallery::Command),
    /// Keep the policy of people who must not be matched
    #[command(subcommand)]
    Forget(forget::Command),
    /// Score a model on labelled images: CMC, mAP, mINP and a match threshold
    Eval(eval::Arguments),
    /// Add a camera to a model, from a few hundred unlabelled crops or a video with boxes
    Adapt(adapt::Arguments),
    /// Measure speed, latency, cold start and memory on this machine
    Bench(bench::Arguments),
    /// Draw where a CFD module's input, identity and domain features are strong
    Explain(explain::Arguments),
    /// Turn an ONNX network into a model file, which records its preprocessing
    Convert(convert::Arguments),
    /// Describe a model
    Info(info::Arguments),
    /// Report what was built and found, and check the GPU against the CPU
    Doctor(doctor::Arguments),
    /// Print a shell's script for completing commands and flags
    Completions(completions::Arguments),
}

/// How a command that did its work ended.
#[derive(Clone, Copy)]
enum Outcome {
    Complete,
    SomeFailed,
}

impl Outcome {
    fn with_failures(failures: usize) -> Self {
        if failures == 0 { Self::Complete } else { Self::SomeFailed }
    }
}

/// The context of an error that came after a file was changed, which therefore must not end in status 2.
#[derive(Debug, thiserror::Error)]
#[error("{} was written, but not all else was done", .0.display())]
struct AfterWriting(PathBuf);

/// Likewise, for a live run that had given rows already.
#[derive(Debug, thiserror::Error)]
#[error("the run was cut short")]
struct Midway;

/// Whether an error ends in status 2.
fn promises_no_change(error: &anyhow::Error) -> bool {
    !terminal::is_closed_pipe(error) && !error.is::<AfterWriting>() && !error.is::<Midway>()
}

fn run(command: Command) -> Result<Outcome> {
    #[cfg(unix)]
    interrupt::watch().context("cannot watch for signals")?;
    match command {
        Command::Embed(arguments) => embed::run(&arguments),
        Command::Identify(arguments) => identify::run(&arguments),
        Command::Search(arguments) => search::run(&arguments),
        Command::Gallery(command) => gallery::run(&command),
        Command::Forget(command) => forget::run(&command),
        Command::Eval(arguments) => eval::run(&arguments),
        Command::Adapt(arguments) => adapt::run(&arguments),
        Command::Bench(arguments) => bench::run(&arguments),
        Command::Explain(arguments) => explain::run(&arguments),
        Command::Convert(arguments) => convert::run(&arguments),
        Command::Info(arguments) => info::run(&arguments),
        Command::Doctor(arguments) => doctor::run(&arguments),
        Command::Completions(arguments) => completions::run(&arguments, Command::command()),
    }
}

fn main() -> ExitCode {
    let result = run(Command::parse());
    pipeline::sum_up_failures();
    match result {
        Ok(Outcome::Complete) => ExitCode::SUCCESS,
        Ok(Outcome::SomeFailed) => ExitCode::from(1),
        Err(error) if terminal::is_closed_pipe(&error) => ExitCode::SUCCESS,
        Err(error) => {
            terminal::note(format!("error: {error:#}"));
            ExitCode::from(if promises_no_change(&error) { 2 } else { 1 })
        }
    }
}
