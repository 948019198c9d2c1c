//! The admin API: its description, its tokens and its listener.

use std::collections::BTreeSet;
use std::os::unix::fs::PermissionsExt;

use super::*;

const ROLE: &str = "coder: { services: [api, other] }";
const VIEWER: &str = "viewer-token-0123456789";
const MANAGER: &str = "manager-token-0123456789";

fn operators() -> String {
    let digest = aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, MANAGER.as_bytes());
    format!(
        "- {{ name: on-call, rights: [view, approve], token: {VIEWER} }}\n\
         - {{ name: ci, rights: [manage], token_sha256: {} }}\n",
        hex::encode(digest)
    )
}

fn with_operators(origin: &Origin) -> Gateway {
    let setup = setup(origin, ROLE).file("operators.yaml", &operators());
    setup.flags("--operators operators.yaml").start()
}

#[test]
fn every_described_operation_is_served_and_guarded_as_described() {
    let origin = Origin::ok();
    let gateway = with_operators(&origin);
    let sandbox_token = create(&gateway, "--role coder");
    let (_, description) = call(&gateway, VIEWER, "GET /v1/openapi.json", "");
    for (path, operations) in description["paths"].as_object().unwrap() {
        for (method, operation) in operations.as_object().unwrap() {
            let path = path.replace("{name}", "x").replace("{host}", "b.test");
            let line = format!("{} {path}", method.to_uppercase());
            let body = if path == "/v1/sandboxes" {
                r#"{"role":"coder"}"#
            } else if path == "/v1/approvals/reject" {
                r#"{"ids":["x"]}"#
            } else if path == "/v1/explain" {
                r#"{"method":"GET","url":"https://a.test/","role":"coder"}"#
            } else {
                ""
            };
            if operation["security"] == json!([]) {
                assert!(path.starts_with("/v1/oidc"), "{line}");
                let grant = r#"{"code":"c","code_verifier":"v","redirect_uri":"r"}"#;
                let (status, reply) = call(&gateway, "", &line, grant);
                let is_off = reply == json!({ "enabled": false }) || status == 404;
                assert!(is_off, "{line}: {reply}");
                continue;
            }
            for token in ["", "wrong", &sandbox_token] {
                assert_eq!(call(&gateway, token, &line, body).0, 401, "{line}");
            }
            let (status, reply) = call(&gateway, VIEWER, &line, body);
            match operation["security"][0]["operator"][0].as_str() {
                Some("view") => assert!(status == 200 || status == 404, "{line}: {reply}"),
                Some("approve") => {
                    assert!(
                        status == 404 || reply == json!({ "items": [] }),
                        "{line}: {reply}"
                    );
                    assert_eq!(call(&gateway, MANAGER, &line, body).0, 403, "{line}");
                }
                Some(_) => assert_eq!(status, 403, "{line}"),
                None => assert_eq!(status, 401, "{line}"),
            }
        }
    }
    assert_eq!(
        (
            gateway.events("sandbox").len(),
            gateway.events("block").len()
        ),
        (1, 0)
    );
}

#[test]
fn replies_have_the_described_fields() {
    let origin = Origin::ok();
    let gateway = setup(&origin, ROLE).start();
    let token = admin_token(&gateway);
    let (_, description) = call(&gateway, &token, "GET /v1/openapi.json", "");
    for (line, body, status, schemas) in [
        (
            "POST /v1/sandboxes",
            r#"{"role":"coder","name":"x"}"#,
            201,
            "Sandbox IssuedSandbox/allOf/1",
        ),
        ("GET /v1/sandboxes", "", 200, "SandboxPage"),
        ("GET /v1/sandboxes/x", "", 200, "Sandbox"),
        ("DELETE /v1/sandboxes/x", "", 200, "Sandbox"),
        ("PUT /v1/blocks/b.test", "", 200, "Block"),
        ("GET /v1/blocks", "", 200, "BlockPage"),
        ("GET /v1/blocks?limit=0", "", 400, "Error"),
        ("GET /v1/sandboxes/%ff", "", 400, "Error"),
        (
            "POST /v1/sandboxes",
            r#"{"role":"coder","tll":"1h"}"#,
            400,
            "Error",
        ),
        (
            "POST /v1/sandboxes",
            &" ".repeat(64 * 1024 + 1),
            413,
            "Error",
        ),
        ("PATCH /v1/sandboxes", "", 405, "Error"),
        ("GET /v2", "", 404, "Error"),
    ] {
        let (got, reply) = call(&gateway, &token, line, body);
        assert_eq!(got, status, "{line}: {reply}");
        let fields =
            |schema| description.pointer(&format!("/components/schemas/{schema}/properties"));
        let described = (schemas.split(' '))
            .flat_map(|schema| fields(schema).unwrap().as_object().unwrap().keys())
            .filter(|field| {
                !["limits", "suspended"].contains(&field.as_str()) || line.starts_with("GET")
            });
        assert!(
            reply.as_object().unwrap().keys().collect::<BTreeSet<_>>() == described.collect(),
            "{line}: {reply}"
        );
    }
}

