//! Just enough of a Vault with AppRole login and a dynamic engine at `db/`.

use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};
use serde_json::{Value, json};

use crate::support::*;

pub struct Engine {
    pub origin: Origin,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
pub struct State {
    pub lease_ttl: u64,
    pub token_ttl: u64,
    pub renewable: bool,
    pub sealed: bool,
    /// Whether each token still works.
    pub tokens: Vec<bool>,
    pub leases: Vec<Lease>,
}

pub struct Lease {
    pub path: String,
    pub data: Value,
    pub token: usize,
    pub renewals: usize,
    pub revoked: bool,
}

/// The value of lease number `n`. Every gateway's output is searched for its core.
pub fn password(n: usize) -> String {
    format!("pw-{SECRET_CORE}-{n}.")
}

impl Engine {
    pub fn start(lease_ttl: u64, token_ttl: u64) -> Self {
        let state = Arc::new(Mutex::new(State {
            lease_ttl,
            token_ttl,
            ..State::default()
        }));
        let shared = state.clone();
        let origin = Origin::plain(move |mut call| {
            let body = serde_json::from_slice(&call.body.rest()).unwrap_or_default();
            let token = call.seen.header("x-vault-token").concat();
            let (status, reply) = shared.lock().answer(&call.seen.target, &token, body);
            call.reply(status, &[], reply.to_string());
        });
        Self { origin, state }
    }

    /// The policy's `vault` block.
    pub fn block(&self) -> String {
        let auth = "{ approle: { role_id: gateway, secret_id: base } }";
        let address = self.origin.address;
        format!("vault: {{ address: 'http://{address}', auth: {auth} }}\n")
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }

    pub fn revoked(&self) -> Vec<bool> {
        self.revocation_watch()()
    }

    /// `revoked`, for another server's handler.
    pub fn revocation_watch(&self) -> impl Fn() -> Vec<bool> + use<> {
        let state = self.state.clone();
        move || state.lock().leases.iter().map(|l| l.revoked).collect()
    }
}

impl State {
    fn answer(&mut self, target: &str, token: &str, body: Value) -> (u16, Value) {
        let number = |text: &str| text.rsplit(['.', '/']).next()?.parse::<usize>().ok();
        let path = target.trim_start_matches("/v1/");
        if self.sealed {
            return (503, json!({ "errors": ["Vault is sealed"] }));
        }
        if path == "auth/approle/login" {
            assert_eq!(body, json!({ "role_id": "gateway", "secret_id": SECRET }));
            let token = format!("hvs.{SECRET_CORE}.{}", self.tokens.len());
            self.tokens.push(true);
            let auth = json!({ "client_token": token, "lease_duration": self.token_ttl });
            return (200, json!({ "lease_duration": 0, "auth": auth }));
        }
        let Some(token) = number(token).filter(|&token| self.tokens[token]) else {
            return (403, json!({ "errors": ["permission denied"] }));
        };
        let lease = body["lease_id"].as_str().and_then(number);
        let reply = match path {
            "auth/token/lookup-self" => json!({ "data": {} }),
            "auth/token/revoke-self" => {
                self.tokens[token] = false;
                Value::Null
            }
            "sys/leases/renew" => {
                self.leases[lease.unwrap()].renewals += 1;
                json!({ "lease_duration": body["increment"] })
            }
            "sys/leases/revoke" => {
                assert_eq!(body["sync"], true);
                self.leases[lease.unwrap()].revoked = true;
                Value::Null
            }
            _ if path.starts_with("sys/internal/ui/mounts/db/") => {
                json!({ "data": { "path": "db/", "type": "database" } })
            }
            "db/creds/forbidden" => return (403, json!({ "errors": ["permission denied"] })),
            _ => {
                let n = self.leases.len();
                self.leases.push(Lease {
                    path: path.into(),
                    data: body,
                    token,
                    renewals: 0,
                    revoked: false,
                });
                json!({
                    "lease_id": format!("{path}/{n}"),
                    "lease_duration": self.lease_ttl,
                    "renewable": self.renewable,
                    "data": { "password": password(n) },
                })
            }
        };
        (200, reply)
    }
}
