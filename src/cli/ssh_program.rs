//! This program as git's `gpg.ssh.program` under `run.sign`. git calls it as it would `ssh-keygen`,
//! with `-Y` and an operation. The gateway signs, and `ssh-keygen` does the rest.

use std::ffi::OsString;
use std::num::NonZeroUsize;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow, bail};
use bytes::Bytes;
use http::{Request, StatusCode, Uri};
use serde_json::Value;

use super::{Outcome, runtime};
use crate::common::text;
use crate::net::tls::TrustRoots;
use crate::net::upstream::{ApiClient, Dialer, ParentProxy};
use crate::proxy::INTERNAL_HOST;
use crate::sandbox::process::PROXY_PORT;

/// A long rebase may sign faster than a sandbox may call the gateway.
const MAX_ATTEMPTS: usize = 30;

pub fn is_called(args: &[OsString]) -> bool {
    args.first().is_some_and(|first| first == "-Y")
}

pub fn run(args: &[OsString]) -> anyhow::Result<Outcome> {
    let file = match args {
        [_, operation, options @ .., file] if operation == "sign" => {
            if !options.windows(2).any(|pair| pair == ["-n", "git"]) {
                bail!("the gateway signs only for git, with `-n git`");
            }
            file
        }
        _ => {
            return Err(Command::new("ssh-keygen").args(args).exec())
                .context("cannot run ssh-keygen");
        }
    };
    let object = std::fs::read(file).with_context(|| Path::new(file).display().to_string())?;
    let signature = runtime::block_on(NonZeroUsize::MIN, ask_gateway(object.into()))?;
    let mut output = file.clone();
    output.push(".sig");
    std::fs::write(output, signature)?;
    Ok(Outcome::Yes)
}

async fn ask_gateway(object: Bytes) -> anyhow::Result<String> {
    let proxy = std::env::var("http_proxy").unwrap_or(format!("http://127.0.0.1:{PROXY_PORT}"));
    let proxy = proxy
        .parse()
        .map_err(|why: &str| anyhow!("http_proxy: {why}"))?;
    let proxy = ParentProxy::new(proxy, None, &[]).map_err(|why| anyhow!(why))?;
    let dialer = Arc::new(Dialer::new(
        TrustRoots::none(),
        None,
        Some(proxy),
        Vec::new(),
    ));
    let url: Uri = format!("http://{INTERNAL_HOST}/v1/sign").parse()?;
    #[expect(clippy::disallowed_methods, reason = "the sandbox's own gateway")]
    let client = ApiClient::new(dialer, &url, Vec::new())?;

    for _ in 0..MAX_ATTEMPTS {
        let response = client.call(Request::post(&url).body(object.clone())?).await;
        let response = response.context("cannot reach the gateway, which holds the signing key")?;
        if response.status() == StatusCode::TOO_MANY_REQUESTS {
            tokio::time::sleep(Duration::from_secs(1)).await;
            continue;
        }
        let answer: Value = serde_json::from_slice(response.body()).unwrap_or_default();
        let field = |pointer| answer.pointer(pointer).and_then(Value::as_str);
        return field("/signature").map(String::from).with_context(|| {
            text::printable(field("/error/message").unwrap_or("the gateway gave no signature"))
        });
    }
    bail!("the gateway gets too many calls from this sandbox")
}
