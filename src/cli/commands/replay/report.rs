//! Groups replayed requests by role and rule, in bounded memory.

use std::collections::BTreeMap;
use std::io::{self, Write};

use serde::Serialize;

use super::judge::Replayed;
use crate::common::ANONYMOUS;
use crate::common::text::{printable, truncate};
use crate::config::Verdict;
use crate::telemetry::audit::reader::ParsedRecord;

/// How many distinct requests and sandboxes a group keeps, and how many the text shows.
const MAX_KEPT: usize = 1000;
const MAX_SHOWN: usize = 5;

#[derive(Default, Serialize)]
pub struct ReplayReport {
    pub ok: bool,
    requests: u64,
    unchanged: u64,
    changed: u64,
    unjudged: u64,
    /// Refused for a reason that is not the rules', such as a limit or a wrong token.
    not_by_rules: u64,
    /// Refusals that the log only counts.
    pub unlisted_refusals: u64,
    unreadable_lines: u64,
    changes: Vec<Group<Change>>,
    cannot_judge: Vec<Group<UndecidedKey>>,
    #[serde(skip)]
    by_change: BTreeMap<Change, Members>,
    #[serde(skip)]
    by_doubt: BTreeMap<UndecidedKey, Members>,
}

#[derive(PartialEq, Eq, PartialOrd, Ord, Serialize)]
struct Change {
    role: String,
    /// The rule that would decide, or else the one that did.
    rule: Option<String>,
    old: Verdict,
    new: Verdict,
}

#[derive(PartialEq, Eq, PartialOrd, Ord, Serialize)]
struct UndecidedKey {
    role: String,
    reason: &'static str,
}

#[derive(Serialize)]
struct Group<K> {
    #[serde(flatten)]
    key: K,
    #[serde(flatten)]
    members: Members,
}

#[derive(Default, Serialize)]
struct Members {
    count: u64,
    /// Each with its count.
    sandboxes: BTreeMap<String, u64>,
    requests: BTreeMap<String, u64>,
}

impl ReplayReport {
    pub fn add(&mut self, record: &ParsedRecord, replayed: Replayed) {
        let role = || record.role.clone().unwrap_or_else(|| ANONYMOUS.into());
        self.requests += 1;
        match replayed {
            Replayed::Same => self.unchanged += 1,
            Replayed::NotByRules => self.not_by_rules += 1,
            Replayed::Changed { old, new, rule } => {
                self.changed += 1;
                let change = Change {
                    role: role(),
                    rule,
                    old,
                    new,
                };
                self.by_change.entry(change).or_default().add(record);
            }
            Replayed::Unknown(reason) => {
                self.unjudged += 1;
                let doubt = UndecidedKey {
                    role: role(),
                    reason,
                };
                self.by_doubt.entry(doubt).or_default().add(record);
            }
        }
    }

    pub fn finish(&mut self, unreadable_lines: u64) {
        fn groups<K>(by_key: &mut BTreeMap<K, Members>) -> Vec<Group<K>> {
            let each = std::mem::take(by_key).into_iter();
            each.map(|(key, members)| Group { key, members }).collect()
        }
        (self.changes, self.cannot_judge) =
            (groups(&mut self.by_change), groups(&mut self.by_doubt));
        (self.ok, self.unreadable_lines) = (self.changed == 0, unreadable_lines);
    }

    pub fn print(&self, out: &mut impl Write) -> io::Result<()> {
        for Group { key, members } in &self.changes {
            let Change { role, old, new, .. } = key;
            let rule = key.rule.as_deref().unwrap_or("no rule");
            members.print(&format!("role {role}, {rule}: {old} -> {new}"), out)?;
        }
        for Group { key, members } in &self.cannot_judge {
            members.print(
                &format!("role {}: cannot judge, since {}", key.role, key.reason),
                out,
            )?;
        }
        let Self {
            requests,
            changed,
            unchanged,
            unjudged,
            ..
        } = self;
        write!(
            out,
            "{requests} requests: {changed} would change, {unchanged} would not, {unjudged} cannot be judged"
        )?;
        for (count, what) in [
            (
                self.not_by_rules,
                "were refused for other reasons than rules",
            ),
            (
                self.unlisted_refusals,
                "more refusals are counted in the log but not listed",
            ),
            (self.unreadable_lines, "lines could not be read"),
        ] {
            if count > 0 {
                write!(out, "; {count} {what}")?;
            }
        }
        writeln!(out)
    }
}

impl Members {
    fn add(&mut self, record: &ParsedRecord) {
        let text = |field: &Option<String>| field.clone().unwrap_or_default();
        let origin = record.origin().unwrap_or_default();
        let request = format!("{} {origin}{}", text(&record.method), text(&record.path));
        self.count += 1;
        for (counts, key) in [
            (&mut self.sandboxes, text(&record.sandbox)),
            (&mut self.requests, request),
        ] {
            if counts.len() < MAX_KEPT || counts.contains_key(&key) {
                *counts.entry(key).or_default() += 1;
            }
        }
    }

    fn print(&self, title: &str, out: &mut impl Write) -> io::Result<()> {
        writeln!(out, "{} ({})", printable(title), self.count)?;
        for (label, counts) in [("", &self.requests), ("from ", &self.sandboxes)] {
            let mut sorted = Vec::from_iter(counts);
            sorted.sort_by_key(|(_, count)| std::cmp::Reverse(**count));
            let mut rest = self.count;
            for (text, count) in sorted.into_iter().take(MAX_SHOWN) {
                writeln!(out, "{count:>8}  {label}{}", printable(truncate(text, 200)))?;
                rest -= count;
            }
            if rest > 0 {
                writeln!(out, "{rest:>8}  {label}others")?;
            }
        }
        Ok(())
    }
}
