//! Tests of masking WebSocket frames.

use proptest::prelude::*;

use super::*;

fn frame(first: u8, payload: &[u8]) -> Vec<u8> {
    let length = match payload.len() {
        length @ ..126 => vec![length as u8],
        length @ ..65536 => [&[126], &(length as u16).to_be_bytes()[..]].concat(),
        length => [&[127], &(length as u64).to_be_bytes()[..]].concat(),
    };
    [&[first], length.as_slice(), payload].concat()
}

/// A message in fragments, with a ping after each and an empty last one.
fn conversation(key: &str, pad: usize, sizes: &[usize]) -> Vec<u8> {
    let message = format!("{}{key} and {key}", "x".repeat(pad));
    let mut stream = frame(0x01, b"");
    for fragment in split_by_sizes(message.as_bytes(), sizes) {
        stream.extend([frame(0x00, fragment), frame(0x89, b"ping")].concat());
    }
    let close = [b"\x03\xe8", key.as_bytes()].concat();
    let ping = frame(0x89, key.as_bytes());
    [stream, frame(0x80, b""), ping, frame(0x88, &close)].concat()
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn fragments_and_chunks_change_nothing(
        pad in 0..300usize,
        fragments in prop::collection::vec(prop_oneof![1..20usize, 120..200usize], 1..4),
        chunks in prop::collection::vec(1..60usize, 1..4),
    ) {
        let hits = EchoCounter::default();
        let mut frames = masker(&[KEY]).websocket(hits.clone());
        let stream = conversation(KEY, pad, &fragments);
        let got: Vec<u8> = split_by_sizes(&stream, &chunks).iter().flat_map(|chunk| frames.push(Bytes::copy_from_slice(chunk)).unwrap()).collect();
        prop_assert_eq!(got, conversation(STARS, pad, &fragments));
        prop_assert_eq!(hits.load(Ordering::Relaxed), 4);
    }
}

#[test]
fn a_finished_message_is_never_held() {
    let mut frames = masker(&[KEY]).websocket(EchoCounter::default());
    for payload in ["sk-live/", "Zq8+x0Lm", "", &"x".repeat(70_000)] {
        let message = frame(0x81, payload.as_bytes());
        assert_eq!(frames.push(message.clone().into()).unwrap(), message);
    }
}

#[test]
fn what_precedes_a_bad_frame_is_sent_and_then_a_close() {
    let mut frames = masker(&[KEY]).websocket(EchoCounter::default());
    let stream = [
        frame(0x81, b"good"),
        frame(0x01, b"a sk-live"),
        frame(0xc0, b"bad"),
    ];
    assert!(frames.push(stream.concat().into()).is_err());
    let (rest, before) = (
        frames.close(),
        [frame(0x81, b"good"), frame(0x01, b"a *******")].concat(),
    );
    let close = rest.strip_prefix(before.as_slice()).unwrap();
    assert_eq!(close, frame(0x88, &[b"\x03\xea", &close[4..]].concat()));
}

#[test]
fn unreadable_frames_and_endless_interruptions_are_refused() {
    let endless = [frame(0x01, b"held"), frame(0x89, &[0; 125]).repeat(2100)].concat();
    let (deflated, long_ping) = (frame(0xc1, b"deflated"), frame(0x89, &[0; 126]));
    for stream in [deflated, vec![0x81, 0x80], long_ping, endless] {
        let result = masker(&[KEY]).websocket(Arc::default()).push(stream.into());
        assert!(matches!(result, Err(ScanError::Unreadable(_))));
    }
}
