//! One module for each command, and the flags that several share.

mod adapt;
mod archive;
mod bench;
mod completions;
mod convert;
mod doctor;
mod embed;
mod eval;
mod explain;
mod forget;
mod gallery;
mod identify;
mod info;
mod model_source;
mod quantize;
mod search;
mod settings;

use anyhow::Result;
use clap::{CommandFactory, Parser};

use crate::outcome::Outcome;

/// Turns pictures of people into embeddings that match across cameras.
#[derive(Parser)]
#[command(
    version,
    after_help = "Exit status: 0 all done; 1 done in part, as when some inputs failed; 2 nothing changed."
)]
pub enum Command {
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
    /// Prepare a model to run in 8 bits, from a hundred or more unlabelled crops
    #[command(alias = "quantise")]
    Quantize(quantize::Arguments),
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

pub fn run(command: Command) -> Result<Outcome> {
    match command {
        Command::Embed(arguments) => embed::run(&arguments),
        Command::Identify(arguments) => identify::run(&arguments),
        Command::Search(arguments) => search::run(&arguments),
        Command::Gallery(command) => gallery::run(&command),
        Command::Forget(command) => forget::run(&command),
        Command::Eval(arguments) => eval::run(&arguments),
        Command::Adapt(arguments) => adapt::run(&arguments),
        Command::Quantize(arguments) => quantize::run(&arguments),
        Command::Bench(arguments) => bench::run(&arguments),
        Command::Explain(arguments) => explain::run(&arguments),
        Command::Convert(arguments) => convert::run(&arguments),
        Command::Info(arguments) => info::run(&arguments),
        Command::Doctor(arguments) => doctor::run(&arguments),
        Command::Completions(arguments) => completions::run(&arguments, Command::command()),
    }
}
