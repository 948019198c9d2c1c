//! Encoders for tests. Each flushes after every event, and returns the bytes of each flush followed
//! by the end of the stream.
#![allow(clippy::unwrap_used, clippy::indexing_slicing, reason = "test code")]

use std::io::Write;

use flate2::Compression;
use flate2::write::GzEncoder;
use zstd_safe::zstd_sys::ZSTD_EndDirective::{ZSTD_e_end, ZSTD_e_flush};
use zstd_safe::{CCtx, CParameter, InBuffer, OutBuffer};

type Encoder = fn(&[&[u8]]) -> Vec<Vec<u8>>;

pub const CODINGS: [(&str, Encoder); 3] = [("gzip", gzip), ("br", brotli), ("zstd", zstd)];

fn gzip(events: &[&[u8]]) -> Vec<Vec<u8>> {
    let (mut encoder, mut wire) = (GzEncoder::new(Vec::new(), Compression::fast()), Vec::new());
    for event in events {
        encoder.write_all(event).unwrap();
        encoder.flush().unwrap();
        wire.push(std::mem::take(encoder.get_mut()));
    }
    wire.push(encoder.finish().unwrap());
    wire
}

/// In uncompressed meta-blocks (RFC 7932 §11.1). The end-to-end tests use a real encoder.
pub fn brotli(events: &[&[u8]]) -> Vec<Vec<u8>> {
    let block = |text: &[u8]| {
        let header = ((text.len() as u32 - 1) << 3) | (1 << 19);
        [&header.to_le_bytes()[..3], text].concat()
    };
    let flush = |event: &&[u8]| Vec::from_iter(event.chunks(1 << 16).flat_map(block));
    let mut wire = Vec::from_iter(events.iter().map(flush).chain([vec![3]]));
    wire[0].insert(0, 12);
    wire
}

pub fn zstd(events: &[&[u8]]) -> Vec<Vec<u8>> {
    let mut context = CCtx::create();
    context
        .set_parameter(CParameter::ChecksumFlag(true))
        .unwrap();
    let flushes = events.iter().map(|event| (*event, ZSTD_e_flush));
    let write = |(event, directive): (&[u8], _)| {
        let mut wire = Vec::with_capacity(zstd_safe::compress_bound(event.len()) + 32);
        let (mut input, mut output) = (InBuffer::around(event), OutBuffer::around(&mut wire));
        assert_eq!(
            context.compress_stream2(&mut output, &mut input, directive),
            Ok(0)
        );
        wire
    };
    flushes.chain([(&[][..], ZSTD_e_end)]).map(write).collect()
}

#[cfg(test)]
pub fn grpc_message(flags: u8, payload: &[u8]) -> Vec<u8> {
    [&[flags], &(payload.len() as u32).to_be_bytes()[..], payload].concat()
}
