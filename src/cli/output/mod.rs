//! Writing to the terminal: reports and tables on standard output, diagnostics on standard error.

pub mod listing;
pub mod logging;
pub mod stderr;

use std::io::{self, StdoutLock, Write};

use serde::Serialize;

use super::Outcome;

pub use logging::announce;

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

/// Columns only ever widen, so that a long table can be rendered a page at a time.
pub struct TableWriter {
    widths: Vec<usize>,
    /// A longer cell shifts the rest of its own row, and no other row.
    max_width: usize,
    /// The text shown in an empty cell.
    filler: &'static str,
}

impl TableWriter {
    pub fn new(max_width: usize, filler: &'static str) -> Self {
        Self {
            widths: Vec::new(),
            max_width,
            filler,
        }
    }

    pub fn render(&mut self, rows: &[Vec<String>]) -> String {
        for row in rows {
            self.widths.resize(self.widths.len().max(row.len()), 1);
            for (width, cell) in self.widths.iter_mut().zip(row) {
                *width = cell.chars().count().clamp(*width, self.max_width);
            }
        }
        let pad = |(cell, &width): (&String, &usize)| {
            let text = if cell.is_empty() { self.filler } else { cell };
            format!("{text:width$}  ")
        };
        let line = |row: &Vec<String>| {
            let padded: String = row.iter().zip(&self.widths).map(pad).collect();
            format!("{}\n", padded.trim_end())
        };
        rows.iter().map(line).collect()
    }
}
