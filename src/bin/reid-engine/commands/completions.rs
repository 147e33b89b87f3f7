//! `reid-engine completions`

use std::io::Write;

use anyhow::Result;
use clap_complete::Shell;

use crate::outcome::Outcome;

#[derive(clap::Args)]
pub struct Arguments {
    /// The shell that will read the script
    shell: Shell,
}

pub fn run(arguments: &Arguments, mut command_line: clap::Command) -> Result<Outcome> {
    // Through memory, because the generator panics when a pipe closes.
    let mut script = Vec::new();
    clap_complete::generate(arguments.shell, &mut command_line, env!("CARGO_BIN_NAME"), &mut script);
    // For bash, clap_complete 4.6 spells the hyphen in our name in two ways, so that nothing completes after a command.
    let script = String::from_utf8(script)?.replace("reid__subcmd__engine", "reid__engine");
    write!(std::io::stdout(), "{script}")?;
    Ok(Outcome::Complete)
}
