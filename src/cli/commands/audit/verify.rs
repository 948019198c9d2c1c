//! `keystile audit verify`: checks a log's hash chain and signatures.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use clap::builder::BoolishValueParser;
use flate2::read::MultiGzDecoder;
use indicatif::{ProgressBar, ProgressStyle};
use serde::Serialize;

use crate::cli::Outcome;
use crate::cli::flags::StateFlags;
use crate::cli::output::print_report;
use crate::common::text::printable;
use crate::telemetry::audit::PublicKey;
use crate::telemetry::audit::reader::verify::{
    LineLocation, Verifier, VerifyFinding, VerifySummary, sort_key,
};

/// Longer than any record that the gateway queues.
const MAX_LINE: u64 = 8 * 1024 * 1024;

/// How far into a log to look for its first record, which diagnostics may precede.
const FIRST_LINES: usize = 1000;

/// Check that no record of an audit log was changed, removed, inserted or moved
#[derive(clap::Args)]
pub struct VerifyArgs {
    /// Logs in any order, or - for standard input [default: those in the state folder]
    #[arg(value_name = "LOG")]
    logs: Vec<PathBuf>,
    /// A signer's public key; may be repeated [default: those in the state folder]
    #[arg(long, env = "KEYSTILE_PUBLIC_KEY", value_name = "FILE")]
    public_key: Vec<PathBuf>,
    /// Checkpoint records, kept elsewhere, that the logs must contain
    #[arg(long, env = "KEYSTILE_CHECKPOINT", value_name = "FILE")]
    checkpoint: Option<PathBuf>,
    /// Accept a chain that begins in the middle of a file, as in an excerpt
    #[arg(long, env = "KEYSTILE_PARTIAL", value_parser = BoolishValueParser::new())]
    partial: bool,
    /// Print JSON
    #[arg(long, env = "KEYSTILE_JSON", value_parser = BoolishValueParser::new())]
    json: bool,
    #[command(flatten)]
    state: StateFlags,
}

#[derive(Serialize)]
struct VerifyReport<'a> {
    ok: bool,
    fault: Option<VerifyFinding<'a>>,
    #[serde(flatten)]
    summary: VerifySummary<'a>,
}

struct LineReader {
    reader: BufReader<Box<dyn Read>>,
    line: Vec<u8>,
    number: u64,
}

pub fn run(args: VerifyArgs) -> anyhow::Result<Outcome> {
    let logs = args.logs()?;
    let name = |path: &PathBuf| path.display().to_string();
    let names: Vec<_> = logs.iter().map(name).collect();
    let checkpoints = args.checkpoint.as_ref().map(|path| (path, name(path)));
    let mut verifier = Verifier::new(args.keys()?, args.partial);
    if let Some((path, file)) = &checkpoints {
        read_checkpoints(&mut verifier, path, file)
            .with_context(|| format!("--checkpoint {file}"))?;
    }

    let sizes = logs.iter().filter_map(|path| fs::metadata(path).ok());
    let bar = ProgressBar::new(sizes.map(|file| file.len()).sum());
    bar.set_style(ProgressStyle::with_template("{wide_bar} {percent}% {eta}")?);
    let mut fault = None;
    for (path, file) in logs.iter().zip(&names) {
        if fault.is_none() {
            fault = read_log(&mut verifier, path, file, &bar).with_context(|| file.clone())?;
        }
    }
    bar.finish_and_clear();
    let fault = fault.or_else(|| verifier.finish().err());
    let (ok, summary) = (fault.is_none(), verifier.summary);
    ensure!(!ok || summary.records > 0, "there is no record to verify");
    let report = VerifyReport { ok, fault, summary };
    print_report(&report, args.json, print)?;
    Ok(ok.into())
}

impl VerifyArgs {
    fn logs(&self) -> anyhow::Result<Vec<PathBuf>> {
        let mut logs = self.logs.clone();
        if logs.is_empty() {
            let state = self.state.dir()?;
            for (folder, prefix) in [(state.join("runs"), ""), (state.clone(), "audit")] {
                if !folder.exists() {
                    continue;
                }
                for entry in fs::read_dir(&folder).with_context(|| folder.display().to_string())? {
                    let entry = entry?;
                    let name = entry.file_name().to_string_lossy().into_owned();
                    if name.starts_with(prefix) && name.contains(".jsonl") {
                        logs.push(entry.path());
                    }
                }
            }
            ensure!(!logs.is_empty(), "no audit log in {}", state.display());
        }
        // Sorting reads each log's start, and a pipe can be read only once.
        if logs.iter().all(|path| path.is_file()) {
            logs.sort_by_cached_key(|path| {
                let mut lines = LineReader::open(path, &ProgressBar::hidden()).ok()?;
                (0..FIRST_LINES).find_map(|_| sort_key(lines.next_line().ok()??.1))
            });
        }
        Ok(logs)
    }

