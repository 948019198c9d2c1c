//! One secret, kept fresh by its own task: one fetch at a time, which no client's hang-up cancels.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Notify, watch};
use tokio::task::AbortHandle;
use tokio::time::{Instant, sleep_until, timeout};

use super::lease::Lease;
use super::masks::Masks;
use super::vault::Vault;
use super::{Spec, source};
use crate::metrics::Metrics;
use crate::refusal::Refusal;

/// The least time between fetches that requests can bring about.
const MIN_GAP: Duration = Duration::from_secs(1);
const FIRST_RETRY: Duration = Duration::from_millis(250);
const LAST_RETRY: Duration = Duration::from_secs(30);
/// How long a request waits for a fetch that is under way.
const PATIENCE: Duration = Duration::from_secs(10);

pub struct Slot {
    name: Arc<str>,
    pub(super) spec: Spec,
    pub(super) masks: Arc<Masks>,
    state: watch::Receiver<State>,
    doubted: Arc<Notify>,
    task: AbortHandle,
}

#[derive(Default)]
struct State {
    lease: Option<Arc<Lease>>,
    /// The last fetch failed.
    failing: bool,
}

impl State {
    fn live(&self) -> Option<&Arc<Lease>> {
        self.lease.as_ref().filter(|lease| lease.is_live())
    }
}

impl Slot {
    pub(super) fn start(
        name: Arc<str>,
        spec: Spec,
        masks: Arc<Masks>,
        vault: Arc<Vault>,
        metrics: Arc<Metrics>,
    ) -> Self {
        let (publish, state) = watch::channel(State::default());
        let doubted = Arc::new(Notify::new());
        let keeper = Keeper {
            name: name.clone(),
            spec: spec.clone(),
            masks: masks.clone(),
            vault,
            metrics,
            publish,
            doubted: doubted.clone(),
        };
        let task = tokio::spawn(keeper.run()).abort_handle();
        Self {
            name,
            spec,
            masks,
            state,
            doubted,
            task,
        }
    }

    /// A value that is within its life.
    pub async fn lease(&self) -> Result<Arc<Lease>, Refusal> {
        match self.current() {
            Some(lease) => Ok(lease),
            None => Box::pin(self.wait())
                .await
                .ok_or_else(|| Refusal::SecretUnavailable(self.name.clone())),
        }
    }

    pub fn current(&self) -> Option<Arc<Lease>> {
        self.state.borrow().live().cloned()
    }

    /// Asks for an early fetch, as after an origin's 401.
    pub fn doubt(&self) {
        self.doubted.notify_one();
    }

    async fn wait(&self) -> Option<Arc<Lease>> {
        let mut state = self.state.clone();
        let settled = state.wait_for(|state| state.failing || state.live().is_some());
        let lease = timeout(PATIENCE, settled).await.ok()?.ok()?.live().cloned();
        if lease.is_none() {
            self.doubt();
        }
        lease
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.task.abort();
    }
}

struct Keeper {
    name: Arc<str>,
    spec: Spec,
    masks: Arc<Masks>,
    vault: Arc<Vault>,
    metrics: Arc<Metrics>,
    publish: watch::Sender<State>,
    doubted: Arc<Notify>,
}

impl Keeper {
    async fn run(self) {
        let mut retry = FIRST_RETRY;
        let mut reported = None;
        loop {
            let fetched = source::fetch(&self.spec, &self.vault).await;
            let result = if fetched.is_ok() { "ok" } else { "error" };
            self.metrics
                .secret_fetches
                .with_label_values(&[&*self.name, result])
                .inc();
            let now = Instant::now();
            let due = match fetched {
                Ok(lease) => {
                    if reported.take().is_some() {
                        tracing::info!("the secret `{}` can be read again", self.name);
                    }
                    retry = FIRST_RETRY;
                    let due = lease.refresh.into();
                    // Masked before it can be sent.
                    self.masks.add_value(&lease.value);
                    self.publish.send_replace(State {
                        lease: Some(Arc::new(lease)),
                        failing: false,
                    });
                    due
                }
                Err(error) => {
                    let cause = format!("{error:#}");
                    if reported.as_ref() != Some(&cause) {
                        tracing::warn!("cannot read the secret `{}`: {cause}", self.name);
                    }
                    reported = Some(cause);
                    self.publish.send_modify(|state| state.failing = true);
                    let due = now + retry;
                    retry = LAST_RETRY.min(retry * 2);
                    due
                }
            };
            sleep_until(due.min(now + MIN_GAP)).await;
            let _ = tokio::time::timeout_at(due, self.doubted.notified()).await;
        }
    }
}
