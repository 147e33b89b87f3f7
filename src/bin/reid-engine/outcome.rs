//! How a command ends, which decides its exit status.

use std::io;
use std::path::PathBuf;

/// How a command that did its work ended.
#[derive(Clone, Copy)]
pub enum Outcome {
    Complete,
    SomeFailed,
}

impl Outcome {
    pub fn with_failures(failures: usize) -> Self {
        if failures == 0 { Self::Complete } else { Self::SomeFailed }
    }
}

/// The context of an error that came after a file was changed, which therefore must not end in status 2.
#[derive(Debug, thiserror::Error)]
#[error("{} was written, but not all else was done", .0.display())]
pub struct AfterWriting(pub PathBuf);

/// Likewise, for a live run that had given rows already.
#[derive(Debug, thiserror::Error)]
#[error("the run was cut short")]
pub struct Midway;

/// Whether an error ends in status 2.
pub fn promises_no_change(error: &anyhow::Error) -> bool {
    !is_closed_pipe(error) && !error.is::<AfterWriting>() && !error.is::<Midway>()
}

pub fn is_closed_pipe(error: &anyhow::Error) -> bool {
    error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
}
