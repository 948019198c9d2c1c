//! Lists everywhere that a policy can send each `stored` or `login` secret. A value is stored with
//! that list, and is given to no policy whose list has more.
//!
//! Stored values hold these texts, so rewording one would unset them.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;

use rustls::pki_types::CertificateDer;

use super::{hosts, login};
use crate::common::spanned::List;
use crate::config::inputs::{PolicyFiles, sha256};
use crate::config::settings::{IncludeSyntax, MaySet};
use crate::net::tls;
use crate::net::upstream::UpstreamSettings;
use crate::policy::{Identify, Inject, Policy, Service};
use crate::secrets::{
    ClientAssertion, IdentityToken, LoginSpec, OAuth2Flow, SecretName, SecretSpecs, SourceSpec,
    StoreBinding, StoredKind,
};

pub struct BindingContext<'a> {
    pub policy: &'a Policy,
    pub include: &'a List<IncludeSyntax>,
    pub files: &'a PolicyFiles,
}

/// Completes the spec of the secret `name`, if it is kept in the store.
pub fn bind(specs: &mut SecretSpecs, name: &str, context: &BindingContext) -> Result<(), String> {
    let BindingContext {
        policy,
        include,
        files,
    } = *context;
    let file = files.digests.first().map(|(path, _)| &**path);
    let (name, kind, login) = match specs
        .secrets
        .get_key_value(name)
        .map(|(n, s)| (n, &s.source))
    {
        Some((name, SourceSpec::Stored)) => (name.clone(), StoredKind::Stored, None),
        Some((name, SourceSpec::Login(login))) => (name.clone(), StoredKind::Login, Some(login)),
        _ => return Ok(()),
    };
    let may_lack_files = files.missing.is_some();
    let uses = SecretUses {
        specs,
        policy,
        include,
        may_lack_files,
    };
    let mut destinations = uses.destinations(&name)?;
    if !destinations.is_empty() {
        destinations.extend(login.map(|login| login_settings(login)));
    }
    let network = login.map(|login| login::network(login, &uses.senders(&name)));
    let network = network.transpose()?;
    let Some(spec) = specs.secrets.get_mut(&name) else {
        return Ok(());
    };
    if spec.per_sandbox {
        return Err(
            "all sandboxes share a login, so its `client_secret` cannot be per sandbox".into(),
        );
    }
    if let (SourceSpec::Login(login), Some(network)) = (&mut spec.source, network) {
        login.network = network;
    }
    // The file itself may be a link that Kubernetes swaps.
    let real = |file: &Path| Some(file.parent()?.canonicalize().ok()?.join(file.file_name()?));
    spec.binding = Some(StoreBinding {
        name,
        kind,
        policy: file.and_then(real),
        destinations,
    });
    Ok(())
}

struct SecretUses<'a> {
    specs: &'a SecretSpecs,
    policy: &'a Policy,
    include: &'a List<IncludeSyntax>,
    may_lack_files: bool,
}

