//! `keystile sandbox`: creates, lists and revokes sandbox identities.

use std::collections::BTreeMap;
use std::io::{self, Read};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, ensure};
use clap::builder::BoolishValueParser;
use http::Method;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::cli::Outcome;
use crate::cli::admin_client::{percent_encode, run_and_print};
use crate::cli::flags::{AdminFlags, parse_label};
use crate::cli::output::listing::{field, render_json, render_list};
use crate::cli::sandbox_env::{EnvFormat, ProxyUrl, variables};
use crate::common::text::printable;
use crate::common::text_file;
use crate::net::tls;
use crate::policy::Placeholder;

const SECRET_FILE_LIMIT: u64 = 32 << 10;
const COLUMNS: &[&str] = &[
    "name",
    "role",
    "kind",
    "state",
    "expires_at",
    "params",
    "labels",
    "subject",
    "limits",
];

/// Issue, list and end the identities of a running gateway's sandboxes
#[derive(clap::Args)]
pub struct SandboxArgs {
    #[command(subcommand)]
    command: SandboxCommand,
    #[command(flatten)]
    admin: AdminFlags,
}

#[derive(clap::Subcommand)]
enum SandboxCommand {
    Create(Box<CreateArgs>),
    /// List the sandboxes that the gateway knows
    List {
        /// Only those of this role
        #[arg(long, env = "KEYSTILE_LIST_ROLE")]
        role: Option<String>,
        /// Only those with this label (repeatable; all must match)
        #[arg(long, env = "KEYSTILE_LIST_LABEL", value_name = "K=V", value_parser = parse_label)]
        label: Vec<(String, String)>,
        /// Print JSON
        #[arg(long, env = "KEYSTILE_JSON", value_parser = BoolishValueParser::new())]
        json: bool,
    },
    /// Cut a sandbox off, with its children and its open streams
    Revoke {
        /// Its name or id
        #[arg(required_unless_present_any = ["role", "label"], conflicts_with_all = ["role", "label"])]
        name: Option<String>,
        /// Every live sandbox of this role
        #[arg(long)]
        role: Option<String>,
        /// Every live sandbox with this label (repeatable; all must match)
        #[arg(long, value_name = "K=V", value_parser = parse_label)]
        label: Vec<(String, String)>,
    },
    /// Let a revoked or expired static token, address or JWT start a new sandbox
    Reinstate {
        /// Its name or id
        name: String,
    },
}

/// Create a sandbox and print its token, which is shown only this once
#[derive(clap::Args)]
struct CreateArgs {
    /// One of the policy's roles
    #[arg(long, env = "KEYSTILE_ROLE", required_unless_present = "jwt_file")]
    role: Option<String>,
    /// Its name in the audit log [default: the role and the id]
    #[arg(long, env = "KEYSTILE_NAME")]
    name: Option<String>,
    /// How long it lives, up to the role's lifetime [default: the role's lifetime]
    #[arg(long, env = "KEYSTILE_TTL", value_name = "D", value_parser = humantime::parse_duration)]
    ttl: Option<Duration>,
    /// A value for one of the role's parameters; repeat it for each
    #[arg(long, env = "KEYSTILE_PARAM", value_name = "K=V")]
    #[arg(value_delimiter = ',')]
    param: Vec<String>,
    /// Lower one of the role's limits or add one, such as spend=0.50 or requests=20/1h; repeatable
    #[arg(long, env = "KEYSTILE_LIMIT", value_name = "K=V")]
    limit: Vec<String>,
    /// A label to list, revoke and search by, which the audit log gets too; repeatable
    #[arg(long, env = "KEYSTILE_LABEL", value_name = "K=V")]
    label: Vec<String>,
    /// The value of a `supplied` secret, from a file or, with `-`, standard input; repeatable
    #[arg(long, env = "KEYSTILE_SECRET", value_name = "NAME=FILE")]
    #[arg(hide_env_values = true)]
    secret: Vec<String>,
    /// Exchange the JWT in this file for a token of its own sandbox; needs no admin token
    #[arg(long, env = "KEYSTILE_JWT_FILE", value_name = "FILE")]
    jwt_file: Option<PathBuf>,
    /// Print JSON
    #[arg(long, env = "KEYSTILE_JSON", value_parser = BoolishValueParser::new())]
    json: bool,
    /// Print all of the sandbox's variables, as `env` does
    #[arg(long, env = "KEYSTILE_FORMAT", value_enum)]
    format: Option<EnvFormat>,
    /// How the sandbox reaches the gateway [default: what the gateway advertises]
    #[arg(long, env = "KEYSTILE_ADVERTISE", value_name = "URL")]
    advertise: Option<ProxyUrl>,
    /// With --format, where the sandbox sees ca-bundle.pem [default: in the state folder]
    #[arg(long, env = "KEYSTILE_BUNDLE_PATH", value_name = "PATH")]
    bundle_path: Option<PathBuf>,
}