#[test]
fn lists_come_in_pages() {
    let origin = Origin::ok();
    let gateway = setup(&origin, ROLE).start();
    let token = admin_token(&gateway);
    for host in ["c.test", "a.test", "b.test"] {
        call(&gateway, &token, &format!("PUT /v1/blocks/{host}"), "");
    }
    let (_, first) = call(&gateway, &token, "GET /v1/blocks?limit=2", "");
    assert_eq!(first["next"], "b.test");
    let (_, last) = call(&gateway, &token, "GET /v1/blocks?limit=2&after=b.test", "");
    assert_eq!(
        (&last["items"][0]["host"], &last["next"]),
        (&json!("c.test"), &json!(null))
    );
}

#[test]
fn the_admin_token_is_private_and_kept() {
    let origin = Origin::ok();
    let mut gateway = setup(&origin, ROLE).start();
    let token = admin_token(&gateway);
    let file = std::fs::metadata(gateway.setup.path("state/admin-token")).unwrap();
    assert_eq!(file.permissions().mode() & 0o777, 0o600);
    assert_lacks(&gateway.stderr(), &token);
    gateway.restart();
    assert_eq!(call(&gateway, &token, "GET /v1/blocks", "").0, 200);
    assert_has(
        &command(&gateway, "block list --state-dir none", 2),
        "found no admin token",
    );

    gateway.stop();
    gateway.setup.write("state/admin-token", "\n");
    assert_has(
        &gateway.setup.run("serve").assert_exit(2).stderr,
        "at least 16",
    );
}

#[test]
fn operators_are_named_in_the_log_and_follow_their_file() {
    let origin = Origin::ok();
    let gateway = with_operators(&origin);
    gateway
        .setup
        .write("token", &format!("\u{feff}{MANAGER}\r\n"));
    create(&gateway, "--role coder --admin-token-file token");
    assert_fields(
        &gateway.event("sandbox", 0),
        json!({ "action": "create", "operator": "ci" }),
    );

    let works = |token: &str| call(&gateway, token, "GET /v1/blocks", "").0 == 200;
    let write = |text: &str| gateway.setup.write("operators.yaml", text);
    write(&operators().replace("name: on-call", "nam: on-call"));
    wait_until("a broken file admits nobody", || !works(MANAGER));
    assert!(works(&admin_token(&gateway)));
    assert_has(&gateway.stderr(), "line 1: unknown key `nam`");
    assert_lacks(&gateway.stderr(), VIEWER);

    write(&format!(
        "\u{feff}{}\r\n",
        operators().lines().next().unwrap()
    ));
    wait_until("the mended file is read", || works(VIEWER));
    assert!(!works(MANAGER));
}

#[test]
fn a_bad_operators_file_stops_the_start() {
    let origin = Origin::ok();
    for (file, why) in [
        (operators().replace(VIEWER, "short"), "at least 16"),
        (operators().replace(VIEWER, MANAGER), "the same token"),
        (operators().replace("ci", "admin"), "kept for `admin-token`"),
        (operators().replace("[manage]", "[all]"), "line 2"),
        ("- { name: ci, rights: [view] }".into(), "either `token` or"),
    ] {
        let setup = setup(&origin, ROLE).file("operators.yaml", &file);
        let finished = setup.run("serve --operators operators.yaml").assert_exit(2);
        assert_has(&finished.stderr, why);
    }
}

#[test]
fn slow_clients_do_not_lock_probes_out() {
    let origin = Origin::ok();
    let gateway = setup(&origin, ROLE).descriptors(256).start();
    let stall = |_| {
        let mut raw = RawConnection::connect(gateway.admin);
        raw.send("POST /v1/exchange HTTP/1.1\r\nHost: gateway\r\nContent-Length: 9\r\n\r\n{");
        raw
    };
    let _stalled: Vec<_> = (0..100).map(stall).collect();
    gateway.admin_get("/readyz").assert_ok();
    create(&gateway, "--role coder");
}

#[test]
fn commands_verify_the_admin_listener_s_certificate() {
    let origin = Origin::ok();
    let own = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
    let gateway = setup(&origin, ROLE)
        .file("admin.pem", &own.cert.pem())
        .file("admin.key", &own.signing_key.serialize_pem())
        .flags("--admin-tls-cert admin.pem --admin-tls-key admin.key")
        .start();
    let add = format!("block add b.test --admin https://{}", gateway.admin);

    assert_has(
        &gateway.setup.run(&add).assert_exit(2).stderr,
        "certificate",
    );
    assert_has(
        &command(&gateway, "block list --admin-ca-file admin.pem", 2),
        "https URL",
    );
    assert!(gateway.events("block").is_empty());
    let trusting = format!("{add} --admin-ca-file admin.pem");
    gateway.setup.run(&trusting).assert_exit(0);
}