impl SecretUses<'_> {
    /// What is made from a secret carries its rights, so where that goes counts too.
    fn destinations(&self, name: &SecretName) -> Result<BTreeSet<String>, String> {
        let (mut found, mut seen) = (BTreeSet::new(), BTreeSet::new());
        let mut pending = vec![name];
        while let Some(name) = pending.pop() {
            if !seen.insert(name) {
                continue;
            }
            found.extend(self.services(name));
            found.extend(self.teams(name));
            found.extend(self.gateway_uses(name));
            for (user, spec) in &self.specs.secrets {
                if spec.needs.contains(name) {
                    found.extend(self.servers(name, user, &spec.source)?);
                    pending.push(user);
                }
            }
        }
        Ok(found)
    }

    fn is(&self, reference: &str, name: &str) -> bool {
        (self.specs.resolve(reference)).is_some_and(|(entry, ..)| **entry == *name)
    }

    fn senders(&self, name: &str) -> Vec<&Arc<Service>> {
        let sends = |it: &&Arc<Service>| it.injections().iter().any(|c| self.is(&c.secret, name));
        let own = self.policy.services().iter().filter(|it| it.team.is_none());
        own.filter(sends).collect()
    }

    /// What a team may do counts, not what it does, or its edit would unset the secret for all.
    fn teams(&self, name: &str) -> Vec<String> {
        let bound = hosts::bindings(self.specs, name).into_iter().next();
        let hosts = match bound {
            Some((_, hosts)) => hosts.iter().map(ToString::to_string).collect(),
            None => vec!["any host".to_owned()],
        };
        let mut found = Vec::new();
        for entry in &self.include.items {
            if let IncludeSyntax::Long(entry) = &entry.value
                && entry.secrets.items.iter().any(|it| self.is(it, name))
            {
                let diverts = self
                    .include
                    .items
                    .iter()
                    .any(|it| may_divert(it, &entry.file));
                let route = if diverts {
                    ", by a route of its own"
                } else {
                    ""
                };
                let file = &*entry.file;
                found.extend(
                    hosts
                        .iter()
                        .map(|host| format!("{host}, as {file} chooses{route}")),
                );
            }
        }
        found
    }

    fn services(&self, name: &str) -> Vec<String> {
        let mut found = Vec::new();
        for service in self.senders(name) {
            let route = route(service);
            for injection in service.injections() {
                if self.is(&injection.secret, name) {
                    let (place, hosts) = (place(&injection.inject), service.hosts.iter());
                    found.extend(hosts.map(|host| format!("{host} {place}{route}")));
                }
            }
        }
        found
    }

    fn gateway_uses(&self, name: &str) -> Vec<String> {
        let mut uses = Vec::new();
        if let Some(hook) = &self.policy.approvals().webhook {
            let trust = trust(&hook.roots);
            uses.push((&hook.url, format!("the webhook's URL{trust}")));
            uses.extend((hook.secret.iter()).map(|key| (key, "the webhook's signature".into())));
        }
        for decider in self.policy.deciders() {
            uses.push((
                &decider.url,
                format!("a decider's URL{}", trust(&decider.roots)),
            ));
            uses.push((&decider.secret, "a decider's signature".into()));
        }
        let connectors = self.policy.connectors().values();
        uses.extend(connectors.map(|token| (token, "a connector's login".into())));
        uses.extend((self.policy.signing_key()).map(|key| (key, "signing commits".into())));
        let own_roles = self.policy.roles().iter().filter(|it| it.team.is_none());
        for identify in own_roles.flat_map(|role| &role.identify) {
            if let Identify::Token { secret } = identify {
                uses.push((secret, "a sandbox's login".into()));
            }
        }
        uses.extend((self.policy.canaries().iter()).map(|it| (it, "a canary".into())));
        uses.retain(|(reference, _)| self.is(reference, name));
        uses.into_iter().map(|(_, text)| text).collect()
    }

    /// Where `source`, that of the secret `user`, sends the secret `name`.
    fn servers(&self, name: &str, user: &str, source: &SourceSpec) -> Result<Vec<String>, String> {
        let ca_file = match source {
            SourceSpec::Env(_) | SourceSpec::File(_) | SourceSpec::Command(_) => &None,
            SourceSpec::Stored | SourceSpec::Supplied => &None,
            SourceSpec::Vault(_) => &self.specs.vault.ca_file,
            SourceSpec::OAuth2(oauth2) => &oauth2.ca_file,
            SourceSpec::Login(login) => &login.ca_file,
            SourceSpec::GithubApp(app) => &app.api.ca_file,
            SourceSpec::Registry(registry) => &registry.realm.ca_file,
            SourceSpec::Aws(aws) => &aws.sts.ca_file,
            SourceSpec::SecretsManager(manager) => &manager.endpoint.ca_file,
        };
        let ca_file = (ca_file.as_deref()).filter(|path| !self.may_lack_files || path.exists());
        let roots = ca_file.map(tls::read_certificates).transpose();
        let mut trust = trust(&roots.map_err(|why| why.to_string())?.unwrap_or_default());
        if let (SourceSpec::Vault(_), Some(name)) = (source, &self.specs.vault.server_name) {
            trust += &format!(", verified as {name}");
        }
        let is_key = |flow: &OAuth2Flow| match flow {
            OAuth2Flow::JwtBearer(flow) => self.is(&flow.private_key, name),
            _ => false,
        };
        let mut found = Vec::new();
        for server in self.specs.servers(source) {
            let server = match (server, source) {
                (Some(url), _) => url,
                (None, SourceSpec::Vault(_)) => "the Vault that the environment names",
                (None, SourceSpec::Login(login)) => login.issuer.as_deref().unwrap_or_default(),
                (None, SourceSpec::OAuth2(it)) if is_key(&it.flow) => "the server that it names",
                (None, _) => {
                    return Err(format!(
                        "`{user}` would use it at a server that the policy does not name"
                    ));
                }
            };
            found.push(format!("{server} for `{}`{trust}", source.policy_key()));
        }
        // A value that was stored only to sign with must never leave the gateway.
        if sent_unsigned(source).iter().any(|it| self.is(it, name)) {
            found.push(format!(
                "`{}` as a token, sent as it is",
                source.policy_key()
            ));
        }
        // An access key id is not masked.
        if let SourceSpec::Aws(aws) = source
            && (aws.keys.iter()).any(|keys| self.is(&keys.access_key_id, name))
        {
            found.push("an AWS access key id".into());
        }
        Ok(found)
    }
}