/// The fields of the gateway's response that this command uses.
#[derive(Deserialize)]
struct CreateResponse {
    token: String,
    proxy_url: String,
    #[serde(default)]
    no_proxy: Vec<String>,
    placeholders: Vec<IssuedPlaceholder>,
}

#[derive(Deserialize)]
struct IssuedPlaceholder {
    env: Vec<String>,
    value: String,
}

pub fn run(args: SandboxArgs) -> anyhow::Result<Outcome> {
    let admin = &args.admin;
    run_and_print(async {
        Ok(match &args.command {
            SandboxCommand::Create(create) => create.run(admin).await?,
            SandboxCommand::List { role, label, json } => {
                let mut sandboxes = admin.client()?.list(&selection(role, label)).await?;
                if !json {
                    sandboxes.iter_mut().for_each(shorten_limits);
                }
                render_list(sandboxes, COLUMNS, *json)
            }
            SandboxCommand::Revoke {
                name: None,
                role,
                label,
            } => {
                let revoked = admin
                    .client()?
                    .call(Method::DELETE, &selection(role, label), None)
                    .await?;
                let items = revoked
                    .get("items")
                    .and_then(Value::as_array)
                    .into_iter()
                    .flatten();
                items
                    .map(|it| format!("revoked {}\n", field(it, "name")))
                    .collect()
            }
            SandboxCommand::Revoke {
                name: Some(name), ..
            } => {
                let path = format!("/v1/sandboxes/{}", percent_encode(name));
                let sandbox = admin.client()?.call(Method::DELETE, &path, None).await?;
                format!("revoked {}\n", field(&sandbox, "name"))
            }
            SandboxCommand::Reinstate { name } => {
                let path = format!("/v1/sandboxes/{}/reinstate", percent_encode(name));
                admin.client()?.call(Method::POST, &path, None).await?;
                format!("reinstated {}\n", printable(name))
            }
        })
    })
}

fn selection(role: &Option<String>, labels: &[(String, String)]) -> String {
    let mut query = form_urlencoded::Serializer::new(String::new());
    query.extend_pairs(role.iter().map(|role| ("role", role)));
    query.extend_pairs((labels.iter()).map(|(key, value)| ("label", format!("{key}={value}"))));
    format!("/v1/sandboxes?{}", query.finish())
}

impl CreateArgs {
    async fn run(&self, admin: &AdminFlags) -> anyhow::Result<String> {
        // Validate the flags first: failing after the sandbox is created would lose its token.
        let describes_sandbox = self.role.is_some() || self.name.is_some();
        let describes_sandbox = describes_sandbox
            || [&self.param, &self.limit, &self.label, &self.secret]
                .iter()
                .any(|it| !it.is_empty());
        ensure!(
            self.jwt_file.is_none() || !describes_sandbox,
            "a JWT has its own sandbox, so --jwt-file takes no --role, --name, --param, --limit, --label \
             or --secret, nor their KEYSTILE_ variables"
        );
        ensure!(
            !self.json || self.format.is_none(),
            "give either --json (KEYSTILE_JSON) or --format (KEYSTILE_FORMAT)"
        );
        let bundle = self.format.map(|_| self.bundle(admin)).transpose()?;
        let mut response = self.send_request(admin).await?;
        let mut issued = CreateResponse::deserialize(&response)?;
        if let Some(advertise) = &self.advertise {
            let login = format!("sandbox:{}", issued.token);
            issued.proxy_url = advertise.with_login(Some(login)).to_string();
            if let Some(proxy_url) = response.get_mut("proxy_url") {
                *proxy_url = issued.proxy_url.as_str().into();
            }
        }
        if let Some((format, bundle)) = self.format.zip(bundle) {
            let placeholders: Vec<_> = (issued.placeholders.into_iter())
                .map(|IssuedPlaceholder { env, value }| Placeholder { env, value })
                .collect();
            let proxy = issued.proxy_url.parse()?;
            let direct = Vec::from_iter(issued.no_proxy.iter().map(String::as_str));
            return format.render(&variables(&proxy, &direct, &bundle, &placeholders)?);
        }
        if self.json {
            return Ok(render_json(&response));
        }
        let line = |name: &str| format!("{name:12}{}\n", field(&response, name));
        let shown = ["name", "id", "role", "expires_at", "token", "proxy_url"];
        Ok(shown.map(line).concat())
    }

