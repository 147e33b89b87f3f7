//! The `reid-engine` command: a thin layer over the library.
//!
//! Imports run one way: from `commands` to `pipeline`, to `outputs`, to `inputs`, and to the single files beside this one.

mod commands;
mod inputs;
mod interrupt;
mod outcome;
mod outputs;
mod pipeline;
mod record;
mod spelling;
mod terminal;
mod time;

use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::Parser;

use crate::commands::Command;
use crate::outcome::{Outcome, is_closed_pipe, promises_no_change};

fn run(command: Command) -> Result<Outcome> {
    #[cfg(unix)]
    interrupt::watch().context("cannot watch for signals")?;
    commands::run(command)
}

fn main() -> ExitCode {
    let result = run(Command::parse());
    pipeline::sum_up_failures();
    match result {
        Ok(Outcome::Complete) => ExitCode::SUCCESS,
        Ok(Outcome::SomeFailed) => ExitCode::from(1),
        Err(error) if is_closed_pipe(&error) => ExitCode::SUCCESS,
        Err(error) => {
            terminal::note(format!("error: {error:#}"));
            ExitCode::from(if promises_no_change(&error) { 2 } else { 1 })
        }
    }
}
