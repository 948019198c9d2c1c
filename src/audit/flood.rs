//! Past a rate, a client's refusals are counted rather than listed, so that it cannot fill the disk.

use std::collections::HashMap;
use std::time::Instant;

use serde::Serialize;

use crate::rate::Bucket;

const BURST: u32 = 200;
const PER_SECOND: u32 = 20;
/// Clients past this many share one allowance, under the name `*`.
const MAX_CLIENTS: usize = 10_000;

#[derive(Default)]
pub struct Flood(HashMap<String, Allowance>);

struct Allowance {
    bucket: Bucket,
    unlisted: u64,
}

#[derive(Serialize)]
pub struct Unlisted {
    client: String,
    count: u64,
}

impl Flood {
    pub fn admit(&mut self, client: &str, now: Instant) -> bool {
        let has_room = self.0.len() < MAX_CLIENTS || self.0.contains_key(client);
        let client = if has_room { client } else { "*" };
        let allowance = self.0.entry(client.into()).or_insert_with(|| Allowance {
            bucket: Bucket::new(BURST, PER_SECOND, now),
            unlisted: 0,
        });
        let listed = allowance.bucket.take(now);
        allowance.unlisted += u64::from(!listed);
        listed
    }

    pub fn take_counts(&mut self, now: Instant) -> Vec<Unlisted> {
        let mut counts = Vec::new();
        self.0.retain(|client, allowance| {
            if allowance.unlisted > 0 {
                let count = std::mem::take(&mut allowance.unlisted);
                counts.push(Unlisted {
                    client: client.clone(),
                    count,
                });
            }
            !allowance.bucket.is_full(now)
        });
        counts
    }
}
