//! Reads the blocks that may hold a match, and joins each request to its response.

use std::collections::HashMap;
use std::fs::File;
use std::ops::{ControlFlow, Range};
use std::str::FromStr;
use std::time::{Duration, Instant};
use std::{fmt, io};

use memchr::memmem::Finder;
use parking_lot::MutexGuard;

use super::block::{self, Block};
use super::index::{LogIndex, read};
use super::{History, LogFile, unreadable};
use crate::telemetry::audit::reader::{ParsedRecord, RecordFilter};

/// A search lets others have the index after this long.
const TURN: Duration = Duration::from_millis(50);

/// Where a record starts. A search goes on with the records before it.
#[derive(Clone)]
pub struct Position {
    file: String,
    offset: u64,
}

#[derive(Default)]
pub struct SearchOutcome {
    /// Set if the search stopped before the oldest record.
    pub next: Option<Position>,
    /// A sentence for each part of the log that was not searched, or was damaged.
    pub gaps: Vec<String>,
    /// Among the lines that might have matched.
    pub unreadable_lines: u64,
}

type Visitor<'a> = &'a mut dyn FnMut(ParsedRecord) -> ControlFlow<()>;

struct Search<'a> {
    filter: &'a RecordFilter,
    files: &'a [LogFile],
    indexes: &'a HashMap<String, LogIndex>,
    keys: Vec<u32>,
    /// A line without all of these cannot match.
    needles: Vec<Finder<'static>>,
    deadline: Instant,
    /// The responses of the blocks that were last looked at for one.
    responses: Option<((usize, u64), HashMap<String, ParsedRecord>)>,
    damaged: Vec<(String, usize)>,
    result: SearchOutcome,
}

impl History {
    /// Visits the records that pass `filter`, until `visit` breaks or the deadline has passed.
    pub fn search(
        &self,
        filter: &RecordFilter,
        before: Option<&Position>,
        deadline: Instant,
        visit: Visitor,
    ) -> io::Result<SearchOutcome> {
        let (mut before, mut unreadable_lines, mut has_enough) = (before.cloned(), 0, false);
        loop {
            let mut searched = self.search_one_turn(filter, before.as_ref(), &mut |record| {
                let flow = visit(record);
                has_enough = flow.is_break();
                flow
            })?;
            unreadable_lines += searched.unreadable_lines;
            if has_enough || searched.next.is_none() || Instant::now() > deadline {
                searched.unreadable_lines = unreadable_lines;
                return Ok(searched);
            }
            before = searched.next;
        }
    }

    fn search_one_turn(
        &self,
        filter: &RecordFilter,
        before: Option<&Position>,
        visit: Visitor,
    ) -> io::Result<SearchOutcome> {
        let (mut indexes, mut result) = (self.indexes.lock(), SearchOutcome::default());
        let files = self.update(&mut indexes, &mut result.gaps)?;
        let finder = |text| Finder::new(&block::spelling(text)).into_owned();
        let labels = filter.labels.iter().map(|(_, value)| value.as_str());
        let mut search = Search {
            filter,
            files: &files,
            indexes: &indexes,
            keys: filter.required_values().map(block::key).collect(),
            needles: filter.required_values().chain(labels).map(finder).collect(),
            deadline: Instant::now() + TURN,
            responses: None,
            damaged: Vec::new(),
            result,
        };
        let newest = match before {
            // If its file has been deleted, so have all older ones.
            Some(before) => files
                .iter()
                .position(|file| file.id == before.file)
                .map_or(0, |it| it + 1),
            None => files.len(),
        };
        for (number, file) in files.iter().enumerate().take(newest).rev() {
            let end = before
                .filter(|it| it.file == file.id)
                .map_or(u64::MAX, |it| it.offset);
            match search.file(number, file, end, visit) {
                Ok(ControlFlow::Continue(())) => {}
                Ok(ControlFlow::Break(offset)) => {
                    search.result.next = Some(Position {
                        file: file.id.clone(),
                        offset,
                    });
                    break;
                }
                Err(error) => search.result.gaps.push(unreadable(&file.path, &error)),
            }
        }
        let Search {
            damaged, result, ..
        } = search;
        for (id, number) in damaged {
            tracing::warn!(
                "the index {} is damaged; it is rebuilt from the audit log",
                self.folder.join(&id).display()
            );
            indexes.entry(id).and_modify(|index| index.truncate(number));
        }
        MutexGuard::unlock_fair(indexes);
        Ok(result)
    }
}

