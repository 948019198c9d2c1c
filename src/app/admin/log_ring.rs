//! A ring buffer of the latest audit log lines. Lines are only copied in, and parsed when read.

/// A ring holds between one and two times this many bytes.
const HALF: usize = 192 * 1024;

#[derive(Default)]
pub struct LogRing {
    older: Vec<u8>,
    newer: Vec<u8>,
    pushed: u64,
}

/// A copy of the ring, so that a reader never blocks the log's writer.
pub struct RingSnapshot {
    text: Vec<u8>,
    /// The number of the last line, counting from 1.
    pub last: u64,
}

impl LogRing {
    pub fn push(&mut self, line: &[u8]) {
        if self.newer.len() + line.len() >= HALF {
            std::mem::swap(&mut self.older, &mut self.newer);
            self.newer.clear();
        }
        self.newer.extend_from_slice(line);
        self.newer.push(b'\n');
        self.pushed += 1;
    }

    pub fn snapshot(&self) -> RingSnapshot {
        RingSnapshot {
            text: [self.older.as_slice(), &self.newer].concat(),
            last: self.pushed,
        }
    }
}

impl RingSnapshot {
    pub fn newest_first(&self) -> impl Iterator<Item = &[u8]> {
        (self.text.rsplit(|&byte| byte == b'\n')).filter(|line| !line.is_empty())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_latest_lines_are_kept_whole_within_the_bound() {
        let mut ring = LogRing::default();
        let line = |number: u64| format!("{number:0300}").into_bytes();
        (1..=5000).for_each(|number| ring.push(&line(number)));
        let lines = ring.snapshot();
        assert_eq!(lines.last, 5000);
        assert!((HALF - 301..=2 * HALF).contains(&lines.text.len()));
        for (kept, number) in lines.newest_first().zip((1..=5000).rev()) {
            assert_eq!(kept, line(number));
        }
    }
}
