//! A secret that a program prints. No shell is involved.

use std::future::ready;
use std::process::Stdio;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::{Context, anyhow, ensure};
use futures_util::future::BoxFuture;
use rustix::process::{Pid, Signal, kill_process_group};
use serde_json::Value;
use tokio::io::AsyncReadExt;
use tokio::process::Child;

use super::{
    FetchContext, SecretSource, SourceFuture, SourceKind, http_client, json_fields, trimmed,
};
use crate::common::Params;
use crate::secrets::CommandSpec;
use crate::secrets::lease::{FOREVER, FetchedSecret, Validity};
use crate::secrets::template::ParamSyntax;

const MAX_OUTPUT: usize = 64 * 1024;
const DEFAULT_TTL: Duration = Duration::from_secs(600);

pub struct CommandSource {
    pub spec: CommandSpec,
    pub fields: Vec<String>,
    pub ttl: Option<Duration>,
}

/// Kills the child's whole process group on drop, unless the child has exited.
struct ProcessGroupGuard(Child);

impl SecretSource for CommandSource {
    fn kind(&self) -> BoxFuture<'_, SourceKind> {
        Box::pin(ready(SourceKind::Stored))
    }

    fn fetch<'a>(&'a self, context: &'a FetchContext<'a>) -> SourceFuture<'a, FetchedSecret> {
        Box::pin(async {
            let requested_at = SystemTime::now();
            let ttl = self.ttl.unwrap_or(DEFAULT_TTL);
            let output = run(&self.spec, context.params()).await;
            (output.and_then(|output| parse_output(&output, &self.fields, requested_at, ttl)))
                .with_context(|| format!("the command `{}`", self.spec.program.display()))
        })
    }
}

/// Returns the program's output.
pub async fn run(spec: &CommandSpec, params: &Params) -> anyhow::Result<String> {
    let arguments = (spec.arguments.iter()).map(|text| text.fill(params, ParamSyntax::Argument));
    let child = tokio::process::Command::new(&spec.program)
        .args(arguments.collect::<Result<Vec<_>, _>>()?)
        .current_dir(&spec.folder)
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        // A program may print a secret there that we do not know, and so cannot mask.
        .stderr(Stdio::null())
        .process_group(0)
        .spawn();
    let mut group = ProcessGroupGuard(child.context("cannot start it")?);
    let output = async {
        let mut bytes = Vec::new();
        let stdout = group.0.stdout.take().context("it has no output")?;
        (stdout.take(MAX_OUTPUT as u64 + 1).read_to_end(&mut bytes)).await?;
        ensure!(bytes.len() <= MAX_OUTPUT, "it printed more than 64 KiB");
        let status = group.0.wait().await?;
        ensure!(
            status.success(),
            "it failed ({status}); run it by hand to see why"
        );
        let (text, _, malformed) = encoding_rs::UTF_8.decode(&bytes);
        ensure!(!malformed, "its output is not UTF-8");
        Ok(text.into_owned())
    };
    let limit = humantime::format_duration(spec.timeout);
    (tokio::time::timeout(spec.timeout, output).await)
        .map_err(|_| anyhow!("it did not end within {limit}"))?
}

impl Drop for ProcessGroupGuard {
    fn drop(&mut self) {
        // `id` is `None` once the child is reaped, so this cannot be another process's id.
        if let Some(pid) = (self.0.id()).and_then(|id| Pid::from_raw(id.try_into().ok()?)) {
            let _ = kill_process_group(pid, Signal::KILL);
        }
    }
}

fn parse_output(
    output: &str,
    fields: &[String],
    requested_at: SystemTime,
    ttl: Duration,
) -> anyhow::Result<FetchedSecret> {
    if !fields.is_empty() {
        let json = json_fields::parse(output)?;
        let fields = json_fields::several(&json, fields)?;
        return Ok(FetchedSecret::new(
            fields,
            validity(&json, requested_at, ttl)?,
        ));
    }
    let json = serde_json::from_str::<Value>(output).ok();
    // A service-account file is JSON too, and is the value as a whole.
    let Some(json) = json.filter(|json| json.is_object() && json.get("private_key").is_none())
    else {
        return trimmed(output).map(|value| FetchedSecret::new(value, Validity::from_ttl(ttl)));
    };
    let value = ["/value", "/token", "/access_token"]
        .into_iter()
        .find_map(|pointer| http_client::secret_at(&json, pointer).ok())
        .context(
            "its JSON has no text in `value`, `token` or `access_token`; name others in `fields`",
        )?;
    Ok(FetchedSecret::new(
        value,
        validity(&json, requested_at, ttl)?,
    ))
}

fn validity(json: &Value, requested_at: SystemTime, ttl: Duration) -> anyhow::Result<Validity> {
    let given = |name| json.get(name).filter(|value| !value.is_null());
    Ok(if let Some(ends) = given("expires_at") {
        let since_1970 =
            http_client::seconds_at(json, "/expires_at").filter(|since| *since < FOREVER);
        let ends = (since_1970.map(|since| UNIX_EPOCH + since))
            .or_else(|| http_client::parse_rfc3339(ends.as_str()?));
        Validity::until(ends.context("`expires_at` is neither RFC 3339 nor seconds since 1970")?)
    } else if given("expires_in").is_some() {
        let life = http_client::seconds_at(json, "/expires_in");
        Validity::from_lifetime(requested_at, life.context("`expires_in` is not a number")?)
    } else if let Some(ends) = given("Expiration") {
        // As AWS's `credential_process` states it.
        let ends = ends.as_str().and_then(http_client::parse_rfc3339);
        Validity::until(ends.context("`Expiration` is not a time in RFC 3339")?)
    } else {
        Validity::from_ttl(ttl)
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::common::Secret;

    /// The value, and its expiry in minutes since 1970.
    fn parse(output: &str) -> Option<(Secret, Option<u64>)> {
        let fetched = parse_output(output, &[], UNIX_EPOCH, DEFAULT_TTL).ok()?;
        let seconds = |ends: SystemTime| ends.duration_since(UNIX_EPOCH).unwrap().as_secs_f64();
        let minutes = |ends| seconds(ends).round() as u64 / 60;
        let ends = fetched.validity.expires_at.map(minutes);
        Some((fetched.fields.primary_value().clone(), ends))
    }

    #[test]
    fn output_is_plain_or_json_with_an_expiry() {
        let minutes = Some(3_000_000_030 / 60);
        let with_date = r#"{"token":"1234","expires_at":"2065-01-24T06:20:30+01:00"}"#;
        for (output, ends) in [
            ("1234\r\n", None),
            (r#"{"value":"1234","expires_at":null}"#, None),
            (r#"{"access_token":"1234","expires_in":"120"}"#, Some(2)),
            (r#"{"token":"1234","expires_at":3000000030}"#, minutes),
            (with_date, minutes),
        ] {
            assert_eq!(parse(output), Some((Secret::new("1234"), ends)), "{output}");
        }
    }

    #[test]
    fn json_that_is_unclear_is_refused() {
        for output in [
            r#"{"error":"not signed in"}"#,
            r#"{"value":"1234","expires_at":"tomorrow"}"#,
            r#"{"value":"1234","expires_at":3000000030000}"#,
            r#"{"value":"1234","expires_in":"1h"}"#,
        ] {
            assert_eq!(parse(output), None, "{output}");
        }
    }
}
