//! Just enough of Vault: one KV version 2 secret, `secret/llm`, with the field `key`.

use std::sync::Arc;

use parking_lot::Mutex;
use serde_json::json;

use super::{Origin, OriginRequest, Setup};

const TOKEN: &str = "hvs.test-token-4fJ8sK2mQ9xW";

pub struct Vault {
    origin: Origin,
    /// `None` while sealed.
    value: Arc<Mutex<Option<String>>>,
}

impl Vault {
    pub fn start(value: &str) -> Self {
        let value = Arc::new(Mutex::new(Some(value.to_owned())));
        let current = value.clone();
        let origin = Origin::plain(move |call| {
            let value = current.lock().clone();
            answer(call, value);
        });
        Self { origin, value }
    }

    /// Points a gateway at this server.
    pub fn serve(&self, setup: Setup) -> Setup {
        let address = format!("http://{}", self.origin.address);
        setup.env("VAULT_ADDR", &address).env("VAULT_TOKEN", TOKEN)
    }

    pub fn set(&self, value: &str) {
        *self.value.lock() = Some(value.into());
    }

    pub fn seal(&self) {
        *self.value.lock() = None;
    }

    /// How often the secret has been asked for.
    pub fn reads(&self) -> usize {
        let targets = self.origin.targets();
        targets.iter().filter(|t| t.contains("/data/")).count()
    }
}

fn answer(call: OriginRequest, value: Option<String>) {
    let target = call.seen.target.as_str();
    let (status, body) = match value {
        None => (503, json!({ "errors": ["Vault is sealed"] })),
        _ if call.seen.header("x-vault-token") != [TOKEN] => {
            (403, json!({ "errors": ["permission denied"] }))
        }
        _ if target.starts_with("/v1/sys/internal/ui/mounts/secret") => {
            let mount = json!({ "path": "secret/", "type": "kv", "options": { "version": "2" } });
            (200, json!({ "data": mount }))
        }
        _ if target == "/v1/auth/token/lookup-self" => {
            (200, json!({ "data": { "ttl": 0, "renewable": false } }))
        }
        Some(value) if target == "/v1/secret/data/llm" => {
            let data = json!({ "data": { "key": value }, "metadata": { "version": 1 } });
            (200, json!({ "lease_duration": 0, "data": data }))
        }
        _ => (404, json!({ "errors": [] })),
    };
    let headers = [("content-type", "application/json")];
    call.reply(status, &headers, body.to_string());
}
