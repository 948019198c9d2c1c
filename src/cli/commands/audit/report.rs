//! `keystile audit report`: totals by sandbox, service, secret and host.

use std::io::{self, BufWriter, Write};

use indicatif::BinaryBytes;
use serde_json::{Value, json};

use super::format::{self, AuditFormat, FormatFlags, JsonRow, cell};
use super::summary::{AuditSummary, COUNT_COLUMNS, DECISION_COLUMNS, MAX_ROWS};
use crate::cli::Outcome;
use crate::cli::flags::AuditSelection;
use crate::cli::output::ignore_broken_pipe;
use crate::cli::output::listing::render_json;

/// The table format shows this many rows of each table.
const MAX_SHOWN: usize = 25;

#[rustfmt::skip]
const CSV_KEYS: [&str; 9] = [
    "table", "sandbox", "sandbox_id", "role", "service", "secret", "host", "code", "rule",
];

/// These columns come last, so that the columns of earlier releases keep their positions.
const CSV_LAST: [&str; 5] = ["program", "starts", "host_port", "port", "connections"];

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
    for name in truncated_tables(&summary) {
        eprintln!(
            "warning: the table `{name}` is capped at {MAX_ROWS} rows; narrow it with a filter"
        );
    }
    let mut out = BufWriter::new(io::stdout().lock());
    let printed = match args.format.get() {
        AuditFormat::Table => tables(&mut out, &summary),
        AuditFormat::Json => json(&mut out, &summary, skipped),
        AuditFormat::Csv => csv(&mut out, &summary),
    };
    ignore_broken_pipe(printed.and_then(|()| out.flush()).map_err(Into::into))
}

fn truncated_tables(summary: &AuditSummary) -> Vec<&'static str> {
    let tables = summary.tables.iter().filter(|table| table.is_capped());
    let approvals = (summary.dropped_decisions > 0).then_some("approvals");
    tables.map(|table| table.name).chain(approvals).collect()
}

fn tables(out: &mut impl Write, summary: &AuditSummary) -> io::Result<()> {
    let Some((first, last)) = summary.period() else {
        return writeln!(out, "No requests.");
    };
    let total = summary.total.row();
    let [requests, allowed, observed, refused, failed, rest @ ..] =
        COUNT_COLUMNS.map(|name| display_cell(&total, name));
    let [up, down, masked, tokens, spend, ..] = rest;
    writeln!(
        out,
        "{first} to {last}\n\
         requests {requests}: allowed {allowed}, observed {observed}, refused {refused}; failed {failed}\n\
         up {up}, down {down}, masked {masked}, tokens {tokens}, spend {spend}"
    )?;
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
    match row.get(name).and_then(Value::as_u64) {
        Some(bytes) if name.starts_with("bytes_") => BinaryBytes(bytes).to_string(),
        _ => cell(row.get(name)),
    }
}

fn json(out: &mut impl Write, summary: &AuditSummary, skipped: u64) -> io::Result<()> {
    let (first, last) = summary.period().unzip();
    let mut report = JsonRow::new();
    let mut put = |name: &str, value| report.insert(name.to_owned(), value);
    put("first", json!(first));
    put("last", json!(last));
    put("total", summary.total.row().into());
    for table in &summary.tables {
        put(table.name, table.rows().into());
    }
    put("approvals", json!(summary.decisions));
    put("capped", json!(truncated_tables(summary)));
    put("skipped_lines", json!(skipped));
    out.write_all(render_json(&Value::Object(report)).as_bytes())
}

/// Writes all tables as one sheet, whose first column names the table.
fn csv(out: &mut impl Write, summary: &AuditSummary) -> io::Result<()> {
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
    write("total", summary.total.row())?;
    for table in &summary.tables {
        (table.rows().into_iter()).try_for_each(|row| write(table.name, row))?;
    }
    (summary.decisions.iter()).try_for_each(|row| write("approvals", row.clone()))
}
