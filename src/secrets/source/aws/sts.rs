//! Temporary keys from the Security Token Service.

use std::time::{Duration, SystemTime};

use anyhow::{Context, anyhow, bail};
use serde::Deserialize;

use super::client::{AwsClient, aws_error};
use crate::common::Secret;
use crate::secrets::sigv4::AwsKeys;
use crate::secrets::source::http_client;

pub struct RoleRequest {
    pub arn: String,
    /// Any text. It is adjusted to the characters and length that STS accepts.
    pub session_name: String,
    pub duration: Option<Duration>,
    /// For `assume_role` only.
    pub external_id: Option<String>,
    /// A policy document in JSON. It and `policy_arns` can only narrow what the role may do.
    pub policy: Option<String>,
    pub policy_arns: Vec<String>,
}

#[derive(Deserialize)]
struct StsResponse {
    #[serde(rename = "AssumeRoleResult", alias = "AssumeRoleWithWebIdentityResult")]
    result: Option<StsResult>,
    #[serde(rename = "Error")]
    error: Option<StsError>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct StsResult {
    credentials: StsCredentials,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct StsCredentials {
    access_key_id: String,
    secret_access_key: String,
    session_token: String,
    expiration: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct StsError {
    code: String,
    #[serde(default)]
    message: String,
}

/// Returns the role's keys and their expiry.
pub async fn assume_role(
    client: &AwsClient,
    keys: &AwsKeys,
    role: &RoleRequest,
) -> anyhow::Result<(AwsKeys, SystemTime)> {
    let external_id = role.external_id.as_deref().map(|id| ("ExternalId", id));
    call(client, Some(keys), form("AssumeRole", role, external_id)).await
}

/// Like `assume_role`, but authenticated only by an OpenID Connect token.
#[expect(clippy::disallowed_methods, reason = "exchanged for keys")]
pub async fn web_identity(
    client: &AwsClient,
    token: &Secret,
    role: &RoleRequest,
) -> anyhow::Result<(AwsKeys, SystemTime)> {
    let token = Some(("WebIdentityToken", token.expose()));
    let form = form("AssumeRoleWithWebIdentity", role, token);
    call(client, None, form).await
}

async fn call(
    client: &AwsClient,
    keys: Option<&AwsKeys>,
    form: String,
) -> anyhow::Result<(AwsKeys, SystemTime)> {
    let headers = [("content-type", "application/x-www-form-urlencoded")];
    parse_response(&client.post("sts", keys, &headers, form).await?)
}

pub(super) fn form(action: &str, role: &RoleRequest, proof: Option<(&str, &str)>) -> String {
    let mut form = form_urlencoded::Serializer::new(String::new());
    form.append_pair("Action", action)
        .append_pair("Version", "2011-06-15")
        .append_pair("RoleArn", &role.arn)
        .append_pair("RoleSessionName", &session_name(&role.session_name))
        .extend_pairs(proof)
        .extend_pairs(role.policy.iter().map(|policy| ("Policy", policy)));
    if let Some(duration) = role.duration {
        form.append_pair("DurationSeconds", &duration.as_secs().to_string());
    }
    for (arn, number) in role.policy_arns.iter().zip(1..) {
        form.append_pair(&format!("PolicyArns.member.{number}.arn"), arn);
    }
    form.finish()
}

/// STS takes 2 to 64 characters of `\w+=,.@-`.
fn session_name(wanted: &str) -> String {
    let fits = |c: char| c.is_ascii_alphanumeric() || "_+=,.@-".contains(c);
    let name: String = (wanted.chars().take(64))
        .map(|c| if fits(c) { c } else { '-' })
        .collect();
    format!("{name:-<2}")
}

pub(super) fn parse_response(
    response: &http::Response<bytes::Bytes>,
) -> anyhow::Result<(AwsKeys, SystemTime)> {
    if !response.status().is_success() {
        return Err(rejection(response));
    }
    let given = (parse(response).and_then(|response| response.result))
        .context("the reply from STS holds no credentials")?
        .credentials;
    let expiry = http_client::parse_rfc3339(given.expiration.trim())
        .context("the reply from STS has no valid expiry")?;
    // AWS's own examples wrap the token over several lines.
    let unwrapped = |text: String| text.split_whitespace().collect::<String>();
    let [id, key] = [given.access_key_id, given.secret_access_key].map(unwrapped);
    let token = unwrapped(given.session_token);
    if [&id, &key, &token].iter().any(|text| text.is_empty()) {
        bail!("the reply from STS holds an empty key");
    }
    let keys = AwsKeys {
        access_key_id: id,
        secret_access_key: Secret::new(key),
        session_token: Some(Secret::new(token)),
    };
    Ok((keys, expiry))
}

/// STS has one code for every bad parameter, so only its message tells a `duration` that is too long.
pub fn rejection(response: &http::Response<bytes::Bytes>) -> anyhow::Error {
    let error = parse(response).and_then(|parsed| parsed.error);
    let rejection = aws_error(response.status(), error.as_ref().map(|it| &*it.code));
    let says = |words| error.as_ref().is_some_and(|it| it.message.contains(words));
    if says("role chaining") {
        anyhow!(
            "{rejection}: a role that is assumed with another role's keys lasts 1h at most; \
             lower `duration`"
        )
    } else if says("MaxSessionDuration") {
        anyhow!("{rejection}: `duration` is longer than the role's MaxSessionDuration")
    } else {
        rejection
    }
}

/// The parser's own errors quote the text.
fn parse(response: &http::Response<bytes::Bytes>) -> Option<StsResponse> {
    quick_xml::de::from_reader(response.body().as_ref()).ok()
}
