//! Rate-limits each client's refusal records, so that it cannot fill the disk. The rest are
//! counted.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use serde::Serialize;

use crate::common::runtime::token_bucket::TokenBucket;

const BURST: u32 = 200;
const PER_SECOND: u32 = 20;
/// Clients past this many share one allowance, under the name `*`.
const MAX_CLIENTS: usize = 10_000;
/// A client over its disk quota gets one refusal record, and one count, in this time.
const OVER_QUOTA_INTERVAL: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct RefusalLimiter(HashMap<String, RefusalAllowance>);

struct RefusalAllowance {
    bucket: TokenBucket,
    suppressed: u64,
    silent_until: Instant,
}

#[derive(Serialize)]
pub struct SuppressedCount {
    client: String,
    count: u64,
}

impl RefusalLimiter {
    pub fn allow(&mut self, client: &str, is_over_quota: bool, now: Instant) -> bool {
        let has_room = self.0.len() < MAX_CLIENTS || self.0.contains_key(client);
        let client = if has_room { client } else { "*" };
        let entry = self.0.entry(client.into());
        let allowance = entry.or_insert_with(|| RefusalAllowance {
            bucket: TokenBucket::new(BURST, PER_SECOND, now),
            suppressed: 0,
            silent_until: now,
        });
        if !is_over_quota {
            allowance.silent_until = now;
        }
        let is_allowed = allowance.silent_until <= now && allowance.bucket.take(now);
        if is_allowed && is_over_quota && allowance.suppressed == 0 {
            allowance.silent_until = now + OVER_QUOTA_INTERVAL;
        }
        allowance.suppressed += u64::from(!is_allowed);
        is_allowed
    }

    pub fn release(&mut self) {
        let now = Instant::now();
        (self.0.values_mut()).for_each(|allowance| allowance.silent_until = now);
    }

    pub fn take_counts(&mut self, now: Instant) -> Vec<SuppressedCount> {
        let mut counts = Vec::new();
        self.0.retain(|client, allowance| {
            if now < allowance.silent_until {
                return true;
            }
            if allowance.suppressed > 0 {
                let (client, count) = (client.clone(), std::mem::take(&mut allowance.suppressed));
                counts.push(SuppressedCount { client, count });
            }
            !allowance.bucket.is_full(now)
        });
        counts
    }
}
