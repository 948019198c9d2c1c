//! Secrets that go elsewhere than a header: an AWS signature, the path, the body, or TLS itself.

use std::io::{BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpListener};
use std::sync::{Arc, mpsc};

use rcgen::{CertificateParams, Issuer, KeyPair};
use rustls::crypto::aws_lc_rs::default_provider;
use rustls::pki_types::PrivateKeyDer;
use rustls::server::WebPkiClientVerifier;

use crate::support::*;

const TOKEN: &str = "FwoGZXIvYXdzE/session+Token0123456789==";
const HASH: &str = "x-amz-content-sha256";
const CHUNKS: &str = "STREAMING-AWS4-HMAC-SHA256-PAYLOAD";
const FORM: &str = "application/x-www-form-urlencoded";
const JSON: &str = "application/json";

fn signing(origin: &Origin, name: &str) -> Gateway {
    let inject = format!("inject: {{ sigv4: {{ service: {name}, region: eu-west-1 }} }}");
    let keys = format!("secret: aws\n{inject}\n{ALLOW_ALL}");
    let policy = "version: 1
secrets:
  id: { env: ID }
  key: { env: API_KEY }
  token: { env: TOKEN }
  aws: { aws: { access_key_id: id, secret_access_key: key, session_token: token } }
services:\n";
    let policy = policy.to_owned() + &service("api", "a.test", origin.address, &keys);
    let setup = Setup::new(&policy).env("ID", "AKIDOURS");
    setup.env("TOKEN", TOKEN).start()
}

fn placing(origin: &Origin, inject: &str) -> Gateway {
    let keys = format!("inject: {inject}\n{ALLOW_ALL}");
    Gateway::start(&api(origin.address, &keys))
}

/// An origin that answers with the body it got, and hands that to the test too.
fn echoing(http: Http) -> (Origin, mpsc::Receiver<String>) {
    let (sender, bodies) = mpsc::channel();
    let origin = Origin::start(http, move |mut call| {
        let body = text(&call.body.rest());
        let _ = sender.send(body.clone());
        call.reply(200, &[], body);
    });
    (origin, bodies)
}

fn chunk(data: &str) -> String {
    let (size, signature) = (data.len(), "0".repeat(64));
    format!("{size:x};chunk-signature={signature}\r\n{data}\r\n")
}

#[test]
fn a_signature_does_not_depend_on_the_clients() {
    let origin = Origin::ok();
    let gateway = signing(&origin, "s3");
    let theirs = "AWS4-HMAC-SHA256 Credential=stranger/20200101/us-east-1/iam/aws4_request";
    let call = get("/a%20b?X-Amz-Credential=stranger&X-Amz-Signature=stranger&versionId=1")
        .header("authorization", theirs)
        .header("x-amz-date", "20200101T000000Z")
        .header("x-amz-security-token", "stranger");
    gateway.client("a.test", Http::H1).send(call).assert_ok();
    let seen = origin.last();
    assert_eq!(seen.target, "/a%20b?versionId=1");
    assert_eq!(seen.header("x-amz-security-token"), [TOKEN]);
    let authorization = seen.header("authorization").concat();
    assert_has(&authorization, "AWS4-HMAC-SHA256 Credential=AKIDOURS/");
    assert_has(&authorization, "/eu-west-1/s3/aws4_request, ");
    for absent in ["stranger", "20200101", SECRET_CORE] {
        assert_lacks(&format!("{:?}", seen.headers), absent);
    }
}

