//! The commits that are known so far, and the search for a chain between two of them.

use std::collections::{HashMap, HashSet, VecDeque};
use std::ops::Range;

use super::oversized;
use crate::common::Refusal;
use crate::protocols::git_ids::{ObjectId, RefUpdate};

const MAX_COMMITS: usize = 250_000;
const MAX_PARENTS: usize = 4 * MAX_COMMITS;
/// For all searches together, since a push may have many refs and arrive in many parts.
const MAX_STEPS: usize = 50_000_000;

#[derive(Default)]
pub struct CommitGraph {
    commits: HashMap<ObjectId, Commit>,
    /// A commit that comes twice counts twice.
    commit_count: usize,
    parent_count: usize,
    steps: usize,
}

struct Commit {
    parents: Box<[ObjectId]>,
    /// Where its text is kept, for the deltas against it.
    content: Range<u64>,
}

pub enum Trace {
    Found,
    /// With the unknown commits at which the search ended.
    Lost(Vec<ObjectId>),
}

impl CommitGraph {
    pub fn add(
        &mut self,
        id: ObjectId,
        parents: Vec<ObjectId>,
        content: Range<u64>,
    ) -> Result<(), Refusal> {
        self.parent_count += parents.len();
        self.count_commit()?;
        let parents = parents.into();
        self.commits.insert(id, Commit { parents, content });
        Ok(())
    }

    pub fn count_commit(&mut self) -> Result<(), Refusal> {
        self.commit_count += 1;
        match self.commit_count > MAX_COMMITS || self.parent_count > MAX_PARENTS {
            true => Err(oversized("more than 250,000 commits")),
            false => Ok(()),
        }
    }

    pub fn content(&self, id: &ObjectId) -> Option<Range<u64>> {
        Some(self.commits.get(id)?.content.clone())
    }

    pub fn commit_count(&self) -> usize {
        self.commit_count
    }

    /// Roughly how many bytes it takes.
    pub fn memory(&self) -> usize {
        self.commits.capacity() * size_of::<(ObjectId, Commit)>() + self.parent_count * 48
    }

    pub fn trace(&mut self, RefUpdate { old, new }: RefUpdate) -> Result<Trace, Refusal> {
        let (mut queue, mut seen) = (VecDeque::from([&new]), HashSet::new());
        let mut missing = Vec::new();
        while let Some(id) = queue.pop_front() {
            if *id == old {
                return Ok(Trace::Found);
            }
            let Some(commit) = self.commits.get(id) else {
                missing.push(*id);
                continue;
            };
            self.steps += commit.parents.len();
            if self.steps > MAX_STEPS {
                return Err(oversized("too many commits for too many refs"));
            }
            queue.extend(commit.parents.iter().filter(|&parent| seen.insert(parent)));
        }
        Ok(Trace::Lost(missing))
    }
}
