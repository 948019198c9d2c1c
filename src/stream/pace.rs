//! Under heavy traffic, a thread that runs out of work pauses briefly before it looks for more, as
//! a network card holds back its interrupts. Waking for each message or TLS record costs it, and
//! the sender, a quarter more than taking several together. It also sends the replies of such a
//! round in one go. Light traffic meets neither.

use std::cell::RefCell;
use std::mem;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use super::BATCH;

const PAUSE: Duration = Duration::from_micros(150);
/// Messages must come about this fast, or a pause would gather none.
const MAX_GAP: Duration = Duration::from_micros(250);
/// So many reads in one round show many peers at work, or one with much to send. Otherwise all
/// would just wait out the pause.
const CROWD: u32 = 12;
const CROWD_LASTS: Duration = Duration::from_millis(50);
/// A larger round has nothing to gain, and the next is already waiting.
const SMALL_ROUND: std::ops::Range<u32> = 3..32;
/// A round of a transfer brings this much, at this many bytes a microsecond.
const FLOW_BYTES: usize = 8 * 1024;
const FLOW_RATE: u128 = 32;

thread_local! {
    static PACE: RefCell<Pace> = RefCell::new(Pace::new(Instant::now()));
}

/// A round is the work between two sleeps.
struct Pace {
    reads: u32,
    bytes: usize,
    was_flowing: bool,
    last_round: Instant,
    crowded_until: Instant,
}

pub(super) fn count_read(bytes: usize) {
    PACE.with_borrow_mut(|pace| {
        pace.reads = pace.reads.saturating_add(1);
        pace.bytes = pace.bytes.saturating_add(bytes);
    });
}

/// For the runtime to call when this thread has no task to run.
pub fn before_sleep() {
    if PACE.with_borrow_mut(|pace| pace.ends_round(Instant::now())) {
        std::thread::sleep(PAUSE);
    }
}

/// One wait for the thread's other tasks to get as far. Their writes then follow one another, so
/// that neither the kernel's code nor ours has to be fetched anew for each.
#[derive(Default)]
pub struct LineUp {
    waits: bool,
}

impl LineUp {
    pub fn if_crowded() -> Self {
        Self {
            waits: PACE.with_borrow(Pace::is_crowded),
        }
    }

    /// `yield_now` would look at every socket first.
    pub fn poll(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        if !mem::take(&mut self.waits) {
            return Poll::Ready(());
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    }
}

impl Pace {
    fn new(now: Instant) -> Self {
        Self {
            reads: 0,
            bytes: 0,
            was_flowing: false,
            last_round: now,
            crowded_until: now,
        }
    }

    fn is_crowded(&self) -> bool {
        self.reads >= CROWD || self.last_round < self.crowded_until
    }

    /// Says whether to pause.
    fn ends_round(&mut self, now: Instant) -> bool {
        let (reads, bytes) = (mem::take(&mut self.reads), mem::take(&mut self.bytes));
        let took = now - mem::replace(&mut self.last_round, now);
        if reads >= CROWD {
            self.crowded_until = now + CROWD_LASTS;
        }
        let flows = bytes >= FLOW_BYTES && bytes as u128 > took.as_micros() * FLOW_RATE;
        let flowed = mem::replace(&mut self.was_flowing, flows);
        let gathers_messages =
            self.is_crowded() && SMALL_ROUND.contains(&reads) && took < MAX_GAP * reads;
        let fills_a_batch = flowed && flows && bytes < BATCH;
        gathers_messages || fills_a_batch
    }
}

#[cfg(test)]
mod tests {
    use std::task::Waker;

    use super::*;

    /// Each round is an amount, which `record` puts in, and its microseconds.
    fn pauses<T: Copy>(rounds: &[(T, u64)], record: fn(&mut Pace, T)) -> bool {
        let mut now = Instant::now();
        let mut pace = Pace::new(now);
        rounds.iter().fold(false, |_, &(amount, micros)| {
            record(&mut pace, amount);
            now += Duration::from_micros(micros);
            pace.ends_round(now)
        })
    }

    #[test]
    fn only_a_fast_transfer_in_small_pieces_pauses() {
        let pauses_after =
            |rounds: &[(usize, u64)]| pauses(rounds, |pace, kib| pace.bytes = kib * 1024);
        assert!(pauses_after(&[(16, 100), (16, 100)]));
        assert!(!pauses_after(&[(1, 100), (16, 100)]), "a lone reply");
        assert!(!pauses_after(&[(4, 20), (4, 20)]), "events");
        assert!(!pauses_after(&[(16, 100), (16, 1000)]), "a slow transfer");
        assert!(!pauses_after(&[(16, 100), (128, 300)]), "a whole batch");
    }

    #[test]
    fn only_a_crowd_lines_up_and_for_one_turn() {
        let cx = &mut Context::from_waker(Waker::noop());
        assert!(LineUp::if_crowded().poll(cx).is_ready());
        (0..CROWD).for_each(|_| count_read(1));
        let mut line_up = LineUp::if_crowded();
        assert!(line_up.poll(cx).is_pending());
        assert!(line_up.poll(cx).is_ready());
    }

    #[test]
    fn only_fast_small_rounds_of_many_peers_pause() {
        let pauses_after = |rounds: &[(u32, u64)]| pauses(rounds, |pace, reads| pace.reads = reads);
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
