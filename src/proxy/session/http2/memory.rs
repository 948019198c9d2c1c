//! Charges an HTTP/2 connection's memory that belongs to no request to its sandbox's quota.

use std::mem;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use http::HeaderMap;
use tokio::time::{Sleep, sleep};

use super::frames::{FrameTracker, HeaderBlock};
use crate::common::Refusal;
use crate::proxy::client::ClientConnection;
use crate::proxy::quota::{FIELD_OVERHEAD, MemoryCharge, MemoryKind};
use crate::proxy::upload_window::UploadWindow;

/// HPACK hides a block's decoded size, so each is charged at the maximum.
const HEADER_BLOCK: usize = 256 * 1024;
/// The memory that a stream takes until its response is written, beyond the response itself.
pub const STREAM_OVERHEAD: usize = 2048;

pub struct ConnectionMemory<'a> {
    client: &'a ClientConnection,
    uploads: Arc<UploadWindow>,
    unfinished: Option<Box<UnfinishedBlock>>,
    /// The responses queued since the client last read anything.
    unread: Option<(usize, MemoryCharge)>,
}

struct UnfinishedBlock {
    block: HeaderBlock,
    deadline: Pin<Box<Sleep>>,
    _charge: MemoryCharge,
}

impl<'a> ConnectionMemory<'a> {
    pub fn new(client: &'a ClientConnection, uploads: Arc<UploadWindow>) -> Self {
        Self {
            client,
            uploads,
            unfinished: None,
            unread: None,
        }
    }

    /// Call it whenever the connection is pending. `queued` is the size of the response headers
    /// since the last call. After a refusal the connection must close.
    pub fn check(
        &mut self,
        cx: &mut Context<'_>,
        frames: &mut FrameTracker,
        queued: usize,
    ) -> Result<(), Refusal> {
        let small_frames = mem::take(&mut frames.small_frames);
        if small_frames > 0 {
            self.uploads.add_small_frames(small_frames)?;
        }
        if mem::take(&mut frames.has_written) {
            self.unread = None;
        } else if frames.is_blocked && queued > 0 {
            let new_charge = || (0, self.client.charge(MemoryKind::UnreadResponses));
            let (bytes, charge) = self.unread.get_or_insert_with(new_charge);
            *bytes += queued;
            charge.set(*bytes)?;
        }
        (self.unfinished).take_if(|known| Some(known.block) != frames.unfinished);
        let Some(block) = frames.unfinished else {
            return Ok(());
        };
        let unfinished = match self.unfinished.take() {
            Some(known) => known,
            None => Box::new(UnfinishedBlock::new(self.client, block)?),
        };
        let deadline = &mut self.unfinished.insert(unfinished).deadline;
        match deadline.as_mut().poll(cx) {
            Poll::Ready(()) => Err(Refusal::HeadTooSlow),
            Poll::Pending => Ok(()),
        }
    }
}

impl UnfinishedBlock {
    fn new(client: &ClientConnection, block: HeaderBlock) -> Result<Self, Refusal> {
        let mut charge = client.charge(MemoryKind::UnfinishedHeaders);
        charge.set(if block.is_continued { HEADER_BLOCK } else { 0 })?;
        Ok(Self {
            block,
            deadline: Box::pin(sleep(client.gateway.settings.head_timeout)),
            _charge: charge,
        })
    }
}

pub fn response_size(headers: &HeaderMap) -> usize {
    let fields = headers.values().map(|value| value.len() + FIELD_OVERHEAD);
    STREAM_OVERHEAD + fields.sum::<usize>()
}
