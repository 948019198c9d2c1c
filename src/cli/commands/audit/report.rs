//! `keystile audit report`: totals by sandbox, service, secret and host.

use std::io::{self, BufWriter, Write};

use indicatif::BinaryBytes;
use serde_json::{Value, json};

use super::format::{self, AuditFormat, FormatFlags, cell};
use crate::cli::Outcome;
use crate::cli::flags::AuditSelection;
use crate::cli::output::ignore_broken_pipe;
use crate::cli::output::listing::render_json;
use crate::telemetry::audit::summary::{
    AuditSummary, COUNT_COLUMNS, DECISION_COLUMNS, JsonRow, MAX_ROWS,
};

/// The table format shows this many rows of each table.
const MAX_SHOWN: usize = 25;

#[rustfmt::skip]
const CSV_KEYS: [&str; 9] = [
    "table", "sandbox", "sandbox_id", "role", "service", "secret", "host", "code", "rule",
];

/// The order of columns is a released format, so append new ones here.
#[rustfmt::skip]
const CSV_LAST: [&str; 12] = [
    "program", "starts", "host_port", "port", "connections", "bytes_sent", "measure", "amount",
    "usual", "times", "first_seen", "skipped_lines",
];

/// Sum up what each sandbox reached, with which secret, at what cost, and what was refused
#[derive(clap::Args)]
pub struct ReportArgs {
    #[command(flatten)]
    selection: AuditSelection,
    #[command(flatten)]
    format: FormatFlags,
}

pub fn run(args: ReportArgs) -> anyhow::Result<Outcome> {
    let mut summary = AuditSummary::new();
    let skipped = args.selection.read(args.selection.open()?, |record| {
        summary.add(&record);
        Ok(())
    })?;
    for name in summary.capped() {
        eprintln!(
            "warning: the table `{name}` is capped at {MAX_ROWS} rows; narrow it with a filter"
        );
    }
    let mut out = BufWriter::new(io::stdout().lock());
    let printed = match args.format.get() {
        AuditFormat::Table => tables(&mut out, &summary, skipped),
        AuditFormat::Json => json(&mut out, &summary, skipped),
        AuditFormat::Csv => csv(&mut out, &summary, skipped),
    };
    ignore_broken_pipe(printed.and_then(|()| out.flush()).map_err(Into::into))
}

fn tables(out: &mut impl Write, summary: &AuditSummary, skipped: u64) -> io::Result<()> {
    if skipped > 0 {
        writeln!(
            out,
            "{skipped} lines could not be read, and are in no total."
        )?;
    }
    let Some((first, last)) = summary.period() else {
        return writeln!(out, "No requests.");
    };
    let total = summary.total.row();
    let [requests, allowed, observed, refused, failed, rest @ ..] =
        COUNT_COLUMNS.map(|name| display_cell(&total, name));
    let [up, down, masked, tokens, spend, .., sent] = rest;
    writeln!(
        out,
        "{first} to {last}\n\
         requests {requests}: allowed {allowed}, observed {observed}, refused {refused}; failed {failed}\n\
         up {up}, down {down}, masked {masked}, tokens {tokens}, spend {spend}; sent with URLs and headers {sent}"
    )?;
    for own in summary.outliers() {
        table(out, own.name, own.columns, &own.rows)?;
    }
    for own in &summary.tables {
        table(out, own.name, &[own.keys, own.shown].concat(), &own.rows())?;
    }
    let latest: Vec<_> = summary.decisions.iter().rev().cloned().collect();
    table(out, "approvals", &DECISION_COLUMNS, &latest)
}

fn table(out: &mut impl Write, name: &str, columns: &[&str], rows: &[JsonRow]) -> io::Result<()> {
    if rows.is_empty() {
        return Ok(());
    }
    let header = columns.iter().map(|name| name.to_uppercase()).collect();
    let cells = |row: &JsonRow| columns.iter().map(|name| display_cell(row, name)).collect();
    let mut lines = vec![header];
    lines.extend(rows.iter().take(MAX_SHOWN).map(cells));
    writeln!(out, "\n{name}")?;
    write!(out, "{}", format::table_writer().render(&lines))?;
    match rows.len().saturating_sub(MAX_SHOWN) {
        0 => Ok(()),
        more => writeln!(out, "and {more} more, which --json and --format csv list"),
    }
}

fn display_cell(row: &JsonRow, name: &str) -> String {
    let measure = match name {
        "amount" | "usual" => row.get("measure").and_then(Value::as_str).unwrap_or(name),
        _ => name,
    };
    match row.get(name).and_then(Value::as_u64) {
        Some(bytes) if measure.starts_with("bytes_") => BinaryBytes(bytes).to_string(),
        _ => cell(row.get(name)),
    }
}

fn json(out: &mut impl Write, summary: &AuditSummary, skipped: u64) -> io::Result<()> {
    let mut report = summary.to_json(usize::MAX);
    report.insert("skipped_lines".into(), json!(skipped));
    out.write_all(render_json(&Value::Object(report)).as_bytes())
}

/// Writes all tables as one sheet, whose first column names the table.
fn csv(out: &mut impl Write, summary: &AuditSummary, skipped: u64) -> io::Result<()> {
    let mut columns = [&CSV_KEYS[..], &COUNT_COLUMNS[..]].concat();
    let is_new = |name: &&str| !CSV_KEYS.contains(name);
    columns.extend(DECISION_COLUMNS.into_iter().filter(is_new));
    columns.retain(|name| !CSV_LAST.contains(name));
    columns.extend(CSV_LAST);
    format::csv_header(out, &columns)?;
    let mut write = |table: &str, mut row: JsonRow| {
        row.insert("table".into(), table.into());
        format::csv_row(out, &columns, &row)
    };
    let mut total = summary.total.row();
    total.insert("skipped_lines".into(), json!(skipped));
    write("total", total)?;
    for table in &summary.tables {
        (table.rows().into_iter()).try_for_each(|row| write(table.name, row))?;
    }
    (summary.decisions.iter()).try_for_each(|row| write("approvals", row.clone()))?;
    for table in summary.outliers() {
        (table.rows.into_iter()).try_for_each(|row| write(table.name, row))?;
    }
    Ok(())
}
