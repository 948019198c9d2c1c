//! Tests of streaming decompression.

use std::sync::Arc;

use super::encoders::zstd;
use super::*;
use crate::common::runtime::capacity::CapacityCounter;

/// 17 MiB of line feeds, from Google's encoder with its largest window.
const BROTLI_BOMB: &str = "cfffff7f002414e2b14072efffebffff014800c46101e8de3f00";

/// An empty frame's header, with this window descriptor.
fn zstd_header(window: u8) -> [u8; 9] {
    [0x28, 0xb5, 0x2f, 0xfd, 0, window, 0, 0, 0]
}

fn length(inflater: &mut Inflater, wire: &[u8]) -> Result<usize, ScanError> {
    let mut length = 0;
    inflater.inflate_all(wire, |piece| {
        length += piece.len();
        Ok::<_, ScanError>(())
    })?;
    Ok(length)
}

#[test]
fn a_window_is_charged_until_its_stream_is_dropped() {
    let sandbox = Arc::new(CapacityCounter::default());
    let mut inflater = Inflater::new(ContentCoding::Brotli, DecoderMemory::new(sandbox.clone()));
    let inflated = length(&mut inflater, &hex::decode(BROTLI_BOMB).unwrap());
    assert_eq!(
        (inflated.unwrap(), inflater.is_finished()),
        (17 << 20, true)
    );
    assert_eq!(sandbox.get() >> 20, 16);
    drop(inflater);
    assert_eq!(sandbox.get(), 0);
}

#[test]
fn a_sandbox_with_too_many_windows_is_refused_and_another_is_not() {
    let open = |sandbox: &Arc<CapacityCounter>| {
        let mut inflater = Inflater::new(ContentCoding::Zstd, DecoderMemory::new(sandbox.clone()));
        length(&mut inflater, &zstd_header(13 << 3)).map(|_| inflater)
    };
    let sandbox = Arc::default();
    let streams = Vec::from_iter((0..100).map_while(|_| open(&sandbox).ok()));
    assert!((20..31).contains(&streams.len()), "{}", streams.len());
    assert!(!DecoderMemory::new(sandbox).try_reserve());
    assert!(open(&Arc::default()).is_ok());
}

#[test]
fn windows_that_http_does_not_allow_are_refused() {
    let large_window_brotli = [0x11, 0x1e, 0, 0];
    for (coding, wire) in [
        (ContentCoding::Zstd, &zstd_header(14 << 3)[..]),
        (ContentCoding::Brotli, &large_window_brotli[..]),
    ] {
        let inflated = length(&mut Inflater::new(coding, DecoderMemory::default()), wire);
        assert!(matches!(inflated, Err(ScanError::Unreadable(_))));
    }
}

#[test]
fn zstd_is_read_across_blocks_frames_and_empty_input() {
    let mut noise = vec![0; 300_000];
    fastrand::Rng::with_seed(1).fill(&mut noise);
    let texts = [
        noise.clone(),
        hex::encode(&noise).into(),
        vec![0; OUTPUT * 8],
    ];
    let wire = texts.each_ref().map(|text| zstd(&[text]).concat()).concat();
    assert!(inflate_whole(ContentCoding::Zstd, &wire, 1 << 21) == Some(texts.concat()));
    assert_eq!(inflate_whole(ContentCoding::Zstd, &wire, 1 << 19), None);

    let mut inflater = Inflater::new(ContentCoding::Zstd, DecoderMemory::default());
    assert!((0..99).all(|_| length(&mut inflater, b"").is_ok()));
}
