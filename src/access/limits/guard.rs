//! The reservations of one admitted exchange, from admission to settlement.

use std::sync::Arc;
use std::task::{Context, Poll, ready};

use futures_util::future::BoxFuture;
use http::{HeaderMap, StatusCode};
use parking_lot::Mutex;

use super::counter::Hold;
use super::model::{Charge, End, ModelCall};
use super::registry::Ledger;
use crate::common::limit::Limit;
use crate::common::refusal::Refusal;
use crate::common::sandbox::Sandbox;

/// Settles an exchange's reservations at `finish` or on drop. Empty if there are none.
#[derive(Default)]
pub struct Ticket(Option<Box<Mutex<Held>>>);

#[derive(Default)]
pub(super) struct Held {
    pub slots: Vec<Hold>,
    pub upload: Option<Upload>,
    pub call: Option<ModelCall>,
    pub charge: Charge,
    /// The response is metered before a filter, and not as it is sent to the client.
    pub is_filtered: bool,
}

pub(super) struct Upload {
    payer: Arc<Payer>,
    /// Reservations for the length that the request announced.
    prepaid: Vec<Hold>,
    /// The prepaid bytes that have not been sent.
    credit: u64,
    paying: Option<BoxFuture<'static, Result<(), Refusal>>>,
}

pub(super) struct Payer {
    pub ledger: Arc<Ledger>,
    pub sandbox: Arc<Sandbox>,
    pub limits: Vec<Arc<Limit>>,
}

impl Ticket {
    pub(super) fn new(held: Held) -> Self {
        let empty = held.slots.is_empty() && held.upload.is_none() && held.call.is_none();
        Self((!empty).then(|| Box::new(Mutex::new(held))))
    }

    /// The body to send in place of the request's own.
    pub fn take_new_body(&self) -> Option<Vec<u8>> {
        self.0.as_ref()?.lock().call.as_mut()?.new_body.take()
    }

    /// Charges `bytes` before they are sent. While pending, call it again with the same number.
    pub fn poll_upload(&self, cx: &mut Context<'_>, bytes: usize) -> Poll<Result<(), Refusal>> {
        let mut held = self.0.as_ref().map(|held| held.lock());
        match held.as_mut().and_then(|held| held.upload.as_mut()) {
            Some(upload) => upload.poll(cx, bytes as u64),
            None => Poll::Ready(Ok(())),
        }
    }

    pub fn reply(&self, status: StatusCode, headers: &HeaderMap) {
        self.with_call(|call| call.reply(status, headers));
    }

    /// Meters a chunk of the response body, still compressed if it arrived so.
    pub fn reply_bytes(&self, bytes: &[u8]) {
        if self.0.as_ref().is_some_and(|held| !held.lock().is_filtered) {
            self.unfiltered_bytes(bytes);
        }
    }

    /// Whether the gateway asked for the response's usage, which must be hidden from the client.
    pub fn asked_for_usage(&self) -> bool {
        let held = self.0.as_ref().map(|held| held.lock());
        held.is_some_and(|held| held.call.as_ref().is_some_and(|call| call.asked_for_usage))
    }

    /// From now on `unfiltered_bytes` meters the response, and `response_bytes` is ignored.
    pub fn filter_reply(&self) {
        if let Some(held) = &self.0 {
            held.lock().is_filtered = true;
        }
    }

    pub fn unfiltered_bytes(&self, bytes: &[u8]) {
        self.with_call(|call| call.reply_bytes(bytes));
    }

    /// Frees the slots and settles a model call. Later calls only repeat the charge.
    pub fn finish(&self, end: End) -> Charge {
        let Some(mut held) = self.0.as_ref().map(|held| held.lock()) else {
            return Charge::default();
        };
        held.slots.clear();
        if let Some(call) = held.call.take() {
            held.charge = call.settle(end);
        }
        held.charge
    }

    fn with_call(&self, work: impl FnOnce(&mut ModelCall)) {
        if let Some(held) = &self.0
            && let Some(call) = &mut held.lock().call
        {
            work(call);
        }
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.finish(End::Cut);
    }
}

impl Upload {
    pub fn new(payer: Payer, prepaid: Vec<Hold>, credit: u64) -> Self {
        Self {
            payer: Arc::new(payer),
            prepaid,
            credit,
            paying: None,
        }
    }

    fn poll(&mut self, cx: &mut Context<'_>, bytes: u64) -> Poll<Result<(), Refusal>> {
        if bytes > self.credit {
            let pay = || Box::pin(self.payer.clone().pay(bytes - self.credit)) as _;
            let paid = ready!(self.paying.get_or_insert_with(pay).as_mut().poll(cx));
            self.paying = None;
            paid?;
        }
        self.credit = self.credit.saturating_sub(bytes);
        Poll::Ready(Ok(()))
    }
}

impl Drop for Upload {
    fn drop(&mut self) {
        for hold in self.prepaid.drain(..) {
            let sent = hold.amount.saturating_sub(self.credit);
            hold.settle(sent);
        }
    }
}

impl Payer {
    async fn pay(self: Arc<Self>, bytes: u64) -> Result<(), Refusal> {
        let mut holds = Vec::new();
        for limit in &self.limits {
            holds.push(self.ledger.take(&self.sandbox, limit, bytes).await?);
        }
        holds.into_iter().for_each(|hold| hold.settle(bytes));
        Ok(())
    }
}
