//! Zstandard (RFC 8878). A compressed block, of up to 128 KiB, gives no output until it is whole.

use zstd_safe::{DCtx, DParameter, InBuffer, OutBuffer};

use crate::scan::ScanError;

/// 8 MiB, the largest window that zstd may use in HTTP (RFC 9659).
const MAX_WINDOW_LOG: u32 = 23;
/// A frame's magic number and descriptor.
const FRAME_START: usize = 5;
const CORRUPT: ScanError =
    ScanError::Unreadable("its zstd data is corrupt, or has a window over 8 MiB");

pub struct ZstdDecoder {
    /// `None` if it could not be allocated.
    context: Option<DCtx<'static>>,
    /// What libzstd asked for: the rest of this block, and the header of the next. It is never given
    /// more, so any output shows that the input has been decoded up to such a header.
    wanted: usize,
    undecoded: u64,
    /// Whether the last step filled its output.
    may_have_output: bool,
    at_frame_end: bool,
}

impl ZstdDecoder {
    pub fn new() -> Self {
        let context = DCtx::try_create().and_then(|mut context| {
            let limited = context.set_parameter(DParameter::WindowLogMax(MAX_WINDOW_LOG));
            limited.ok().map(|_| context)
        });
        Self {
            context,
            wanted: FRAME_START,
            undecoded: 0,
            may_have_output: false,
            at_frame_end: false,
        }
    }

    pub fn step(&mut self, input: &[u8], output: &mut [u8]) -> Result<(usize, usize), ScanError> {
        // libzstd takes repeated calls without progress for an error.
        if input.is_empty() && !self.may_have_output {
            return Ok((0, 0));
        }
        let (input, _) = input.split_at(self.until_block_end(input));
        let context = self.context.as_mut().ok_or(ScanError::NoMemory)?;
        let room = output.len();
        let (mut input, mut output) = (InBuffer::around(input), OutBuffer::around(output));
        let wanted = context.decompress_stream(&mut output, &mut input);
        let (wanted, read, written) = (wanted.map_err(|_| CORRUPT)?, input.pos(), output.pos());

        self.at_frame_end = wanted == 0;
        self.may_have_output = written == room && !self.at_frame_end;
        self.wanted = if wanted == 0 { FRAME_START } else { wanted };
        self.undecoded = match written > 0 || self.at_frame_end {
            true => 0,
            false => self.undecoded + read as u64,
        };
        Ok((read, written))
    }

    pub fn until_block_end(&self, input: &[u8]) -> usize {
        input.len().min(self.wanted)
    }

    pub fn undecoded(&self) -> u64 {
        self.undecoded
    }

    pub fn allocated(&self) -> usize {
        self.context.as_ref().map_or(0, DCtx::sizeof)
    }

    pub fn is_finished(&self) -> bool {
        self.at_frame_end
    }
}
