//! A token bucket, which allows a burst and then a steady rate.

use std::time::Instant;

pub struct TokenBucket {
    burst: f64,
    per_second: f64,
    tokens: f64,
    last_refill: Instant,
}

impl TokenBucket {
    pub fn new(burst: u32, per_second: u32, now: Instant) -> Self {
        Self {
            burst: burst.into(),
            per_second: per_second.into(),
            tokens: burst.into(),
            last_refill: now,
        }
    }

    pub fn take(&mut self, now: Instant) -> bool {
        self.refill(now);
        let available = self.tokens >= 1.0;
        if available {
            self.tokens -= 1.0;
        }
        available
    }

    pub fn is_full(&mut self, now: Instant) -> bool {
        self.refill(now);
        self.tokens >= self.burst
    }

    fn refill(&mut self, now: Instant) {
        let earned = now.duration_since(self.last_refill).as_secs_f64() * self.per_second;
        self.tokens = self.burst.min(self.tokens + earned);
        self.last_refill = now;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::time::Duration;

    #[test]
    fn gives_the_burst_and_then_the_rate() {
        let start = Instant::now();
        let mut bucket = TokenBucket::new(5, 2, start);
        let mut taken = |at| {
            let now = start + Duration::from_secs(at);
            (0..100).filter(|_| bucket.take(now)).count()
        };
        assert_eq!([taken(0), taken(1), taken(1000)], [5, 2, 5]);
    }
}