    async fn send_request(&self, admin: &AdminFlags) -> anyhow::Result<Value> {
        let ttl = (self.ttl).map(|ttl| humantime::format_duration(ttl).to_string());
        if let Some(path) = &self.jwt_file {
            let client = admin.client_with_token_in(path)?;
            return client.post("/v1/exchange", json!({ "ttl": ttl })).await;
        }
        let body = json!({
            "role": self.role, "name": self.name, "ttl": ttl,
            "params": pairs("--param", &self.param)?, "limits": pairs("--limit", &self.limit)?,
            "labels": pairs("--label", &self.label)?, "secrets": read_secrets(&self.secret)?,
        });
        admin.client()?.post("/v1/sandboxes", body).await
    }

    fn bundle(&self, admin: &AdminFlags) -> anyhow::Result<PathBuf> {
        let path = match &self.bundle_path {
            Some(path) => path.clone(),
            None => admin.state.dir()?.join(tls::BUNDLE_FILE),
        };
        ensure!(path.is_absolute(), "--bundle-path must be absolute");
        ensure!(
            self.bundle_path.is_some() || path.exists(),
            "there is no {}; pass --bundle-path to say where the sandbox sees it",
            path.display()
        );
        Ok(path)
    }
}

fn pairs(flag: &str, given: &[String]) -> anyhow::Result<BTreeMap<String, String>> {
    let mut pairs = BTreeMap::new();
    for pair in given {
        let (name, value) =
            (pair.split_once('=')).with_context(|| format!("{flag} takes NAME=VALUE"))?;
        let earlier = pairs.insert(name.into(), value.into());
        let name = printable(name);
        ensure!(earlier.is_none(), "{flag} gives `{name}` twice");
    }
    Ok(pairs)
}

/// No error quotes an argument, which could be a value that was given in place of its file.
fn read_secrets(given: &[String]) -> anyhow::Result<BTreeMap<&str, String>> {
    let files = given
        .iter()
        .map(|pair| pair.split_once('=').filter(|it| !it.1.is_empty()));
    let files: Option<Vec<_>> = files.collect();
    let files = files.context("--secret takes NAME=FILE, or NAME=- for standard input")?;
    let from_input = files.iter().filter(|(_, file)| *file == "-").count();
    ensure!(
        from_input <= 1,
        "only one --secret can be read from standard input"
    );
    let mut values = BTreeMap::new();
    for (position, (name, file)) in (1..).zip(files) {
        let value = match file {
            "-" => read_input(),
            _ => text_file::read(file.as_ref(), SECRET_FILE_LIMIT),
        };
        let value = value.with_context(|| {
            format!("cannot read the file of --secret number {position} (it takes a file, never the value itself)")
        })?;
        ensure!(
            values.insert(name, value).is_none(),
            "--secret gives one name twice"
        );
    }
    Ok(values)
}

fn read_input() -> io::Result<String> {
    let mut bytes = Vec::new();
    (io::stdin().take(SECRET_FILE_LIMIT + 1)).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > SECRET_FILE_LIMIT {
        return Err(io::ErrorKind::FileTooLarge.into());
    }
    text_file::decode(&bytes)
}

/// Replaces each limit with its summary, which fits in a table.
fn shorten_limits(sandbox: &mut Value) {
    let limits = sandbox.get_mut("limits").and_then(Value::as_array_mut);
    for limit in limits.into_iter().flatten() {
        *limit = field(limit, "summary").into();
    }
}
