//! What stands out: the largest senders, sandboxes far from their role's usual, and a role's new hosts.

use std::cmp::Reverse;
use std::collections::HashMap;

use serde_json::json;
use time::OffsetDateTime;

use super::{JsonRow, MAX_ROWS};
use crate::telemetry::audit::reader::ParsedRecord;

/// How many sandboxes, and how many pairs of role and host, are told apart.
const MAX_TRACKED: usize = 200_000;
/// A role has a usual once it has this many sandboxes.
const MIN_PEERS: usize = 5;
const FAR: u64 = 10;
/// Less than this is never far from the usual.
const MIN_BYTES: u64 = 64 * 1024;
const MIN_REQUESTS: u64 = 100;
/// A host is rare while at most this many sandboxes, and a tenth of the role's, have asked for it.
const MAX_RARE: usize = 20;

#[derive(Default)]
pub struct Outliers {
    sandboxes: HashMap<String, SandboxUse>,
    /// By role and host.
    hosts: HashMap<(String, String), HostUse>,
    pub is_capped: bool,
}

struct SandboxUse {
    name: Option<String>,
    role: String,
    requests: u64,
    bytes_sent: u64,
    first: Option<OffsetDateTime>,
    last: Option<OffsetDateTime>,
}

#[derive(Default)]
struct HostUse {
    /// The time of the first request, and its sandbox's name and id.
    first: Option<(Option<OffsetDateTime>, Option<String>, String)>,
    /// One more than `MAX_RARE` at most.
    sandbox_ids: Vec<String>,
    requests: u64,
    refused: u64,
    bytes_sent: u64,
}

pub struct OutlierTable {
    pub name: &'static str,
    pub columns: &'static [&'static str],
    pub rows: Vec<JsonRow>,
}

impl Outliers {
    pub fn add(&mut self, request: &ParsedRecord) {
        let (Some(id), Some(role)) = (&request.sandbox_id, &request.role) else {
            return;
        };
        let (bytes_sent, time) = (request.bytes_sent(), request.time);
        if self.sandboxes.len() >= MAX_TRACKED && !self.sandboxes.contains_key(id) {
            self.is_capped = true;
            return;
        }
        let sandbox = self
            .sandboxes
            .entry(id.clone())
            .or_insert_with(|| SandboxUse {
                name: request.sandbox.clone(),
                role: role.clone(),
                requests: 0,
                bytes_sent: 0,
                first: time,
                last: time,
            });
        sandbox.requests += 1;
        sandbox.bytes_sent = sandbox.bytes_sent.saturating_add(bytes_sent);
        (sandbox.first, sandbox.last) = (sandbox.first.min(time), sandbox.last.max(time));

        let Some(key) = request.host.clone().map(|host| (role.clone(), host)) else {
            return;
        };
        // Refused names must not crowd out those that were reached.
        let room = if request.was_forwarded() {
            MAX_TRACKED
        } else {
            MAX_TRACKED / 2
        };
        if self.hosts.len() >= room && !self.hosts.contains_key(&key) {
            self.is_capped = true;
            return;
        }
        let host = self.hosts.entry(key).or_default();
        if host.first.as_ref().is_none_or(|(first, ..)| time < *first) {
            host.first = Some((time, request.sandbox.clone(), id.clone()));
        }
        if host.sandbox_ids.len() <= MAX_RARE && !host.sandbox_ids.contains(id) {
            host.sandbox_ids.push(id.clone());
        }
        host.requests += 1;
        host.refused += u64::from(!request.was_forwarded());
        host.bytes_sent = host.bytes_sent.saturating_add(bytes_sent);
    }

    pub fn tables(&self) -> [OutlierTable; 3] {
        let mut by_role = HashMap::<&str, Vec<_>>::new();
        for sandbox in self.sandboxes.values() {
            by_role.entry(&sandbox.role).or_default().push(sandbox);
        }
        let table = |name, columns, rows| OutlierTable {
            name,
            columns,
            rows,
        };
        [
            table(
                "senders",
                &["sandbox", "sandbox_id", "role", "bytes_sent", "requests"],
                self.senders(),
            ),
            table(
                "unusual",
                &[
                    "sandbox",
                    "sandbox_id",
                    "role",
                    "measure",
                    "amount",
                    "usual",
                    "times",
                ],
                self.unusual(&by_role),
            ),
            table(
                "new_hosts",
                &[
                    "role",
                    "host",
                    "first_seen",
                    "sandbox",
                    "sandbox_id",
                    "requests",
                    "refused",
                    "bytes_sent",
                ],
                self.new_hosts(&by_role),
            ),
        ]
    }

