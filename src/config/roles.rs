//! The `roles` block: as typed, and as `policy` takes it.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use schemars::JsonSchema;
use serde::Deserialize;

use super::context::Context;
use super::error::{Fault, suggest};
use super::file::Text;
use super::limits::{Limit, On};
use super::service::network;
use super::values;
use super::yaml::{At, List, Map};
use crate::policy::{self, JwtRule, Match, Rule, Service, ValuePattern, check_param_name};

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Role {
    /// The names of the services that sandboxes of this role may use.
    services: List<String>,
    /// How a client proves that it has this role. `keystile sandbox create` always works.
    identify: List<Identify>,
    /// Names that rules and per-sandbox secrets use as `${name}`. Each sandbox has its own values.
    params: List<String>,
    /// The longest that a sandbox lasts, such as 2h.
    lifetime: Option<At<String>>,
    /// Budgets and rates across all its services.
    limits: List<Limit>,
}

/// Exactly one of `token`, `network` and `jwt`.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "`token`, `network` or `jwt`")]
struct Identify {
    /// The name of a secret, whose value the client sends as its proxy password.
    token: Option<At<String>>,
    /// A network, such as 10.8.0.0/16. Each source address in it is one sandbox.
    network: Option<At<String>>,
    /// A signed token that the client sends as its proxy password.
    jwt: Option<At<Jwt>>,
}

/// A claim is given by its name or, if that starts with `/`, by a JSON Pointer.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Jwt {
    /// The exact value of `iss`. Keys are found under it by OIDC discovery.
    issuer: At<String>,
    /// A value that `aud` must hold.
    audience: At<String>,
    /// A pattern for `sub`.
    subject: At<Text>,
    /// More claims, each with a pattern for its value.
    #[serde(default)]
    claims: Map<At<Text>>,
    /// The claim that tells sandboxes apart. Default: the pod's uid, else the subject.
    sandbox_claim: Option<At<String>>,
    /// For each of the role's `params`, the claim that fills it.
    #[serde(default)]
    params: Map<At<String>>,
    /// Where the issuer's keys are, in place of discovery.
    jwks_url: Option<At<String>>,
    /// A file that holds the issuer's keys, in place of discovery.
    jwks_file: Option<At<String>>,
    /// A PEM file of CA certificates to trust when fetching keys.
    ca_file: Option<At<String>>,
    /// A file that holds a bearer token to send when fetching keys.
    token_file: Option<At<String>>,
}

/// The services by name, each with the parameters that it needs.
struct Catalogue<'a>(BTreeMap<&'a str, (&'a Arc<Service>, BTreeSet<&'a str>)>);

/// A service that an agent's preset brings, after the name of the one that it comes with.
type Companion = (String, Arc<Service>);

pub fn compile(
    typed: Option<&At<Map<Role>>>,
    services: &[At<Arc<Service>>],
    companions: &[Companion],
    rules: &[Rule],
    context: &mut Context,
    warnings: &mut Vec<Fault>,
) -> Result<Vec<Arc<policy::Role>>, Fault> {
    let mut catalogue = Catalogue(BTreeMap::new());
    for service in services {
        let secret = service.credential.as_ref().map(|c| &c.secret);
        let spec = secret.and_then(|name| context.secrets.secrets.get(name));
        let needs = spec.into_iter().flat_map(|spec| spec.params());
        let needs = needs.map(String::as_str).collect();
        catalogue.0.insert(&service.name, (&service.value, needs));
    }
    for rule in rules {
        if let Some((_, needs)) = catalogue.0.get_mut(&*rule.service.name) {
            needs.extend(rule.params());
        }
    }
    let Some(typed) = typed else {
        return without_roles(services, &catalogue).map(|()| Vec::new());
    };
    if typed.0.is_empty() {
        return Err(typed.at.fault(
            "`roles` is empty; add a role, even one with no services, \
             or remove the key to let any client use every service",
        ));
    }
    let mut roles = Vec::new();
    for (name, typed) in &typed.0 {
        roles.push(Arc::new(role(
            name, typed, &catalogue, companions, context,
        )?));
        let is_useless = |way: &&At<Identify>| way.jwt.is_none() && !typed.params.items.is_empty();
        warnings.extend(typed.identify.items.iter().filter(is_useless).map(|way| {
            way.at.fault(
                "this gives no value to the role's `params`, so such a login is refused; \
                 use `jwt`, or `keystile sandbox create`",
            )
        }));
    }
    check_distinct(&roles, typed)?;
    let used = roles.iter().flat_map(|role| &role.services);
    let used: BTreeSet<_> = used.map(|service| service.index).collect();
    let is_brought = |index| companions.iter().any(|(_, service)| service.index == index);
    for service in (services.iter()).filter(|s| !used.contains(&s.index) && !is_brought(s.index)) {
        let why = format!("no role has the service `{}`", service.name);
        warnings.push(service.at.fault(why));
    }
    Ok(roles)
}

fn without_roles(services: &[At<Arc<Service>>], catalogue: &Catalogue) -> Result<(), Fault> {
    for service in services {
        let needs = catalogue.0.get(&*service.name);
        if let Some(name) = needs.and_then(|(_, needs)| needs.first()) {
            return Err(service.at.fault(format!(
                "this service uses `${{{name}}}`, which only a role's `params` can fill; \
                 variables of the environment are not expanded"
            )));
        }
    }
    Ok(())
}

