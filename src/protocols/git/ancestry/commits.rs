//! Collects the commits of packs, whole or as deltas. Other objects are inflated and dropped.

use std::collections::HashMap;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use super::delta::{Delta, Likelihood};
use super::graph::CommitGraph;
use super::oversized;
use crate::common::Refusal;
use crate::common::body::budget::{MEMORY, Reservation};
use crate::common::body::spool::Spool;
use crate::protocols::git::object;
use crate::protocols::git_ids::ObjectId;
use crate::scan::pack::{CorruptPack, ObjectKind, PackEvent};

const MAX_COMMIT: u64 = 4 << 20;
const MAX_ALL_COMMITS: u64 = 1 << 30;
/// Bounds the work, since a pack can inflate a thousandfold.
const MAX_INFLATED: u64 = 16 << 30;
/// Past these, further deltas that lack their base are dropped. Nearly all are trees and blobs.
const MAX_WAITING: usize = 50_000;
const MAX_WAITING_BYTES: u64 = 64 << 20;
const BAD_DELTA: CorruptPack = CorruptPack("a delta does not fit its base");

pub struct CommitCollector {
    pub graph: CommitGraph,
    id_length: usize,
    /// The text of each commit and each waiting delta.
    contents: Spool,
    /// The objects of this pack that are or may be commits.
    by_offset: HashMap<u64, DeltaBase>,
    /// The deltas that lack their base. Each has a number, in the order of arrival.
    waiting: HashMap<DeltaBase, Vec<WaitingDelta>>,
    waiting_count: usize,
    waiting_bytes: u64,
    /// The id that each waiting delta turned out to have.
    resolved: HashMap<usize, ObjectId>,
    /// The bases of those deltas, which the origin may have.
    missing_bases: HashMap<ObjectId, Likelihood>,
    current: CurrentObject,
    inflated: u64,
    memory: Reservation,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum DeltaBase {
    Id(ObjectId),
    Waiting(usize),
}

struct WaitingDelta {
    number: usize,
    content: Range<u64>,
}

#[derive(Default)]
struct CurrentObject {
    offset: u64,
    size_left: u64,
    base: Option<DeltaBase>,
    /// `None` for an object that is no commit.
    data: Option<Vec<u8>>,
}

impl CommitCollector {
    pub fn new(id_length: usize, folder: &Arc<Path>, owner: &str) -> Self {
        Self {
            graph: CommitGraph::default(),
            id_length,
            contents: Spool::new(folder, owner),
            by_offset: HashMap::new(),
            waiting: HashMap::new(),
            waiting_count: 0,
            waiting_bytes: 0,
            resolved: HashMap::new(),
            missing_bases: HashMap::new(),
            current: CurrentObject::default(),
            inflated: 0,
            memory: MEMORY.reserve(owner),
        }
    }

    pub fn next_pack(&mut self) {
        self.by_offset.clear();
    }

    pub fn visit(&mut self, event: PackEvent) -> Result<(), Refusal> {
        let (bytes, is_last) = match event {
            PackEvent::Object { offset, kind, size } => return self.begin(offset, &kind, size),
            PackEvent::Data { bytes, is_last } => (bytes, is_last),
        };
        let current = &mut self.current;
        current.size_left = (current.size_left.checked_sub(bytes.len() as u64))
            .filter(|&left| left == 0 || !is_last)
            .ok_or(CorruptPack("an object does not have its stated size"))?;
        (current.data.iter_mut()).for_each(|data| data.extend(bytes));
        let Some(data) = current.data.take_if(|_| is_last) else {
            return Ok(());
        };
        let offset = current.offset;
        let found = match current.base {
            None => Some(DeltaBase::Id(self.add_commit(&data)?)),
            Some(base) => self.add_delta(base, &data)?,
        };
        self.by_offset.extend(found.map(|it| (offset, it)));
        match found {
            Some(DeltaBase::Id(id)) => self.apply_waiting(id),
            _ => Ok(()),
        }
    }

    pub fn take_missing_bases(&mut self) -> Option<Vec<ObjectId>> {
        (self.missing_bases).retain(|id, _| self.graph.content(id).is_none());
        let mut each = [Likelihood::Likely, Likelihood::Possible].into_iter();
        each.find_map(|likelihood| {
            let taken = self.missing_bases.extract_if(|_, it| *it == likelihood);
            Some(Vec::from_iter(taken.map(|(id, _)| id))).filter(|ids| !ids.is_empty())
        })
    }

