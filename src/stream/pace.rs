//! Under heavy traffic, a thread that runs out of work pauses briefly before it looks for more, as
//! a network card holds back its interrupts. Waking for each message costs it, and the sender, a
//! quarter more than taking several together. It also sends the requests of such a round in one
//! go. Light traffic meets neither.

use std::cell::RefCell;
use std::future::poll_fn;
use std::mem;
use std::task::Poll;
use std::time::{Duration, Instant};

const PAUSE: Duration = Duration::from_micros(150);
/// Messages must come about this fast, or a pause would gather none.
const MAX_GAP: Duration = Duration::from_micros(250);
/// A round this large shows many peers at work. With few, all would just wait out the pause.
const CROWD: u32 = 12;
const CROWD_LASTS: Duration = Duration::from_millis(50);
/// A larger round has nothing to gain, and the next is already waiting.
const SMALL_ROUND: std::ops::Range<u32> = 3..32;

thread_local! {
    static PACE: RefCell<Pace> = RefCell::new(Pace::new(Instant::now()));
}

/// A round is the work between two sleeps.
struct Pace {
    reads: u32,
    last_round: Instant,
    crowded_until: Instant,
}

pub(super) fn count_read() {
    PACE.with_borrow_mut(|pace| pace.reads = pace.reads.saturating_add(1));
}

/// For the runtime to call when this thread has no task to run.
pub fn before_sleep() {
    if PACE.with_borrow_mut(|pace| pace.ends_round(Instant::now())) {
        std::thread::sleep(PAUSE);
    }
}

/// In a crowd, lets the other tasks get this far too before any of them writes. Their system calls
/// then follow one another, which keeps the kernel's code and ours from pushing each other out of
/// the CPU's caches. `yield_now` would poll every socket first.
pub async fn line_up() {
    let mut waits = PACE.with_borrow(Pace::is_crowded);
    poll_fn(|cx| match mem::take(&mut waits) {
        true => {
            cx.waker().wake_by_ref();
            Poll::Pending
        }
        false => Poll::Ready(()),
    })
    .await;
}

impl Pace {
    fn new(now: Instant) -> Self {
        Self {
            reads: 0,
            last_round: now,
            crowded_until: now,
        }
    }

    fn is_crowded(&self) -> bool {
        self.reads >= CROWD || self.last_round < self.crowded_until
    }

    /// Says whether to pause.
    fn ends_round(&mut self, now: Instant) -> bool {
        let reads = mem::take(&mut self.reads);
        let took = now - mem::replace(&mut self.last_round, now);
        if reads >= CROWD {
            self.crowded_until = now + CROWD_LASTS;
        }
        self.is_crowded() && SMALL_ROUND.contains(&reads) && took < MAX_GAP * reads
    }
}

#[cfg(test)]
mod tests {
    use std::pin::pin;

    use futures_util::FutureExt;

    use super::*;

    /// Each round is its reads and its microseconds.
    fn pauses_after(rounds: &[(u32, u64)]) -> bool {
        let mut now = Instant::now();
        let mut pace = Pace::new(now);
        rounds.iter().fold(false, |_, &(reads, micros)| {
            (pace.reads, now) = (reads, now + Duration::from_micros(micros));
            pace.ends_round(now)
        })
    }

    #[test]
    fn only_a_crowd_lines_up_and_for_one_turn() {
        assert_eq!(line_up().now_or_never(), Some(()));
        (0..CROWD).for_each(|_| count_read());
        let mut lining_up = pin!(line_up());
        assert_eq!(lining_up.as_mut().now_or_never(), None);
        assert_eq!(lining_up.now_or_never(), Some(()));
    }

    #[test]
    fn only_fast_small_rounds_of_many_peers_pause() {
        assert!(pauses_after(&[(12, 600), (4, 200)]));
        assert!(!pauses_after(&[(11, 600), (4, 200)]), "few peers");
        assert!(!pauses_after(&[(12, 600), (1, 50)]), "a lone message");
        assert!(!pauses_after(&[(12, 600), (4, 2000)]), "slow traffic");
        assert!(!pauses_after(&[(40, 2000)]), "a backlog");
        assert!(
            !pauses_after(&[(12, 600), (1, 50_000), (4, 200)]),
            "a crowd that has gone"
        );
    }
}
