//! Policies as people type, paste and save them.

use super::{deciding_rule, error, load, service};
use crate::common::spanned::List;
use crate::config::yaml::parse;

#[test]
fn harmless_differences_of_type_are_accepted() {
    for version in ["'1'", "\"1\"", "1.0", "'1.0'"] {
        load(&format!("version: {version}"));
    }
    let flags = "[true, 'true', True, 'TRUE', yes, On, 1, false, 'false', no, 'No', off, 0]";
    let expected = [[true; 7].as_slice(), &[false; 6]].concat();
    assert_eq!(parse::<Vec<bool>>(flags).unwrap(), expected);
    let numbers = parse::<Vec<u64>>("['12', 12, 12.0, '9007199254740993']").unwrap();
    assert_eq!(numbers, [12, 12, 12, 9_007_199_254_740_993]);
}

#[test]
fn one_item_for_a_list_keeps_its_spelling() {
    for spelled in ["010", "1.10", "0x1F", "1e3", "-1", "no", "True"] {
        let list: List<String> = parse(spelled).unwrap();
        assert_eq!(list.read_each(Ok::<_, String>).unwrap(), [spelled]);
    }
}

#[test]
fn a_number_that_could_be_misread_is_refused() {
    let json = |value| {
        service(&format!(
            "allow: {{ request: POST /, json: {{ /a: {value} }} }}"
        ))
    };
    for (policy, words) in [
        ("version: 010".to_owned(), "leading zero"),
        ("version: '01'".into(), "leading zero"),
        ("version: 1.10".into(), "a whole number"),
        (json("01234"), "leading zero"),
        (json("[1, -007]"), "leading zero"),
        (json("0.1234567890123456789012"), "more digits"),
    ] {
        let error = error(&policy);
        assert!(error.contains(words), "{error}");
    }
    for value in ["0", "0.5", "1.10", "19.99", "1e3", "-0.0", "'01234'"] {
        load(&json(value));
    }
}

#[test]
fn an_editors_habits_change_nothing() {
    let clean = "services:\n  a:\n    hosts: [a.test]\n    allow: GET /**\n    deny:\n    \
                 - request: GET /x\n      query:\n        q: one\n";
    for policy in [
        clean.replace('\n', "\r"),
        clean.replacen('\n', "\r\n", 3),
        clean.replace('\n', "  \n   \n"),
        clean.replace('\n', " # Noe\u{308}\n"),
        clean.replace("one", "one\u{a0}"),
        clean.replace("hosts: ", "hosts:\t"),
        format!("---\n{clean}...\n\n"),
        format!("{clean}      message: \u{201c}Ask\u{200b} first\u{201d}"),
    ] {
        let rule = deciding_rule(&load(&policy), "GET https://a.test/x?q=one");
        assert_eq!(rule, "a.deny[0]", "{policy:?}");
    }
    let error = error(&clean.replace("allow", "alow").replace('\n', "\r"));
    assert!(error.contains(" 4 |     alow: GET /**\n"), "{error}");
}

#[test]
fn pasted_text_that_would_disarm_a_rule_is_named() {
    let query = |value| {
        service(&format!(
            "deny: {{ request: GET /, query: {{ a: {value} }} }}"
        ))
    };
    for (policy, words) in [
        (service("deny: GET /x\u{200b}"), "U+200B"),
        (service("deny: \"GET /pay\u{ad}roll\""), "U+00AD"),
        (query("\u{201c}b\u{201d}"), "curly quotes"),
        (query("\u{2018}b\u{2019}"), "curly quotes"),
        (
            "services: { data: { hosts: a.test, deny: GET /x\u{200b} } }".into(),
            "U+200B",
        ),
        (
            service("deny: { request: GET /, query: { message: a\u{200b} } }"),
            "U+200B",
        ),
        ("block:\n  - a.test\u{a0}# never".into(), "no-break space"),
        ("services:\n\ta: {}".into(), "p.yaml:2:1: this is a tab"),
    ] {
        let error = error(&policy);
        assert!(error.contains(words), "{error}");
    }
    load(&query("'\u{201c}b\u{201d}'"));
    load(&query(r#""b\u200b""#));
}

#[test]
#[rustfmt::skip]
fn an_error_hides_only_what_may_be_a_secret() {
    for (line, shown) in [
        (r#"inject: { header: Authorization, prefix: "Bot ", x: y }"#, r#"{ header: Authorization, prefix: "Bot ", x: * }"#),
        (r#"inject: { header: X-Api-Key, prefix: "Bot hunter", x: 1 }"#, r#"X-Api-Key, prefix: "Bot ******""#),
        ("inject: { header: 'Authorization: Bearer hunter' }", "'Authorization: Bearer ******'"),
        ("inject: { prefix: hunter2, x: 1 }", "prefix: *******,"),
        ("placeholder: { env: API_KEY, valu: hunter }", "{ env: API_KEY, valu: ****** }"),
        ("placeholder: { env: hunter, x: 1 }", "env: ******,"),
        ("allow: [GET /v1/keys, GET /v1/tokens?a=hunter]", "[GET /v1/keys, GET /v1/tokens?********]"),
        ("allow: { request: GET /, headers: { path: hunter }, x: 1 }", "{ path: ****** }"),
        ("limits: { tokens: 1000000, pr: day }", "tokens: 1000000,"),
        ("secrt: k # hunter", "secrt: k * ******"),
    ] {
        let error = error(&service(line));
        assert!(error.contains(shown), "{error}");
    }
    let block = error(&service("inject:\n      prefix: \"Bot \" x"));
    assert!(block.contains("prefix: \"Bot \""), "{block}");
    assert!(!error("secrets:\n  path: hunter").contains("hunter"));
}