    fn begin(&mut self, offset: u64, kind: &ObjectKind, size: u64) -> Result<(), Refusal> {
        self.count_inflated(size)?;
        let base = match *kind {
            ObjectKind::Commit if size > MAX_COMMIT => return Err(oversized_commit()),
            ObjectKind::Commit | ObjectKind::Other => None,
            ObjectKind::OffsetDelta(base) => self.by_offset.get(&base).copied(),
            ObjectKind::RefDelta(id) => ObjectId::from_bytes(id).map(DeltaBase::Id),
        };
        let is_kept = matches!(kind, ObjectKind::Commit) || (base.is_some() && size <= MAX_COMMIT);
        self.current = CurrentObject {
            offset,
            size_left: size,
            base,
            data: is_kept.then(Vec::new),
        };
        if is_kept {
            let tables = self.by_offset.capacity() * 64 + self.waiting_count * 256;
            (self.memory).grow_to(self.graph.memory() + tables + size as usize)?;
        }
        Ok(())
    }

    fn count_inflated(&mut self, size: u64) -> Result<(), Refusal> {
        self.inflated = self.inflated.saturating_add(size);
        match self.inflated > MAX_INFLATED {
            true => Err(oversized("more than 16 GiB of objects")),
            false => Ok(()),
        }
    }

    fn add_commit(&mut self, content: &[u8]) -> Result<ObjectId, Refusal> {
        let id = ObjectId::of_commit(content, self.id_length)
            .ok_or(CorruptPack("a commit is part of a SHA-1 collision"))?;
        let parents = object::parents(content).ok_or(CorruptPack("a commit is malformed"))?;
        self.count_inflated(content.len() as u64)?;
        if self.graph.content(&id).is_some() {
            return self.graph.count_commit().map(|()| id);
        }
        if self.contents.length() > MAX_ALL_COMMITS {
            return Err(oversized("more than 1 GiB of commits"));
        }
        self.graph
            .add(id, parents, self.contents.append(content)?)?;
        Ok(id)
    }

    /// Returns what later deltas against this one have for their base, if it may be a commit.
    fn add_delta(&mut self, base: DeltaBase, data: &[u8]) -> Result<Option<DeltaBase>, Refusal> {
        let base = match base {
            DeltaBase::Waiting(number) => self
                .resolved
                .get(&number)
                .map_or(base, |&id| DeltaBase::Id(id)),
            DeltaBase::Id(_) => base,
        };
        if let DeltaBase::Id(id) = base
            && let Some(content) = self.graph.content(&id)
        {
            return Ok(Some(DeltaBase::Id(self.apply(&content, data)?)));
        }

        let likelihood = Delta::parse(data).ok_or(BAD_DELTA)?.commit_likelihood();
        let is_full = self.waiting_count >= MAX_WAITING || self.waiting_bytes > MAX_WAITING_BYTES;
        if likelihood == Likelihood::Impossible || is_full {
            return Ok(None);
        }
        if let DeltaBase::Id(id) = base
            && self.missing_bases.get(&id) != Some(&Likelihood::Likely)
        {
            self.missing_bases.insert(id, likelihood);
        }
        let (number, content) = (self.waiting_count, self.contents.append(data)?);
        (self.waiting.entry(base).or_default()).push(WaitingDelta { number, content });
        self.waiting_count += 1;
        self.waiting_bytes += data.len() as u64;
        Ok(Some(DeltaBase::Waiting(number)))
    }

    /// Applies the deltas that wait for this commit, and those that wait for them.
    fn apply_waiting(&mut self, id: ObjectId) -> Result<(), Refusal> {
        let mut arrived = vec![(DeltaBase::Id(id), id)];
        while let Some((base, id)) = arrived.pop() {
            for WaitingDelta { number, content } in self.waiting.remove(&base).unwrap_or_default() {
                let delta = self.contents.read(&content)?;
                let id = self.apply(&self.graph.content(&id).ok_or(BAD_DELTA)?, &delta)?;
                self.resolved.insert(number, id);
                arrived.extend([(DeltaBase::Waiting(number), id), (DeltaBase::Id(id), id)]);
            }
        }
        Ok(())
    }

    fn apply(&mut self, base: &Range<u64>, delta: &[u8]) -> Result<ObjectId, Refusal> {
        let delta = Delta::parse(delta).ok_or(BAD_DELTA)?;
        if delta.result_size > MAX_COMMIT {
            return Err(oversized_commit());
        }
        self.count_inflated(base.end - base.start)?;
        let content = delta.apply(&self.contents.read(base)?).ok_or(BAD_DELTA)?;
        self.add_commit(&content)
    }
}

fn oversized_commit() -> Refusal {
    Refusal::BodyTooLarge("it has a commit whose own text is larger than 4 MiB".into())
}
