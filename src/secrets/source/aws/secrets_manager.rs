//! A secret's current value from AWS Secrets Manager.

use anyhow::{Context, anyhow, bail};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use bytes::Bytes;
use http::Response;
use serde_json::{Value, json};

use super::client::{AwsClient, aws_error};
use crate::common::Secret;
use crate::secrets::sigv4::AwsKeys;

/// `id` is a name or an ARN. With `field`, the value must be a JSON object that has it.
pub async fn get(
    client: &AwsClient,
    keys: &AwsKeys,
    id: &str,
    field: Option<&str>,
) -> anyhow::Result<Secret> {
    let headers = [
        ("content-type", "application/x-amz-json-1.1"),
        ("x-amz-target", "secretsmanager.GetSecretValue"),
    ];
    let body = json!({ "SecretId": id }).to_string();
    let response = client.post("secretsmanager", Some(keys), &headers, body);
    parse_response(&response.await?, field)
}

pub(super) fn parse_response(
    response: &Response<Bytes>,
    field: Option<&str>,
) -> anyhow::Result<Secret> {
    let parsed: Value = serde_json::from_slice(response.body()).unwrap_or_default();
    let text = |name| parsed.get(name).and_then(Value::as_str);
    if !response.status().is_success() {
        // The type may come with its namespace: `com.amazonaws.secretsmanager#DecryptionFailure`.
        let code = text("__type").and_then(|kind| kind.rsplit('#').next());
        return Err(aws_error(response.status(), code));
    }
    let value = match (text("SecretString"), text("SecretBinary")) {
        (Some(value), _) => value.to_owned(),
        (None, Some(encoded)) => (STANDARD.decode(encoded).ok())
            .and_then(|bytes| String::from_utf8(bytes).ok())
            .context("the secret's binary value is not UTF-8 text")?,
        (None, None) => bail!("the reply holds no secret value"),
    };
    let Some(field) = field else {
        return Ok(Secret::new(value));
    };
    let object: Value = serde_json::from_str(value.trim_start_matches('\u{feff}'))
        .map_err(|_| anyhow!("the secret's value is not JSON, so it has no fields"))?;
    (object.get(field).and_then(Value::as_str).map(Secret::new))
        .with_context(|| format!("the secret's value has no text in the field `{field}`"))
}
