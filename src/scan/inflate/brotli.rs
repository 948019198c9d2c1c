//! Brotli (RFC 7932), whose window is at most 16 MiB and grows with the output.

use brotli_decompressor::{
    Allocator, BrotliDecompressStream, BrotliResult, BrotliState, SliceWrapper, StandardAlloc,
};

use super::CORRUPT;
use crate::scan::ScanError;

/// How many of a chunk's last bytes are each taken for a flush point.
const TAIL: usize = 128;

pub struct BrotliDecoder {
    state: BrotliState<CountingAlloc, CountingAlloc, CountingAlloc>,
    ended: bool,
    /// Bytes follow the end, which clients ignore or refuse.
    trailing: bool,
}

impl BrotliDecoder {
    pub fn new() -> Self {
        let alloc = CountingAlloc::default;
        Self {
            // Strict: the large-window extension is not part of `br`, and would allow 1 GiB.
            state: BrotliState::new_strict(alloc(), alloc(), alloc()),
            ended: false,
            trailing: false,
        }
    }

    pub fn step(&mut self, input: &[u8], output: &mut [u8]) -> Result<(usize, usize), ScanError> {
        if self.ended {
            self.trailing |= !input.is_empty();
            return Ok((input.len(), 0));
        }
        let (mut read, mut written) = (0, 0);
        let result = BrotliDecompressStream(
            &mut input.len(),
            &mut read,
            input,
            &mut output.len(),
            &mut written,
            output,
            &mut 0,
            &mut self.state,
        );
        match result {
            BrotliResult::ResultFailure => return Err(CORRUPT),
            BrotliResult::ResultSuccess => self.ended = true,
            BrotliResult::NeedsMoreInput | BrotliResult::NeedsMoreOutput => {}
        }
        Ok((read, written))
    }

    pub fn allocated(&self) -> usize {
        self.state.alloc_u8.bytes + self.state.alloc_u32.bytes + self.state.alloc_hc.bytes
    }

    pub fn is_finished(&self) -> bool {
        self.ended
    }

    pub fn in_clear_text(&self) -> bool {
        self.trailing || (self.state.is_metadata != 0 && self.state.meta_block_remaining_len > 0)
    }
}

/// A flush leaves no marker. Only one near the end of the input matters: the start of an unfinished
/// event after it may be held back, and the event before it must not be.
pub fn until_flush(input: &[u8]) -> usize {
    input.len().saturating_sub(TAIL).max(1).min(input.len())
}

#[derive(Default)]
struct CountingAlloc {
    bytes: usize,
}

impl<T: Clone + Default> Allocator<T> for CountingAlloc {
    type AllocatedMemory = <StandardAlloc as Allocator<T>>::AllocatedMemory;

    fn alloc_cell(&mut self, len: usize) -> Self::AllocatedMemory {
        self.bytes += len * size_of::<T>();
        <StandardAlloc as Allocator<T>>::alloc_cell(&mut StandardAlloc::default(), len)
    }

    fn free_cell(&mut self, cell: Self::AllocatedMemory) {
        self.bytes = self.bytes.saturating_sub(size_of_val(cell.slice()));
    }
}
