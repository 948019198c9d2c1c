//! Holds an HTTP/2 connection to its sandbox's caps, for the memory that no request answers for.

use std::mem;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use http::HeaderMap;
use tokio::time::{Sleep, sleep};

use super::frames::{Frames, HeaderBlock};
use crate::common::refusal::Refusal;
use crate::proxy::client::Client;
use crate::proxy::share::{Charge, FIELD_OVERHEAD, Memory};
use crate::proxy::upload_window::UploadWindow;

/// Compressed headers say nothing of their size, so a block counts as much as one may take.
const HEADER_BLOCK: usize = 256 * 1024;
/// What a stream takes until its reply is written, beside the reply.
pub const STREAM_OVERHEAD: usize = 2048;

pub struct Caps<'a> {
    client: &'a Client,
    uploads: Arc<UploadWindow>,
    unfinished: Option<Box<Unfinished>>,
    /// The replies that have been queued since the client last read anything.
    unread: Option<(usize, Charge)>,
}

struct Unfinished {
    block: HeaderBlock,
    due: Pin<Box<Sleep>>,
    _charge: Charge,
}

impl<'a> Caps<'a> {
    pub fn new(client: &'a Client, uploads: Arc<UploadWindow>) -> Self {
        Self {
            client,
            uploads,
            unfinished: None,
            unread: None,
        }
    }

    /// For whenever the connection has nothing to do. `queued` is the size of the replies' headers
    /// since the last time. After a refusal the connection must close.
    pub fn check(
        &mut self,
        cx: &mut Context<'_>,
        frames: &mut Frames,
        queued: usize,
    ) -> Result<(), Refusal> {
        if frames.small > 0 {
            self.uploads
                .add_small_frames(mem::take(&mut frames.small))?;
        }
        if mem::take(&mut frames.has_written) {
            self.unread = None;
        } else if frames.is_blocked && queued > 0 {
            let nothing = || (0, self.client.charge(Memory::UnreadHeads));
            let (bytes, charge) = self.unread.get_or_insert_with(nothing);
            *bytes += queued;
            charge.set(*bytes)?;
        }
        (self.unfinished).take_if(|known| Some(known.block) != frames.unfinished);
        let Some(block) = frames.unfinished else {
            return Ok(());
        };
        let unfinished = match self.unfinished.take() {
            Some(known) => known,
            None => Box::new(Unfinished::new(self.client, block)?),
        };
        match self.unfinished.insert(unfinished).due.as_mut().poll(cx) {
            Poll::Ready(()) => Err(Refusal::HeadTooSlow),
            Poll::Pending => Ok(()),
        }
    }
}

impl Unfinished {
    fn new(client: &Client, block: HeaderBlock) -> Result<Self, Refusal> {
        let mut charge = client.charge(Memory::UnfinishedHeads);
        charge.set(if block.is_continued { HEADER_BLOCK } else { 0 })?;
        Ok(Self {
            block,
            due: Box::pin(sleep(client.gateway.settings.head_timeout)),
            _charge: charge,
        })
    }
}

pub fn reply_size(headers: &HeaderMap) -> usize {
    let fields = headers.values().map(|value| value.len() + FIELD_OVERHEAD);
    STREAM_OVERHEAD + fields.sum::<usize>()
}