/// The secrets that a source which can also sign sends as they are.
fn sent_unsigned(source: &SourceSpec) -> Vec<&SecretName> {
    let mut sent = Vec::new();
    match source {
        SourceSpec::Aws(aws) => {
            sent.extend(aws.keys.iter().flat_map(|keys| &keys.session_token));
            if let Some((IdentityToken::Secret(token), _)) = &aws.web_identity {
                sent.push(token);
            }
        }
        SourceSpec::OAuth2(oauth2) => {
            if !matches!(oauth2.client_assertion, Some(ClientAssertion::Signed(_))) {
                sent.extend(oauth2.client_secrets());
            }
            match &oauth2.flow {
                OAuth2Flow::RefreshToken(token) => sent.push(token),
                OAuth2Flow::TokenExchange(flow) => {
                    sent.push(&flow.subject_token);
                    sent.extend(flow.actor.iter().map(|(token, _)| token));
                }
                OAuth2Flow::ClientCredentials | OAuth2Flow::JwtBearer(_) => {}
            }
        }
        _ => {}
    }
    sent
}

/// The place counts, since an origin may store or publish what a URL or a body holds.
fn place(inject: &Inject) -> String {
    match inject {
        Inject::Bearer | Inject::Basic { .. } => "in the header authorization".into(),
        Inject::Header { name, .. } => format!("in the header {name}"),
        Inject::Query { name } => format!("in the query parameter {name}"),
        Inject::Path { segment, .. } => format!("in the path segment {segment}"),
        Inject::Form { name } => format!("in the form field {name}"),
        Inject::Json { pointer } => format!("in the JSON field {pointer:?}"),
        Inject::Postgres { .. } => "in a PostgreSQL login".into(),
        Inject::Sigv4 { .. } => "in an AWS signature".into(),
    }
}

/// The settings that decide who answers for a host.
fn route(service: &Service) -> String {
    let UpstreamSettings {
        address,
        via,
        roots,
        networks: _,
        client: _,
        bypasses_parent: _,
        timeouts: _,
    } = &service.upstream;
    let address = (address.iter()).map(|(host, port)| format!(", dialled at {host}:{port}"));
    let plain = (service.postgres.iter()).filter(|postgres| !postgres.tls);
    let plain = plain.map(|_| ", without TLS".into());
    let via = (via.iter()).map(|name| format!(", through the connector {name}"));
    address
        .chain(via)
        .chain(plain)
        .chain([trust(roots)])
        .collect()
}

fn trust(roots: &[CertificateDer<'static>]) -> String {
    if roots.is_empty() {
        return String::new();
    }
    let sorted = BTreeSet::from_iter(roots.iter().map(|root| root.as_ref()));
    let mut digest = hex::encode(sha256(&Vec::from_iter(sorted).concat()));
    digest.truncate(32);
    format!(", trusting the CA {digest}")
}

/// A policy that asks another server, or for other rights, needs a login of its own.
fn login_settings(login: &LoginSpec) -> String {
    let scopes = BTreeSet::from_iter(login.scopes.iter().map(String::as_str));
    let scopes = (!scopes.is_empty()).then(|| Vec::from_iter(scopes).join(" "));
    let settings = [
        ("mcp", &login.mcp),
        ("issuer", &login.issuer),
        ("token_url", &login.token_url),
        ("client_id", &login.client_id),
        ("resource", &login.resource),
        ("scopes", &scopes),
    ];
    let given = |(key, value): (&str, &Option<String>)| Some(format!("{key} {}", value.as_ref()?));
    let settings = Vec::from_iter(settings.into_iter().filter_map(given));
    format!("the login with {}", settings.join(", "))
}

/// Whether the entry may let `file` choose a secret's route. A file has the grants of every entry
/// that matches it, and a pattern may match anything.
fn may_divert(entry: &IncludeSyntax, file: &str) -> bool {
    let IncludeSyntax::Long(entry) = entry else {
        return false;
    };
    let name = |text: &str| Path::new(text).file_name().map(ToOwned::to_owned);
    let is_pattern = |text: &str| text.contains(['*', '?', '[']);
    let diverts = |it: &MaySet| !matches!(it, MaySet::Identify | MaySet::MaxBody);
    (is_pattern(file) || is_pattern(&entry.file) || name(file) == name(&entry.file))
        && entry.may_set.items.iter().any(|it| diverts(it))
}
