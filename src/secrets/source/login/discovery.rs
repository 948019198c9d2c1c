//! Finds an authorization server and its endpoints, as MCP's authorization specification says.

use anyhow::{Context, anyhow, bail, ensure};
use http::Request;
use http::header::{ACCEPT, CONTENT_TYPE};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use url::Url;

use super::challenge::bearer_parameter;
use super::servers::{LoginServers, https_url};
use crate::secrets::LoginSpec;

const PING: &str = r#"{"jsonrpc":"2.0","id":1,"method":"ping"}"#;
const OFFLINE_ACCESS: &str = "offline_access";

/// Where to sign in, and what to ask for.
pub struct LoginPlan {
    pub server: ServerMetadata,
    pub scopes: Vec<String>,
    /// RFC 8707.
    pub resource: Option<String>,
}

/// RFC 8414 §2. For a server that is not discovered, the policy supplies it.
#[derive(Default, Deserialize)]
pub struct ServerMetadata {
    pub issuer: Option<String>,
    pub authorization_endpoint: Option<String>,
    pub device_authorization_endpoint: Option<String>,
    pub token_endpoint: String,
    pub registration_endpoint: Option<String>,
    pub revocation_endpoint: Option<String>,
    pub scopes_supported: Option<Vec<String>>,
    pub grant_types_supported: Option<Vec<String>>,
    pub token_endpoint_auth_methods_supported: Option<Vec<String>>,
    pub code_challenge_methods_supported: Option<Vec<String>>,
    pub authorization_response_iss_parameter_supported: Option<bool>,
}

/// RFC 9728 §2.
#[derive(Deserialize)]
struct ResourceMetadata {
    resource: String,
    authorization_servers: Vec<String>,
    scopes_supported: Option<Vec<String>>,
}

pub async fn plan(spec: &LoginSpec, servers: &LoginServers<'_>) -> anyhow::Result<LoginPlan> {
    let (mut scopes, mut resource) = (spec.scopes.clone(), spec.resource.clone());
    let server = match (&spec.token_url, &spec.mcp) {
        (Some(token_url), _) => ServerMetadata {
            issuer: spec.issuer.clone(),
            authorization_endpoint: spec.authorization_url.clone(),
            device_authorization_endpoint: spec.device_url.clone(),
            token_endpoint: token_url.clone(),
            revocation_endpoint: spec.revocation_url.clone(),
            code_challenge_methods_supported: Some(vec!["S256".into()]),
            ..ServerMetadata::default()
        },
        (None, Some(mcp)) => {
            let found = resource_metadata(mcp, servers).await?;
            let issuer = choose_issuer(&found.authorization_servers, spec.issuer.as_deref())?;
            let server = server_metadata(issuer, servers).await?;
            resource = Some(found.resource);
            if scopes.is_empty() {
                scopes = found.scopes_supported.unwrap_or_default();
            }
            server
        }
        (None, None) => {
            let issuer = spec.issuer.as_deref().context("it names no server")?;
            server_metadata(issuer, servers).await?
        }
    };
    // Alone, it would take the place of the server's default scopes.
    if lists(&server.scopes_supported, OFFLINE_ACCESS) == Some(true)
        && !scopes.is_empty()
        && !scopes.iter().any(|scope| scope == OFFLINE_ACCESS)
    {
        scopes.push(OFFLINE_ACCESS.into());
    }
    Ok(LoginPlan {
        server,
        scopes,
        resource,
    })
}

impl LoginPlan {
    /// The parameters that both kinds of authorization request have.
    pub fn parameters(&self) -> Vec<(&'static str, String)> {
        let scope = (!self.scopes.is_empty()).then(|| ("scope", self.scopes.join(" ")));
        let resource = self.resource.clone().map(|it| ("resource", it));
        scope.into_iter().chain(resource).collect()
    }

    pub fn is_offline(&self) -> bool {
        self.scopes.iter().any(|scope| scope == OFFLINE_ACCESS)
    }
}

/// `None` if the metadata has no such list.
pub fn lists(list: &Option<Vec<String>>, wanted: &str) -> Option<bool> {
    Some(list.as_ref()?.iter().any(|item| item == wanted))
}

/// The challenge's `scope`, if it has one, takes the place of `scopes_supported`.
async fn resource_metadata(
    mcp: &str,
    servers: &LoginServers<'_>,
) -> anyhow::Result<ResourceMetadata> {
    let url = https_url(mcp)?;
    let request = Request::post("/")
        .header(CONTENT_TYPE, "application/json")
        .header(ACCEPT, "application/json, text/event-stream");
    let response = servers.call(mcp, request, PING.into()).await?.0;
    let challenge = |name| bearer_parameter(response.headers(), name);
    let named = challenge("resource_metadata");
    let urls = match &named {
        Some(named) => vec![https_url(named)?.into()],
        None => resource_metadata_urls(&url),
    };
    let mut found = match first_document(&urls, servers).await? {
        Some(found) => found,
        None if named.is_some() => bail!("there is no resource metadata at {}", urls.concat()),
        // In MCP 2025-03-26 the server's own origin is its authorization server.
        None => ResourceMetadata {
            resource: mcp.into(),
            authorization_servers: vec![url.origin().ascii_serialization()],
            scopes_supported: None,
        },
    };
    ensure!(
        https_url(&found.resource).is_ok_and(|resource| covers(&resource, &url)),
        "the server's metadata is for the resource {}, not for {mcp}",
        found.resource
    );
    if let Some(scope) = challenge("scope").filter(|scope| !scope.is_empty()) {
        found.scopes_supported = Some(scope.split_whitespace().map(Into::into).collect());
    }
    Ok(found)
}