#[test]
fn what_cannot_be_signed_is_refused_by_name_and_never_sent() {
    let origin = Origin::ok();
    let gateway = signing(&origin, "s3");
    let with = |name, value| post("/k", "body").header(name, value);
    let oversize = format!("100001;chunk-signature={}\r\n", "0".repeat(64));
    let oversize = post("/k", &oversize).header(HASH, CHUNKS);
    let events = with(HASH, "STREAMING-AWS4-HMAC-SHA256-EVENTS");
    let form = with("content-type", "multipart/form-data; boundary=b");
    let express = with("x-amz-s3session-token", "t");
    for (call, status, code, named) in [
        (with("x-amz-region-set", "*"), 400, "bad_request", "SigV4a"),
        (express, 400, "bad_request", "S3 Express"),
        (events, 400, "bad_request", "event stream"),
        (form, 400, "bad_request", "form upload"),
        (get("/a+b"), 400, "ambiguous_path", "%2B"),
        (with(HASH, CHUNKS), 400, "unreadable_body", "aws-chunked"),
        (oversize, 413, "too_large", "1 MiB"),
    ] {
        let reply = gateway.client("a.test", Http::H1).send(call);
        assert_has(&reply.assert_refused(status, code).text(), named);
    }
    assert_eq!(origin.connections(), 0);
}

#[test]
fn signed_chunks_pass_one_at_a_time_and_a_bad_one_breaks_the_upload() {
    for (client, server) in PAIRINGS {
        let origin = Origin::scripted(server);
        let gateway = signing(&origin, "s3");
        let mut client = gateway.client("a.test", client);
        let (upload, _exchange) = client.upload(request("PUT", "/k").header(HASH, CHUNKS), None);
        upload.send(chunk("first"));
        let mut call = origin.next_request();
        let mut got = Vec::new();
        while got.len() < chunk("first").len() {
            got.extend(call.body.piece().unwrap());
        }
        assert!(got.starts_with(b"5;chunk-signature=") && got.ends_with(b"\r\nfirst\r\n"));
        assert_ne!(text(&got), chunk("first"));
        upload.send("nonsense\r\n");
        call.body.assert_breaks();
    }
}

#[test]
fn a_body_too_large_to_hash_is_refused() {
    let origin = Origin::ok();
    let gateway = signing(&origin, "bedrock");
    let mut client = gateway.client("a.test", Http::H2);
    let (_upload, exchange) = client.upload(request("POST", "/"), Some(33 * MIB as u64));
    exchange.reply().assert_refused(413, "too_large");
    assert_eq!(origin.connections(), 0);
}

#[test]
fn a_rejected_signature_does_not_give_the_session_token_away() {
    let origin = Origin::start(Http::H1, |call| {
        let token = call.seen.header("x-amz-security-token").concat();
        let line = format!("x-amz-security-token:{token}\n");
        let bytes: Vec<_> = line.bytes().map(|byte| format!("{byte:02x}")).collect();
        let body = format!("<Text>{line}</Text><Bytes>{}</Bytes>", bytes.join(" "));
        call.reply(403, &[], body);
    });
    let reply = signing(&origin, "s3").get("/k").text();
    assert_has(&reply, "<Bytes>78 2d 61 6d 7a");
    assert_lacks(&reply, "Token0123");
    assert_lacks(&reply, "30 31 32 33");
}

#[test]
fn a_key_in_the_path_takes_its_one_segment() {
    let origin = Origin::start(Http::H1, |call| {
        let target = call.seen.target.clone();
        call.reply(200, &[], target);
    });
    let gateway = placing(&origin, "{ path: { segment: 1, prefix: bot } }");
    let reply = gateway.get("/botmine/botmine?a=botmine");
    let key = SECRET.replace('/', "%2F");
    assert_eq!(origin.targets(), [format!("/bot{key}/botmine?a=botmine")]);
    assert_lacks(&reply.assert_ok().text(), SECRET_CORE);
    assert_eq!(gateway.event("request", 0)["path"], "/botmine/botmine");
    gateway
        .get("/file/botmine")
        .assert_refused(400, "bad_request");
    assert_eq!(origin.seen().len(), 1);
}

