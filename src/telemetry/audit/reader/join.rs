//! Joins each request to its response, and each count of refusals to its sandbox.
//!
//! Records come out in the log's order, except that a very long exchange is deferred until it ends.

use std::collections::{BTreeMap, HashMap};
use std::net::SocketAddr;

use super::ParsedRecord;
use crate::common::ANONYMOUS;

/// Bytes of records that may queue behind an open exchange.
const MAX_IN_ORDER: usize = 16 << 20;
/// Bytes of deferred open exchanges. Past this, the oldest comes out without its response.
const MAX_DEFERRED: usize = 64 << 20;
const MAX_CLIENT_BYTES: usize = 4 << 20;

type RecordVisitor<'a> = &'a mut dyn FnMut(ParsedRecord) -> anyhow::Result<()>;

#[derive(Default)]
pub struct RecordJoiner {
    next: u64,
    /// From the id of each open exchange to its number.
    open: HashMap<String, u64>,
    in_order: RecordBuffer,
    deferred: RecordBuffer,
    /// The sandbox's name, id and role for each client that was refused lately.
    clients: HashMap<String, [Option<String>; 3]>,
    client_bytes: usize,
}

#[derive(Default)]
struct RecordBuffer {
    records: BTreeMap<u64, ParsedRecord>,
    bytes: usize,
}

impl RecordJoiner {
    pub fn add(&mut self, mut record: ParsedRecord, visit: RecordVisitor) -> anyhow::Result<()> {
        let closes = (record.id.as_ref())
            .filter(|_| record.event == "response")
            .and_then(|id| self.open.remove(id));
        if let Some(number) = closes {
            if let Some(mut request) = self.deferred.remove(number) {
                request.response = Some(Box::new(record));
                visit(request)?;
            } else if let Some(mut request) = self.in_order.remove(number) {
                request.response = Some(Box::new(record));
                self.in_order.insert(number, request);
            }
        } else {
            self.next += 1;
            match record.id.clone() {
                Some(id) if record.was_forwarded() => drop(self.open.insert(id, self.next)),
                _ => self.attribute(&mut record),
            }
            self.in_order.insert(self.next, record);
        }
        self.release(visit)
    }

    pub fn finish(self, visit: RecordVisitor) -> anyhow::Result<()> {
        let rest = self.deferred.records.into_values();
        rest.chain(self.in_order.records.into_values())
            .try_for_each(visit)
    }

    fn release(&mut self, visit: RecordVisitor) -> anyhow::Result<()> {
        while let Some((&number, first)) = self.in_order.records.first_key_value() {
            let is_open = self.is_open(number, first);
            if is_open && self.in_order.bytes <= MAX_IN_ORDER {
                break;
            }
            match self.in_order.remove(number) {
                Some(record) if is_open => self.deferred.insert(number, record),
                Some(record) => visit(record)?,
                None => break,
            }
        }
        while self.deferred.bytes > MAX_DEFERRED
            && let Some(number) = self.deferred.records.keys().next().copied()
            && let Some(record) = self.deferred.remove(number)
        {
            if let Some(id) = record.id.as_ref().filter(|_| self.is_open(number, &record)) {
                self.open.remove(id);
            }
            visit(record)?;
        }
        Ok(())
    }

    fn is_open(&self, number: u64, record: &ParsedRecord) -> bool {
        record.id.as_ref().and_then(|id| self.open.get(id)) == Some(&number)
    }

    /// A count names only a sandbox's id or an address, but listed refusals always precede it.
    fn attribute(&mut self, record: &mut ParsedRecord) {
        if record.event == "refusals" {
            let known = record.client.as_ref().and_then(|c| self.clients.get(c));
            let unknown = || [None, record.client.clone(), None];
            [record.sandbox, record.sandbox_id, record.role] =
                known.cloned().unwrap_or_else(unknown);
            record.verdict = Some("deny".into());
        } else if record.event == "request"
            && let Some(client) = client_key(record)
        {
            if self.client_bytes > MAX_CLIENT_BYTES {
                self.clients.clear();
                self.client_bytes = 0;
            }
            let who = [&record.sandbox, &record.sandbox_id, &record.role].map(Clone::clone);
            if self.clients.insert(client, who).is_none() {
                self.client_bytes += record.line.len();
            }
        }
    }
}

fn client_key(record: &ParsedRecord) -> Option<String> {
    let id = record.sandbox_id.clone().filter(|id| id != ANONYMOUS);
    let address = || record.client.as_ref()?.parse::<SocketAddr>().ok();
    id.or_else(|| Some(address()?.ip().to_string()))
}

impl RecordBuffer {
    fn insert(&mut self, number: u64, record: ParsedRecord) {
        self.bytes += memory_size(&record);
        self.records.insert(number, record);
    }

    fn remove(&mut self, number: u64) -> Option<ParsedRecord> {
        let record = self.records.remove(&number)?;
        self.bytes -= memory_size(&record);
        Some(record)
    }
}

/// A record holds its text twice: as a line and as fields.
fn memory_size(record: &ParsedRecord) -> usize {
    size_of::<ParsedRecord>()
        + 2 * record.line.len()
        + record.response.as_deref().map_or(0, memory_size)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn record(event: &str, id: usize) -> ParsedRecord {
        let mut record = ParsedRecord::default();
        (record.event, record.id) = (event.into(), Some(id.to_string()));
        record.line = vec![b' '; 1 << 16];
        record
    }

    /// Each record's id, and whether it has a response.
    fn joined(records: impl Iterator<Item = ParsedRecord>) -> Vec<(usize, bool)> {
        let (mut join, mut out) = (RecordJoiner::default(), Vec::new());
        let mut visit = |record: ParsedRecord| {
            out.push((record.id.unwrap().parse()?, record.response.is_some()));
            Ok(())
        };
        for record in records {
            join.add(record, &mut visit).unwrap();
            assert!(join.in_order.bytes <= MAX_IN_ORDER && join.deferred.bytes <= MAX_DEFERRED);
            assert!(join.open.len() <= join.in_order.records.len() + join.deferred.records.len());
        }
        join.finish(&mut visit).unwrap();
        out
    }

    #[test]
    fn a_long_exchange_is_deferred_and_keeps_its_response() {
        let short = (1..200).flat_map(|id| [record("request", id), record("response", id)]);
        let all = [record("request", 0)].into_iter().chain(short);
        let out = joined(all.chain([record("response", 0)]));
        let expected: Vec<_> = (1..200).chain([0]).map(|id| (id, true)).collect();
        assert_eq!(out, expected);
    }

    #[test]
    fn requests_that_never_end_all_come_out_in_order() {
        let out = joined((0..1000).map(|id| record("request", id)));
        assert_eq!(out, (0..1000).map(|id| (id, false)).collect::<Vec<_>>());
    }
}
