//! Writes standard error from a dedicated thread, so that a stalled disk or a full pipe never
//! blocks a thread that serves requests.

use std::io::{self, Write};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::mpsc::{self, Sender};
use std::time::Duration;

/// How long a caller waits for its line to be written.
const WRITE_TIMEOUT: Duration = Duration::from_millis(200);
const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);
/// While standard error blocks, lines past this many are dropped.
const MAX_QUEUED: usize = 1000;

/// Each line is queued with a sender, which is dropped once the line is written.
static THREAD: OnceLock<Sender<(Vec<u8>, Sender<()>)>> = OnceLock::new();
static QUEUED: AtomicUsize = AtomicUsize::new(0);

/// Until this is called, lines are written directly.
pub fn start_thread() -> io::Result<()> {
    let (sender, lines) = mpsc::channel::<(Vec<u8>, Sender<()>)>();
    let thread = std::thread::Builder::new().stack_size(64 * 1024);
    thread.name("stderr".into()).spawn(move || {
        for (line, _written) in lines {
            let _ = io::stderr().write_all(&line);
            QUEUED.fetch_sub(1, Relaxed);
        }
    })?;
    let _ = THREAD.set(sender);
    Ok(())
}

/// Waits for the write only if the queue was empty. So a line normally appears before the effect
/// that it describes, and a stall delays only one caller.
pub fn write(line: &[u8]) {
    send(line, |before| match before {
        0 => WRITE_TIMEOUT,
        _ => Duration::ZERO,
    });
}

pub fn flush() {
    send(&[], |_| FLUSH_TIMEOUT);
}

fn send(line: &[u8], timeout: impl FnOnce(usize) -> Duration) {
    let Some(thread) = THREAD.get() else {
        let _ = io::stderr().write_all(line);
        return;
    };
    let add = |queued| (queued < MAX_QUEUED).then_some(queued + 1);
    if let Ok(before) = QUEUED.fetch_update(Relaxed, Relaxed, add) {
        let (sender, written) = mpsc::channel();
        let _ = thread.send((line.into(), sender));
        let _ = written.recv_timeout(timeout(before));
    }
}
