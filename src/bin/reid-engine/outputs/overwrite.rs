//! The one rule for outputs: an output replaces only an empty file or a readable one of its own kind, and never an input.

use std::fs::File;
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use same_file::is_same_file;

#[derive(clap::Args)]
pub struct Overwrite {
    /// Replace the output even if it is an input, or not a file that this command wrote
    #[arg(long)]
    force: bool,
}

impl Overwrite {
    /// For a command whose --force means something else.
    pub fn never_forced() -> Self {
        Self { force: false }
    }

    /// Fails unless `output` may be replaced. Call it before the work.
    ///
    /// `recognise` fails, with the reason, unless a file is of the output's own kind. Its result is passed on, if there
    /// is such a file.
    pub fn check<T>(
        &self,
        output: &Path,
        inputs: impl IntoIterator<Item = impl AsRef<Path>>,
        recognise: impl FnOnce(&Path) -> Result<T>,
    ) -> Result<Option<T>> {
        match examine(output, inputs, recognise) {
            Err(_) if self.force => Ok(None),
            verdict => verdict.map_err(|reason| {
                anyhow!("{}: {reason}, so it is not replaced; choose another name, or give --force", output.display())
            }),
        }
    }
}

fn examine<T>(
    output: &Path,
    inputs: impl IntoIterator<Item = impl AsRef<Path>>,
    recognise: impl FnOnce(&Path) -> Result<T>,
) -> Result<Option<T>> {
    // `AtomicFile` refuses folders, pipes and devices, with or without --force.
    if !output.is_file() {
        ensure!(output.exists() || !output.is_symlink(), "it is a link to a file that cannot be found");
        return Ok(None);
    }
    let old = File::open(output).map_err(|cause| anyhow!("it cannot be read ({})", cause.kind()))?;
    ensure!(!inputs.into_iter().any(|input| are_one_file(input.as_ref(), output)), "it is an input");
    let is_empty = old.metadata().context("it cannot be read")?.len() == 0;
    if is_empty { Ok(None) } else { recognise(output).map(Some) }
}

fn are_one_file(a: &Path, b: &Path) -> bool {
    // The comparison opens both, which for a pipe would wait for a writer.
    a.is_file() && b.is_file() && is_same_file(a, b).unwrap_or(false)
}
