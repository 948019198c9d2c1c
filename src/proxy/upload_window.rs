//! The flow-control window of a client's HTTP/2 connection. Data that the client may send before it
//! is read is charged to the sandbox's quota.

use std::sync::Arc;

use parking_lot::Mutex;

use super::quota::{BufferAllowance, FRAME_OVERHEAD, MemoryCharge, MemoryKind, SandboxQuota};
use crate::common::Refusal;
use crate::net::stream::BufferSize;

pub struct UploadWindow {
    buffers: BufferAllowance,
    state: Mutex<WindowUsage>,
}

struct WindowUsage {
    /// The sum of the claims, which may exceed the connection's window.
    claimed: usize,
    /// Small DATA frames received since the last moment at which no upload was waiting.
    small_frames: usize,
    charge: MemoryCharge,
}

/// One upload's part of the window, held while the upload waits for its origin.
pub struct WindowClaim {
    window: Arc<UploadWindow>,
    bytes: usize,
}

impl UploadWindow {
    pub fn new(quota: &SandboxQuota, cap: usize) -> Self {
        let state = Mutex::new(WindowUsage {
            claimed: 0,
            small_frames: 0,
            charge: quota.charge(MemoryKind::Uploads, cap),
        });
        let buffers = quota.upload_window(cap);
        Self { buffers, state }
    }

    pub fn stream_size(&self) -> u32 {
        self.buffers.size.stream_window()
    }

    /// Large enough for many streams, so that a few uploads to a slow origin do not stall the rest.
    pub fn connection_size(&self) -> u32 {
        match self.buffers.size {
            BufferSize::Large => 8 << 20,
            BufferSize::Medium | BufferSize::Small => 2 << 20,
        }
    }

    /// `left` is how much of the body is still to come, if that is known.
    pub fn claim(self: &Arc<Self>, left: Option<u64>) -> Result<WindowClaim, Refusal> {
        let bytes = left.unwrap_or(u64::MAX).min(self.stream_size().into()) as usize;
        let window = self.clone();
        let claim = WindowClaim { window, bytes };
        self.update(|state| state.claimed += bytes)?;
        Ok(claim)
    }

    pub fn add_small_frames(&self, count: usize) -> Result<(), Refusal> {
        self.update(|state| state.small_frames += count)
    }

    fn update(&self, change: impl FnOnce(&mut WindowUsage)) -> Result<(), Refusal> {
        let state = &mut *self.state.lock();
        change(state);
        let window = self.connection_size() as usize;
        // h2 closes a connection whose small frames take more than half its window.
        let overhead = (state.small_frames.saturating_mul(FRAME_OVERHEAD)).min(window / 2);
        state.charge.set(match state.claimed {
            0 => 0,
            claimed => claimed.min(window) + overhead,
        })
    }
}

impl Drop for WindowClaim {
    fn drop(&mut self) {
        let _ = self.window.update(|state| {
            state.claimed -= self.bytes;
            if state.claimed == 0 {
                state.small_frames = 0;
            }
        });
    }
}
