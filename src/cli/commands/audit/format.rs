//! The audit commands' output formats. They escape whatever text a sandbox chose.

use std::io::{self, Write};

use serde_json::Value;

use crate::cli::output::TableWriter;
use crate::common::text::printable;
use crate::telemetry::audit::summary::JsonRow;

const MAX_COLUMN_WIDTH: usize = 48;

#[derive(clap::Args)]
pub struct FormatFlags {
    /// How to print
    #[arg(long, env = "KEYSTILE_AUDIT_FORMAT", value_enum)]
    format: Option<AuditFormat>,
    /// Short for --format json
    #[arg(long, env = "KEYSTILE_JSON", value_parser = clap::builder::BoolishValueParser::new())]
    json: bool,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum AuditFormat {
    Table,
    Json,
    Csv,
}

impl FormatFlags {
    pub fn get(&self) -> AuditFormat {
        match self.format {
            Some(format) => format,
            None if self.json => AuditFormat::Json,
            None => AuditFormat::Table,
        }
    }
}

/// A value, escaped for a terminal.
pub fn cell(value: Option<&Value>) -> String {
    match value {
        None | Some(Value::Null) => String::new(),
        Some(Value::String(text)) => printable(text),
        // Rust, unlike JSON, prints no exponent.
        Some(value) if value.is_f64() => value.as_f64().unwrap_or_default().to_string(),
        Some(value) => printable(&value.to_string()),
    }
}

pub fn table_writer() -> TableWriter {
    TableWriter::new(MAX_COLUMN_WIDTH, "-")
}

pub fn csv_header(out: &mut impl Write, columns: &[&str]) -> io::Result<()> {
    writeln!(out, "{}", columns.join(","))
}

pub fn csv_row(out: &mut impl Write, columns: &[&str], row: &JsonRow) -> io::Result<()> {
    let field = |name: &&str| match row.get(*name) {
        value @ (None | Some(Value::Null | Value::Number(_))) => cell(value),
        value => format!("\"{}\"", escape_formulas(&cell(value)).replace('"', "\"\"")),
    };
    let fields: Vec<_> = columns.iter().map(field).collect();
    writeln!(out, "{}", fields.join(","))
}

/// Puts `'` before a formula. Spreadsheets in many countries also start a cell after `;`.
fn escape_formulas(text: &str) -> String {
    let is_formula =
        |part: &str| (part.trim_start_matches([' ', '"'])).starts_with(['=', '+', '-', '@']);
    let parts = text.split(';').map(|part| match is_formula(part) {
        true => format!("'{part}"),
        false => part.to_owned(),
    });
    parts.collect::<Vec<_>>().join(";")
}
