//! What an HTTP/2 client may send before we ask for it, charged to its sandbox while it may lie
//! unread.

use std::sync::Arc;

use parking_lot::Mutex;

use super::client::Client;
use super::session::FRAME_OVERHEAD;
use super::share::{Buffers, Charge, Memory};
use crate::common::refusal::Refusal;
use crate::net::stream::BufferSize;

/// One connection's.
pub struct UploadWindow {
    buffers: Buffers,
    state: Mutex<State>,
}

struct State {
    /// The sum of the claims, which may be more than the connection's window lets in.
    claimed: usize,
    /// Received since no upload last waited.
    small_frames: usize,
    charge: Charge,
}

/// For one upload, while it is the origin's turn to ask for more.
pub struct Claim {
    window: Arc<UploadWindow>,
    bytes: usize,
}

impl UploadWindow {
    pub fn new(client: &Client) -> Self {
        let state = Mutex::new(State {
            claimed: 0,
            small_frames: 0,
            charge: client.charge(Memory::Uploads),
        });
        let buffers = client.share().upload_window(client.cap());
        Self { buffers, state }
    }

    pub fn of_stream(&self) -> u32 {
        self.buffers.size.window()
    }

    /// Room for many streams, so that a few uploads to a slow origin do not stall the rest.
    pub fn of_connection(&self) -> u32 {
        match self.buffers.size {
            BufferSize::Large => 8 << 20,
            BufferSize::Medium | BufferSize::Small => 2 << 20,
        }
    }

    /// `left` is how much of the body is still to come, if that is known.
    pub fn claim(self: &Arc<Self>, left: Option<u64>) -> Result<Claim, Refusal> {
        let bytes = left.unwrap_or(u64::MAX).min(self.of_stream().into()) as usize;
        let claim = Claim {
            window: self.clone(),
            bytes,
        };
        self.update(|state| state.claimed += bytes)?;
        Ok(claim)
    }

    pub fn add_small_frames(&self, count: usize) -> Result<(), Refusal> {
        self.update(|state| state.small_frames += count)
    }

    fn update(&self, change: impl FnOnce(&mut State)) -> Result<(), Refusal> {
        let state = &mut *self.state.lock();
        change(state);
        let window = self.of_connection() as usize;
        // h2 closes a connection whose small frames take more than half its window.
        let overhead = (state.small_frames.saturating_mul(FRAME_OVERHEAD)).min(window / 2);
        state.charge.set(match state.claimed {
            0 => 0,
            claimed => claimed.min(window) + overhead,
        })
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        let _ = self.window.update(|state| {
            state.claimed -= self.bytes;
            if state.claimed == 0 {
                state.small_frames = 0;
            }
        });
    }
}
