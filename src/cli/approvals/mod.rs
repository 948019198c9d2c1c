//! `keystile approvals`

mod watch;

use std::fmt::Write as _;
use std::io::{self, Write};

use http::Method;
use serde_json::{Value, json};

use super::Outcome;
use super::admin_client::{Client, segment, talk};
use super::admin_flags::AdminFlags;
use super::listing::{brief_field, field, render_json, render_list};
use crate::common::text::printable;

/// Decide the requests that `ask` rules hold
///
/// Without --admin, this uses the `serve` that shares the state folder, or else a `run` that does.
#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    admin: AdminFlags,
}

#[derive(clap::Subcommand)]
enum Command {
    /// List the requests that wait
    List {
        /// Print JSON
        #[arg(long, env = "KEYSTILE_JSON", value_parser = clap::builder::BoolishValueParser::new())]
        json: bool,
    },
    /// Show one, with its headers and body
    Show {
        id: String,
        /// Print JSON
        #[arg(long, env = "KEYSTILE_JSON", value_parser = clap::builder::BoolishValueParser::new())]
        json: bool,
    },
    /// Show each as it arrives, and ask what to do
    Watch,
    /// Let one through, once
    Approve {
        id: String,
        /// Let through all that this sandbox sends under this rule for a while, such as 15m
        #[arg(long = "for", env = "KEYSTILE_FOR", value_name = "D")]
        time: Option<String>,
    },
    /// Refuse one
    Reject {
        id: String,
        /// What the agent is told
        #[arg(long, env = "KEYSTILE_REASON", value_name = "TEXT")]
        reason: Option<String>,
    },
}

pub fn run(args: Args) -> anyhow::Result<Outcome> {
    talk(async {
        let client = || args.admin.client_of_any();
        let report = match &args.command {
            Command::Watch => return watch::run(&args.admin).await,
            Command::List { json } => {
                let columns = ["id", "sandbox", "rule", "method", "url", "expires_at"];
                render_list(waiting(&client()?).await?, &columns, *json)
            }
            Command::Show { id, json: true } => render_json(&describe(&client()?, id).await?),
            Command::Show { id, json: false } => render(&describe(&client()?, id).await?),
            Command::Approve { id, time } => approve(&client()?, id, time.as_deref()).await?,
            Command::Reject { id, reason } => reject(&client()?, id, reason.as_deref()).await?,
        };
        Ok(io::stdout().write_all(report.as_bytes())?)
    })
}

/// Oldest first.
async fn waiting(client: &Client) -> anyhow::Result<Vec<Value>> {
    let mut waiting = client.list("/v1/approvals").await?;
    waiting.sort_by_key(|approval| field(approval, "created_at"));
    Ok(waiting)
}

async fn describe(client: &Client, id: &str) -> anyhow::Result<Value> {
    client
        .call(Method::GET, &format!("/v1/approvals/{}", segment(id)), None)
        .await
}

async fn approve(client: &Client, id: &str, time: Option<&str>) -> anyhow::Result<String> {
    let path = format!("/v1/approvals/{}/approve", segment(id));
    let approval = client
        .call(Method::POST, &path, Some(json!({ "for": time })))
        .await?;
    let [id, sandbox, until] =
        ["id", "sandbox", "granted_until"].map(|name| field(&approval, name));
    Ok(match time {
        None => format!("approved {id}\n"),
        Some(_) => format!("approved {id}; {sandbox} has its rule until {until}\n"),
    })
}

async fn reject(client: &Client, id: &str, reason: Option<&str>) -> anyhow::Result<String> {
    let path = format!("/v1/approvals/{}/reject", segment(id));
    let approval = client
        .call(Method::POST, &path, Some(json!({ "reason": reason })))
        .await?;
    Ok(format!("rejected {}\n", field(&approval, "id")))
}

/// The request's own lines come first and behind a bar, so that they can neither pass for ours
/// nor push ours off the screen.
fn render(approval: &Value) -> String {
    let mut text = String::new();
    let url = field(approval, "url");
    if url != brief_field(approval, "url") {
        let _ = writeln!(text, "  | {url}");
    }
    let request = approval.get("request").unwrap_or(&Value::Null);
    for pair in request
        .get("headers")
        .and_then(Value::as_array)
        .into_iter()
        .flatten()
    {
        let part = |index| {
            pair.get(index)
                .and_then(Value::as_str)
                .map(printable)
                .unwrap_or_default()
        };
        let _ = writeln!(text, "  | {}: {}", part(0), part(1));
    }
    let body = request
        .get("body")
        .and_then(Value::as_str)
        .unwrap_or_default();
    for line in body.lines().take(1).map(|_| "").chain(body.lines()) {
        let _ = writeln!(text, "  | {}", printable(line));
    }
    if request.get("body_cut") == Some(&Value::Bool(true)) {
        let bytes = request.get("body_bytes").unwrap_or(&Value::Null);
        let _ = writeln!(
            text,
            "The body has {bytes} bytes, and only its start is shown."
        );
    }
    for name in [
        "id",
        "state",
        "sandbox",
        "role",
        "rule",
        "message",
        "method",
        "url",
        "expires_at",
    ] {
        if approval.get(name).is_some_and(|value| !value.is_null()) {
            let _ = writeln!(text, "{name:<11}{}", brief_field(approval, name));
        }
    }
    text
}
