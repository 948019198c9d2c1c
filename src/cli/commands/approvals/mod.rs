//! `keystile approvals`: lists and decides held requests.

mod watch;

use std::fmt::Write as _;

use http::Method;
use serde_json::{Value, json};

use crate::cli::Outcome;
use crate::cli::admin_client::{AdminClient, percent_encode, run_and_print};
use crate::cli::flags::AdminFlags;
use crate::cli::output::listing::{field, render_json, render_list, truncated_field};
use crate::common::text::printable;

/// Decide the requests that `ask` rules hold
///
/// Without --admin, this uses the `serve` that shares the state folder, or else a `run` that does.
#[derive(clap::Args)]
pub struct ApprovalsArgs {
    #[command(subcommand)]
    command: ApprovalsCommand,
    #[command(flatten)]
    admin: AdminFlags,
}

#[derive(clap::Subcommand)]
enum ApprovalsCommand {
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
    /// List the grants in force
    Grants {
        /// Print JSON
        #[arg(long, env = "KEYSTILE_JSON", value_parser = clap::builder::BoolishValueParser::new())]
        json: bool,
    },
    /// End a grant
    End { id: String },
    /// Refuse one or several
    Reject {
        #[arg(value_name = "ID", required_unless_present = "sandbox")]
        ids: Vec<String>,
        /// All that this sandbox has waiting, by name or id
        #[arg(long, value_name = "NAME", conflicts_with = "ids")]
        sandbox: Option<String>,
        /// What the agent is told
        #[arg(long, env = "KEYSTILE_REASON", value_name = "TEXT")]
        reason: Option<String>,
    },
}

pub fn run(args: ApprovalsArgs) -> anyhow::Result<Outcome> {
    run_and_print(async {
        let client = || args.admin.client_for_any_gateway();
        Ok(match &args.command {
            ApprovalsCommand::Watch => watch::run(&args.admin).await.map(|()| String::new())?,
            ApprovalsCommand::List { json } => {
                let columns = ["id", "sandbox", "rule", "method", "url", "expires_at"];
                render_list(waiting(&client()?).await?, &columns, *json)
            }
            ApprovalsCommand::Show { id, json: true } => {
                render_json(&describe(&client()?, id).await?)
            }
            ApprovalsCommand::Show { id, json: false } => render(&describe(&client()?, id).await?),
            ApprovalsCommand::Approve { id, time } => {
                approve(&client()?, id, time.as_deref()).await?
            }
            ApprovalsCommand::Reject {
                ids,
                sandbox,
                reason,
            } => match &ids[..] {
                [id] => reject(&client()?, id, reason.as_deref()).await?,
                _ => reject_all(&client()?, ids, sandbox.as_deref(), reason.as_deref()).await?,
            },
            ApprovalsCommand::Grants { json } => {
                let columns = ["id", "sandbox", "rule", "operator", "granted_until"];
                render_list(client()?.list("/v1/grants").await?, &columns, *json)
            }
            ApprovalsCommand::End { id } => {
                let path = format!("/v1/grants/{}", percent_encode(id));
                format!(
                    "ended {}\n",
                    field(&client()?.call(Method::DELETE, &path, None).await?, "id")
                )
            }
        })
    })
}

/// Each sandbox's oldest comes first.
async fn waiting(client: &AdminClient) -> anyhow::Result<Vec<Value>> {
    client.list("/v1/approvals").await
}

async fn describe(client: &AdminClient, id: &str) -> anyhow::Result<Value> {
    let path = format!("/v1/approvals/{}", percent_encode(id));
    client.call(Method::GET, &path, None).await
}

async fn approve(client: &AdminClient, id: &str, time: Option<&str>) -> anyhow::Result<String> {
    let path = format!("/v1/approvals/{}/approve", percent_encode(id));
    let approval = client.post(&path, json!({ "for": time })).await?;
    let [id, sandbox, until] =
        ["id", "sandbox", "granted_until"].map(|name| field(&approval, name));
    Ok(match time {
        None => format!("approved {id}\n"),
        Some(_) => format!("approved {id}; {sandbox} has its rule until {until}\n"),
    })
}

async fn reject(client: &AdminClient, id: &str, reason: Option<&str>) -> anyhow::Result<String> {
    let path = format!("/v1/approvals/{}/reject", percent_encode(id));
    let approval = client.post(&path, json!({ "reason": reason })).await?;
    Ok(format!("rejected {}\n", field(&approval, "id")))
}

async fn reject_all(
    client: &AdminClient,
    ids: &[String],
    sandbox: Option<&str>,
    reason: Option<&str>,
) -> anyhow::Result<String> {
    let mut ids = ids.to_vec();
    if let Some(sandbox) = sandbox {
        let is_its = |it: &&Value| {
            ["sandbox", "sandbox_id"]
                .iter()
                .any(|name| field(it, name) == sandbox)
        };
        ids.extend(
            waiting(client)
                .await?
                .iter()
                .filter(is_its)
                .map(|it| field(it, "id")),
        );
    }
    let reply = client
        .post(
            "/v1/approvals/reject",
            json!({ "ids": ids, "reason": reason }),
        )
        .await?;
    let rejected = reply
        .get("items")
        .and_then(Value::as_array)
        .map_or(&[][..], Vec::as_slice);
    anyhow::ensure!(!rejected.is_empty(), "none of those is waiting");
    Ok(rejected
        .iter()
        .map(|it| format!("rejected {}\n", field(it, "id")))
        .collect())
}

/// Lines that the sandbox wrote come first, each after a `|`, so that they can neither imitate the
/// gateway's lines nor push them off the screen.
fn render(approval: &Value) -> String {
    let mut text = String::new();
    let url = field(approval, "url");
    if url != truncated_field(approval, "url") {
        let _ = writeln!(text, "  | {url}");
    }
    let request = approval.get("request").unwrap_or(&Value::Null);
    let string = |value: Option<&Value>| value.and_then(Value::as_str).unwrap_or("").to_owned();
    let headers = request.get("headers").and_then(Value::as_array);
    for pair in headers.into_iter().flatten() {
        let [name, value] = [0, 1].map(|index| printable(&string(pair.get(index))));
        let _ = writeln!(text, "  | {name}: {value}");
    }
    let body = string(request.get("body"));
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
            let _ = writeln!(text, "{name:<11}{}", truncated_field(approval, name));
        }
    }
    text
}
