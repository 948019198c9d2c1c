//! Commands and token services, above all when they fail.

use std::sync::Arc;

use parking_lot::Mutex;
use serde_json::json;

use super::*;

fn with_script(source: &str, script: &str, origin: &Origin) -> Gateway {
    let setup = Setup::new(&policy(source, origin)).env("PATH", "/usr/bin:/bin");
    setup.file("get.sh", script).start()
}

#[test]
fn a_commands_arguments_pass_through_no_shell() {
    let origin = echo();
    let source = "{ command: [/bin/echo, '$(id);${team}'], per: sandbox }";
    let gateway = Gateway::start(&(policy(source, &origin) + ROLES));
    get_as(&gateway, &create(&gateway, "--param team=a")).assert_ok();
    assert_eq!(sent(&origin), "$(id);a");
}

#[test]
fn a_command_is_run_again_before_its_json_expires() {
    let origin = echo();
    let script =
        r#"echo x >> runs; echo "{\"token\": \"token-$(grep -c x runs)\", \"expires_in\": 4}""#;
    let gateway = with_script("{ command: [sh, get.sh] }", script, &origin);
    wait_until("the second value is sent", || {
        gateway.get("/").assert_ok();
        sent(&origin) != "token-1"
    });
}

#[test]
fn a_command_that_fails_says_how_and_leaks_nothing() {
    let origin = echo();
    for (script, timeout, cause) in [
        (
            "echo $API_KEY; echo $API_KEY >&2; exit 3",
            9,
            "exit status: 3",
        ),
        ("echo $API_KEY; sleep 600", 1, "did not end within 1s"),
        ("yes $API_KEY", 9, "more than 64 KiB"),
        ("echo $API_KEY; echo more", 9, "line break"),
        (
            r#"echo '{"token": "a-token", "expires_at": 1}'"#,
            9,
            "had expired",
        ),
    ] {
        let source = format!("{{ command: [sh, get.sh], timeout: {timeout}s }}");
        let gateway = with_script(&source, script, &origin);
        gateway.get("/").assert_refused(503, "secret_unavailable");
        assert_has(&gateway.stderr(), cause);
    }
    assert!(origin.seen().is_empty());
}

#[test]
fn a_registrys_token_is_fetched_for_the_sandbox_and_never_shown_to_it() {
    let origin = echo();
    let realm = Origin::plain(|call| {
        call.reply(200, &[], json!({ "token": "registry-token" }).to_string());
    });
    let source = format!(
        "{{ registry: {{ realm: 'http://{}/token', service: reg, username: ci, password: base, \
         scope: 'repository:${{team}}:pull' }}, per: sandbox }}",
        realm.address
    );
    let gateway = Gateway::start(&(policy(&source, &origin) + ROLES));
    let reply = get_as(&gateway, &create(&gateway, "--param team=acme/app"));
    assert_lacks(&reply.assert_ok().text(), "registry-token");
    assert_eq!(sent(&origin), "registry-token");
    let target = "/token?service=reg&scope=repository%3Aacme%2Fapp%3Apull";
    assert_eq!(realm.targets(), [target]);
    let login = format!("Basic {}", base64(&format!("ci:{SECRET}")));
    assert_eq!(realm.last().header("authorization"), [login]);
}

#[test]
fn a_server_that_answers_nonsense_is_a_503_until_it_recovers() {
    let origin = echo();
    let answer = Arc::new(Mutex::new((200, "<html>".to_owned())));
    let current = answer.clone();
    let server = Origin::plain(move |call| {
        let (status, body) = current.lock().clone();
        call.reply(status, &[], body);
    });
    let source = format!(
        "{{ oauth2: {{ token_url: 'http://{}/t', client_id: c, client_secret: base }} }}",
        server.address
    );
    let gateway = Gateway::start(&policy(&source, &origin));
    let refusal =
        json!({ "error": "invalid_client", "error_description": format!("not {SECRET}") });
    for (status, body, cause) in [
        (200, "<html>".to_owned(), "not JSON with `access_token`"),
        (
            401,
            refusal.to_string(),
            "answered 401: invalid_client: not …",
        ),
    ] {
        *answer.lock() = (status, body);
        wait_until("the cause is logged", || {
            gateway.get("/").assert_refused(503, "secret_unavailable");
            gateway.stderr().contains(cause)
        });
    }
    assert!(origin.seen().is_empty());
    lease_event(&gateway, "failed");
    assert_eq!(gateway.metric("keystile_leases_failing", &[]), 1);

    let token = json!({ "access_token": "fresh-token", "expires_in": "3600" });
    *answer.lock() = (200, token.to_string());
    wait_until("a token is sent", || gateway.get("/").status == 200);
    assert_eq!(sent(&origin), "fresh-token");
}
