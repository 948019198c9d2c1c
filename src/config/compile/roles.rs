//! Compiles the `roles` block.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use super::definitions::{Definitions, PlacedService};
use super::limits::LimitOwner;
use super::{CompileContext, FileKind};
use crate::common::spanned::{Diagnostic, Map, Spanned, Text};
use crate::config::diagnostics::suggest;
use crate::config::inputs::PolicyFiles;
use crate::config::settings::{
    CertificateSyntax, IdentifySyntax, JwtSyntax, PolicySyntax, RoleSyntax,
};
use crate::config::teams::claims::Claim;
use crate::config::values::{self, line};
use crate::net::tls::{ClientCa, NameKind};
use crate::policy::{
    CertificateRule, Identify, JwtRule, MatchMode, Role, Service, ValuePattern, check_param_name,
};
use crate::protocols::matching::glob::GlobSyntax;

/// The services by name, each with the parameters that it needs.
type ServicesByName<'a> = BTreeMap<&'a str, (&'a Arc<Service>, BTreeSet<&'a str>)>;

/// Services that a file's roles may have, each list with the definitions that it is from.
type Available<'a> = [(&'a Definitions, &'a [PlacedService]); 2];

impl Definitions {
    pub fn add_policy_roles(
        &mut self,
        file: &PolicySyntax,
        context: &mut CompileContext,
    ) -> Result<(), Diagnostic> {
        match (&file.roles, file.include.at) {
            (None, None) => check_anonymous(self, context),
            (Some(typed), None) if typed.0.is_empty() => Err(typed.error(
                "`roles` is empty; add a role, even one with no services, \
                 or remove the key to let any client use every service",
            )),
            (Some(typed), _) => self.add_roles(typed, &[], &Self::default(), context),
            (None, Some(_)) => Ok(()),
        }
    }

    /// Compiles a file's roles. `given` are services of `policy` that they may have too.
    pub fn add_roles(
        &mut self,
        typed: &Map<RoleSyntax>,
        given: &[PlacedService],
        policy: &Self,
        context: &mut CompileContext,
    ) -> Result<(), Diagnostic> {
        let mut warnings = Vec::new();
        let roles = compile(
            typed,
            [(&*self, &self.services), (policy, given)],
            context,
            &mut warnings,
        )?;
        self.warnings.extend(warnings);
        for (value, (name, typed)) in roles.into_iter().zip(&typed.0) {
            self.claim(Claim::Role(value.name.clone()), name, context);
            for (method, typed) in value.identify.iter().zip(&typed.identify.items) {
                for claim in Claim::of_login(method) {
                    self.claim(claim, typed, context);
                }
            }
            self.roles.push(Spanned { value, at: name.at });
        }
        Ok(())
    }
}

fn compile(
    typed: &Map<RoleSyntax>,
    available: Available,
    context: &mut CompileContext,
    warnings: &mut Vec<Diagnostic>,
) -> Result<Vec<Arc<Role>>, Diagnostic> {
    let by_name = by_name(&available, context);
    let mut roles = Vec::new();
    for (name, typed) in &typed.0 {
        roles.push(Arc::new(role(name, typed, &by_name, &available, context)?));
        let is_useless = |method: &&Spanned<IdentifySyntax>| {
            method.jwt.is_none() && !typed.params.items.is_empty()
        };
        for method in typed.identify.items.iter().filter(is_useless) {
            warnings.push(method.error(
                "this gives no value to the role's `params`, so such a login is refused; \
                 use `jwt`, or `keystile sandbox create`",
            ));
        }
        if let Some(key) = typed.enforce.as_ref().filter(|key| !key.value) {
            let why =
                "`enforce: false` lets this role send any request that has no rule to any host";
            warnings.push(key.error(why));
        }
    }
    check_distinct(&roles, typed)?;
    check_children(&roles, typed)?;
    Ok(roles)
}

