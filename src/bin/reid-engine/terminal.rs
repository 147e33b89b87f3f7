//! Results go to stdout and messages to stderr, and neither panics when its reader has gone.

use std::io::{self, Write};
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::SystemTime;

use anyhow::{Context, Result};

use crate::outcome::AfterWriting;
use crate::time::format_time;

static LOGS_JSON: AtomicBool = AtomicBool::new(false);

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum LogForm {
    /// Plain sentences
    Text,
    /// JSON Lines, each with a time and a level; a live run adds its counts at intervals
    Json,
}

impl LogForm {
    pub fn take_effect(self) {
        LOGS_JSON.store(self == Self::Json, Ordering::Relaxed);
    }
}

/// File names and model labels are the user's text, and must not steer the terminal.
pub fn printable(text: &str) -> String {
    text.chars().map(|c| if c.is_control() { c.escape_default().to_string() } else { c.to_string() }).collect()
}

/// A message that starts with `error: ` or `warning: ` has that level in a JSON log.
pub fn note(message: impl AsRef<str>) {
    let message = message.as_ref();
    if !LOGS_JSON.load(Ordering::Relaxed) {
        return write_message(printable(message));
    }
    let marked = message.split_once(": ").filter(|(level, _)| ["error", "warning"].contains(level));
    let (level, message) = marked.unwrap_or(("info", message));
    log_fields(serde_json::json!({"level": level, "message": message}));
}

/// Writes an object as a line of the JSON log, if there is one.
pub fn log_fields(mut fields: serde_json::Value) {
    if LOGS_JSON.load(Ordering::Relaxed) {
        fields["time"] = format_time(SystemTime::now()).into();
        fields["level"] = fields.get("level").cloned().unwrap_or("info".into());
        write_message(fields.to_string());
    }
}

/// In one piece, since a detector may share stderr.
fn write_message(line: String) {
    let _ = io::stderr().write_all((line + "\n").as_bytes());
}

pub fn print_json(value: &serde_json::Value) -> io::Result<()> {
    writeln!(io::stdout(), "{value}")
}

pub fn print_fields(fields: &[(&str, String)]) -> io::Result<()> {
    let width = fields.iter().map(|(name, _)| name.len()).max().unwrap_or(0);
    fields.iter().try_for_each(|(name, value)| writeln!(io::stdout(), "{name:width$}  {}", printable(value)))
}

/// Stdout, for a command that may write a file too. The file is still wanted when `head` has had enough.
pub struct Printout<'a> {
    file: Option<&'a Path>,
    failure: Option<io::Error>,
}

impl<'a> Printout<'a> {
    pub fn beside(file: Option<&'a Path>) -> Self {
        Self { file, failure: None }
    }

    /// With a file, a failure waits for [`finish`](Self::finish), and nothing more is printed.
    pub fn print(&mut self, print: impl FnOnce() -> io::Result<()>) -> io::Result<()> {
        if self.file.is_none() {
            return print();
        }
        self.failure = self.failure.take().or_else(|| print().err());
        Ok(())
    }

    /// Call it once the file is in its place.
    pub fn finish(self) -> Result<()> {
        match self.file.zip(self.failure.filter(|failure| failure.kind() != io::ErrorKind::BrokenPipe)) {
            Some((file, failure)) => Err(failure).context("stdout").context(AfterWriting(file.into())),
            None => Ok(()),
        }
    }

    /// Prints all that there is, after `file` was written.
    pub fn after(file: Option<&'a Path>, print: impl FnOnce() -> io::Result<()>) -> Result<()> {
        let mut printout = Self::beside(file);
        printout.print(print)?;
        printout.finish()
    }
}