    fn keys(&self) -> anyhow::Result<Vec<PublicKey>> {
        let mut files = self.public_key.clone();
        if files.is_empty() {
            let state = self.state.dir()?;
            let none = format!("no public key in {}; pass --public-key", state.display());
            files = PublicKey::files_in(&state).with_context(|| none.clone())?;
            ensure!(!files.is_empty(), none);
        }
        let read = |path: &PathBuf| PublicKey::read(path).context(path.display().to_string());
        files.iter().map(read).collect()
    }
}

fn read_checkpoints<'a>(
    verifier: &mut Verifier<'a>,
    path: &Path,
    file: &'a str,
) -> anyhow::Result<()> {
    let mut lines = LineReader::open(path, &ProgressBar::hidden())?;
    let mut any = false;
    while let Some((line, bytes)) = lines.next_line()? {
        (verifier.expect_checkpoint(bytes, LineLocation { file, line }))
            .map_err(|fault| anyhow::anyhow!("line {line}: {}", fault.message))?;
        any = true;
    }
    ensure!(any, "it holds no checkpoint");
    Ok(())
}

fn read_log<'a>(
    verifier: &mut Verifier<'a>,
    path: &Path,
    file: &'a str,
    bar: &ProgressBar,
) -> anyhow::Result<Option<VerifyFinding<'a>>> {
    let mut lines = LineReader::open(path, bar)?;
    while let Some((line, bytes)) = lines.next_line()? {
        if let Err(fault) = verifier.line(bytes, LineLocation { file, line }) {
            return Ok(Some(fault));
        }
    }
    Ok(None)
}

impl LineReader {
    fn open(path: &Path, bar: &ProgressBar) -> anyhow::Result<Self> {
        let source: Box<dyn Read> = if path == Path::new("-") {
            Box::new(io::stdin())
        } else if path.extension().is_some_and(|ending| ending == "gz") {
            Box::new(MultiGzDecoder::new(bar.wrap_read(File::open(path)?)))
        } else {
            Box::new(bar.wrap_read(File::open(path)?))
        };
        let mut reader = BufReader::with_capacity(256 * 1024, source);
        match reader.fill_buf()? {
            [0x1f, 0x8b, ..] => anyhow::bail!("compressed with gzip; unpack it, or name it .gz"),
            [0xff, 0xfe, ..] | [0xfe, 0xff, ..] => anyhow::bail!("UTF-16; save it as UTF-8"),
            _ => {}
        }
        Ok(Self {
            reader,
            line: Vec::new(),
            number: 0,
        })
    }

    /// The next line that is not blank, without a byte order mark or line ending.
    fn next_line(&mut self) -> anyhow::Result<Option<(u64, &[u8])>> {
        loop {
            self.line.clear();
            self.number += 1;
            let mut bounded = self.reader.by_ref().take(MAX_LINE);
            let length = bounded.read_until(b'\n', &mut self.line)? as u64;
            if length == 0 {
                return Ok(None);
            }
            ensure!(length < MAX_LINE, "line {} is over 8 MiB", self.number);
            if self.line.starts_with(b"\xef\xbb\xbf") {
                self.line.drain(..3);
            }
            while matches!(self.line.last(), Some(b'\r' | b'\n')) {
                self.line.pop();
            }
            if !self.line.is_empty() {
                return Ok(Some((self.number, &self.line)));
            }
        }
    }
}

fn print(report: &VerifyReport, out: &mut impl Write) -> io::Result<()> {
    let summary = &report.summary;
    let show = |finding: &VerifyFinding<'_>| {
        let LineLocation { file, line } = finding.place;
        format!("{}:{line}: {}", printable(file), finding.message)
    };
    for notice in &summary.notices {
        writeln!(out, "note: {}", show(notice))?;
    }
    if summary.notices_omitted > 0 {
        writeln!(out, "note: and {} more", summary.notices_omitted)?;
    }
    if summary.other_lines > 0 {
        writeln!(
            out,
            "note: skipped {} line(s) of other text, such as diagnostics",
            summary.other_lines
        )?;
    }
    match &report.fault {
        Some(fault) => writeln!(out, "FAILED: {}", show(fault)),
        None => writeln!(
            out,
            "ok: {} records in {} chain(s), {} checkpoint(s), {} unsigned",
            summary.records, summary.chains, summary.checkpoints, summary.unsigned
        ),
    }
}
