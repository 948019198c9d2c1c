//! `keystile demo`: a tour on the real code path, with everything on loopback.

mod agent;
mod api;
mod fleet;

use std::fs;
use std::io::Write;
use std::net::SocketAddr;
use std::num::NonZeroUsize;
use std::path::Path;
use std::time::Duration;

use anstyle::{AnsiColor, Style};
use anyhow::ensure;
use serde_json::Value;

use crate::app::{App, AppOptions, Listen};
use crate::cli::output::logging;
use crate::cli::{Outcome, runtime};
use crate::config;
use crate::net::tls;

const HOST: &str = "api.demo.test";
const PLACEHOLDER: &str = "sk-placeholder";
const BOLD: Style = Style::new().bold();
const DIM: Style = Style::new().dimmed();

/// See the gateway at work, offline
///
/// Starts a local HTTPS API that needs a key, the gateway, and an agent that does not have the key.
#[derive(clap::Args)]
pub struct DemoArgs {
    /// Then stay up with live traffic, and print a link to the console
    #[arg(long, env = "KEYSTILE_KEEP", value_parser = clap::builder::BoolishValueParser::new())]
    keep: bool,
}

pub fn run(args: DemoArgs) -> anyhow::Result<Outcome> {
    logging::start(logging::LogLevel::Error);
    runtime::block_on(NonZeroUsize::MIN, demo(args))
}

async fn demo(args: DemoArgs) -> anyhow::Result<Outcome> {
    let folder = tempfile::tempdir()?;
    let folder = folder.path();
    let key = format!("sk-live-{:032x}", fastrand::u128(..));
    let api = api::start(&folder.join("api"), &key).await?;
    fs::write(folder.join("key"), &key)?;
    tour(folder, api, &key).await?;
    let mut out = anstream::stdout();
    if args.keep {
        fleet::run(folder, api).await?;
    } else {
        writeln!(
            out,
            "\nSee the console with live traffic: keystile demo --keep"
        )?;
    }
    writeln!(out, "Next, a real API: keystile init --preset anthropic")?;
    Ok(Outcome::Yes)
}

async fn tour(folder: &Path, api: SocketAddr, key: &str) -> anyhow::Result<()> {
    let policy = format!(include_str!("policy.yaml"), host = HOST, address = api);
    let app = start(folder, "tour", &policy).await?;
    let agent = agent::DemoAgent::new(app.proxy_address, &folder.join("tour").join(tls::CA_FILE))?;

    let mut out = anstream::stdout();
    writeln!(
        out,
        "https://{HOST} needs a key. The gateway has it; the agent has only \"{PLACEHOLDER}\"."
    )?;
    let titles = [
        "An allowed call works: the gateway attaches the real key",
        "Anything else is refused, with the reason",
        "The API echoes the key; the agent still does not see it",
    ];
    let calls = [
        ("GET", "/v1/orders", 200),
        ("DELETE", "/v1/orders/1", 403),
        ("GET", "/v1/echo", 200),
    ];
    for ((number, title), (method, path, expected)) in (1..).zip(titles).zip(calls) {
        let (status, body) = agent.call(method, HOST, path, "").await?;
        ensure!(
            status == expected && !body.contains(key),
            "{method} {path} went wrong: {status}"
        );
        let colour = match status.is_success() {
            true => AnsiColor::Green.on_default(),
            false => AnsiColor::Red.on_default(),
        };
        let json: Value = serde_json::from_str(&body)?;
        let message = json.pointer("/error/message").and_then(Value::as_str);
        let message = message.unwrap_or(&body);
        writeln!(
            out,
            "\n{BOLD}{number}. {title}{BOLD:#}\n   {method} {path}\n   {colour}{status}{colour:#}  {message}"
        )?;
    }
    app.stop(tokio::time::sleep(Duration::from_secs(1))).await;

    writeln!(
        out,
        "\n{BOLD}4. The audit log has each request from before it left (some fields shown){BOLD:#}"
    )?;
    for line in fs::read_to_string(folder.join("tour/audit.jsonl"))?.lines() {
        if let Some(record) = shorten_record(serde_json::from_str(line)?) {
            writeln!(out, "   {DIM}{record}{DIM:#}")?;
        }
    }
    Ok(())
}

/// The policy and the state folder are both called `name`.
async fn start(folder: &Path, name: &str, policy: &str) -> anyhow::Result<App> {
    let file = folder.join(format!("{name}.yaml"));
    fs::write(&file, policy)?;
    let source = config::PolicySource::of_file(file);
    let listen = Listen::Address(([127, 0, 0, 1], 0).into());
    App::start(AppOptions::new(source, folder.join(name), listen)).await
}

fn shorten_record(mut record: serde_json::Map<String, Value>) -> Option<Value> {
    const SHOWN: [&str; 9] = [
        "event", "method", "path", "verdict", "rule", "code", "secret", "status", "masked",
    ];
    let is_exchange = matches!(record.get("event")?.as_str()?, "request" | "response");
    record.retain(|key, value| SHOWN.contains(&key.as_str()) && !value.is_null());
    is_exchange.then_some(record.into())
}