fn choose_issuer<'a>(listed: &'a [String], wanted: Option<&str>) -> anyhow::Result<&'a str> {
    let is_wanted = |issuer: &&String| wanted.is_none_or(|it| is_same_issuer(it, issuer));
    match (listed.iter().find(is_wanted), wanted) {
        (Some(issuer), _) => Ok(issuer),
        (None, None) => bail!("the MCP server names no authorization server"),
        (None, Some(wanted)) => bail!(
            "the MCP server signs in at {}, not at the policy's `issuer`, {wanted}",
            listed.join(" or ")
        ),
    }
}

async fn server_metadata(
    issuer: &str,
    servers: &LoginServers<'_>,
) -> anyhow::Result<ServerMetadata> {
    let urls = server_metadata_urls(&https_url(issuer)?);
    let found: ServerMetadata = first_document(&urls, servers).await?.ok_or_else(|| {
        anyhow!(
            "{issuer} has no authorization server metadata (tried {}); name the endpoints with \
             `authorization_url` and `token_url`",
            urls.join(", ")
        )
    })?;
    let stated = found.issuer.as_deref().unwrap_or("no issuer");
    ensure!(
        is_same_issuer(stated, issuer),
        "the metadata of {issuer} is for another issuer: it names {stated}"
    );
    let optional = [
        &found.authorization_endpoint,
        &found.device_authorization_endpoint,
        &found.registration_endpoint,
        &found.revocation_endpoint,
    ];
    for endpoint in (optional.into_iter().flatten()).chain([&found.token_endpoint]) {
        https_url(endpoint)?;
    }
    Ok(found)
}

/// A server's failure is not taken for a missing document. Redirects are not followed.
async fn first_document<T: DeserializeOwned>(
    urls: &[String],
    servers: &LoginServers<'_>,
) -> anyhow::Result<Option<T>> {
    for url in urls {
        let response = servers.call(url, Request::builder(), String::new()).await?;
        let status = response.status();
        ensure!(status < 500 && status != 429, "{url} answered {status}");
        // A web application may answer every path with a page.
        if status == 200 && response.0.body().is_object() {
            let document = serde_json::from_value(response.0.into_body());
            return document.with_context(|| format!("{url} is not valid metadata"));
        }
    }
    Ok(None)
}

fn resource_metadata_urls(mcp: &Url) -> Vec<String> {
    let origin = mcp.origin().ascii_serialization();
    let root = format!("{origin}/.well-known/oauth-protected-resource");
    match mcp.path() {
        "/" => vec![root],
        path => vec![format!("{root}{path}"), root],
    }
}

fn server_metadata_urls(issuer: &Url) -> Vec<String> {
    let origin = issuer.origin().ascii_serialization();
    let path = issuer.path().trim_end_matches('/');
    let mut urls = vec![
        format!("{origin}/.well-known/oauth-authorization-server{path}"),
        format!("{origin}/.well-known/openid-configuration{path}"),
        format!("{origin}{path}/.well-known/openid-configuration"),
    ];
    urls.dedup();
    urls
}

/// Whether `resource` is the MCP server's URL, or a parent of it on the same origin.
fn covers(resource: &Url, mcp: &Url) -> bool {
    let folder = |url: &Url| format!("{}/", url.path().trim_end_matches('/'));
    resource.origin() == mcp.origin() && folder(mcp).starts_with(&folder(resource))
}

/// RFC 8414 §3.3. An origin has the same metadata URL with and without a final slash.
fn is_same_issuer(a: &str, b: &str) -> bool {
    let adds_slash = |long: &str, short: &str| {
        long.strip_suffix('/') == Some(short) && short.matches('/').count() == 2
    };
    a == b || adds_slash(a, b) || adds_slash(b, a)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn url(text: &str) -> Url {
        text.parse().unwrap()
    }

    #[test]
    fn well_known_urls_come_in_the_specified_order() {
        assert_eq!(
            resource_metadata_urls(&url("https://m.test/public/mcp")),
            [
                "https://m.test/.well-known/oauth-protected-resource/public/mcp",
                "https://m.test/.well-known/oauth-protected-resource",
            ]
        );
        assert_eq!(
            server_metadata_urls(&url("https://a.test/tenant/")),
            [
                "https://a.test/.well-known/oauth-authorization-server/tenant",
                "https://a.test/.well-known/openid-configuration/tenant",
                "https://a.test/tenant/.well-known/openid-configuration",
            ]
        );
        assert_eq!(
            server_metadata_urls(&url("https://a.test:8443")),
            [
                "https://a.test:8443/.well-known/oauth-authorization-server",
                "https://a.test:8443/.well-known/openid-configuration",
            ]
        );
    }

    #[test]
    fn a_resource_covers_only_itself_and_what_is_below_it() {
        let covers = |resource| covers(&url(resource), &url("https://m.test/api/mcp"));
        assert!(covers("https://m.test") && covers("https://M.test:443/api/mcp/"));
        assert!(!covers("https://m.test/ap") && !covers("https://m.test/api/mcp/x"));
        assert!(!covers("https://other.test/api/mcp") && !covers("https://m.test:444"));
    }

    #[test]
    fn issuers_are_compared_as_text() {
        assert!(is_same_issuer("https://a.test/", "https://a.test"));
        assert!(!is_same_issuer("https://a.test/t/", "https://a.test/t"));
        assert!(!is_same_issuer("https://A.test", "https://a.test"));
    }
}
