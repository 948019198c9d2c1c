//! A secret's current value from AWS Secrets Manager.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use bytes::Bytes;
use http::Response;
use serde_json::{Value, json};

use super::{Endpoint, Error, Keys};
use crate::common::secret::Secret;

/// `id` is a name or an ARN. With `field`, the value must be a JSON object that has it.
pub async fn get(
    endpoint: &Endpoint,
    keys: &Keys,
    id: &str,
    field: Option<&str>,
) -> Result<Secret, Error> {
    let headers = [
        ("content-type", "application/x-amz-json-1.1"),
        ("x-amz-target", "secretsmanager.GetSecretValue"),
    ];
    let body = json!({ "SecretId": id }).to_string();
    let reply = endpoint.post("secretsmanager", Some(keys), &headers, body);
    read(&reply.await?, field)
}

pub(super) fn read(reply: &Response<Bytes>, field: Option<&str>) -> Result<Secret, Error> {
    let parsed: Value = serde_json::from_slice(reply.body()).unwrap_or_default();
    let text = |name| parsed.get(name).and_then(Value::as_str);
    if !reply.status().is_success() {
        // The type may come with its namespace: `com.amazonaws.secretsmanager#DecryptionFailure`.
        let code = text("__type").and_then(|kind| kind.rsplit('#').next());
        return Err(Error::refused(reply.status(), code));
    }
    let value = match (text("SecretString"), text("SecretBinary")) {
        (Some(value), _) => value.to_owned(),
        (None, Some(encoded)) => (STANDARD.decode(encoded).ok())
            .and_then(|bytes| String::from_utf8(bytes).ok())
            .ok_or(Error::Reply("the secret's binary value is not UTF-8 text"))?,
        (None, None) => return Err(Error::Reply("the reply holds no secret value")),
    };
    let Some(field) = field else {
        return Ok(Secret::new(value));
    };
    let object: Value = serde_json::from_str(value.trim_start_matches('\u{feff}'))
        .map_err(|_| Error::Reply("the secret's value is not JSON, so it has no fields"))?;
    (object.get(field).and_then(Value::as_str).map(Secret::new))
        .ok_or_else(|| Error::NoField(field.to_owned()))
}
