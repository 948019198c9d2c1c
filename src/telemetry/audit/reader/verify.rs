//! Verifies each hash chain in a stream of lines, stopping at the first fault.

use std::collections::BTreeMap;

use serde::Serialize;
use serde::de::IgnoredAny;

use super::container_log;
use crate::common::text::printable;
use crate::telemetry::audit::chain::{
    ChainHash, ChainHead, ChainedLine, Checkpoint, CheckpointReason, LINE_PREFIX, MAX_UNSIGNED,
};
use crate::telemetry::audit::keys::PublicKey;

const MAX_CHAINS: usize = 1_000_000;
const MAX_NOTICES: usize = 100;

#[derive(Clone, Copy, Serialize)]
pub struct LineLocation<'a> {
    pub file: &'a str,
    pub line: u64,
}

#[derive(Serialize)]
pub struct VerifyFinding<'a> {
    pub kind: &'static str,
    #[serde(flatten)]
    pub place: LineLocation<'a>,
    pub message: String,
}

#[derive(Default, Serialize)]
pub struct VerifySummary<'a> {
    pub records: u64,
    pub chains: usize,
    pub checkpoints: u64,
    /// Records that no signature vouches for.
    pub unsigned: u64,
    /// Lines that no reader could take for a record, such as the gateway's diagnostics.
    pub other_lines: u64,
    pub notices: Vec<VerifyFinding<'a>>,
    pub notices_omitted: u64,
}

#[derive(Default)]
pub struct Verifier<'a> {
    pub summary: VerifySummary<'a>,
    keys: Vec<PublicKey>,
    /// A chain may begin anywhere.
    partial: bool,
    chains: BTreeMap<u64, ChainState<'a>>,
    /// Checkpoints kept elsewhere and not yet found in the log, by instance and sequence number.
    expected: BTreeMap<(u64, u64), (ChainHash, LineLocation<'a>)>,
    /// The line before this one, if it was torn.
    torn: Option<LineLocation<'a>>,
}

struct ChainState<'a> {
    head: ChainHead,
    first: u64,
    signed: bool,
    /// The last checkpoint ended a process.
    stopped: bool,
    last: LineLocation<'a>,
    first_unsigned: LineLocation<'a>,
}

impl<'a> Verifier<'a> {
    pub fn new(keys: Vec<PublicKey>, partial: bool) -> Self {
        Self {
            keys,
            partial,
            ..Self::default()
        }
    }