fn by_name<'a>(
    available: &[(&'a Definitions, &'a [PlacedService])],
    context: &CompileContext<'_, 'a>,
) -> ServicesByName<'a> {
    let mut by_name = ServicesByName::new();
    for &(definitions, services) in available {
        for service in services {
            let injections = service.injections().iter();
            let specs = injections.filter_map(|it| context.secrets.resolve(&it.secret));
            let of_secrets = specs
                .flat_map(|(_, spec, _)| spec.params())
                .map(String::as_str);
            let of_rules = definitions
                .rules_of(service)
                .iter()
                .flat_map(|rule| rule.params());
            by_name.insert(
                &service.name,
                (&service.value, of_secrets.chain(of_rules).collect()),
            );
        }
    }
    by_name
}

/// Checks a policy that has no roles.
fn check_anonymous(all: &Definitions, context: &CompileContext) -> Result<(), Diagnostic> {
    let by_name = by_name(&[(all, &all.services)], context);
    for service in &all.services {
        let needs = by_name.get(&*service.name);
        if let Some(name) = needs.and_then(|(_, needs)| needs.first()) {
            return Err(service.error(format!(
                "this service uses `${{{name}}}`, which only a role's `params` can fill; \
                 variables of the environment are not expanded"
            )));
        }
    }
    Ok(())
}

fn role(
    name: &Spanned<String>,
    typed: &RoleSyntax,
    by_name: &ServicesByName,
    available: &Available,
    context: &mut CompileContext,
) -> Result<Role, Diagnostic> {
    let params = BTreeSet::from_iter(typed.params.read_each(check_param_name)?);
    let mut services = Vec::new();
    for name in &typed.services.items {
        let (service, needs) = by_name.get(name.as_str()).ok_or_else(|| {
            let advice = suggest(name, by_name.keys().copied());
            name.error(match context.kind {
                FileKind::Team(_) => format!(
                    "this file has no such service, and the policy's `include` gives it none in \
                     `services`; {advice}"
                ),
                _ => format!("there is no such service; {advice}"),
            })
        })?;
        if let Some(param) = needs.iter().find(|param| !params.contains(*param)) {
            return Err(name.error(format!(
                "`{}` uses `${{{param}}}`; add `{param}` to this role's `params`",
                service.name
            )));
        }
        services.push(Arc::clone(service));
        let companions = available.iter().flat_map(|(it, _)| &it.companions);
        let added = companions.filter(|(owner, it)| *owner == **name && it.team == service.team);
        services.extend(added.map(|(_, service)| service.clone()));
    }
    services.sort_by_key(|service| service.index);
    services.dedup_by_key(|service| service.index);
    let limits = context
        .limits
        .compile(LimitOwner::Role(name), &typed.limits)?;
    let team = context.kind.team();
    let identify = (typed.identify.items.iter()).map(|method| identify(method, &params, context));
    Ok(Role {
        name: name.read(|name| values::name(name))?.into(),
        services,
        limits,
        team,
        children: (typed.children.items.iter().map(|name| name.as_str().into())).collect(),
        is_enforced: typed.enforce.as_deref() != Some(&false),
        identify: identify.collect::<Result<_, _>>()?,
        params: params.into_iter().map(str::to_owned).collect(),
        lifetime: values::optional(&typed.lifetime, values::duration)?,
    })
}

fn identify(
    typed: &Spanned<IdentifySyntax>,
    params: &BTreeSet<&str>,
    context: &mut CompileContext,
) -> Result<Identify, Diagnostic> {
    Ok(
        match (&typed.token, &typed.network, &typed.jwt, &typed.certificate) {
            (Some(name), None, None, None) => Identify::Token {
                secret: context.gateway_secret(name)?,
            },
            (None, Some(text), None, None) => Identify::Network(text.read(|t| values::network(t))?),
            (None, None, Some(rule), None) => {
                Identify::Jwt(jwt(rule, params, context.files)?.into())
            }
            (None, None, None, Some(rule)) => {
                Identify::Certificate(certificate(rule, context.files)?.into())
            }
            _ => {
                let why = "each entry of `identify` has one of `token`, `network`, `jwt` and `certificate`";
                return Err(typed.error(why));
            }
        },
    )
}

