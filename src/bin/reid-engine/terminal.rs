//! Results go to stdout and messages to stderr, and neither panics when its reader has gone.

use std::io::{self, Write};

/// File names and model labels are the user's text, and must not steer the terminal.
pub fn printable(text: &str) -> String {
    text.chars().map(|c| if c.is_control() { c.escape_default().to_string() } else { c.to_string() }).collect()
}

pub fn note(message: impl AsRef<str>) {
    let _ = writeln!(io::stderr(), "{}", printable(message.as_ref()));
}

pub fn print_json(value: &serde_json::Value) -> io::Result<()> {
    writeln!(io::stdout(), "{value}")
}

pub fn print_fields(fields: &[(&str, String)]) -> io::Result<()> {
    let width = fields.iter().map(|(name, _)| name.len()).max().unwrap_or(0);
    fields.iter().try_for_each(|(name, value)| writeln!(io::stdout(), "{name:width$}  {}", printable(value)))
}

pub fn is_closed_pipe(error: &anyhow::Error) -> bool {
    error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
}