    fn senders(&self) -> Vec<JsonRow> {
        let senders = self.sandboxes.iter().filter(|(_, it)| it.bytes_sent > 0);
        ranked(senders.map(|(id, it)| {
            let row = json!({
                "sandbox": it.name, "sandbox_id": id, "role": it.role,
                "bytes_sent": it.bytes_sent, "requests": it.requests,
            });
            ((Reverse(it.bytes_sent), id), row)
        }))
    }

    /// The usual is the role's median, which one sandbox cannot move.
    fn unusual(&self, by_role: &HashMap<&str, Vec<&SandboxUse>>) -> Vec<JsonRow> {
        type Measure = (&'static str, fn(&SandboxUse) -> u64, u64);
        let measures: [Measure; 2] = [
            ("bytes_sent", |it| it.bytes_sent, MIN_BYTES),
            ("requests", |it| it.requests, MIN_REQUESTS),
        ];
        let mut found = Vec::new();
        for (measure, amount_of, least) in measures {
            let median = |peers: &[&SandboxUse]| {
                let mut amounts = Vec::from_iter(peers.iter().map(|it| amount_of(it)));
                *amounts.select_nth_unstable(peers.len() / 2).1
            };
            let roles = by_role.iter().filter(|(_, peers)| peers.len() >= MIN_PEERS);
            let medians =
                HashMap::<_, _>::from_iter(roles.map(|(role, peers)| (*role, median(peers))));
            for (id, it) in &self.sandboxes {
                let (amount, Some(&usual)) = (amount_of(it), medians.get(&*it.role)) else {
                    continue;
                };
                let times = amount / usual.max(1);
                if amount >= least && times >= FAR {
                    let row = json!({
                        "sandbox": it.name, "sandbox_id": id, "role": it.role, "measure": measure,
                        "amount": amount, "usual": usual, "times": times,
                    });
                    found.push(((Reverse(times), id, measure), row));
                }
            }
        }
        ranked(found.into_iter())
    }

    /// A host is new if few of the role's sandboxes asked for it, or none in the first half of the
    /// role's time. Those that were reached come first, then the rarest, then the latest.
    fn new_hosts(&self, by_role: &HashMap<&str, Vec<&SandboxUse>>) -> Vec<JsonRow> {
        let middle = |peers: &[&SandboxUse]| {
            let first = peers.iter().filter_map(|it| it.first).min()?;
            Some(first + (peers.iter().filter_map(|it| it.last).max()? - first) / 2_u32)
        };
        let roles = HashMap::<_, _>::from_iter(
            by_role
                .iter()
                .map(|(role, peers)| (*role, (peers.len(), middle(peers)))),
        );
        ranked(self.hosts.iter().filter_map(|(key @ (role, host), it)| {
            let ((peers, middle), (first, name, id)) = (roles.get(&**role)?, it.first.as_ref()?);
            let callers = it.sandbox_ids.len();
            (callers <= MAX_RARE.min(peers / 10) || first > middle).then(|| {
                let row = json!({
                    "role": role, "host": host, "first_seen": first.map(|it| crate::telemetry::audit::timestamp(it.into())),
                    "sandbox": name, "sandbox_id": id, "requests": it.requests, "refused": it.refused, "bytes_sent": it.bytes_sent,
                });
                ((it.refused == it.requests, callers, Reverse(*first), key), row)
            })
        }))
    }
}

fn ranked<K: Ord>(rows: impl Iterator<Item = (K, serde_json::Value)>) -> Vec<JsonRow> {
    let mut rows = Vec::from_iter(rows);
    rows.sort_by(|a, b| a.0.cmp(&b.0));
    let rows = rows.into_iter().take(MAX_ROWS);
    rows.filter_map(|(_, row)| serde_json::from_value(row).ok())
        .collect()
}
