//! A profile's `credential_process`. The SDK would run it in the working folder, which under `run`
//! is the sandbox's, with the terminal as its input and no limit on time or output.

use std::time::Duration;

use anyhow::{Context, ensure};
use aws_credential_types::Credentials;
use serde::Deserialize;

use crate::common::Params;
use crate::secrets::source::{command, http_client};
use crate::secrets::{CommandSpec, Template};

/// Long enough for a password manager to ask its user.
const TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct ProcessOutput {
    version: u8,
    access_key_id: String,
    secret_access_key: String,
    session_token: Option<String>,
    expiration: Option<String>,
}

/// As in the AWS CLI, the line is split into words and no shell is involved.
pub async fn credentials(line: &str) -> anyhow::Result<Credentials> {
    let words = shlex::split(line).unwrap_or_default();
    let (program, arguments) =
        (words.split_first()).context("it is empty, or has an open quote")?;
    ensure!(
        program.starts_with('/') || !program.contains('/'),
        "give its program's path in full; `~` and variables are not expanded"
    );
    let spec = CommandSpec {
        program: program.into(),
        arguments: arguments.iter().map(|it| Template::literal(it)).collect(),
        folder: "/".into(),
        timeout: TIMEOUT,
    };
    parse_output(&command::run(&spec, &Params::new()).await?)
}

fn parse_output(output: &str) -> anyhow::Result<Credentials> {
    // The parser's own errors quote the text.
    let output = (serde_json::from_str::<ProcessOutput>(output).ok())
        .filter(|output| output.version == 1)
        .context("it must print JSON with `Version: 1`, `AccessKeyId` and `SecretAccessKey`")?;
    let given = |text: Option<String>| text.filter(|text| !text.is_empty());
    let expiry = given(output.expiration)
        .map(|text| http_client::parse_rfc3339(&text).context("its `Expiration` is not RFC 3339"));
    Ok(Credentials::new(
        output.access_key_id,
        output.secret_access_key,
        given(output.session_token),
        expiry.transpose()?,
        "credential_process",
    ))
}
