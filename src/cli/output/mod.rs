//! Writing to the terminal: reports and tables on standard output, diagnostics on standard error.

pub mod listing;
pub mod logging;
pub mod stderr;
mod table;

use std::io::{self, StdoutLock, Write};

use serde::Serialize;

use super::Outcome;
pub use logging::announce;
pub use table::TableWriter;

/// Prints a report as JSON, or else as the text that `write_text` makes of it.
pub fn print_report<R: Serialize>(
    report: &R,
    json: bool,
    write_text: impl FnOnce(&R, &mut StdoutLock<'static>) -> io::Result<()>,
) -> anyhow::Result<()> {
    let mut out = io::stdout().lock();
    match json {
        true => writeln!(out, "{}", serde_json::to_string_pretty(report)?)?,
        false => write_text(report, &mut out)?,
    }
    Ok(())
}

/// Treats a closed pipe, as with `| head`, as success.
pub fn ignore_broken_pipe(printed: anyhow::Result<()>) -> anyhow::Result<Outcome> {
    let kind = |error: &anyhow::Error| error.downcast_ref::<io::Error>().map(io::Error::kind);
    match printed {
        Err(error) if kind(&error) != Some(io::ErrorKind::BrokenPipe) => Err(error),
        _ => Ok(Outcome::Yes),
    }
}

/// Quotes text as one word for a POSIX shell.
pub fn shell_quote(text: &str) -> String {
    format!("'{}'", text.replace('\'', r"'\''"))
}
