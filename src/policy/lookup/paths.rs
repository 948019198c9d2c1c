//! Narrows a long list of rules to those that a path could match.
//!
//! Rules form a trie over the segments of their patterns. A segment with a wildcard is keyed by its
//! literal prefix; after a `**`, only the rarest literal segment is a key, wherever the path has it.
//! A node's id is the hash of its path in the trie. A collision only adds candidates, each of which
//! is matched in full.

use std::borrow::Cow;
use std::collections::HashMap;

use crate::protocols::matching::glob::{GLOBSTAR, STAR};

/// Up to this many rules, trying each is quicker than the tree.
const FEW: usize = 8;
const MAX_DEPTH: usize = 16;
const ROOT: u64 = 0xcbf2_9ce4_8422_2325;

#[derive(Default)]
pub struct RuleIndex {
    /// Positions in the policy's list of rules, ascending.
    rules: Vec<usize>,
    nodes: HashMap<u64, TrieNode>,
}

#[derive(Default)]
struct TrieNode {
    rules: Vec<usize>,
    /// Bit `n`: some child is a wildcard after `n` literal bytes.
    wildcards: u64,
    /// Some child is a segment that follows a `**`.
    floating: bool,
}

impl RuleIndex {
    pub fn new<'a, P>(rules: Vec<usize>, patterns: impl Fn(usize) -> P) -> Self
    where
        P: Iterator<Item = Cow<'a, str>>,
    {
        let indexed = || rules.iter().copied().filter(|_| rules.len() > FEW);
        let mut uses = HashMap::new();
        for tokens in indexed().flat_map(&patterns) {
            let floating = tokens.split('/').skip_while(|s| !s.contains(GLOBSTAR));
            floating.for_each(|segment| *uses.entry(name(segment)).or_default() += 1);
        }
        let mut nodes = HashMap::new();
        for rule in indexed() {
            for tokens in patterns(rule) {
                insert(&mut nodes, &tokens, rule, &uses);
            }
        }
        Self { rules, nodes }
    }

    pub fn all(&self) -> &[usize] {
        &self.rules
    }

    /// The first rule that passes `test`, among those that one of `paths` could match.
    pub fn find<'a, P>(
        &self,
        paths: impl FnOnce() -> P,
        mut test: impl FnMut(usize) -> bool,
    ) -> Option<usize>
    where
        P: Iterator<Item = &'a str>,
    {
        if self.nodes.is_empty() {
            return self.rules.iter().copied().find(|&rule| test(rule));
        }
        let mut candidates = Vec::new();
        for path in paths() {
            self.collect(ROOT, path.strip_prefix('/'), &mut candidates);
            candidates.sort_unstable();
            candidates.dedup();
        }
        candidates.into_iter().find(|&rule| test(rule))
    }

    fn collect(&self, key: u64, path: Option<&str>, candidates: &mut Vec<usize>) {
        let Some(node) = self.nodes.get(&key) else {
            return;
        };
        candidates.extend(&node.rules);
        let Some(path) = path else { return };
        if node.floating {
            let floating = |segment: &str| child(key, segment.as_bytes(), GLOBSTAR as u8);
            let keys = path.split('/').map(floating);
            let mut keys: Vec<_> = keys.filter(|key| self.nodes.contains_key(key)).collect();
            keys.sort_unstable();
            keys.dedup();
            for key in keys {
                self.collect(key, None, candidates);
            }
        }
        let (segment, rest) = path.split_once('/').unzip();
        let segment = segment.unwrap_or(path).as_bytes();
        self.collect(child(key, segment, b'/'), rest, candidates);
        let mut lengths = node.wildcards;
        while let Some(start) = (segment.get(..lengths.trailing_zeros() as usize))
            && lengths != 0
        {
            self.collect(child(key, start, STAR as u8), rest, candidates);
            lengths &= lengths - 1;
        }
    }
}

fn insert(
    nodes: &mut HashMap<u64, TrieNode>,
    tokens: &str,
    rule: usize,
    uses: &HashMap<u64, usize>,
) {
    let mut key = ROOT;
    let mut segments = tokens.split('/').skip(1);
    for segment in segments.by_ref().take(MAX_DEPTH) {
        // A whole `**` may match no segment at all.
        if segment.starts_with(GLOBSTAR) {
            break;
        }
        let node = nodes.entry(key).or_default();
        key = match segment.find([STAR, GLOBSTAR]) {
            None => child(key, segment.as_bytes(), b'/'),
            Some(length) => {
                let start = segment.as_bytes().get(..length.min(63)).unwrap_or_default();
                node.wildcards |= 1 << start.len();
                child(key, start, STAR as u8)
            }
        };
        if segment.contains(GLOBSTAR) {
            break;
        }
    }
    let literal = segments.filter(|s| !s.contains([STAR, GLOBSTAR]));
    if let Some(segment) = literal.min_by_key(|segment| uses.get(&name(segment))) {
        nodes.entry(key).or_default().floating = true;
        key = child(key, segment.as_bytes(), GLOBSTAR as u8);
    }
    let rules = &mut nodes.entry(key).or_default().rules;
    if rules.last() != Some(&rule) {
        rules.push(rule);
    }
}

fn name(segment: &str) -> u64 {
    child(ROOT, segment.as_bytes(), 0)
}

/// FNV-1a.
fn child(parent: u64, text: &[u8], end: u8) -> u64 {
    let step = |hash: u64, &byte| (hash ^ u64::from(byte)).wrapping_mul(0x0100_0000_01b3);
    text.iter().chain(&[end]).fold(parent, step)
}
