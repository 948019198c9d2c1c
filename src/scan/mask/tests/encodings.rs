//! Tests of masking each encoding of a secret, and of masking headers.

use base64::Engine;
use base64::engine::general_purpose::{STANDARD, URL_SAFE};
use hyper::ext::ReasonPhrase;

use super::*;

#[test]
fn finds_what_common_encoders_write() {
    let value = "a b/c+d=<é>'\"~*9";
    let masker = masker(&[value]);
    for form in [
        value,
        "a%20b%2Fc%2Bd%3D%3C%C3%A9%3E%27%22~%2A9",
        "a%20b/c%2Bd%3D%3C%C3%A9%3E%27%22~%2A9",
        "a%20b%2Fc%2Bd%3D%3C%C3%A9%3E'%22~*9",
        "a+b%2fc%2bd%3d%3c%c3%a9%3e%27%22%7e*9",
        &form_urlencoded::byte_serialize(value.as_bytes()).collect::<String>(),
        serde_json::to_string(value).unwrap().trim_matches('"'),
        "a%2520b%252Fc%252Bd%253D%253C%25C3%25A9%253E%2527%2522~%252A9",
        r#"a b/c+d=<é>'\\\"~*9"#,
        "a b/c+d=&lt;é&gt;&#x27;&quot;~*9",
        "a b/c&#43;d=&lt;é&gt;&#39;&#34;~*9",
        r#"a b\/c+d=<\u00e9>'\"~*9"#,
        r#"a b/c+d=\u003cé\u003e'\"~*9"#,
        r#"a b/c+d\u003d\u003cé\u003e\u0027\"~*9"#,
        r"a b/c\u002Bd=\u003C\u00E9\u003E\u0027\u0022~*9",
    ] {
        let (text, stars) = (format!("({form})"), "*".repeat(form.len()));
        assert_eq!(masker.mask_text(&text), format!("({stars})"));
    }
}

#[test]
fn base64_keeps_no_bit_of_the_value() {
    for (value, other) in [
        ("k???>>>~~~key-01", "ABCDEFGHIJKLMNOP"),
        ("k?>~key", "1234567"),
    ] {
        for engine in [&STANDARD, &URL_SAFE] {
            let at_the_end = [("", ""), ("u", ""), ("u:", "")];
            let followed = [("", "zz"), ("u", "z"), ("u:", "zzz")];
            for (before, after) in [at_the_end, followed].concat() {
                let encoded = |value: &str| engine.encode(format!("{before}{value}{after}"));
                let masked = |value: &str| masker(&[value]).mask_text(&encoded(value)).into_owned();
                assert_eq!(masked(value), masked(other));
            }
        }
    }
}

#[test]
fn finds_values_of_any_length_at_any_offset() {
    let mut random = fastrand::Rng::with_seed(1);
    for length in (1..40).chain([6000]) {
        let value: String = (0..length).map(|_| random.alphanumeric()).collect();
        let masker = masker(&[&value]);
        for pad in (0..20).map(|n| " ".repeat(n)) {
            let text = format!("{pad}{value}");
            assert_eq!(masker.mask_text(&text), pad + &"*".repeat(length));
        }
    }
}

#[test]
fn finds_a_value_anywhere_among_bytes_that_are_skipped() {
    for length in [12, 16, 23, 40] {
        let value: String = KEY.chars().cycle().take(length).collect();
        let masker = masker(&[&value]);
        for (before, after) in (0..300).flat_map(|before| [(before, 0), (before, 200)]) {
            let bytes = [&vec![0xff; before], value.as_bytes(), &vec![0xff; after]].concat();
            assert!(masker.finds_secret(&bytes), "{length} bytes after {before}");
        }
    }
}

#[test]
fn finds_each_of_a_thousand_values() {
    let mut random = fastrand::Rng::with_seed(1);
    let values = Vec::from_iter((0..1000).map(|_| format!("sk-{:032x}", random.u128(..))));
    let masker = Masker::from_iter([live(&values.iter().map(String::as_str).collect::<Vec<_>>())]);
    assert_eq!(masker.mask_text(&values.concat()), "*".repeat(35_000));
}

#[test]
fn few_values_are_unmaskable() {
    for value in ["pass", "a \"b\"\t{c} é", &"x".repeat(12_000)] {
        assert_eq!(why_unmaskable(&Secret::new(value)), None);
    }
    let (long, long_encoded) = ("x".repeat(13_000), "%".repeat(6000));
    for value in ["", "abc", "two\nlines", &long, &long_encoded] {
        assert!(why_unmaskable(&Secret::new(value)).is_some());
    }
}

#[test]
fn requests_ask_only_for_what_can_be_read() {
    let prepared = |pairs: &[(&str, &str)]| {
        let mut headers = headers(pairs);
        ResponseDecoding::default().accept_searchable_encodings(&mut headers);
        headers
    };
    for (asked, sent) in [
        (
            "br, GZIP;q=0.5, dcz, zstd,deflate",
            "br, GZIP;q=0.5, zstd, deflate",
        ),
        ("xz, *", "identity"),
        ("gzip,deflate", "gzip,deflate"),
    ] {
        let headers = prepared(&[("accept-encoding", asked)]);
        assert_eq!(headers["accept-encoding"], sent);
    }
    let range = prepared(&[("accept-encoding", "gzip"), ("range", "bytes=9-")]);
    assert_eq!(range["accept-encoding"], "identity");
    assert_eq!(
        prepared(&[("range", "bytes=9-")])["accept-encoding"],
        "identity"
    );
    let grpc = prepared(&[("grpc-accept-encoding", "gzip")]);
    assert_eq!(grpc["grpc-accept-encoding"], "identity");
    assert!(prepared(&[("sec-websocket-extensions", "permessage-deflate")]).is_empty());
}

#[tokio::test]
async fn masks_the_status_line_headers_and_trailers() {
    let (origin, body) = pipe();
    let pairs = [("x-echo", "Bearer MixedCase1"), ("x-MixedCase1", "v")];
    let mut response = response(&pairs, body);
    let reason = ReasonPhrase::from_static(b"Bad MixedCase1");
    response.extensions_mut().insert(reason);
    let trailers = headers(&[("grpc-message", "MixedCase1")]);
    origin.send(Ok(Frame::data("tail".into()))).unwrap();
    origin.send(Ok(Frame::trailers(trailers))).unwrap();

    let hits = EchoCounter::default();
    let live = live(&["MixedCase1", "user:MixedCase1"]);
    let masker = Masker::from_iter([live.clone(), live]);
    assert_eq!(masker.secrets().count(), 1);
    let response = masker
        .response(response, hits.clone(), Default::default())
        .await;
    let (head, body) = response.unwrap().into_parts();
    let body = body.collect().await.unwrap();
    let reason = head.extensions.get::<ReasonPhrase>().unwrap();
    assert_eq!(reason.as_bytes(), b"Bad **********");
    let masked = [("x-echo", "Bearer **********"), ("x-**********", "v")];
    assert_eq!(head.headers, headers(&masked));
    assert_eq!(body.trailers().unwrap()["grpc-message"], "**********");
    assert_eq!(body.to_bytes(), "tail");
    assert_eq!(hits.load(Ordering::Relaxed), 4);
}
