//! Syncs written records to disk, in a task of its own so that no request waits for it.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::task::spawn_blocking;
use tokio::time::{sleep, timeout};

use super::LogState;
use super::sink::LogSink;

/// Writes within this time share one sync.
const BATCH_DELAY: Duration = Duration::from_millis(400);
/// Longer than a write may take, since a busy disk puts a sync behind all its other work.
const SYNC_TIMEOUT: Duration = Duration::from_secs(20);

#[derive(Default)]
pub struct Syncer {
    /// More than one after a rotation.
    dirty: Mutex<Vec<Arc<LogSink>>>,
    written: Notify,
    failure: Mutex<Option<String>>,
    sync_lock: tokio::sync::Mutex<()>,
}

pub async fn run(shared: Arc<LogState>) {
    loop {
        shared.syncer.written.notified().await;
        sleep(BATCH_DELAY).await;
        sync(&shared).await;
    }
}

/// Returns once all that was written before the call is on disk, or the attempt has failed.
pub async fn sync(shared: &LogState) {
    let syncer = &shared.syncer;
    let report = |failure: Option<String>| {
        if std::mem::replace(&mut *syncer.failure.lock(), failure.clone()) != failure {
            shared.queued.notify_one();
        }
    };
    let _sync_lock = syncer.sync_lock.lock().await;
    let sinks = std::mem::take(&mut *syncer.dirty.lock());
    let last = sinks.last().cloned();
    let Some(last) = last else { return };
    let mut work = spawn_blocking(move || {
        let synced: Vec<_> = sinks.iter().map(|sink| sink.sync()).collect();
        synced.into_iter().collect::<io::Result<()>>()
    });
    let done = match timeout(SYNC_TIMEOUT, &mut work).await {
        Ok(done) => done,
        Err(_) => {
            report(Some("its disk does not answer".into()));
            work.await
        }
    };
    let error = done.unwrap_or_else(|error| Err(error.into())).err();
    if error.is_some() {
        syncer.add(&last);
    }
    report(error.map(|error| format!("it cannot be synced to disk: {error}")));
}

impl Syncer {
    pub fn add(&self, sink: &Arc<LogSink>) {
        let mut dirty = self.dirty.lock();
        if sink.is_file && !dirty.iter().any(|known| Arc::ptr_eq(known, sink)) {
            dirty.push(sink.clone());
            self.written.notify_one();
        }
    }

    /// While syncs fail, a write would only fill the page cache.
    pub fn check(&self) -> io::Result<()> {
        let failure = self.failure.lock().clone();
        failure.map_or(Ok(()), |why| Err(io::Error::other(why)))
    }
}