fn certificate(
    typed: &Spanned<CertificateSyntax>,
    files: &mut PolicyFiles,
) -> Result<CertificateRule, Diagnostic> {
    let (kind, name) = match (&typed.uri, &typed.dns, &typed.common_name) {
        (Some(uri), None, None) => (NameKind::Uri, login_pattern(uri, GlobSyntax::Path)?),
        (None, Some(dns), None) => {
            let lower = Spanned {
                value: Text(dns.0.to_ascii_lowercase()),
                at: dns.at,
            };
            (NameKind::Dns, claim_pattern(&lower)?)
        }
        (None, None, Some(name)) => (NameKind::CommonName, claim_pattern(name)?),
        _ => return Err(typed.error("give one of `uri`, `dns` and `common_name`")),
    };
    let cas = files
        .roots(Some(&typed.ca_file))?
        .into_iter()
        .map(ClientCa::new)
        .collect();
    Ok(CertificateRule { cas, kind, name })
}

fn jwt(
    typed: &Spanned<JwtSyntax>,
    wanted: &BTreeSet<&str>,
    files: &mut PolicyFiles,
) -> Result<JwtRule, Diagnostic> {
    let mut claims = vec![("sub".to_owned(), claim_pattern(&typed.subject)?)];
    for (name, pattern) in &typed.claims.0 {
        claims.push((line(name)?, claim_pattern(pattern)?));
    }
    let mut params = BTreeMap::new();
    for (name, claim) in &typed.params.0 {
        if !wanted.contains(name.as_str()) {
            return Err(name.error("this is not in the role's `params`"));
        }
        params.insert(name.value.clone(), line(claim)?);
    }
    if let Some(name) = wanted.iter().find(|name| !params.contains_key(**name)) {
        let why = format!("say which claim fills `{name}`, as in `params: {{ {name}: CLAIM }}`");
        return Err(typed.error(why));
    }
    let issuer = match (&typed.jwks_url, &typed.jwks_file) {
        (Some(_), Some(file)) => return Err(file.error("give `jwks_url` or `jwks_file`")),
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

fn claim_pattern(text: &Spanned<Text>) -> Result<ValuePattern, Diagnostic> {
    login_pattern(text, GlobSyntax::Value)
}

fn login_pattern(text: &Spanned<Text>, syntax: GlobSyntax) -> Result<ValuePattern, Diagnostic> {
    let pattern =
        text.read(|text| ValuePattern::parse_as(&text.0, MatchMode::EveryReading, syntax))?;
    if pattern.params().next().is_some() {
        return Err(text.error("a login's pattern cannot use `${...}`"));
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

/// A child inherits its parameters, so its role can need none that its parent's lacks.
fn check_children(roles: &[Arc<Role>], typed: &Map<RoleSyntax>) -> Result<(), Diagnostic> {
    let by_name = BTreeMap::from_iter(roles.iter().map(|role| (&*role.name, role)));
    for (role, (_, typed)) in roles.iter().zip(&typed.0) {
        for name in &typed.children.items {
            let child = by_name.get(name.as_str()).ok_or_else(|| {
                let advice = suggest(name, by_name.keys().copied());
                name.error(format!("this file has no such role; {advice}"))
            })?;
            if let Some(param) = child.params.iter().find(|it| !role.params.contains(it)) {
                return Err(name.error(format!(
                    "a child inherits its parameters, so add `{param}` to the `params` of `{}`",
                    role.name
                )));
            }
        }
    }
    Ok(())
}

/// A client that matches two roles is refused, so two roles cannot share a token or a network.
fn check_distinct(roles: &[Arc<Role>], typed: &Map<RoleSyntax>) -> Result<(), Diagnostic> {
    let mut owners = HashMap::new();
    for (role, (_, typed)) in roles.iter().zip(&typed.0) {
        for (method, Spanned { at, .. }) in role.identify.iter().zip(&typed.identify.items) {
            let key = match method {
                Identify::Token { secret } => (Some(secret), None),
                Identify::Network(network) => (None, Some(network)),
                Identify::Jwt(_) | Identify::Certificate(_) => continue,
            };
            let owner = *owners.entry(key).or_insert(&role.name);
            if *owner != role.name {
                return Err(at.error(format!(
                    "this also identifies `{owner}`, and a client that matches two roles is refused"
                )));
            }
        }
    }
    Ok(())
}
