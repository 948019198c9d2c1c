//! Searches the content of a compressed upload, a bounded amount at a time.

use super::aws_chunks::{AwsChunks, ChunkPart};
use super::search::LeakScanner;
use crate::scan::ScanError;
use crate::scan::inflate::{Inflater, MessageInflater, OUTPUT};

/// The most input between two checkpoints.
const SLICE: usize = 4 * 1024;
/// A few bytes may stand for many MiB, so one slice may take many calls.
const STEPS_PER_CALL: usize = 16;

pub enum UploadInflater {
    Body(Inflater),
    Messages(MessageInflater),
}

pub struct CompressedUpload {
    inflater: UploadInflater,
    chunks: Option<AwsChunks>,
    /// The bytes of chunk framing among the undecoded ones.
    framing: u64,
    /// The length of the slice that is being inflated, and how much of it has been read.
    slice: Option<(usize, usize)>,
}

impl CompressedUpload {
    pub fn new(inflater: UploadInflater, is_aws_chunked: bool) -> Self {
        Self {
            inflater,
            chunks: is_aws_chunked.then(AwsChunks::default),
            framing: 0,
            slice: None,
        }
    }

    /// Returns how many bytes of `input` are fully searched. If none, call it again with the same.
    pub fn feed(&mut self, input: &[u8], content: &mut LeakScanner) -> Result<usize, ScanError> {
        let input = match self.chunks.as_mut().map(|chunks| chunks.next_part(input)) {
            None => input,
            Some(ChunkPart::Payload(length)) => input.split_at(length).0,
            Some(ChunkPart::Malformed) => {
                return Err(ScanError::Unreadable(
                    "its `aws-chunked` framing is malformed",
                ));
            }
            Some(ChunkPart::Framing(length)) => {
                self.framing += length as u64;
                return Ok(length);
            }
        };
        let length = self.inflate(input, content)?;
        if let Some(chunks) = &mut self.chunks {
            chunks.advance(length);
        }
        if self.undecoded() == 0 {
            self.framing = 0;
        }
        Ok(length)
    }

    fn inflate(&mut self, input: &[u8], content: &mut LeakScanner) -> Result<usize, ScanError> {
        let (length, mut at) = self.slice.take().unwrap_or_else(|| match &self.inflater {
            UploadInflater::Body(inflater) => (inflater.until_flush(input, SLICE), 0),
            UploadInflater::Messages(_) => (input.len().min(SLICE), 0),
        });
        let mut output = [0; OUTPUT];
        for _ in 0..STEPS_PER_CALL {
            let unread = input.get(at..length).unwrap_or_default();
            let ((read, written), ends_message) = match &mut self.inflater {
                UploadInflater::Body(inflater) => (inflater.step(unread, &mut output)?, false),
                UploadInflater::Messages(inflater) => {
                    let step = inflater.step(unread, &mut output)?;
                    ((step.read, step.written), step.ended.is_some())
                }
            };
            at += read;
            content.push(output.split_at(written).0, ends_message);
            if ends_message || (at == length && written == 0) {
                return Ok(at);
            }
        }
        self.slice = Some((length, at));
        Ok(0)
    }

    pub fn undecoded(&self) -> u64 {
        let payload = match &self.inflater {
            UploadInflater::Body(inflater) => inflater.undecoded(),
            UploadInflater::Messages(inflater) => inflater.undecoded(),
        };
        if payload > 0 {
            payload + self.framing
        } else {
            0
        }
    }

    pub fn in_clear_text(&self) -> bool {
        self.chunks.as_ref().is_some_and(AwsChunks::is_in_line)
            || match &self.inflater {
                UploadInflater::Body(inflater) => inflater.in_clear_text(),
                UploadInflater::Messages(inflater) => inflater.in_clear_text(),
            }
    }
}
