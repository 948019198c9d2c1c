//! `demo --keep`: a gateway with roles and budgets, and a few agents that keep it busy.

use std::fs;
use std::io::Write;
use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use serde_json::json;
use tokio::signal::unix::{SignalKind, signal};
use tokio::task::JoinSet;
use tokio::time::sleep;

use super::agent::{self, DemoAgent};
use super::{BOLD, HOST};
use crate::app::admin;
use crate::net::tls;

const MODELS: &str = "models.demo.test";
const GIT: &str = "git.demo.test";
const PULLS: &str = "/repos/acme/app/pulls";
/// In two pieces, so that this file holds no key.
const LEAKED_KEY: &str = concat!(r#"{"title":"AKIA"#, r#"DEMO2DEMO3DEMO4X"}"#);
const CHAT: &str = r#"{"model":"demo-large","max_tokens":1024,"messages":[{"role":"user","content":"Next step?"}]}"#;

/// Weight, method, host, path and body. `#` in a path stands for a random number.
type WeightedRequest<'a> = (usize, &'a str, &'a str, &'a str, &'a str);

const CODER: &[WeightedRequest] = &[
    (12, "POST", MODELS, "/v1/messages", CHAT),
    (14, "GET", GIT, "/repos/acme/app/issues/#", ""),
    (10, "GET", GIT, "/repos/acme/app/contents/README.md", ""),
    (3, "POST", GIT, PULLS, r#"{"title":"Fix the build"}"#),
    (1, "POST", GIT, PULLS, LEAKED_KEY),
    (1, "DELETE", GIT, "/repos/acme/app", ""),
    (3, "POST", "telemetry.vendor.test", "/v2/events", "{}"),
    (2, "POST", "paste.elsewhere.test", "/new", "notes"),
    (1, "GET", "mirror.unknown.test", "/install.sh", ""),
];
const SUPPORT: &[WeightedRequest] = &[
    (6, "POST", MODELS, "/v1/messages", CHAT),
    (12, "GET", HOST, "/v1/orders/#", ""),
    (1, "GET", HOST, "/v1/echo", ""),
    (1, "DELETE", HOST, "/v1/orders/#", ""),
];
/// Name, role, requests, and the longest pause in milliseconds.
const SANDBOXES: [(&str, &str, &[WeightedRequest], u64); 4] = [
    ("fix-login-bug", "coder", CODER, 700),
    ("upgrade-deps", "coder", CODER, 1500),
    ("nightly-review", "coder", CODER, 3000),
    ("ticket-4821", "support", SUPPORT, 1600),
];

pub async fn run(folder: &Path, api: SocketAddr) -> anyhow::Result<()> {
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    let policy = include_str!("fleet.yaml").replace("API_ADDRESS", &api.to_string());
    let app = super::start(folder, "fleet", &policy).await?;
    let state = folder.join("fleet");
    let token = fs::read_to_string(state.join(admin::TOKEN_FILE))?;
    let token = token.trim();
    let anonymous = DemoAgent::new(app.proxy_address, &state.join(tls::CA_FILE))?;
    let mut agents = JoinSet::new();
    for (name, role, requests, pause) in SANDBOXES {
        let login = agent::create_sandbox(app.admin_address, token, name, role).await?;
        let agent = Arc::new(anonymous.with_token(&login));
        if role == "support" {
            agents.spawn(ask_for_refunds(agent.clone()));
        }
        agents.spawn(send_requests(agent, requests, pause));
    }
    // The token is safe to print: it works only for the demo's temporary gateway.
    writeln!(
        anstream::stdout(),
        "\n{BOLD}Four agents are now at work, and one waits for your approval.{BOLD:#}\n\
         Open the console; Ctrl-C ends the demo.\n\n   http://{}/console/#token={token}\n",
        app.admin_address
    )?;
    tokio::select! {
        _ = interrupt.recv() => {}
        _ = terminate.recv() => {}
    }
    agents.shutdown().await;
    app.stop(sleep(Duration::from_secs(1))).await;
    Ok(())
}

async fn send_requests(agent: Arc<DemoAgent>, requests: &[WeightedRequest<'static>], pause: u64) {
    let weighted = |request: &WeightedRequest<'static>| std::iter::repeat_n(*request, request.0);
    let choices: Vec<_> = requests.iter().flat_map(weighted).collect();
    while let Some(&(_, method, host, path, body)) = fastrand::choice(&choices) {
        let path = path.replace('#', &fastrand::u16(100..1000).to_string());
        // Refusals and revocations are expected in the demo.
        let _ = agent.call(method, host, &path, body).await;
        sleep(Duration::from_millis(fastrand::u64(50..pause))).await;
    }
}

async fn ask_for_refunds(agent: Arc<DemoAgent>) {
    for order in 1042_u32.. {
        let refund = json!({
            "order": order,
            "amount": fastrand::u16(20..400),
            "currency": "EUR",
            "reason": "The teapot arrived in pieces",
        });
        let refund = refund.to_string();
        while let Ok((_, response)) = agent.call("POST", HOST, "/v1/refunds", &refund).await
            && response.contains("approval_pending")
        {}
        sleep(Duration::from_secs(15)).await;
    }
}
