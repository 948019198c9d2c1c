//! Rate-limits each client's refusal records, so that it cannot fill the disk. The rest are
//! counted.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use serde::Serialize;

use crate::common::runtime::token_bucket::Bucket;

const BURST: u32 = 200;
const PER_SECOND: u32 = 20;
/// Clients past this many share one allowance, under the name `*`.
const MAX_CLIENTS: usize = 10_000;
/// A client over its disk quota gets one refusal record, and one count, in this time.
const WHEN_SPENT: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct Flood(HashMap<String, Allowance>);

struct Allowance {
    bucket: Bucket,
    unlisted: u64,
    silent_until: Instant,
}

#[derive(Serialize)]
pub struct Unlisted {
    client: String,
    count: u64,
}

impl Flood {
    pub fn admit(&mut self, client: &str, is_spent: bool, now: Instant) -> bool {
        let has_room = self.0.len() < MAX_CLIENTS || self.0.contains_key(client);
        let client = if has_room { client } else { "*" };
        let allowance = self.0.entry(client.into()).or_insert_with(|| Allowance {
            bucket: Bucket::new(BURST, PER_SECOND, now),
            unlisted: 0,
            silent_until: now,
        });
        if !is_spent {
            allowance.silent_until = now;
        }
        let listed = allowance.silent_until <= now && allowance.bucket.take(now);
        if listed && is_spent && allowance.unlisted == 0 {
            allowance.silent_until = now + WHEN_SPENT;
        }
        allowance.unlisted += u64::from(!listed);
        listed
    }

    pub fn release(&mut self) {
        let now = Instant::now();
        (self.0.values_mut()).for_each(|allowance| allowance.silent_until = now);
    }

    pub fn take_counts(&mut self, now: Instant) -> Vec<Unlisted> {
        let mut counts = Vec::new();
        self.0.retain(|client, allowance| {
            if now < allowance.silent_until {
                return true;
            }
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