#[test]
fn a_key_in_the_body_takes_its_one_field_and_the_rest_keeps_its_bytes() {
    let encoded: String = form_urlencoded::byte_serialize(SECRET.as_bytes()).collect();
    let form = (
        "{ form: token }",
        FORM,
        "a=%7e+mine&token=mine&b",
        format!("a=%7e+mine&token={encoded}&b"),
    );
    let json = (
        "{ json: /auth/key }",
        JSON,
        r#"{"key": "mine", "auth": {"key": "mine"}, "n": 1.50}"#,
        format!(r#"{{"key": "mine", "auth": {{"key": "{SECRET}"}}, "n": 1.50}}"#),
    );
    for (inject, kind, sent, expected) in [form, json] {
        for (client, server) in PAIRINGS {
            let (origin, bodies) = echoing(server);
            let gateway = placing(&origin, inject);
            let call = post("/", sent).header("content-type", kind);
            let reply = gateway.client("a.test", client).send(call);
            assert_lacks(&reply.assert_ok().text(), SECRET_CORE);
            assert_eq!(bodies.try_recv().unwrap(), expected);
        }
    }
}

#[test]
fn a_body_that_can_be_read_in_two_ways_gets_no_key() {
    let origin = Origin::ok();
    for (inject, kind, repeated, plain) in [
        ("{ form: key }", FORM, "key=a&key=b", "key=a"),
        ("{ json: /key }", JSON, r#"{"key":1,"key":2}"#, "{}"),
    ] {
        let gateway = placing(&origin, inject);
        let typed = |body| post("/", body).header("content-type", kind);
        for call in [
            typed(repeated),
            typed(plain).header("content-encoding", "unknown"),
            post("/", plain).header("content-type", "text/plain"),
        ] {
            let reply = gateway.client("a.test", Http::H1).send(call);
            reply.assert_refused(400, "unreadable_body");
        }
    }
    assert_eq!(origin.connections(), 0);
}

fn leaf(authority: &Authority, name: &str) -> (rcgen::Certificate, KeyPair) {
    let signer = KeyPair::from_pem(&authority.key_pem).unwrap();
    let issuer = Issuer::from_ca_cert_pem(&authority.pem, signer).unwrap();
    let (params, key) = (CertificateParams::new([name.into()]), KeyPair::generate());
    let key = key.unwrap();
    (params.unwrap().signed_by(&key, &issuer).unwrap(), key)
}

/// Serves two connections as `*.a.test`, each only if `clients` signed its certificate.
fn origin_that_wants_a_certificate(clients: &Authority) -> SocketAddr {
    let provider = Arc::new(default_provider());
    let mut roots = rustls::RootCertStore::empty();
    roots.add_parsable_certificates(certificates(&clients.pem));
    let verifier = WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone());
    let (certificate, key) = leaf(&ORIGIN_CA, "*.a.test");
    let key = PrivateKeyDer::Pkcs8(key.serialize_der().into());
    let config = rustls::ServerConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_client_cert_verifier(verifier.build().unwrap())
        .with_single_cert(vec![certificate.der().clone()], key);
    let config = Arc::new(config.unwrap());
    #[expect(clippy::disallowed_methods, reason = "the test's own server")]
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    std::thread::spawn(move || {
        for tcp in listener.incoming().take(2) {
            let tls = rustls::ServerConnection::new(config.clone()).unwrap();
            let mut stream = rustls::StreamOwned::new(tls, tcp.unwrap());
            let mut lines = BufReader::new(&mut stream).lines().map_while(Result::ok);
            if lines.any(|line| line.is_empty()) {
                let reply = b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\nConnection: close\r\n\r\n";
                stream.write_all(reply).unwrap();
                stream.flush().unwrap();
            }
        }
    });
    address
}

#[test]
fn a_client_certificate_is_shown_for_its_own_service_only() {
    let clients = Authority::root("Client CA");
    let origin = origin_that_wants_a_certificate(&clients);
    let (certificate, key) = leaf(&clients, "gateway.test");
    let identity = "origin-ca.pem, client_cert: client.pem, client_key: client-key.pem";
    let with = service("with", "with.a.test", origin, ALLOW_ALL).replace("origin-ca.pem", identity);
    let without = service("without", "without.a.test", origin, ALLOW_ALL);
    let gateway = Setup::new(&format!("version: 1\nservices:\n{with}{without}"))
        .file("client.pem", &certificate.pem())
        .file("client-key.pem", &key.serialize_pem())
        .start();
    let ask = |host| gateway.client(host, Http::H1).send(get("/"));
    ask("with.a.test").assert_ok();
    ask("without.a.test").assert_refused(502, "upstream_failed");
}

/// Each row: the preset, then a request and its verdict. `closed` holds even under `ANY /**`.
const PRESET_VERDICTS: &str = "
aws-s3 GET /?list-type=2&prefix=a%2F allow
aws-s3 HEAD /a%20b/c%2B%2B.txt?versionId=1 allow
aws-s3 POST /?delete deny
aws-s3 PUT /bucket/key?acl closed
aws-s3 PUT /bucket?policy= closed
aws-s3 PUT /?replication closed
aws-s3 PUT /minio/admin/v3/add-service-account closed
bedrock POST /model/acme.model-v1%3A0/invoke-with-response-stream allow
bedrock POST /model/arn%3Aaws%3Abedrock%3Aeu-west-1%3A1%3Ainference-profile%2Fa/converse allow
bedrock GET /inference-profiles?type=SYSTEM_DEFINED allow
bedrock POST /inference-profiles deny
google-cloud GET /download/storage/v1/b/acme/o/a%2Fb.txt?alt=media allow
google-cloud POST /v1/projects/a/locations/global/publishers/b/models/c@1:streamRawPredict allow
google-cloud DELETE /storage/v1/b/acme/o/a deny
google-cloud POST /storage/v1/projects/acme/hmacKeys closed
google-cloud POST /v1/projects/-/serviceAccounts/a@b.example:generateAccessToken closed
google-cloud POST /v1/projects/-/serviceAccounts/a@b.example/keys closed
google-cloud POST /batch/storage/v1 closed
slack GET /api/conversations.replies?channel=C1 allow
slack GET /api/chat.postMessage?channel=C1 deny
slack POST /api/oauth.v2.access closed
slack POST /api/apps.connections.open closed
stripe GET /v1/charges/ch_1?expand%5B%5D=customer allow
stripe DELETE /v1/customers/cus_1 deny
stripe GET /v1/apps/secrets/find closed
stripe GET /v1/issuing/cards/ic_1 closed
stripe POST /v1/ephemeral_keys closed
stripe POST /v1/accounts/acct_1/login_links closed
container-registry GET /v2/ allow
container-registry HEAD /v2/acme/team/app/blobs/sha256:ab allow
container-registry GET /v2/app/tags/list allow
container-registry POST /v2/acme/app/blobs/uploads/ deny
container-registry GET /v2/_catalog deny
container-registry GET /v2/token?scope=repository:a:push closed";

#[test]
fn the_cloud_presets_read_and_keep_credentials_out() {
    let mut policy = "version: 1\nservices:\n".to_owned();
    let mut tests = "tests:\n".to_owned();
    for (index, row) in PRESET_VERDICTS.trim().lines().enumerate() {
        let words: Vec<_> = row.split(' ').collect();
        let [preset, method, path, verdict] = words.try_into().unwrap();
        let (more, expect) = match verdict {
            "closed" => ("ANY /**", "deny"),
            verdict => ("", verdict),
        };
        let host = format!("h{index}.test");
        policy += &format!(
            "  s{index}: {{ preset: {preset}, hosts: {host}, auth: none, also_allow: [{more}] }}\n"
        );
        tests += &format!("  - {{ request: '{method} https://{host}{path}', expect: {expect} }}\n");
    }
    Setup::new(&(policy + &tests)).run("check").assert_exit(0);
}
