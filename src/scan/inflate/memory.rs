//! Caps the memory of decoders. A few bytes of brotli or zstd can claim a window of many MiB, which
//! lasts as long as the stream. gzip's 32 KiB are covered by the cap on requests.

use std::sync::{Arc, LazyLock};

use crate::common::runtime::capacity::{CapacityCounter, FairShareGuard};
use crate::scan::ScanError;

const GATEWAY_CAP: usize = 512 << 20;
/// Brotli's largest window and code tables.
const LARGEST_DECODER: usize = 20 << 20;

static GATEWAY: LazyLock<CapacityCounter> = LazyLock::new(CapacityCounter::default);

/// The memory of one stream's decoder, charged to its sandbox and to the gateway until it is
/// dropped. The default charges nothing, and is for a decoder that ends before its task yields.
#[derive(Default)]
pub struct DecoderMemory {
    sandbox: Option<Arc<CapacityCounter>>,
    charge: Option<Box<DecoderCharge>>,
}

struct DecoderCharge {
    guard: FairShareGuard,
    bytes: usize,
}

impl DecoderMemory {
    pub fn new(sandbox: Arc<CapacityCounter>) -> Self {
        Self {
            sandbox: Some(sandbox),
            charge: None,
        }
    }

    /// An empty charge on the same sandbox.
    pub fn another(&self) -> Self {
        Self {
            sandbox: self.sandbox.clone(),
            charge: None,
        }
    }

    /// Reserves enough for any decoder. Half of the cap is left to streams that cannot choose their
    /// coding, such as stored objects.
    pub fn try_reserve(&mut self) -> bool {
        self.grow_to(LARGEST_DECODER, GATEWAY_CAP / 2)
    }

    pub fn cover(&mut self, bytes: usize) -> Result<(), ScanError> {
        let fits = self.grow_to(bytes, GATEWAY_CAP);
        fits.then_some(()).ok_or(ScanError::NoMemory)
    }

    fn grow_to(&mut self, bytes: usize, cap: usize) -> bool {
        let Some(sandbox) = &self.sandbox else {
            return true;
        };
        let charge = self.charge.get_or_insert_with(|| {
            let guard = FairShareGuard::empty(sandbox, &GATEWAY);
            Box::new(DecoderCharge { guard, bytes: 0 })
        });
        if bytes > charge.bytes {
            if !charge.guard.grow(bytes - charge.bytes, cap) {
                return false;
            }
            charge.bytes = bytes;
        }
        true
    }
}
