//! `keystile audit show`: lists audit records.

use std::io::{self, BufWriter, IsTerminal, Write};

use indicatif::BinaryBytes;

use serde_json::json;

use super::format::{self, AuditFormat, FormatFlags, cell};
use crate::cli::Outcome;
use crate::cli::flags::AuditSelection;
use crate::cli::output::{TableWriter, ignore_broken_pipe};
use crate::common::text::ascii_json;
use crate::telemetry::audit::reader::ParsedRecord;
use crate::telemetry::audit::summary::JsonRow;

/// The table's columns are fitted to this many rows at a time.
const PAGE: usize = 1000;

#[rustfmt::skip]
const CSV_COLUMNS: [&str; 35] = [
    "time", "event", "id", "sandbox", "sandbox_id", "role", "client", "service", "method", "scheme",
    "host", "port", "path", "verdict", "rule", "code", "secret", "approval", "status", "bytes_up",
    "bytes_down", "duration_ms", "masked", "tokens", "spend", "error", "action", "operator", "count",
    "program", "host_port", "bytes_head", "approver", "message", "claimed_id",
];

/// Fields omitted from an event's details, as internal or as having a column of their own.
#[rustfmt::skip]
const NOT_DETAILS: [&str; 10] = [
    "v", "instance", "seq", "prev", "hash", "time", "event", "sandbox", "sandbox_id", "service",
];

/// List requests, each with its response
#[derive(clap::Args)]
pub struct ShowArgs {
    #[command(flatten)]
    selection: AuditSelection,
    /// The kind of record to list, such as approval, program or inbound, or all (repeatable)
    #[arg(long, env = "KEYSTILE_AUDIT_EVENT", default_value = "request")]
    event: Vec<String>,
    #[command(flatten)]
    format: FormatFlags,
}

pub fn run(args: ShowArgs) -> anyhow::Result<Outcome> {
    ignore_broken_pipe(show(&args))
}

fn show(args: &ShowArgs) -> anyhow::Result<()> {
    let mut logs = args.selection.open()?;
    if io::stdout().is_terminal() {
        logs.hide_progress();
    }
    let mut list = RecordPrinter::start(args.format.get())?;
    args.selection.read(logs, |record| {
        let is_wanted = |event: &String| event == "all" || *event == record.event;
        match args.event.iter().any(is_wanted) {
            true => list.add(&record),
            false => Ok(()),
        }
    })?;
    Ok(list.finish()?)
}

struct RecordPrinter {
    out: BufWriter<io::StdoutLock<'static>>,
    format: AuditFormat,
    is_empty: bool,
    table: TableWriter,
    page: Vec<Vec<String>>,
}

impl RecordPrinter {
    fn start(format: AuditFormat) -> io::Result<Self> {
        let mut out = BufWriter::new(io::stdout().lock());
        if format == AuditFormat::Csv {
            format::csv_header(&mut out, &CSV_COLUMNS)?;
        }
        let header = "TIME SANDBOX VERDICT RESULT SERVICE SECRET RULE SENT RECEIVED REQUEST";
        Ok(Self {
            out,
            format,
            is_empty: true,
            table: format::table_writer(),
            page: vec![header.split(' ').map(String::from).collect()],
        })
    }

    fn add(&mut self, record: &ParsedRecord) -> anyhow::Result<()> {
        let row = record.row();
        match self.format {
            AuditFormat::Csv => format::csv_row(&mut self.out, &CSV_COLUMNS, &row)?,
            AuditFormat::Json => {
                let before = if self.is_empty { "[" } else { "," };
                let json = ascii_json(&serde_json::to_string(&row)?);
                write!(self.out, "{before}\n{json}")?;
            }
            AuditFormat::Table => self.page.push(cells(record, &row)),
        }
        self.is_empty = false;
        if self.page.len() >= PAGE {
            write!(self.out, "{}", self.table.render(&self.page))?;
            self.page.clear();
        }
        Ok(())
    }

    fn finish(mut self) -> io::Result<()> {
        match self.format {
            AuditFormat::Table => write!(self.out, "{}", self.table.render(&self.page))?,
            AuditFormat::Json if self.is_empty => writeln!(self.out, "[]")?,
            AuditFormat::Json => writeln!(self.out, "\n]")?,
            AuditFormat::Csv => {}
        }
        self.out.flush()
    }
}

fn cells(record: &ParsedRecord, row: &JsonRow) -> Vec<String> {
    let get = |name: &str| cell(row.get(name));
    let [time, sandbox, service] = ["time", "sandbox", "service"].map(get);
    if record.event != "request" {
        let details = (row.iter())
            .filter(|(name, value)| !value.is_null() && !NOT_DETAILS.contains(&name.as_str()))
            .map(|(name, value)| format!("{}={}", cell(Some(&json!(name))), cell(Some(value))));
        let details = details.collect::<Vec<_>>().join(" ");
        let none = String::new;
        return vec![
            time,
            sandbox,
            get("event"),
            none(),
            service,
            none(),
            none(),
            none(),
            none(),
            details,
        ];
    }
    let result = ["status", "code", "error"].map(get);
    let result: Vec<_> = result.into_iter().filter(|text| !text.is_empty()).collect();
    let origin = cell(Some(&json!(record.origin())));
    let mut request = format!("{} {origin}{}", get("method"), get("path"));
    if record.program.is_some() {
        request += &format!(" by {}", get("program"));
    }
    if row.contains_key("approver") {
        request += &format!(" approved by {}", get("approver"));
    }
    let bytes = |count: Option<u64>| String::from_iter(count.map(|it| BinaryBytes(it).to_string()));
    let sent = bytes(record.was_forwarded().then(|| record.bytes_sent()));
    let received = bytes(record.response.as_ref().and_then(|it| it.bytes_down));
    let [verdict, secret, rule] = ["verdict", "secret", "rule"].map(get);
    let result = result.join(",");
    vec![
        time, sandbox, verdict, result, service, secret, rule, sent, received, request,
    ]
}