impl Search<'_> {
    /// Breaks with the offset at which to go on.
    fn file(
        &mut self,
        number: usize,
        file: &LogFile,
        end: u64,
        visit: Visitor,
    ) -> io::Result<ControlFlow<u64>> {
        let Some(index) = self.indexes.get(&file.id) else {
            return Ok(ControlFlow::Continue(()));
        };
        let log = file.open()?;
        let tail = index.indexed()..log.metadata()?.len();
        if let stop @ ControlFlow::Break(_) = self.block(number, &log, tail, end, visit)? {
            return Ok(stop);
        }
        for (position, block) in index.blocks().enumerate().rev() {
            if block.bytes.start >= end || !self.overlaps(block) {
                continue;
            }
            if Instant::now() > self.deadline && block.bytes.end < end {
                return Ok(ControlFlow::Break(block.bytes.end));
            }
            let may_match = index.may_have(position, &self.keys).unwrap_or_else(|| {
                self.damaged.retain(|(id, _)| *id != file.id);
                self.damaged.push((file.id.clone(), position));
                true
            });
            if may_match
                && let stop @ ControlFlow::Break(_) =
                    self.block(number, &log, block.bytes.clone(), end, visit)?
            {
                return Ok(stop);
            }
        }
        Ok(ControlFlow::Continue(()))
    }

    fn overlaps(&self, block: &Block) -> bool {
        let (first, last) = block.times;
        self.filter
            .since
            .is_none_or(|since| last >= block::millis(since))
            && self
                .filter
                .until
                .is_none_or(|until| first <= block::millis(until))
    }

    fn block(
        &mut self,
        file: usize,
        log: &File,
        bytes: Range<u64>,
        end: u64,
        visit: Visitor,
    ) -> io::Result<ControlFlow<u64>> {
        let text = read(log, bytes.clone())?;
        let lines = Vec::from_iter(block::lines(&text));
        let mut responses = HashMap::new();
        for &(offset, line) in lines.iter().rev() {
            let offset = bytes.start + offset as u64;
            if let Some(id) = response_id(line) {
                responses.insert(id, line);
                continue;
            }
            let may_match = self
                .needles
                .iter()
                .all(|needle| needle.find(line).is_some());
            if offset >= end || !may_match || line.trim_ascii().is_empty() {
                continue;
            }
            let Ok(mut record) = ParsedRecord::parse(line.trim_ascii()) else {
                self.result.unreadable_lines += 1;
                continue;
            };
            // Such a count names its sandbox by id alone.
            if record.event == "refusals" {
                record.sandbox_id = record.client.clone();
            }
            if !self.filter.matches(&record) {
                continue;
            }
            if let Some(id) = record.id.as_ref().filter(|_| record.was_forwarded()) {
                record.response = match responses.get(id.as_bytes()) {
                    Some(line) => ParsedRecord::parse(line.trim_ascii()).ok(),
                    None => self.late_response(id, file, bytes.end)?,
                }
                .map(Box::new);
            }
            if visit(record).is_break() {
                return Ok(ControlFlow::Break(offset));
            }
        }
        Ok(ControlFlow::Continue(()))
    }

    /// Looks for a response in the blocks after `start` of that file, and in later files.
    fn late_response(
        &mut self,
        id: &str,
        first_file: usize,
        start: u64,
    ) -> io::Result<Option<ParsedRecord>> {
        let key = block::key(id);
        for (number, file) in self.files.iter().enumerate().skip(first_file) {
            let Some(index) = self.indexes.get(&file.id) else {
                continue;
            };
            let is_later = |offset| number > first_file || offset >= start;
            let blocks = index
                .blocks()
                .filter(|it| is_later(it.bytes.start) && it.late_responses.contains(&key));
            let tail = is_later(index.indexed()).then_some(index.indexed()..u64::MAX);
            for bytes in blocks.map(|it| it.bytes.clone()).chain(tail) {
                let place = (number, bytes.start);
                if self
                    .responses
                    .as_ref()
                    .is_none_or(|(known, _)| *known != place)
                {
                    self.responses = Some((place, responses_in(&file.open()?, bytes)?));
                }
                if let Some(response) = self.responses.as_mut().and_then(|(_, all)| all.remove(id))
                {
                    return Ok(Some(response));
                }
            }
        }
        Ok(None)
    }
}

fn responses_in(log: &File, bytes: Range<u64>) -> io::Result<HashMap<String, ParsedRecord>> {
    let text = read(log, bytes.start..bytes.end.min(log.metadata()?.len()))?;
    let responses = block::lines(&text).filter(|(_, line)| response_id(line).is_some());
    let records = responses.filter_map(|(_, line)| ParsedRecord::parse(line.trim_ascii()).ok());
    Ok(records
        .filter_map(|record| Some((record.id.clone()?, record)))
        .collect())
}

fn response_id(line: &[u8]) -> Option<&[u8]> {
    let mut fields = block::text_fields(line);
    fields
        .find(|(name, _)| *name == b"event")
        .filter(|(_, event)| *event == b"response")?;
    fields.find(|(name, _)| *name == b"id").map(|(_, id)| id)
}

impl fmt::Display for Position {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}-{}", self.file, self.offset)
    }
}

impl FromStr for Position {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parts = text
            .split_once('-')
            .and_then(|(file, offset)| Some((file.into(), offset.parse().ok()?)));
        let (file, offset) = parts.ok_or("`after` must be the `next` of an earlier page")?;
        Ok(Self { file, offset })
    }
}