fn role(
    name: &At<String>,
    typed: &Role,
    catalogue: &Catalogue,
    companions: &[Companion],
    context: &mut Context,
) -> Result<policy::Role, Fault> {
    let mut params = BTreeSet::new();
    for param in &typed.params.items {
        params.insert(param.read(|name| check_param_name(name))?);
    }
    let mut services = Vec::new();
    for name in &typed.services.items {
        let (service, needs) = catalogue.0.get(name.as_str()).ok_or_else(|| {
            let advice = suggest(name, catalogue.0.keys().copied());
            (name.at).fault(format!("there is no such service; {advice}"))
        })?;
        if let Some(param) = needs.iter().find(|param| !params.contains(*param)) {
            return Err(name.at.fault(format!(
                "`{}` uses `${{{param}}}`; add `{param}` to this role's `params`",
                service.name
            )));
        }
        services.push(Arc::clone(service));
        let brought = companions.iter().filter(|(owner, _)| *owner == **name);
        services.extend(brought.map(|(_, service)| service.clone()));
    }
    services.sort_by_key(|service| service.index);
    services.dedup_by_key(|service| service.index);
    let limits = context.counters.compile(On::Role(name), &typed.limits)?;
    let identify = (typed.identify.items.iter()).map(|way| identify(way, &params, context));
    let lifetime = |text: &At<String>| text.read(|text| values::duration(text));
    Ok(policy::Role {
        name: name.read(|name| values::name(name))?.into(),
        services,
        limits,
        identify: identify.collect::<Result<_, _>>()?,
        params: params.into_iter().map(str::to_owned).collect(),
        lifetime: typed.lifetime.as_ref().map(lifetime).transpose()?,
    })
}

fn identify(
    typed: &At<Identify>,
    params: &BTreeSet<&str>,
    context: &mut Context,
) -> Result<policy::Identify, Fault> {
    let why = match (&typed.token, &typed.network, &typed.jwt) {
        (None, None, Some(typed)) => {
            return Ok(policy::Identify::Jwt(jwt(typed, params, context)?.into()));
        }
        (Some(name), None, None) => {
            let secret = context.gateway_secret(name)?;
            return Ok(policy::Identify::Token { secret });
        }
        (None, Some(text), None) => {
            return Ok(policy::Identify::Network(text.read(|text| network(text))?));
        }
        _ => "each entry of `identify` has one of `token`, `network` and `jwt`",
    };
    Err(typed.at.fault(why))
}

fn jwt(typed: &At<Jwt>, wanted: &BTreeSet<&str>, context: &mut Context) -> Result<JwtRule, Fault> {
    let line = |text: &At<String>| text.read(|text| values::line(text).map(str::to_owned));
    let url = |text: &At<String>| text.read(|text| key_url(text));
    let mut claims = vec![("sub".to_owned(), claim_pattern(&typed.subject)?)];
    for (name, pattern) in &typed.claims.0 {
        claims.push((line(name)?, claim_pattern(pattern)?));
    }
    let mut params = BTreeMap::new();
    for (name, claim) in &typed.params.0 {
        if !wanted.contains(name.as_str()) {
            return Err(name.at.fault("this is not in the role's `params`"));
        }
        params.insert(name.value.clone(), line(claim)?);
    }
    if let Some(name) = wanted.iter().find(|name| !params.contains_key(**name)) {
        let why = format!("say which claim fills `{name}`, as in `params: {{ {name}: CLAIM }}`");
        return Err(typed.at.fault(why));
    }
    let issuer = match (&typed.jwks_url, &typed.jwks_file) {
        (Some(_), Some(file)) => return Err(file.at.fault("give `jwks_url` or `jwks_file`")),
        (None, None) => url(&typed.issuer)?,
        _ => line(&typed.issuer)?,
    };
    Ok(JwtRule {
        issuer,
        audience: line(&typed.audience)?,
        claims,
        sandbox_claim: typed.sandbox_claim.as_ref().map(line).transpose()?,
        params,
        jwks_url: typed.jwks_url.as_ref().map(url).transpose()?,
        jwks_file: (typed.jwks_file.as_ref().map(|f| context.watched_path(f))).transpose()?,
        roots: context.roots(typed.ca_file.as_ref())?,
        token_file: (typed.token_file.as_ref().map(|f| context.private_path(f))).transpose()?,
    })
}

fn claim_pattern(text: &At<Text>) -> Result<ValuePattern, Fault> {
    let pattern = text.read(|text| ValuePattern::parse(&text.0, Match::Surely))?;
    if pattern.params().next().is_some() {
        return Err(text.at.fault("a claim's pattern cannot use `${...}`"));
    }
    Ok(pattern)
}

/// Whoever can change the keys on their way can be any sandbox.
fn key_url(text: &str) -> Result<String, &'static str> {
    let is_https = |uri: http::Uri| uri.scheme_str() == Some("https");
    (text.parse().is_ok_and(is_https) && !text.contains(['@', '#']))
        .then(|| text.to_owned())
        .ok_or("keys are fetched from here, so it must be an `https://` URL; or use `jwks_file`")
}

/// A client that matches two roles is refused, so a proof that two roles share could never work.
fn check_distinct(roles: &[Arc<policy::Role>], typed: &Map<Role>) -> Result<(), Fault> {
    let mut owners = HashMap::new();
    for (role, (_, typed)) in roles.iter().zip(&typed.0) {
        for (way, At { at, .. }) in role.identify.iter().zip(&typed.identify.items) {
            let key = match way {
                policy::Identify::Token { secret } => (Some(secret), None),
                policy::Identify::Network(network) => (None, Some(network)),
                policy::Identify::Jwt(_) => continue,
            };
            let owner = *owners.entry(key).or_insert(&role.name);
            if *owner != role.name {
                return Err(at.fault(format!(
                    "this also identifies `{owner}`, and a client that matches two roles is refused"
                )));
            }
        }
    }
    Ok(())
}
