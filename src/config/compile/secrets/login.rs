//! Compiles a `login` secret.

use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use url::Url;

use super::context::SecretContext;
use crate::common::spanned::{Diagnostic, Position, Spanned};
use crate::common::{Origin, Scheme};
use crate::config::settings::{ClientAuthSyntax, LoginSyntax};
use crate::config::values::{optional, optional_line};
use crate::policy::{HostPattern, NamePattern, Service};
use crate::secrets::{LoginNetwork, LoginSpec, SourceSpec};

impl LoginSyntax {
    pub fn compile(
        &self,
        at: Position,
        context: &mut SecretContext,
    ) -> Result<SourceSpec, Diagnostic> {
        if let Some(why) = self.fault() {
            return Err(at.error(why));
        }
        let is_discovered = self.token_url.is_none();
        let url = |text: &Option<Spanned<String>>, is_https: bool| match text {
            Some(text) if is_https && !text.starts_with("https://") => {
                Err(text.error("a server's settings are discovered over https only"))
            }
            Some(text) if Url::parse(text).is_err() => Err(text.error("expected a URL")),
            _ => context.optional_url(text),
        };
        Ok(SourceSpec::Login(Box::new(LoginSpec {
            mcp: url(&self.mcp, true)?,
            issuer: url(&self.issuer, is_discovered)?,
            authorization_url: url(&self.authorization_url, false)?,
            device_url: url(&self.device_url, false)?,
            token_url: url(&self.token_url, false)?,
            revocation_url: url(&self.revocation_url, false)?,
            redirect_url: optional(&self.redirect_url, redirect_url)?,
            client_id: optional_line(&self.client_id)?,
            client_secret: context.optional_secret(&self.client_secret)?,
            secret_in_form: self.client_auth.map(|it| it == ClientAuthSyntax::Post),
            scopes: self.scopes.read_each(scope)?,
            resource: optional_line(&self.resource)?,
            ca_file: context.path(&self.ca_file)?,
            network: LoginNetwork::default(),
        })))
    }

    fn fault(&self) -> Option<&'static str> {
        let has_flow = self.authorization_url.is_some() || self.device_url.is_some();
        let has_endpoints = has_flow || self.token_url.is_some() || self.revocation_url.is_some();
        if self.mcp.is_some() && (has_endpoints || self.resource.is_some()) {
            Some(
                "with `mcp`, the endpoints and the `resource` are discovered; remove them or `mcp`",
            )
        } else if !has_endpoints && self.mcp.is_none() && self.issuer.is_none() {
            Some("give `mcp`, or `issuer`, or `token_url` with `authorization_url` or `device_url`")
        } else if has_endpoints && !(has_flow && self.token_url.is_some()) {
            Some("endpoints need `token_url`, and `authorization_url` or `device_url`")
        } else if self.client_id.is_none() && (has_endpoints || self.client_secret.is_some()) {
            Some("the key `client_id` is missing")
        } else if self.client_secret.is_some() && !has_endpoints && self.issuer.is_none() {
            Some("`client_secret` needs an `issuer`, or the MCP server could choose who gets it")
        } else {
            None
        }
    }
}

fn scope(text: &str) -> Result<String, &'static str> {
    match !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_graphic()) {
        true => Ok(text.into()),
        false => Err("a scope has no spaces; list each apart, as in `[read, write]`"),
    }
}

fn redirect_url(text: &str) -> Result<String, &'static str> {
    let is_loopback = |url: Url| {
        url.scheme() == "http"
            && matches!(url.host_str(), Some("127.0.0.1" | "localhost"))
            && (url.query(), url.fragment()) == (None, None)
    };
    match Url::parse(text).is_ok_and(is_loopback) {
        true => Ok(text.into()),
        false => Err("expected a loopback URL, such as `http://127.0.0.1:8976/callback`"),
    }
}

/// A login reaches its servers as the services that send its token do.
pub fn network(spec: &LoginSpec, senders: &[&Arc<Service>]) -> Result<LoginNetwork, String> {
    let mut network = LoginNetwork::default();
    for service in senders {
        network.networks.extend(&service.upstream.networks);
    }
    for url in spec.urls() {
        let (name, origin) = origin(url).ok_or("its URL has no usable host")?;
        let mut address = (origin.host.clone(), origin.port);
        let lists_it = |service: &&&Arc<Service>| service.hosts.iter().any(|it| is_at(it, &origin));
        if let Some(service) = senders.iter().find(lists_it) {
            if let Some(via) = &service.upstream.via {
                return Err(format!(
                    "{origin} is behind the connector `{via}`, which a login cannot use; give the `issuer` or `token_url` of a server that the gateway reaches itself"
                ));
            }
            address = service.upstream.address.clone().unwrap_or(address);
            let roots = service.upstream.roots.iter();
            (network.roots).extend(roots.map(|root| BASE64_STANDARD.encode(root)));
        }
        let address = (address.0.to_string(), address.1);
        network.named.insert(name, address);
    }
    network.roots.sort();
    network.roots.dedup();
    let Some((name, mcp)) = spec.mcp.as_deref().and_then(origin) else {
        return Ok(network);
    };
    let is_mcp = |it: &&HostPattern| matches!(it.names, NamePattern::Exact(_)) && is_at(it, &mcp);
    let mut hosts = senders.iter().flat_map(|service| &service.hosts);
    match hosts.find(|host| !is_mcp(host)) {
        Some(other) => Err(format!(
            "its token is issued for {name} alone, and a service sends it to `{other}`"
        )),
        None => Ok(network),
    }
}

fn origin(url: &str) -> Option<(String, Origin)> {
    let name = Url::parse(url).ok()?.origin().ascii_serialization();
    let (scheme, authority) = name.split_once("://")?;
    let origin = Origin::parse(Scheme::parse(scheme).ok()?, authority).ok()?;
    Some((name, origin))
}

fn is_at(pattern: &HostPattern, origin: &Origin) -> bool {
    let exact = HostPattern {
        scheme: origin.scheme,
        names: NamePattern::Exact(origin.host.clone()),
        port: origin.port,
    };
    exact.is_within(std::slice::from_ref(pattern))
}
