//! The reservations of one admitted exchange, from admission to settlement.

use std::sync::Arc;
use std::task::{Context, Poll, ready};

use futures_util::future::BoxFuture;
use http::{HeaderMap, StatusCode};
use parking_lot::{Mutex, MutexGuard};

use super::counter::Reservation;
use super::model::{ExchangeEnd, ModelCall, ModelCharge};
use super::registry::CounterRegistry;
use crate::common::limit::Limit;
use crate::common::{Refusal, Sandbox};

/// Settles an exchange's reservations at `finish` or on drop. Empty if there are none.
#[derive(Default)]
pub struct LimitGuard(Option<Box<Mutex<LimitGuardState>>>);

#[derive(Default)]
pub(super) struct LimitGuardState {
    pub slots: Vec<Reservation>,
    pub upload: Option<UploadMeter>,
    pub call: Option<ModelCall>,
    pub charge: ModelCharge,
    /// The response is metered before a filter, and not as it is sent to the client.
    pub is_filtered: bool,
}

pub(super) struct UploadMeter {
    limits: Arc<UploadLimits>,
    /// Reservations for the length that the request announced.
    reservations: Vec<Reservation>,
    /// The reserved bytes that have not been sent.
    unsent: u64,
    charging: Option<BoxFuture<'static, Result<(), Refusal>>>,
}

pub(super) struct UploadLimits {
    pub registry: Arc<CounterRegistry>,
    pub sandbox: Arc<Sandbox>,
    pub limits: Vec<Arc<Limit>>,
}

impl LimitGuard {
    pub(super) fn new(state: LimitGuardState) -> Self {
        let empty = state.slots.is_empty() && state.upload.is_none() && state.call.is_none();
        Self((!empty).then(|| Box::new(Mutex::new(state))))
    }

    /// The body to send in place of the request's own.
    pub fn take_new_body(&self) -> Option<Vec<u8>> {
        self.lock()?.call.as_mut()?.new_body.take()
    }

    /// Charges `bytes` before they are sent. While pending, call it again with the same number.
    pub fn poll_upload(&self, cx: &mut Context<'_>, bytes: usize) -> Poll<Result<(), Refusal>> {
        match self.lock().as_mut().and_then(|state| state.upload.as_mut()) {
            Some(upload) => upload.poll(cx, bytes as u64),
            None => Poll::Ready(Ok(())),
        }
    }

    pub fn response(&self, status: StatusCode, headers: &HeaderMap) {
        self.with_call(|call| call.response(status, headers));
    }

    /// Meters a chunk of the response body, still compressed if it arrived so.
    pub fn response_bytes(&self, bytes: &[u8]) {
        if self.lock().is_some_and(|state| !state.is_filtered) {
            self.unfiltered_bytes(bytes);
        }
    }

    pub fn is_metered(&self) -> bool {
        self.lock().is_some_and(|state| state.call.is_some())
    }

    /// Whether the gateway asked for the response's usage, which must be hidden from the client.
    pub fn asked_for_usage(&self) -> bool {
        let state = self.lock();
        state.is_some_and(|state| state.call.as_ref().is_some_and(|call| call.asked_for_usage))
    }

    /// From now on `unfiltered_bytes` meters the response, and `response_bytes` is ignored.
    pub fn filter_response(&self) {
        if let Some(mut state) = self.lock() {
            state.is_filtered = true;
        }
    }

    pub fn unfiltered_bytes(&self, bytes: &[u8]) {
        self.with_call(|call| call.response_bytes(bytes));
    }

    /// Frees the slots and settles a model call. Later calls only repeat the charge.
    pub fn finish(&self, end: ExchangeEnd) -> ModelCharge {
        let Some(mut state) = self.lock() else {
            return ModelCharge::default();
        };
        state.slots.clear();
        if let Some(call) = state.call.take() {
            state.charge = call.settle(end);
        }
        state.charge
    }

    fn lock(&self) -> Option<MutexGuard<'_, LimitGuardState>> {
        self.0.as_ref().map(|state| state.lock())
    }

    fn with_call(&self, work: impl FnOnce(&mut ModelCall)) {
        if let Some(call) = self.lock().as_mut().and_then(|state| state.call.as_mut()) {
            work(call);
        }
    }
}

impl Drop for LimitGuard {
    fn drop(&mut self) {
        self.finish(ExchangeEnd::Aborted);
    }
}

impl UploadMeter {
    pub fn new(limits: UploadLimits, reservations: Vec<Reservation>, unsent: u64) -> Self {
        Self {
            limits: Arc::new(limits),
            reservations,
            unsent,
            charging: None,
        }
    }

    fn poll(&mut self, cx: &mut Context<'_>, bytes: u64) -> Poll<Result<(), Refusal>> {
        if bytes > self.unsent {
            let charge = || Box::pin(self.limits.clone().charge(bytes - self.unsent)) as _;
            let charged = ready!(self.charging.get_or_insert_with(charge).as_mut().poll(cx));
            self.charging = None;
            charged?;
        }
        self.unsent = self.unsent.saturating_sub(bytes);
        Poll::Ready(Ok(()))
    }
}

impl Drop for UploadMeter {
    fn drop(&mut self) {
        for reservation in self.reservations.drain(..) {
            let sent = reservation.amount.saturating_sub(self.unsent);
            reservation.settle(sent);
        }
    }
}

impl UploadLimits {
    async fn charge(self: Arc<Self>, bytes: u64) -> Result<(), Refusal> {
        let mut reservations = Vec::new();
        for limit in &self.limits {
            reservations.push(self.registry.reserve(&self.sandbox, limit, bytes).await?);
        }
        for reservation in reservations {
            reservation.settle(bytes);
        }
        Ok(())
    }
}
