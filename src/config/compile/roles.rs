//! Compiles the `roles` block.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use super::context::Context;
use super::files::Files;
use super::limits::On;
use crate::common::spanned::{At, Fault, Map, Text};
use crate::common::text::one_line;
use crate::config::diagnostics::suggest;
use crate::config::settings::roles::{Identify, Jwt, Role};
use crate::config::values;
use crate::policy::{self, JwtRule, Match, Rule, Service, ValuePattern, check_param_name};

/// The services by name, each with the parameters that it needs.
type Catalogue<'a> = BTreeMap<&'a str, (&'a Arc<Service>, BTreeSet<&'a str>)>;

/// The name of an agent's service, and a companion service that its preset adds.
type Companion = (String, Arc<Service>);

pub fn compile(
    typed: Option<&At<Map<Role>>>,
    services: &[At<Arc<Service>>],
    companions: &[Companion],
    rules: &[Rule],
    context: &mut Context,
    warnings: &mut Vec<Fault>,
) -> Result<Vec<Arc<policy::Role>>, Fault> {
    let mut catalogue = Catalogue::new();
    for service in services {
        let secret = service.credential.as_ref().map(|c| &c.secret);
        let spec = secret.and_then(|name| context.secrets.secrets.get(name));
        let needs = spec.into_iter().flat_map(|spec| spec.params());
        let needs = needs.map(String::as_str).collect();
        catalogue.insert(&service.name, (&service.value, needs));
    }
    for rule in rules {
        if let Some((_, needs)) = catalogue.get_mut(&*rule.service.name) {
            needs.extend(rule.params());
        }
    }
    let Some(typed) = typed else {
        return without_roles(services, &catalogue).map(|()| Vec::new());
    };
    if typed.0.is_empty() {
        return Err(typed.fault(
            "`roles` is empty; add a role, even one with no services, \
             or remove the key to let any client use every service",
        ));
    }
    let mut roles = Vec::new();
    for (name, typed) in &typed.0 {
        let role = role(name, typed, &catalogue, companions, context)?;
        roles.push(Arc::new(role));
        let is_useless = |way: &&At<Identify>| way.jwt.is_none() && !typed.params.items.is_empty();
        warnings.extend(typed.identify.items.iter().filter(is_useless).map(|way| {
            way.fault(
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
        warnings.push(service.fault(why));
    }
    Ok(roles)
}

fn without_roles(services: &[At<Arc<Service>>], catalogue: &Catalogue) -> Result<(), Fault> {
    for service in services {
        let needs = catalogue.get(&*service.name);
        if let Some(name) = needs.and_then(|(_, needs)| needs.first()) {
            return Err(service.fault(format!(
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
    let params = BTreeSet::from_iter(typed.params.read_each(check_param_name)?);
    let mut services = Vec::new();
    for name in &typed.services.items {
        let (service, needs) = catalogue.get(name.as_str()).ok_or_else(|| {
            let advice = suggest(name, catalogue.keys().copied());
            name.fault(format!("there is no such service; {advice}"))
        })?;
        if let Some(param) = needs.iter().find(|param| !params.contains(*param)) {
            return Err(name.fault(format!(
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
    Ok(policy::Role {
        name: name.read(|name| values::name(name))?.into(),
        services,
        limits,
        identify: identify.collect::<Result<_, _>>()?,
        params: params.into_iter().map(str::to_owned).collect(),
        lifetime: values::optional(&typed.lifetime, values::duration)?,
    })
}

fn identify(
    typed: &At<Identify>,
    params: &BTreeSet<&str>,
    context: &mut Context,
) -> Result<policy::Identify, Fault> {
    Ok(match (&typed.token, &typed.network, &typed.jwt) {
        (Some(name), None, None) => policy::Identify::Token {
            secret: context.gateway_secret(name)?,
        },
        (None, Some(text), None) => policy::Identify::Network(text.read(|t| values::network(t))?),
        (None, None, Some(rule)) => policy::Identify::Jwt(jwt(rule, params, context.files)?.into()),
        _ => {
            let why = "each entry of `identify` has one of `token`, `network` and `jwt`";
            return Err(typed.fault(why));
        }
    })
}

fn jwt(typed: &At<Jwt>, wanted: &BTreeSet<&str>, files: &mut Files) -> Result<JwtRule, Fault> {
    let line = |text: &At<String>| text.read(|text| one_line(text).map(str::to_owned));
    let mut claims = vec![("sub".to_owned(), claim_pattern(&typed.subject)?)];
    for (name, pattern) in &typed.claims.0 {
        claims.push((line(name)?, claim_pattern(pattern)?));
    }
    let mut params = BTreeMap::new();
    for (name, claim) in &typed.params.0 {
        if !wanted.contains(name.as_str()) {
            return Err(name.fault("this is not in the role's `params`"));
        }
        params.insert(name.value.clone(), line(claim)?);
    }
    if let Some(name) = wanted.iter().find(|name| !params.contains_key(**name)) {
        let why = format!("say which claim fills `{name}`, as in `params: {{ {name}: CLAIM }}`");
        return Err(typed.fault(why));
    }
    let issuer = match (&typed.jwks_url, &typed.jwks_file) {
        (Some(_), Some(file)) => return Err(file.fault("give `jwks_url` or `jwks_file`")),
        (None, None) => typed.issuer.read(|text| key_url(text))?,
        _ => line(&typed.issuer)?,
    };
    Ok(JwtRule {
        issuer,
        audience: line(&typed.audience)?,
        claims,
        sandbox_claim: typed.sandbox_claim.as_ref().map(line).transpose()?,
        params,
        jwks_url: values::optional(&typed.jwks_url, key_url)?,
        jwks_file: (typed.jwks_file.as_ref().map(|f| files.watched_path(f))).transpose()?,
        roots: files.roots(typed.ca_file.as_ref())?,
        token_file: (typed.token_file.as_ref().map(|f| files.private_path(f))).transpose()?,
    })
}

fn claim_pattern(text: &At<Text>) -> Result<ValuePattern, Fault> {
    let pattern = text.read(|text| ValuePattern::parse(&text.0, Match::Surely))?;
    if pattern.params().next().is_some() {
        return Err(text.fault("a claim's pattern cannot use `${...}`"));
    }
    Ok(pattern)
}

/// Requires HTTPS: an attacker who swaps the keys in transit can impersonate any sandbox.
fn key_url(text: &str) -> Result<String, &'static str> {
    let is_https = |uri: http::Uri| uri.scheme_str() == Some("https");
    (text.parse().is_ok_and(is_https) && !text.contains(['@', '#']))
        .then(|| text.to_owned())
        .ok_or("keys are fetched from here, so it must be an `https://` URL; or use `jwks_file`")
}

/// A client that matches two roles is refused, so two roles cannot share a token or a network.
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
