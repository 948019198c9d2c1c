//! The flags that find a running gateway, and a client of its admin API.

use std::fmt;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, ensure};
use bytes::Bytes;
use http::header::{AUTHORIZATION, CONTENT_TYPE};
use http::{HeaderValue, Method, Request, StatusCode, Uri};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::Value;

use super::flags::StateFlags;
use super::{Outcome, runtime};
use crate::admin::{Signpost, TOKEN_FILE};
use crate::text::{self, printable};
use crate::tls::{self, Trust};
use crate::upstream::{Api, Dialer};

const TOKEN_VARIABLE: &str = "KEYSTILE_ADMIN_TOKEN";
const MAX_TOKEN_FILE: u64 = 64 * 1024;
const DEFAULT: &str = "127.0.0.1:9901";
const SHAPE: &str = "--admin takes HOST:PORT or a URL such as https://gateway:9901";

#[derive(Clone, clap::Args)]
pub struct AdminFlags {
    /// The gateway's admin listener: HOST:PORT, or an https URL [default: 127.0.0.1:9901]
    #[arg(long, env = "KEYSTILE_ADMIN", value_name = "ADDR", global = true)]
    admin: Option<String>,
    /// CA of the admin listener's certificate, beside the system's
    #[arg(
        long,
        env = "KEYSTILE_ADMIN_CA_FILE",
        value_name = "FILE",
        global = true
    )]
    admin_ca_file: Option<PathBuf>,
    /// File with an operator's token [default: the variable KEYSTILE_ADMIN_TOKEN, else admin-token
    /// in the state folder]
    #[arg(
        long,
        env = "KEYSTILE_ADMIN_TOKEN_FILE",
        value_name = "FILE",
        global = true
    )]
    admin_token_file: Option<PathBuf>,
    #[command(flatten)]
    pub state: StateFlags,
}

pub struct Client {
    api: Api,
    /// Without a final slash.
    base: String,
    authorization: HeaderValue,
}

/// The gateway's answer to a call that it did not carry out.
#[derive(Debug)]
struct Declined {
    status: StatusCode,
    message: String,
}

impl AdminFlags {
    /// A client that acts as the operator.
    pub fn client(&self) -> anyhow::Result<Client> {
        let variable = std::env::var(TOKEN_VARIABLE).ok();
        match (
            &self.admin_token_file,
            variable.filter(|token| !token.is_empty()),
        ) {
            (Some(path), _) => self.client_with_token_in(path),
            (None, Some(token)) => self.client_with(&token),
            (None, None) => {
                let token = read_token(&self.state.dir()?.join(TOKEN_FILE));
                self.client_with(&token.context(
                    "found no admin token; pass the gateway's --state-dir, or --admin-token-file",
                )?)
            }
        }
    }

    /// The same for work that any gateway of the state folder can do.
    pub fn client_of_any(&self) -> anyhow::Result<Client> {
        let admin = self
            .admin
            .clone()
            .or_else(|| Signpost::find(&self.state.dir().ok()?));
        Self {
            admin,
            ..self.clone()
        }
        .client()
    }

    pub fn client_with_token_in(&self, path: &Path) -> anyhow::Result<Client> {
        self.client_with(&read_token(path)?)
    }

    fn client_with(&self, token: &str) -> anyhow::Result<Client> {
        let mut authorization = HeaderValue::try_from(format!("Bearer {}", token.trim()))
            .context("a token is one line of text")?;
        authorization.set_sensitive(true);
        let base = self.base()?;
        ensure!(
            self.admin_ca_file.is_none() || base.starts_with("https://"),
            "with --admin-ca-file, --admin must be an https URL"
        );
        let url: Uri = base.parse().ok().context(SHAPE)?;
        let roots = self.admin_ca_file.as_deref().map(tls::read_certificates);
        let dialer = Arc::new(Dialer::new(Trust::system(&[]), None, None, Vec::new()));
        let api = Api::new(dialer, &url, roots.transpose()?.unwrap_or_default());
        Ok(Client {
            api: api.ok().context(SHAPE)?,
            base,
            authorization,
        })
    }

    fn base(&self) -> anyhow::Result<String> {
        let given = self
            .admin
            .as_deref()
            .unwrap_or(DEFAULT)
            .trim_end_matches('/');
        let Ok(mut address) = given.parse::<SocketAddr>() else {
            let scheme = if given.contains("://") { "" } else { "http://" };
            return Ok(format!("{scheme}{given}"));
        };
        ensure!(
            address.port() != 0,
            "--admin needs the port that `serve` printed"
        );
        // `serve` reads the same variable, and a listener on every address is reached on loopback.
        if address.ip().is_unspecified() {
            address.set_ip(match address {
                SocketAddr::V4(_) => Ipv4Addr::LOCALHOST.into(),
                SocketAddr::V6(_) => Ipv6Addr::LOCALHOST.into(),
            });
        }
        Ok(format!("http://{address}"))
    }
}

