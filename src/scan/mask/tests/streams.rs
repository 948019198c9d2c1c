//! Tests of masking plain streams.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use proptest::prelude::*;

use super::*;
use crate::scan::mask::char_class::MAX_HELD;

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn chunk_boundaries_change_nothing(
        values in prop::collection::vec("[ab]{4,9}|[!-~]{4,40}|[ -~é]{4,20}", 1..3),
        parts in prop::collection::vec((0..4usize, "[ab \n\"}]{0,9}"), 0..12),
        sizes in prop::collection::vec(1..50usize, 1..6),
    ) {
        let text: String = parts.iter().enumerate().map(|(n, (form, filler))| {
            let value = &values[n % values.len()];
            match form {
                0 => format!("{filler}{value}"),
                1 => STANDARD.encode(format!("{filler}{value}{filler}")),
                2 => serde_json::to_string(value).unwrap(),
                _ => filler.clone(),
            }
        }).collect();
        let masker = masker(&values.iter().map(String::as_str).collect::<Vec<_>>());
        let whole = EchoCounter::default();
        let expected = masker.mask_complete(text.as_bytes(), LetterCase::Exact, &whole).unwrap_or(text.clone().into());

        let mut flow = TestStream::new(&masker, &[]);
        let mut got = flow.send_all(split_by_sizes(text.as_bytes(), &sizes));
        got.extend(flow.end());
        prop_assert_eq!(&got, &expected);
        prop_assert_eq!(flow.hits(), whole.load(Ordering::Relaxed));
        for value in values.iter().map(String::as_bytes) {
            for (at, _) in text.as_bytes().windows(value.len()).enumerate().filter(|(_, w)| *w == value) {
                prop_assert!(got[at..at + value.len()].iter().all(|&byte| byte == b'*'));
            }
        }
    }
}

#[test]
fn what_is_held_depends_on_character_class_alone() {
    for guess in ["sk-live/Z", "wrong-one"] {
        let mut flow = TestStream::with_key(&[]);
        assert_eq!(flow.send(format!("key: {guess}")).unwrap(), b"key: ");
        assert_eq!(flow.body.size_hint().lower(), 9);
        assert_eq!(flow.end(), guess.as_bytes());
        assert!(flow.body.is_end_stream());
    }
    let mut flow = TestStream::with_key(&[]);
    assert_eq!(flow.send("x".repeat(MAX_HELD + 5)).unwrap().len(), 5);
    assert_eq!(flow.send("xxx").unwrap().len(), 3);
}

#[test]
fn finished_messages_are_never_held() {
    let typed = |media_type| [("content-type", media_type)];
    let amazon = typed("application/vnd.amazon.eventstream");
    let git = typed("application/x-git-upload-pack-result");
    let cases: [(&[_], &[u8]); 7] = [
        (&amazon, b"\0\0\0\x09hello"),
        (&[], b"data: tick\n\n"),
        (&[], br#"{"a":"b"}"#),
        (&typed("text/event-stream"), b"data: tick\r\n\r\n"),
        (&typed("application/grpc+proto"), b"\0\0\0\0\x05hello"),
        (&git, b"0006\x01Z0000"),
        (&[("content-length", "5")], b"hello"),
    ];
    for value in [KEY, "a pass phrase"] {
        for (headers, message) in cases {
            let mut flow = TestStream::new(&masker(&[value]), headers);
            assert_eq!(flow.send_all(message.chunks(3)), message);
        }
    }
}

#[test]
fn grpc_messages_are_masked_unless_compressed() {
    let mut flow = TestStream::with_key(&[("content-type", "application/grpc")]);
    assert_eq!(flow.send("\0\0\0\0\x10sk-live/").unwrap(), b"\0\0\0\0\x10");
    assert_eq!(flow.send("Zq8+x0Lm").unwrap(), STARS.as_bytes());
    let compressed = flow.send("\x01\0\0\0\0");
    assert!(matches!(compressed, Err(ScanError::Unreadable(_))));
}

#[test]
fn an_error_releases_nothing_and_never_becomes_an_end() {
    let mut flow = TestStream::with_key(&[]);
    assert_eq!(flow.send("sk-live/Zq8").unwrap(), b"");
    let origin = flow.origin.take().unwrap();
    origin.send(Err(io::Error::other("reset"))).unwrap();
    drop(origin);
    let mut next = || flow.body.frame().now_or_never();
    assert!(matches!(next(), Some(Some(Err(ScanError::Body(_))))));
    assert!(matches!(next(), Some(Some(Err(_)))));
    assert!(!flow.body.is_end_stream());
}

#[test]
fn a_rotation_reaches_an_open_stream() {
    let secret = live(&["old-value"]);
    let mut flow = TestStream::new(&Masker::from_iter([secret.clone()]), &[]);
    assert_eq!(flow.send("old-value\n").unwrap(), b"*********\n");
    secret.store(live(&[KEY]).load_full());
    let got = flow.send(format!("{KEY}\n")).unwrap();
    assert_eq!(got, format!("{STARS}\n").as_bytes());
}

#[test]
fn without_secrets_nothing_is_held_or_refused() {
    let mut flow = TestStream::new(&Masker::default(), &[("content-encoding", "br")]);
    assert_eq!(flow.send("token").unwrap(), b"token");
}

#[tokio::test]
async fn a_clean_body_is_not_copied() {
    let bytes = Bytes::from("x".repeat(5000));
    let response = mask_key(response(&[], full(bytes.clone()))).await;
    let mut body = response.unwrap().into_body();
    assert_eq!(body.size_hint().exact(), Some(5000));
    let data = body.frame().await.unwrap().unwrap().into_data().unwrap();
    assert_eq!(data.as_ptr_range(), bytes.as_ptr_range());
    assert!(body.is_end_stream());
}

#[tokio::test]
async fn an_echo_after_70_mib_is_masked() {
    let (origin, body) = pipe();
    let bulk = std::iter::repeat_n(Bytes::from("x".repeat(1 << 20)), 70);
    for chunk in bulk.chain(["sk-live/".into(), "Zq8+x0Lm".into()]) {
        origin.send(Ok(Frame::data(chunk))).unwrap();
    }
    drop(origin);
    let response = mask_key(response(&[], body)).await;
    let got = response.unwrap().collect().await.unwrap().to_bytes();
    assert_eq!(got.slice(70 << 20..), STARS);
}
