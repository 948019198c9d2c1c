//! Reads logs back: any number of files as one stream of records, in bounded memory.

pub mod container_log;
mod filter;
mod join;
mod record;
pub mod verify;

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashSet};
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, bail};
use flate2::read::MultiGzDecoder;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

pub use filter::RecordFilter;
pub use record::ParsedRecord;

use crate::common::text::printable;

/// The gateway writes no line near this long.
const MAX_LINE: u64 = 256 * 1024;
/// Unreadable lines past this many are only counted.
const MAX_WARNINGS: u64 = 10;
const STDIN: &str = "-";

pub struct LogReader {
    files: Vec<PathBuf>,
    bar: ProgressBar,
    unreadable: u64,
}

/// One log, and how far it has been read.
struct Source {
    file: PathBuf,
    /// `None` while its first record waits for its turn, so that few files are open at once.
    input: Option<Box<dyn BufRead>>,
    lines_read: u64,
    next: Option<ParsedRecord>,
}

impl LogReader {
    /// Each path is a log, a folder of logs, or `-` for standard input.
    pub fn open(paths: &[PathBuf]) -> anyhow::Result<Self> {
        let (mut files, mut seen, mut size) = (Vec::new(), HashSet::new(), 0);
        for path in paths {
            let found = match path.is_dir() && path != Path::new(STDIN) {
                true => logs_in(path).with_context(|| cannot_read(path))?,
                false => vec![path.clone()],
            };
            for file in found {
                // A file that is named twice must not count twice.
                if !seen.insert(file.canonicalize().unwrap_or_else(|_| file.clone())) {
                    continue;
                }
                if file != Path::new(STDIN) {
                    size += file.metadata().with_context(|| cannot_read(&file))?.len();
                }
                files.push(file);
            }
        }
        let style = ProgressStyle::with_template(match size {
            0 => "{spinner} {bytes}",
            _ => "{wide_bar} {bytes} of {total_bytes}, {eta} left",
        })?;
        let bar = ProgressBar::new(size).with_style(style);
        Ok(Self {
            files,
            bar: bar.with_finish(ProgressFinish::AndClear),
            unreadable: 0,
        })
    }

    /// For a caller that prints to the terminal as it reads.
    pub fn hide_progress(&mut self) {
        self.bar = ProgressBar::hidden();
    }

    /// Visits each record, with the logs merged by time and a request joined to its response. Returns
    /// the number of unreadable lines, which are also reported on standard error.
    pub fn read(
        mut self,
        mut visit: impl FnMut(ParsedRecord) -> anyhow::Result<()>,
    ) -> anyhow::Result<u64> {
        let (mut sources, mut by_time, mut line) = (Vec::new(), BinaryHeap::new(), Vec::new());
        for file in std::mem::take(&mut self.files) {
            let mut source = Source {
                file,
                input: None,
                lines_read: 0,
                next: None,
            };
            self.advance(&mut source, &mut line)?;
            source
                .input
                .take_if(|_| source.file != Path::new(STDIN) && source.file.is_file());
            by_time.extend(
                source
                    .next
                    .as_ref()
                    .map(|it| Reverse((it.time, sources.len()))),
            );
            sources.push(source);
        }
        let (mut join, any) = (join::RecordJoiner::default(), !by_time.is_empty());
        while let Some(Reverse((_, number))) = by_time.pop()
            && let Some(source) = sources.get_mut(number)
            && let Some(record) = source.next.take()
        {
            join.add(record, &mut visit)?;
            self.advance(source, &mut line)?;
            by_time.extend(source.next.as_ref().map(|it| Reverse((it.time, number))));
        }
        join.finish(&mut visit)?;
        self.bar.finish_and_clear();
        if self.unreadable > 0 && !any {
            bail!("found no audit record; a log has one JSON object on each line");
        }
        if self.unreadable > MAX_WARNINGS {
            eprintln!("warning: skipped {} lines in all", self.unreadable);
        }
        Ok(self.unreadable)
    }

