//! The index of one log file. It is only a cache: whatever is missing or damaged is made again.
//!
//! An index file is a list of entries, each with its length and checksum, and a block with its keys.

use std::fs::{File, OpenOptions};
use std::io;
use std::ops::Range;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;

use bytes::{Buf, BufMut};

use super::block::{Block, TAIL, hash};

/// A block is the whole lines within this many bytes.
const BLOCK_SIZE: u64 = 256 * 1024;
const ENTRY_HEADER: u64 = 8;

pub struct LogIndex {
    /// `None` if it cannot be written. Searches then read every block of their period.
    file: Option<File>,
    end: u64,
    /// Each with the place of its entry.
    blocks: Vec<(Block, Option<Range<u64>>)>,
}

impl LogIndex {
    /// Keeps the entries up to the first that is damaged.
    pub fn open(path: &Path) -> Self {
        let mut options = OpenOptions::new();
        let file = (options.read(true).write(true).create(true).mode(0o600)).open(path);
        let mut index = Self {
            file: file.ok(),
            end: 0,
            blocks: Vec::new(),
        };
        let size = (index.file.as_ref())
            .and_then(|it| it.metadata().ok())
            .map_or(0, |it| it.len());
        while let Some((block, _, entry)) = index.read_entry(index.end)
            && block.bytes.start == index.indexed()
        {
            index.end = entry.end;
            index.blocks.push((block, Some(entry)));
        }
        if index.end < size {
            tracing::warn!(
                "the index {} is damaged; it is rebuilt from the audit log",
                path.display()
            );
            index.truncate(index.blocks.len());
        }
        index
    }

    /// How much of the log is indexed.
    pub fn indexed(&self) -> u64 {
        self.blocks.last().map_or(0, |(block, _)| block.bytes.end)
    }

    pub fn blocks(&self) -> impl DoubleEndedIterator<Item = &Block> + ExactSizeIterator {
        self.blocks.iter().map(|(block, _)| block)
    }

    /// Indexes the log's new blocks. The last, incomplete one is left for searches to read.
    pub fn update(&mut self, log: &File) -> io::Result<()> {
        let (size, end) = (log.metadata()?.len(), self.indexed());
        if let Some((last, _)) = self.blocks.last() {
            let tail = end.saturating_sub(TAIL as u64).max(last.bytes.start)..end;
            if size < end || hash(&read(log, tail)?) != last.tail {
                self.truncate(0);
            }
        }
        while size - self.indexed() >= BLOCK_SIZE {
            let start = self.indexed();
            let mut text = read(log, start..start + BLOCK_SIZE)?;
            text.truncate(memchr::memrchr(b'\n', &text).map_or(text.len(), |end| end + 1));
            let (block, keys) = Block::describe(start, &text);
            let entry = self.append(&block, &keys);
            self.blocks.push((block, entry));
        }
        Ok(())
    }

    /// Whether the block of that number may have all these keys. `None` if its entry is damaged.
    pub fn may_have(&self, number: usize, wanted: &[u32]) -> Option<bool> {
        let Some((block, Some(entry))) = self.blocks.get(number).filter(|_| !wanted.is_empty())
        else {
            return Some(true);
        };
        let (stored, keys, _) = self.read_entry(entry.start)?;
        (stored.bytes == block.bytes)
            .then(|| wanted.iter().all(|key| keys.binary_search(key).is_ok()))
    }

    /// Keeps that many blocks.
    pub fn truncate(&mut self, blocks: usize) {
        self.blocks.truncate(blocks);
        self.end = (self
            .blocks
            .iter()
            .rev()
            .find_map(|(_, entry)| entry.as_ref()))
        .map_or(0, |it| it.end);
        self.file.take_if(|file| file.set_len(self.end).is_err());
    }

    fn append(&mut self, block: &Block, keys: &[u32]) -> Option<Range<u64>> {
        let mut body = Vec::new();
        body.put_u64(block.bytes.start);
        body.put_u64(block.bytes.end);
        body.put_i64(block.times.0);
        body.put_i64(block.times.1);
        body.put_u32(block.tail);
        body.put_u32(block.late_responses.len() as u32);
        (block.late_responses.iter().chain(keys)).for_each(|key| body.put_u32(*key));
        let entry = [
            &(body.len() as u32).to_be_bytes()[..],
            &hash(&body).to_be_bytes(),
            &body,
        ]
        .concat();
        self.file.as_ref()?.write_all_at(&entry, self.end).ok()?;
        let start = self.end;
        self.end += entry.len() as u64;
        Some(start..self.end)
    }

    fn read_entry(&self, start: u64) -> Option<(Block, Vec<u32>, Range<u64>)> {
        let file = self.file.as_ref()?;
        let header = read(file, start..start + ENTRY_HEADER).ok()?;
        let mut header = &header[..];
        let (length, checksum) = (
            u64::from(header.try_get_u32().ok()?),
            header.try_get_u32().ok()?,
        );
        let end = start + ENTRY_HEADER + length.min(BLOCK_SIZE);
        let body = read(file, start + ENTRY_HEADER..end).ok()?;
        let mut body = Some(&body[..]).filter(|body| hash(body) == checksum)?;
        let bytes = body.try_get_u64().ok()?..body.try_get_u64().ok()?;
        let times = (body.try_get_i64().ok()?, body.try_get_i64().ok()?);
        let (tail, late) = (body.try_get_u32().ok()?, body.try_get_u32().ok()?);
        let mut numbers = body.as_chunks().0.iter().copied().map(u32::from_be_bytes);
        let late_responses = numbers.by_ref().take(late as usize).collect();
        Some((
            Block {
                bytes,
                times,
                tail,
                late_responses,
            },
            numbers.collect(),
            start..end,
        ))
    }
}

pub fn read(file: &File, bytes: Range<u64>) -> io::Result<Vec<u8>> {
    let mut text = vec![0; bytes.end.saturating_sub(bytes.start) as usize];
    file.read_exact_at(&mut text, bytes.start)?;
    Ok(text)
}
