//! Tables, JSON and CSV in which an agent's text stays text.

use std::io::{self, Write};

use serde_json::{Map, Value};

use crate::cli::Outcome;
use crate::common::text::printable;

pub type Row = Map<String, Value>;

#[derive(clap::Args)]
pub struct FormatFlags {
    /// How to print
    #[arg(long, env = "KEYSTILE_AUDIT_FORMAT", value_enum)]
    format: Option<Format>,

    /// Short for --format json
    #[arg(long, env = "KEYSTILE_JSON", value_parser = clap::builder::BoolishValueParser::new())]
    json: bool,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Format {
    Table,
    Json,
    Csv,
}

impl FormatFlags {
    pub fn get(&self) -> Format {
        let default = if self.json {
            Format::Json
        } else {
            Format::Table
        };
        self.format.unwrap_or(default)
    }
}

/// A reader that has seen enough, such as `head`, is no error.
pub fn unless_closed(printed: anyhow::Result<()>) -> anyhow::Result<Outcome> {
    let kind = |error: &anyhow::Error| error.downcast_ref::<io::Error>().map(io::Error::kind);
    match printed {
        Err(error) if kind(&error) != Some(io::ErrorKind::BrokenPipe) => Err(error),
        _ => Ok(Outcome::Yes),
    }
}

/// A value for a terminal.
pub fn cell(value: Option<&Value>) -> String {
    match value {
        None | Some(Value::Null) => String::new(),
        Some(Value::String(text)) => printable(text),
        // Never with an exponent.
        Some(value) if value.is_f64() => value.as_f64().unwrap_or_default().to_string(),
        Some(value) => printable(&value.to_string()),
    }
}

/// Lines up cells in columns, which only ever widen.
#[derive(Default)]
pub struct Columns(Vec<usize>);

impl Columns {
    /// A longer cell pushes the rest of its own line along, and no other.
    const MAX_WIDTH: usize = 48;

    pub fn write(&mut self, out: &mut impl Write, rows: &[Vec<String>]) -> io::Result<()> {
        for row in rows {
            self.0.resize(self.0.len().max(row.len()), 1);
            for (width, cell) in self.0.iter_mut().zip(row) {
                *width = cell.chars().count().clamp(*width, Self::MAX_WIDTH);
            }
        }
        for row in rows {
            let padded = |(cell, &width): (&String, &usize)| match cell.is_empty() {
                true => format!("{:width$}  ", "-"),
                false => format!("{cell:width$}  "),
            };
            let line: String = row.iter().zip(&self.0).map(padded).collect();
            writeln!(out, "{}", line.trim_end())?;
        }
        Ok(())
    }
}

pub fn csv_header(out: &mut impl Write, columns: &[&str]) -> io::Result<()> {
    writeln!(out, "{}", columns.join(","))
}

pub fn csv_row(out: &mut impl Write, columns: &[&str], row: &Row) -> io::Result<()> {
    let field = |name: &&str| match row.get(*name) {
        value @ (None | Some(Value::Null | Value::Number(_))) => cell(value),
        value => format!("\"{}\"", defuse(&cell(value)).replace('"', "\"\"")),
    };
    let fields: Vec<_> = columns.iter().map(field).collect();
    writeln!(out, "{}", fields.join(","))
}

/// Puts `'` before a formula. Spreadsheets in many countries also start a cell after `;`.
fn defuse(text: &str) -> String {
    let is_formula =
        |part: &str| (part.trim_start_matches([' ', '"'])).starts_with(['=', '+', '-', '@']);
    let parts = text.split(';').map(|part| match is_formula(part) {
        true => format!("'{part}"),
        false => part.to_owned(),
    });
    parts.collect::<Vec<_>>().join(";")
}
