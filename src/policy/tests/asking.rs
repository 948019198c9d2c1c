//! Verdicts of `ask` rules.

use std::time::Duration;

use super::*;

#[test]
fn deny_beats_ask_beats_allow() {
    let policy = service(
        "allow: [POST /**, PROPFIND /any], deny: POST /pay/never,
         ask: [POST /pay/**, PUT /merge, ANY /any, { request: POST /dry, unless: { query: { dry: 1 } } }]",
    );
    let table = "
        POST /x => a.allow[0]
        POST /pay/1 => ask a.ask[0]
        POST /PAY%2F1/ => ask a.ask[0]
        POST /pay/never => denied
        PUT /merge => ask a.ask[1]
        put /merge => no_rule
        DELETE /any => ask a.ask[2]
        BREW /any => no_rule
        POST /dry?dry=1 => a.allow[0]
        POST /dry?dry=1&dry=0 => ask a.ask[3]";
    assert_verdicts(&policy, table);
}

#[test]
fn an_override_cannot_avoid_an_approval_or_ride_on_one() {
    let policy = service("allow: POST|DELETE /a, ask: [DELETE /*, POST /b, POST /c/d]");
    let table = "
        POST /a | X-HTTP-Method: DELETE => ask a.ask[0]
        DELETE /a | X-HTTP-Method: POST => ask a.ask[0]
        POST /b | X-HTTP-Method: DELETE => no_rule
        POST /c/d | X-HTTP-Method: DELETE => no_rule";
    assert_verdicts(&policy, table);
}

#[test]
fn an_upgrade_is_asked_about_but_needs_a_rule_that_opens_it() {
    let policy = service(
        "allow: { request: GET /a, websocket: true }, ask: [{ request: GET /c, websocket: true }, GET /*]",
    );
    let table = "
        GET wss://a.test/a => ask a.ask[1]
        GET wss://a.test/b => http_only
        GET wss://a.test/c => ask a.ask[0]";
    assert_verdicts(&policy, table);
}

#[test]
fn an_approval_carries_its_rules_message_and_auth() {
    let policy = service("ask: { request: GET /a, auth: none, message: Look twice. }");
    let headers = HeaderMap::new();
    let target = Target::from_url("GET", "https://a.test/a", &headers).unwrap();
    let Ok(Decision::Ask(ask)) = policy.judge(Caller::anonymous(), &target, &headers, None) else {
        panic!("it was not asked about");
    };
    assert_eq!(&**ask.message().unwrap(), "Look twice.");
    assert_eq!(ask.permit.auth(), Auth::None);
}

#[test]
fn unmatched_ask_is_only_for_unlisted_names() {
    let policy = policy("unmatched: ask\nblock: c.test\nservices: { a: { hosts: a.test } }");
    let table = "
        GET https://b.test:8443/ => ask -
        GET https://a.test/ => no_rule
        GET https://a.test:8443/ => no_rule
        GET https://c.test/ => blocked";
    assert_verdicts(&policy, table);
    let permit = decide(&policy, "GET https://b.test/").unwrap();
    assert!(!permit.is_observed());
}

#[test]
fn approvals_have_defaults() {
    let policy = policy(
        "secrets: { u: { env: U } }\napprovals: { hold: 0s, webhook: { url: u, format: slack } }",
    );
    let approvals = policy.approvals();
    assert_eq!(approvals.hold, Duration::ZERO);
    assert_eq!(approvals.expire, Duration::from_secs(1800));
    let webhook = approvals.webhook.as_ref().unwrap();
    assert_eq!((&*webhook.url, webhook.format), ("u", WebhookFormat::Slack));
}
