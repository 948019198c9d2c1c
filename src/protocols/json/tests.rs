//! Tests of reading JSON in place.

use proptest::prelude::*;
use serde_json::Value;

use super::*;
use crate::protocols::testing::seeded;

fn at(text: &str, pointer: &str) -> Result<Option<String>, &'static str> {
    let found = Json::parse(text).and_then(|json| json.pointer(pointer));
    Ok((found.map_err(|why| why.code())?).map(|json| json.raw().into()))
}

#[test]
fn pointers_find_the_text_as_written() {
    let text = r#" {"a/b": [1.50, {"~": "x\"]"} ], "\u0063": null, "_id": 1, "id": 2} "#;
    for (pointer, raw) in [
        ("/a~1b/0", "1.50"),
        ("/a~1b/1/~0", r#""x\"]""#),
        ("/c", "null"),
        ("/id", "2"),
    ] {
        assert_eq!(at(text, pointer), Ok(Some(raw.into())));
    }
    for pointer in ["/x", "/c/d", "/a~1b/2"] {
        assert_eq!(at(text, pointer), Ok(None));
    }
    assert_eq!(at(text, "/a~1b/x"), Err("unreadable_body"));
}

#[test]
fn what_parsers_disagree_on_is_refused() {
    for text in [
        r#"{"x": {"b": 1, "c": 2, "\u0062": 3}}"#,
        r#"{"Task_id": 1}"#,
        r#"{"task_id": 1, "TASK_ID": 2}"#,
        r#"{"taſ\u212a_id": 1}"#,
        r#"{"taskId": 1}"#,
        r#"{"task_id\u0000x": 1}"#,
        r#"{"x": "\ud800"}"#,
        "{\"x\": \"\n\"}",
        "{} {}",
        "[1,]",
        "[01]",
        "[NaN]",
        "{/**/}",
    ] {
        assert_eq!(at(text, "/task_id"), Err("unreadable_body"), "{text}");
    }
}

#[test]
fn the_limit_is_128_levels() {
    let nested = |depth| "[".repeat(depth) + &"]".repeat(depth);
    assert_eq!(at(&nested(128), "/1"), Ok(None));
    assert_eq!(at(&nested(129), "/1"), Err("too_large"));
}

#[test]
fn numbers_compare_exactly() {
    let number = |text| Number::parse(text).unwrap();
    let rising = "-1e999 -10 -9.5 -0.01 0 1e-999 0.5 5000 5000.00000000000000001 \
                  9007199254740992 9007199254740993 1e999";
    assert!(rising.split(' ').map(number).is_sorted_by(|a, b| a < b));
    assert_eq!(number("5e+3"), number("5000.0"));
    assert_eq!(number("-0.0"), number("0e5"));
    for text in ["", "+1", "010", "1.", ".5", "1e", "1 ", "1e99999999999"] {
        assert_eq!(Number::parse(text), None, "{text}");
    }
}

fn tree(json: Json) -> Value {
    if json.is_object() {
        json.members()
            .map(|(key, value)| (key, tree(value)))
            .collect()
    } else if json.is_array() {
        json.items().map(tree).collect()
    } else {
        serde_json::from_str(json.raw()).unwrap()
    }
}

proptest! {
    #![proptest_config(seeded(2000))]

    #[test]
    fn a_long_string_ends_and_is_valid_where_serde_json_says(
        padding in 0..70_usize,
        quotes in 0..70_usize,
        pieces in prop::collection::vec(prop::sample::select(vec![
            "\\\"", "\\\\", "\\\\\\\"", "\\n", "\\/", "\\u00e9", "\\ud800", "\\x", "\\", "\"", "\n", "é",
        ]), 0..4),
    ) {
        let (start, filler) = ("x".repeat(padding), "\\\"y".repeat(quotes));
        let text = format!(r#"["{start}{filler}{}", "{filler}"]"#, pieces.concat());
        prop_assert_eq!(Json::parse(&text).ok().map(tree), serde_json::from_str(&text).ok());
        let is_well_formed = serde_json::from_str::<serde::de::IgnoredAny>(&text).is_ok();
        prop_assert_eq!(Json::parse_with_lone_surrogates(&text).is_ok(), is_well_formed);
    }

    #[test]
    fn a_damaged_text_reads_as_it_does_in_serde_json(
        at in 0..58_usize,
        cut in 0..3_usize,
        new in prop::sample::select(vec!["", " ", "\"", "\\", ",", ":", "[", "]", "{", "}", "0", "-", "."]),
    ) {
        let mut text = String::from(r#"{"abc": [1, -2.5, true, [], {}], "def": {"g\n": "h\\\"]"}} "#);
        text.replace_range(at..(at + cut).min(text.len()), new);
        prop_assert_eq!(Json::parse(&text).ok().map(tree), serde_json::from_str(&text).ok());
    }
}
