//! Reaches the servers of a login. Those that the policy names may be anywhere; those that another
//! server names are under the address guard.

use std::sync::Arc;

use anyhow::{Context, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use http::request;
use url::Url;

use crate::common::Host;
use crate::net::upstream::{ApiClient, Dialer, UpstreamSettings};
use crate::secrets::LoginNetwork;
use crate::secrets::source::http_client::{SourceClient, SourceResponse};

pub struct LoginServers<'a> {
    pub network: &'a LoginNetwork,
    pub dialer: &'a Arc<Dialer>,
}

impl LoginServers<'_> {
    pub async fn call(
        &self,
        url: &str,
        request: request::Builder,
        body: String,
    ) -> anyhow::Result<SourceResponse> {
        let response = self.client(url)?.call(request, "", body).await;
        response.with_context(|| format!("cannot call {url}"))
    }

    #[expect(clippy::disallowed_methods, reason = "named, or under the guard")]
    pub fn client(&self, url: &str) -> anyhow::Result<SourceClient> {
        let url = Url::parse(url).with_context(|| format!("{url} is not a URL"))?;
        let settings = upstream_settings(self.network, &url)?;
        let origin = ApiClient::origin_of(&url.as_str().parse()?)?;
        let api = ApiClient::with_settings(self.dialer.clone(), origin, settings);
        Ok(SourceClient::with_api(url.into(), api, self.dialer))
    }
}

fn upstream_settings(network: &LoginNetwork, url: &Url) -> anyhow::Result<UpstreamSettings> {
    let address = match network.named.get(&url.origin().ascii_serialization()) {
        Some((host, port)) => Some((Host::parse(host)?, *port)),
        None => https_url(url.as_str()).map(|_| None)?,
    };
    let roots = network.roots.iter().map(|it| BASE64_STANDARD.decode(it));
    Ok(UpstreamSettings {
        address,
        networks: network.networks.clone(),
        roots: (roots.map(|der| der.map(Into::into))).collect::<Result<_, _>>()?,
        ..UpstreamSettings::default()
    })
}

/// Reads a URL that a server supplied.
pub fn https_url(text: &str) -> anyhow::Result<Url> {
    let url = Url::parse(text).ok().filter(|url| url.scheme() == "https");
    let url = url.with_context(|| format!("the server names {text}, which is not an https URL"))?;
    ensure!(
        url.username().is_empty() && url.password().is_none(),
        "the server names a URL with a user name in it"
    );
    Ok(url)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_origin_that_the_policy_names_is_exempt_from_the_guard() {
        let network = LoginNetwork {
            named: [("https://mcp.test".into(), ("backend.test".into(), 8443))].into(),
            ..LoginNetwork::default()
        };
        let address = |url: &str| {
            let settings = upstream_settings(&network, &url.parse().unwrap());
            settings.map(|it| it.address.map(|(host, port)| format!("{host}:{port}")))
        };
        let named = address("https://MCP.test:443/token").unwrap();
        assert_eq!(named.as_deref(), Some("backend.test:8443"));
        assert_eq!(address("https://mcp.test:444/").unwrap(), None);
        assert_eq!(address("https://other.test/").unwrap(), None);
        for refused in [
            "http://mcp.test/",
            "file:///x",
            "https://mcp.test@other.test/",
        ] {
            assert!(address(refused).is_err(), "{refused}");
        }
    }
}
