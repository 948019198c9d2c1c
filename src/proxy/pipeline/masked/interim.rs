//! Interim (1xx) responses on their way to the client.

use std::mem;

use http::{Response, StatusCode};
use parking_lot::Mutex;

use super::ResponseFilters;
use crate::proxy::exchange::Exchange;
use crate::proxy::quota::FIELD_OVERHEAD;

/// One request's interim responses are dropped once their number or size has reached these.
const MAX_COUNT: usize = 32;
const MAX_BYTES: usize = 32 * 1024;

/// Holds only masked responses. They arrive while the session polls the request, so it takes them
/// after each poll and needs no waker.
#[derive(Default)]
pub struct InterimResponses(Mutex<InterimQueue>);

#[derive(Default)]
struct InterimQueue {
    waiting: Vec<Response<()>>,
    count: usize,
    bytes: usize,
}

impl InterimResponses {
    pub(in crate::proxy::pipeline) fn mask_and_push(
        &self,
        response: Response<()>,
        filters: &ResponseFilters,
        exchange: &Exchange,
    ) {
        // The gateway answers `Expect` itself, and HTTP/2 has no 101.
        if let StatusCode::CONTINUE | StatusCode::SWITCHING_PROTOCOLS = response.status() {
            return;
        }
        let queue = &mut *self.0.lock();
        let (mut head, ()) = response.into_parts();
        let sizes = (head.headers.iter()).map(|(name, value)| name.as_str().len() + value.len());
        queue.bytes += sizes.sum::<usize>() + FIELD_OVERHEAD * head.headers.len();
        queue.count += 1;
        if queue.count <= MAX_COUNT && queue.bytes <= MAX_BYTES {
            // The reason phrase goes, and with it anything that it may hold.
            head.extensions.remove::<hyper::ext::ReasonPhrase>();
            head.headers.remove(http::header::CONTENT_LENGTH);
            filters.apply_to_interim(exchange, &mut head);
            queue.waiting.push(Response::from_parts(head, ()));
        }
    }

    pub fn take(&self) -> Vec<Response<()>> {
        mem::take(&mut self.0.lock().waiting)
    }
}
