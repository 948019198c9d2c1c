//! Who is calling: logins, revocation, blocks and the admin API. This file holds what they share.

mod admin;
mod jwt;
mod login;
mod revocation;

use serde_json::{Value, json};

use crate::support::*;

const STATIC_TOKEN: &str = "static-Vb8Nq2Xc7Lm4Kd9Rt";

/// `api` on `a.test`, `other` on `c.test`, the secret `login` in a file, and these roles.
fn policy(origin: &Origin, roles: &str) -> String {
    let api = api(
        origin.address,
        "placeholder: { env: API_KEY }\nallow: [GET /**]",
    );
    let api = api.replace("secrets:\n", "secrets:\n  login: { file: login }\n");
    let other = service("other", "c.test", origin.address, "allow: [GET /**]");
    let roles: String = roles.lines().map(|role| format!("  {role}\n")).collect();
    format!("{api}{other}roles:\n{roles}")
}

fn setup(origin: &Origin, roles: &str) -> Setup {
    Setup::new(&policy(origin, roles)).file("login", STATIC_TOKEN)
}

/// Runs a command against the gateway, which must end with `status`, and returns all it printed.
#[track_caller]
fn command(gateway: &Gateway, args: &str, status: i32) -> String {
    let args = format!("{args} --admin {}", gateway.admin);
    let finished = gateway.setup.run(&args).assert_exit(status);
    finished.stdout + &finished.stderr
}

#[track_caller]
fn report(gateway: &Gateway, args: &str) -> Value {
    serde_json::from_str(&command(gateway, &format!("{args} --json"), 0)).unwrap()
}

/// The token of a new sandbox.
#[track_caller]
fn create(gateway: &Gateway, flags: &str) -> String {
    string(&report(gateway, &format!("sandbox create {flags}"))["token"])
}

#[track_caller]
fn string(value: &Value) -> String {
    value.as_str().unwrap().into()
}

#[track_caller]
fn connect(raw: &mut RawConnection, host: &str, password: Option<&str>) -> Reply {
    let login = |password| base64(&format!("anyone:{password}"));
    let header =
        password.map(|password| format!("Proxy-Authorization: Basic {}\r\n", login(password)));
    let header = header.unwrap_or_default();
    raw.send(format!(
        "CONNECT {host}:443 HTTP/1.1\r\nHost: {host}:443\r\n{header}\r\n"
    ));
    raw.reply()
}

/// TLS to `host`, after a login that must succeed.
#[track_caller]
fn enter(gateway: &Gateway, host: &str, password: Option<&str>) -> RawConnection {
    let mut raw = gateway.raw();
    connect(&mut raw, host, password).assert_ok();
    raw.tls(gateway.trust(), host).unwrap()
}

fn is_admitted(gateway: &Gateway, password: Option<&str>) -> bool {
    connect(&mut gateway.raw(), "a.test", password).status == 200
}

#[track_caller]
fn assert_login_refused(gateway: &Gateway, password: Option<&str>, why: &str) {
    let reply = connect(&mut gateway.raw(), "a.test", password);
    assert_has(&reply.assert_refused(407, "unauthenticated").text(), why);
}

/// The audit record of one request that must succeed.
#[track_caller]
fn visit(gateway: &Gateway, password: Option<&str>) -> Value {
    let mut raw = enter(gateway, "a.test", password);
    raw.ask("GET /", "a.test").assert_ok();
    gateway.events("request").pop().unwrap()
}

/// A response under way from a scripted origin.
struct Stream(RawConnection, Writer);

impl Stream {
    #[track_caller]
    fn open(gateway: &Gateway, origin: &Origin, host: &str, password: Option<&str>) -> Self {
        let mut raw = enter(gateway, host, password);
        raw.send(format!("GET /stream HTTP/1.1\r\nHost: {host}\r\n\r\n"));
        let writer = origin.next_request().stream(&[]);
        assert_has(&raw.head(), " 200 ");
        Self(raw, writer)
    }

    #[track_caller]
    fn assert_flows(&mut self) {
        self.1.send("on\n");
        assert_eq!(text(&self.0.take(8)), "3\r\non\n\r\n");
    }

    #[track_caller]
    fn assert_breaks(mut self) {
        assert_eq!(self.0.rest(), "");
        self.1.wait_for_hang_up();
    }
}

fn admin_token(gateway: &Gateway) -> String {
    gateway.setup.read("state/admin-token").trim().into()
}

#[track_caller]
fn call(gateway: &Gateway, token: &str, method_and_path: &str, body: &str) -> (u16, Value) {
    let mut raw = RawConnection::connect(gateway.admin);
    raw.send(format!(
        "{method_and_path} HTTP/1.1\r\nHost: gateway\r\nAuthorization: Bearer {token}\r\n\
         Content-Length: {}\r\n\r\n{body}",
        body.len()
    ));
    let reply = raw.reply();
    let json = serde_json::from_slice(&reply.body).unwrap_or(json!(null));
    (reply.status, json)
}
