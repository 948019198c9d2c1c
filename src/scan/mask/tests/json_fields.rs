//! Tests of masking JSON members by name.

use proptest::prelude::*;
use serde_json::{Value, json};

use super::*;
use crate::scan::inflate::DecoderMemory;
use crate::scan::inflate::encoders::CODINGS;

fn fields() -> JsonFieldMasker {
    let names = vec!["token".into(), "config.url".into()];
    JsonFieldMasker::new(MaskedFieldNames::new(names, 2))
}

fn masked(text: &str, sizes: &[usize]) -> String {
    let mut fields = fields();
    let pieces = split_by_sizes(text.as_bytes(), sizes).into_iter();
    let pieces = pieces.flat_map(|piece| fields.push(Bytes::copy_from_slice(piece)));
    String::from_utf8(pieces.collect()).unwrap()
}

#[test]
fn the_text_of_named_members_is_overwritten() {
    // The text in capitals must be masked.
    for text in [
        r#"{"a":"token","token" : "ABC","tokens":"b","c":{"token":null,"d":"e"}}"#,
        r#"{"a":"\"token\":\"b\\","tok\u0065n":"ABC"}"#,
        r#"{"token":{"a":"ABC","b":["ABC",{"c":"ABC"},1]},"d":["token","e"]}"#,
        r#"[{"url":"a","config":{"a":{"url":"b"},"url":"ABC"}},{"config":[{"url":"ABC"}]}]"#,
        "/**/ f({\n  \"token\":\n \"ABC\"\n})",
        ": a stray \"\ndata: {\"token\":\"ABC\"}\n\ndata: {\"token\":\"\"}\n\n",
    ] {
        for size in [1, 2, 3, 999] {
            assert_eq!(masked(text, &[size]), text.replace("ABC", "***"));
        }
    }
    let escapes = r#"{"token":"\"é\\"}"#;
    assert_eq!(masked(escapes, &[1]), r#"{"token":"******"}"#);
}

fn any_json() -> impl Strategy<Value = Value> {
    let key = || prop::sample::select(vec!["token", "a", "\"token\":", "}\\"]);
    let text = key().prop_map(Value::from);
    let leaf = prop_oneof![Just(json!(null)), Just(json!(1)), text];
    leaf.prop_recursive(4, 32, 4, move |inner| {
        prop_oneof![
            prop::collection::vec(inner.clone(), 0..4).prop_map(Value::from),
            prop::collection::vec((key(), inner), 0..4).prop_map(Value::from_iter),
        ]
    })
}

fn star(value: &mut Value, is_masked: bool) {
    match value {
        Value::String(text) if is_masked => *text = "*".repeat(json!(text).to_string().len() - 2),
        Value::Array(items) => items.iter_mut().for_each(|item| star(item, is_masked)),
        Value::Object(members) => {
            (members.iter_mut()).for_each(|(key, value)| star(value, is_masked || key == "token"))
        }
        _ => {}
    }
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn any_json_is_masked_as_its_tree_would_be(mut value in any_json(), sizes in prop::collection::vec(1..20usize, 1..4)) {
        let got = masked(&format!("{value:#}"), &sizes);
        star(&mut value, false);
        prop_assert_eq!(got, format!("{value:#}"));
    }
}

#[tokio::test]
async fn a_compressed_response_is_decoded_and_must_be_whole() {
    let text = format!(r#"{{"a":"{}","token":"ABC"}}"#, "x".repeat(100_000));
    for (name, compress) in CODINGS {
        let wire = compress(&[text.as_bytes()]).concat();
        let pairs = [
            ("content-encoding", name),
            ("etag", "\"1\""),
            ("content-md5", "x"),
        ];
        let read = async |bytes: &[u8]| {
            let decoded = decode(
                response(&pairs, full(bytes.to_vec())),
                DecoderMemory::default(),
            );
            let (head, body) = decoded.unwrap().into_parts();
            assert_eq!(head.headers, headers(&[("etag", "W/\"1\"")]));
            let body = RewrittenBody::new(body, fields()).collect().await;
            body.ok().map(|body| body.to_bytes())
        };
        assert!(read(&wire).await.unwrap() == text.replace("ABC", "***"));
        assert_eq!(read(&wire[..wire.len() - 9]).await, None);
    }
}

#[test]
fn a_websocket_message_is_masked_across_its_fragments() {
    let frames = Masker::default().websocket(EchoCounter::default());
    let mut frames = frames.with_fields(Some(fields()));
    let sent = "\x01\x01\"\x7f\x00\x01\x0b{\"token\":\"A\x7f\x04BC\"}";
    let wire = |text: &str| Vec::from_iter(text.bytes().map(|b| if b == 0x7f { 0x80 } else { b }));
    let got = frames.push(wire(sent).into()).unwrap();
    assert_eq!(got, wire(&sent.replace(['A', 'B', 'C'], "*")));
}