fn read_token(path: &Path) -> anyhow::Result<String> {
    text::read(path, MAX_TOKEN_FILE).with_context(|| format!("cannot read {}", path.display()))
}

/// Runs a command's calls. Its answer is no if the thing to change is missing or in the way.
pub fn talk(calls: impl Future<Output = anyhow::Result<()>>) -> anyhow::Result<Outcome> {
    let Err(error) = runtime::block_on(NonZeroUsize::MIN, calls) else {
        return Ok(Outcome::Yes);
    };
    match error
        .downcast_ref::<Declined>()
        .map(|declined| declined.status)
    {
        Some(StatusCode::NOT_FOUND | StatusCode::CONFLICT) => {
            eprintln!("{error}");
            Ok(Outcome::No)
        }
        _ => Err(error),
    }
}

impl Client {
    /// The reply's JSON, which is null if it has no body.
    pub async fn call(
        &self,
        method: Method,
        path: &str,
        body: Option<Value>,
    ) -> anyhow::Result<Value> {
        let base = &self.base;
        let request = Request::builder()
            .method(method)
            .uri(format!("{base}{path}"))
            .header(AUTHORIZATION, &self.authorization)
            .header(CONTENT_TYPE, "application/json")
            .body(body.map_or_else(Bytes::new, |body| body.to_string().into()))?;
        let reply = (self.api.call(request).await)
            .with_context(|| format!("cannot reach the gateway at {base} (--admin)"))?;
        let status = reply.status();
        if status == StatusCode::NO_CONTENT {
            return Ok(Value::Null);
        }
        let foreign = || format!("{base} answered {status}, and not as an admin listener does");
        let json: Value = serde_json::from_slice(reply.body())
            .ok()
            .with_context(foreign)?;
        if status.is_success() {
            return Ok(json);
        }
        let message = json.pointer("/error/message").and_then(Value::as_str);
        let message = printable(message.with_context(foreign)?);
        Err(Declined { status, message }.into())
    }

    /// Every item of a list, over all its pages.
    pub async fn list(&self, path: &str) -> anyhow::Result<Vec<Value>> {
        #[derive(serde::Deserialize)]
        struct Page {
            items: Vec<Value>,
            next: Option<String>,
        }
        let (mut items, mut next) = (Vec::new(), Some(String::new()));
        while let Some(after) = next {
            let path = format!("{path}?after={}", segment(&after));
            let page: Page = serde_json::from_value(self.call(Method::GET, &path, None).await?)?;
            items.extend(page.items);
            next = page.next;
        }
        Ok(items)
    }
}

/// Text as one segment of a path, or one value of a query.
pub fn segment(text: &str) -> impl fmt::Display {
    utf8_percent_encode(text, NON_ALPHANUMERIC)
}

/// One field of a reply, fit for a terminal.
pub fn field(item: &Value, name: &str) -> String {
    match item.get(name) {
        Some(Value::String(text)) => printable(text),
        Some(Value::Object(fields)) if !fields.is_empty() => {
            let pair =
                |(key, value): (_, &Value)| format!("{key}={}", value.as_str().unwrap_or("?"));
            printable(&fields.iter().map(pair).collect::<Vec<_>>().join(","))
        }
        Some(Value::Array(items)) if items.first().is_some_and(Value::is_string) => printable(
            &items
                .iter()
                .filter_map(Value::as_str)
                .collect::<Vec<_>>()
                .join(","),
        ),
        _ => "-".into(),
    }
}

/// A list as a JSON array, or as a table of the fields in `columns`.
pub fn render_list(items: Vec<Value>, columns: &[&str], json: bool) -> String {
    if json {
        return format!("{:#}\n", Value::Array(items));
    }
    let row = |item| columns.iter().map(|name| field(item, name)).collect();
    let mut rows: Vec<Vec<String>> = vec![columns.iter().map(|name| name.to_uppercase()).collect()];
    rows.extend(items.iter().map(row));
    let width = |column: usize| {
        let cells = rows.iter().filter_map(|row| row.get(column));
        cells.map(|cell| cell.chars().count()).max().unwrap_or(0)
    };
    let widths: Vec<_> = (0..columns.len()).map(width).collect();
    let line = |row: &Vec<String>| {
        let cells = row.iter().zip(&widths);
        let padded: String = cells
            .map(|(cell, &width)| format!("{cell:width$}  "))
            .collect();
        format!("{}\n", padded.trim_end())
    };
    rows.iter().map(line).collect()
}

impl fmt::Display for Declined {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Declined {}