    /// Reads the source's next record, or else closes it.
    fn advance(&mut self, source: &mut Source, line: &mut Vec<u8>) -> anyhow::Result<()> {
        let file = &source.file;
        let mut input = match source.input.take() {
            Some(input) => input,
            None => self.reopen(source).with_context(|| cannot_read(file))?,
        };
        while source.next.is_none() {
            let fits = next_line(&mut input, line).with_context(|| cannot_read(file))?;
            if line.is_empty() {
                return Ok(());
            }
            source.lines_read += 1;
            let number = source.lines_read;
            if number == 1 && matches!(line[..], [0xff, 0xfe, ..] | [0xfe, 0xff, ..]) {
                bail!("{}: it is UTF-16; save it as UTF-8", cannot_read(file));
            }
            // A byte order mark may start any line, since logs get joined with `cat`.
            let text = line.strip_prefix(b"\xef\xbb\xbf").unwrap_or(line);
            match container_log::without_prefix(text).trim_ascii() {
                _ if !fits => self.skip(file, number, "it is too long to be an audit record"),
                [] => {}
                text if container_log::is_only_diagnostic(text) => {}
                text => match ParsedRecord::parse(text) {
                    Ok(record) => source.next = Some(record),
                    Err(why) => self.skip(file, number, why),
                },
            }
        }
        source.input = Some(input);
        Ok(())
    }

    fn reopen(&self, source: &Source) -> io::Result<Box<dyn BufRead>> {
        let mut input = self.input(&source.file)?;
        (0..source.lines_read).try_for_each(|_| input.skip_until(b'\n').map(drop))?;
        Ok(Box::new(input))
    }

    fn input(&self, file: &Path) -> io::Result<impl BufRead + use<>> {
        let input: Box<dyn Read> = if file == Path::new(STDIN) {
            Box::new(self.bar.wrap_read(io::stdin()))
        } else if file.extension().is_some_and(|ending| ending == "gz") {
            Box::new(MultiGzDecoder::new(self.bar.wrap_read(File::open(file)?)))
        } else {
            Box::new(self.bar.wrap_read(File::open(file)?))
        };
        Ok(BufReader::with_capacity(64 * 1024, input))
    }

    fn skip(&mut self, file: &Path, number: u64, why: &str) {
        self.unreadable += 1;
        if self.unreadable <= MAX_WARNINGS {
            let warn = || eprintln!("warning: {}:{number}: skipped, as {why}", name(file));
            self.bar.suspend(warn);
        }
    }
}

/// Leaves `line` empty at the end of the input. False if the line was too long to be kept whole.
fn next_line(input: &mut impl BufRead, line: &mut Vec<u8>) -> io::Result<bool> {
    line.clear();
    let length = input.by_ref().take(MAX_LINE).read_until(b'\n', line)?;
    let fits = (length as u64) < MAX_LINE || line.ends_with(b"\n");
    if !fits {
        input.skip_until(b'\n')?;
    }
    Ok(fits)
}

/// The logs of a folder and of its `runs`, oldest first.
fn logs_in(folder: &Path) -> io::Result<Vec<PathBuf>> {
    let runs = folder.join("runs");
    let runs = runs.is_dir().then(|| fs::read_dir(runs)).transpose()?;
    let mut found = Vec::new();
    for entry in fs::read_dir(folder)?.chain(runs.into_iter().flatten()) {
        let path = entry?.path();
        if is_log(&path) && path.is_file() {
            found.push((path.metadata()?.modified()?, path));
        }
    }
    if found.is_empty() {
        return Err(io::Error::other("it holds no audit log (*.jsonl)"));
    }
    found.sort();
    Ok(found.into_iter().map(|(_, path)| path).collect())
}

/// Rotation may leave a number or a date after the extension.
fn is_log(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let name = name.strip_suffix(".gz").unwrap_or(&name);
    name.split_once(".jsonl").is_some_and(|(_, rest)| {
        let mut after_separator = rest.chars().skip(1);
        rest.is_empty() || after_separator.next().is_some_and(|c| c.is_ascii_digit())
    })
}

fn cannot_read(path: &Path) -> String {
    format!("cannot read {}", name(path))
}

fn name(path: &Path) -> String {
    match path == Path::new(STDIN) {
        true => "standard input".to_owned(),
        false => printable(&path.to_string_lossy()),
    }
}