    /// Takes a checkpoint that the log must contain.
    pub fn expect_checkpoint(
        &mut self,
        line: &[u8],
        place: LineLocation<'a>,
    ) -> Result<(), VerifyFinding<'a>> {
        let link = ChainedLine::parse(line).filter(|link| link.is_checkpoint);
        let link = link.ok_or_else(|| place.finding("changed", "not a checkpoint record"))?;
        self.verify_checkpoint(&link, place)?;
        let head = link.head;
        (self.expected).insert((head.instance, head.seq), (head.hash, place));
        Ok(())
    }

    pub fn line(&mut self, line: &[u8], place: LineLocation<'a>) -> Result<(), VerifyFinding<'a>> {
        let line = container_log::without_prefix(line);
        if container_log::is_no_record(line) {
            self.summary.other_lines += 1;
            return Ok(());
        }
        let Some(link) = ChainedLine::parse(line) else {
            return self.unparsed_line(line, place);
        };
        let torn = self.torn.take();
        let ChainHead { instance, seq, .. } = link.head;
        let checkpoint = (link.is_checkpoint).then(|| self.verify_checkpoint(&link, place));
        let checkpoint = checkpoint.transpose()?;
        let mut chain = match self.chains.remove(&instance) {
            Some(chain) => {
                chain.check_next(&link, checkpoint.is_some(), place, torn)?;
                chain
            }
            None => self.begin(&link, checkpoint.as_ref(), place, torn)?,
        };
        let kept = self.expected.remove(&(instance, seq));
        if kept.is_some_and(|(hash, _)| hash != link.head.hash) {
            return Err(place.finding("changed", "this is not the checkpoint that was kept"));
        }
        if let Some(checkpoint) = checkpoint {
            if checkpoint.reason == CheckpointReason::Start {
                self.add_unsigned_notice(&chain, "the gateway ended without signing them");
            }
            chain.head.unsigned = 0;
            chain.signed = true;
            chain.stopped = checkpoint.reason == CheckpointReason::Stop;
            self.summary.checkpoints += 1;
        } else {
            if chain.stopped {
                return Err(place.finding("inserted", "a record follows the shutdown"));
            }
            if chain.head.unsigned == 0 {
                chain.first_unsigned = place;
            }
            chain.head.unsigned += 1;
            if chain.head.unsigned > MAX_UNSIGNED {
                let why = "more records without a checkpoint follow than a gateway ever writes";
                return Err(chain.first_unsigned.finding("changed", why));
            }
        }
        (chain.head.seq, chain.head.hash, chain.last) = (seq, link.head.hash, place);
        self.chains.insert(instance, chain);
        self.summary.records += 1;
        Ok(())
    }

    pub fn finish(&mut self) -> Result<(), VerifyFinding<'a>> {
        for (&(instance, seq), (_, kept)) in &self.expected {
            let Some(chain) = self.chains.get(&instance) else {
                return Err(kept.finding("cut", "the log has no record of this checkpoint's chain"));
            };
            let last = chain.head.seq;
            if seq > last {
                let why = format!("the chain ends at record {last}, but it once reached {seq}");
                return Err(chain.last.finding("cut", why));
            }
            if seq < chain.first {
                return Err(kept.finding("cut", "the log begins after this checkpoint"));
            }
        }
        for chain in std::mem::take(&mut self.chains).values() {
            if !chain.signed {
                let why = "no checkpoint signs this chain";
                return Err(chain.first_unsigned.finding("inserted", why));
            }
            let cause = "the gateway crashed or still runs, or the end was cut";
            self.add_unsigned_notice(chain, cause);
            if chain.head.unsigned == 0 && !chain.stopped {
                let why = "the chain ends without a shutdown: the gateway crashed or still runs, \
                           or later records are elsewhere";
                self.add_notice(chain.last.finding("open", why));
            }
        }
        Ok(())
    }

    fn unparsed_line(
        &mut self,
        line: &[u8],
        place: LineLocation<'a>,
    ) -> Result<(), VerifyFinding<'a>> {
        let begins_well = line.starts_with(LINE_PREFIX) || LINE_PREFIX.starts_with(line);
        // A whole record with something after it is not torn: a laxer reader would take it.
        let mut values = serde_json::Deserializer::from_slice(line).into_iter::<IgnoredAny>();
        let is_cut = !matches!(values.next(), Some(Ok(_)));
        if !(begins_well && is_cut) {
            let why = "not a record as the gateway writes it: inserted, changed or reformatted";
            return Err(place.finding("changed", why));
        }
        // If this was once a whole record, the next one of its chain will show it.
        self.torn = Some(place);
        self.add_notice(place.finding("torn", "a line cut short, as by a crash or a full disk"));
        Ok(())
    }

    fn verify_checkpoint(
        &self,
        link: &ChainedLine<'_>,
        place: LineLocation<'a>,
    ) -> Result<Checkpoint, VerifyFinding<'a>> {
        let changed = || place.finding("changed", "this checkpoint was changed");
        let checkpoint = link.checkpoint().ok_or_else(changed)?;
        if !(checkpoint.previous()).is_some_and(|previous| link.follows(&previous)) {
            return Err(changed());
        }
        let Some(key) = self.keys.iter().find(|key| key.id() == checkpoint.key) else {
            let id = printable(&checkpoint.key);
            let why = format!("signed by the key {id}, which is not among those given");
            return Err(place.finding("unknown_key", why));
        };
        if !link.is_signed(&checkpoint, key) {
            return Err(changed());
        }
        Ok(checkpoint)
    }

    fn begin(
        &mut self,
        link: &ChainedLine<'_>,
        checkpoint: Option<&Checkpoint>,
        place: LineLocation<'a>,
        torn: Option<LineLocation<'a>>,
    ) -> Result<ChainState<'a>, VerifyFinding<'a>> {
        let first = link.head.seq;
        if self.chains.len() >= MAX_CHAINS {
            return Err(place.finding("limit", "more than a million chains; verify fewer files"));
        }
        if first != 1 || checkpoint.is_none() {
            let opens_file = checkpoint.is_some_and(|c| c.reason == CheckpointReason::Continue);
            let why = format!("the chain begins at record {first}");
            if !opens_file && !self.partial {
                let why = format!("{why}, not at the start of a file: its head was removed");
                return Err(torn.unwrap_or(place).finding("missing", why));
            }
            let why = format!("{why}; earlier files are gone or not given");
            self.add_notice(place.finding("head", why));
        }
        if checkpoint.is_none() {
            self.summary.unsigned += 1;
            let why = "an excerpt's first record cannot be checked";
            self.add_notice(place.finding("unsigned", why));
        }
        self.summary.chains += 1;
        Ok(ChainState {
            head: link.head,
            first,
            signed: false,
            stopped: false,
            last: place,
            first_unsigned: place,
        })
    }

    fn add_unsigned_notice(&mut self, chain: &ChainState<'a>, cause: &str) {
        let count = chain.head.unsigned;
        if count > 0 {
            self.summary.unsigned += count;
            let why = format!("{count} record(s) from here are chained but unsigned: {cause}");
            self.add_notice(chain.first_unsigned.finding("unsigned", why));
        }
    }

    fn add_notice(&mut self, notice: VerifyFinding<'a>) {
        if self.summary.notices.len() < MAX_NOTICES {
            self.summary.notices.push(notice);
        } else {
            self.summary.notices_omitted += 1;
        }
    }
}

impl<'a> ChainState<'a> {
    fn check_next(
        &self,
        link: &ChainedLine<'_>,
        is_signed: bool,
        place: LineLocation<'a>,
        torn: Option<LineLocation<'a>>,
    ) -> Result<(), VerifyFinding<'a>> {
        let (seq, due) = (link.head.seq, self.head.seq.saturating_add(1));
        if seq > due {
            let why = format!("record {due} was removed, moved or damaged: {seq} comes next");
            return Err(torn.unwrap_or(place).finding("missing", why));
        }
        if seq < due {
            let why = format!("record {seq} was inserted or moved: {due} belongs here");
            return Err(place.finding("inserted", why));
        }
        if link.follows(&self.head.hash) {
            Ok(())
        } else if is_signed && self.head.unsigned > 0 {
            let why = format!("records from here to checkpoint {seq} are not those that it signed");
            Err(self.first_unsigned.finding("changed", why))
        } else {
            Err(place.finding("changed", format!("record {seq} was changed")))
        }
    }
}

impl<'a> LineLocation<'a> {
    fn finding(self, kind: &'static str, message: impl Into<String>) -> VerifyFinding<'a> {
        VerifyFinding {
            kind,
            place: self,
            message: message.into(),
        }
    }
}

/// The key that sorts files into the order in which they were begun.
pub fn sort_key(first_line: &[u8]) -> Option<(Vec<u8>, u64)> {
    ChainedLine::parse(container_log::without_prefix(first_line))
        .map(|link| (link.time.to_vec(), link.head.seq))
}
