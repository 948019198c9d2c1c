//! Pauses and drains the requests that carry one access token, while that token is being replaced.
//!
//! Some providers, such as GitHub, revoke the old access token the moment that they issue the next.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{Instant, timeout, timeout_at};

/// A pause ends by itself, in case the process that began it has died or its provider hangs.
const MAX_PAUSE: Duration = Duration::from_secs(10);
/// An origin checks a token when the request arrives, so a slower request need not be waited for.
pub const MAX_DRAIN: Duration = Duration::from_secs(3);

#[derive(Default)]
pub struct TokenGate(watch::Sender<GateState>);

#[derive(Default)]
struct GateState {
    paused_until: Option<Instant>,
    is_replaced: bool,
    is_rejected: bool,
    in_flight: usize,
}

/// Counts a request as in flight until it is dropped.
pub struct InFlightGuard(Arc<TokenGate>);

impl TokenGate {
    /// Waits while the gate is paused. `None` if the token has been replaced.
    pub async fn enter(self: &Arc<Self>) -> Option<InFlightGuard> {
        let mut changes = self.0.subscribe();
        loop {
            let (mut is_replaced, mut paused_until) = (false, None);
            self.0.send_if_modified(|state| {
                is_replaced = state.is_replaced;
                paused_until = state.paused_until.filter(|end| Instant::now() < *end);
                state.in_flight += usize::from(!is_replaced && paused_until.is_none());
                false
            });
            match paused_until {
                _ if is_replaced => return None,
                Some(end) => drop(timeout_at(end, changes.changed()).await),
                None => return Some(InFlightGuard(self.clone())),
            }
        }
    }

    pub fn set_paused(&self, is_paused: bool) {
        let until = is_paused.then(|| Instant::now() + MAX_PAUSE);
        self.0.send_modify(|state| state.paused_until = until);
    }

    pub fn is_paused(&self) -> bool {
        (self.0.borrow().paused_until).is_some_and(|end| Instant::now() < end)
    }

    /// Waits until the requests in flight have their response's headers, or for `MAX_DRAIN`.
    pub async fn drained(&self) {
        let mut changes = self.0.subscribe();
        let _ = timeout(MAX_DRAIN, changes.wait_for(|state| state.in_flight == 0)).await;
    }

    pub fn set_replaced(&self) {
        self.0.send_modify(|state| state.is_replaced = true);
    }

    pub fn is_replaced(&self) -> bool {
        self.0.borrow().is_replaced
    }

    pub async fn replaced(&self) {
        let _ = self.0.subscribe().wait_for(|state| state.is_replaced).await;
    }

    /// Asks the next fetch for a new token, although this one is not yet due.
    pub fn set_rejected(&self, is_rejected: bool) {
        self.0.send_modify(|state| state.is_rejected = is_rejected);
    }

    pub fn is_rejected(&self) -> bool {
        self.0.borrow().is_rejected
    }
}

impl Drop for InFlightGuard {
    fn drop(&mut self) {
        self.0.0.send_if_modified(|state| {
            state.in_flight -= 1;
            state.in_flight == 0 && state.paused_until.is_some()
        });
    }
}

#[cfg(test)]
mod tests {
    use std::pin::pin;

    use futures_util::FutureExt;

    use super::*;

    #[tokio::test]
    async fn a_pause_holds_new_requests_and_drains_the_others() {
        let gate = Arc::new(TokenGate::default());
        let in_flight = gate.enter().await.unwrap();
        gate.set_paused(true);
        let (mut waiting, mut drained) = (pin!(gate.enter()), pin!(gate.drained()));
        assert!((&mut waiting).now_or_never().is_none());
        assert!((&mut drained).now_or_never().is_none());

        drop(in_flight);
        assert!(drained.now_or_never().is_some());
        gate.set_paused(false);
        assert!(waiting.await.is_some());
    }

    #[tokio::test]
    async fn a_waiting_request_never_gets_a_replaced_token() {
        let gate = Arc::new(TokenGate::default());
        gate.set_paused(true);
        let mut waiting = pin!(gate.enter());
        assert!((&mut waiting).now_or_never().is_none());
        gate.set_replaced();
        assert!(waiting.await.is_none());
    }
}
