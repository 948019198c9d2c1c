//! Compiles the `secrets` and `vault` blocks into the specs that `crate::secrets` fetches.

mod aws;
pub mod binding;
mod context;
pub mod hosts;
pub mod leases;
mod login;
pub mod reference;
#[cfg(test)]
mod tests;
mod tokens;
mod vault;

use std::collections::HashMap;
use std::path::Path;
use std::time::Duration;

use crate::common::spanned::{Diagnostic, Map, Position, Spanned};
use crate::config::settings::{SecretSyntax, VaultSyntax};
use crate::config::values::{self, optional};
use crate::policy::HostPattern;
use crate::secrets::{CommandSpec, SecretName, SecretSpec, SecretSpecs, SourceSpec};
use context::{SecretContext, TypedSecrets};

const ONE_SOURCE: &str = "a secret has one source: `{ env: NAME }`, `{ file: PATH }`, \
    `{ vault: { path: PATH, field: FIELD } }`, `{ stored: true }`, `supplied`, `login`, `command`, \
    `oauth2`, `github_app`, `registry`, `aws` or `aws_secrets_manager`; its value is never in the policy";
const COMMAND_TIMEOUT: Duration = Duration::from_secs(10);
const MIN_TTL: Duration = Duration::from_secs(1);
/// The longest chain of secrets in which each is derived from the next.
const MAX_CHAIN: usize = 8;

pub fn compile(
    secrets: &Map<Spanned<SecretSyntax>>,
    vault: Option<&VaultSyntax>,
    folder: &Path,
) -> Result<SecretSpecs, Diagnostic> {
    let typed: TypedSecrets = secrets.0.iter().map(|(n, s)| (n.as_str(), s)).collect();
    let mut specs = SecretSpecs::default();
    let mut login = SecretContext::new(&typed, folder);
    if let Some(vault) = vault {
        specs.vault = vault.compile(&mut login)?;
    }
    for (name, secret) in &secrets.0 {
        let name = name.read(|name| values::name(name))?;
        let mut spec = spec(secret, SecretContext::new(&typed, folder))?;
        if secret.vault.is_some() {
            spec.needs.extend(login.needs.iter().cloned());
        }
        specs.secrets.insert(name.into(), spec);
    }
    let mut lengths = HashMap::new();
    for (name, _) in &secrets.0 {
        chain_length(&specs, name, name.at, &mut Vec::new(), &mut lengths)?;
    }
    // A secret's chain is longer than that of each secret that it needs.
    let lengths = Vec::from_iter(
        secrets
            .0
            .iter()
            .map(|(n, _)| lengths.get(n.as_str()).copied()),
    );
    let mut ordered = Vec::from_iter(lengths.into_iter().zip(&secrets.0));
    ordered.sort_by_key(|(length, _)| *length);
    for (_, (name, secret)) in ordered {
        inherit(&mut specs, name, secret)?;
        name.read(|name| check_references(&specs, name))?;
    }
    let is_per_sandbox = |name: &SecretName| specs.secrets.get(name).is_some_and(|s| s.per_sandbox);
    if let Some(auth) = vault.and_then(|vault| vault.auth.as_ref())
        && login.needs.iter().any(is_per_sandbox)
    {
        return Err(
            auth.error("the gateway logs in once, so not with a secret that is per sandbox")
        );
    }
    Ok(specs)
}

/// A secret that is made from a per-sandbox one is per sandbox too, and needs its parameters.
fn inherit(specs: &mut SecretSpecs, name: &str, typed: &SecretSyntax) -> Result<(), Diagnostic> {
    let needs = specs.secrets.get(name).into_iter().flat_map(|s| &s.needs);
    let parents = needs.filter_map(|need| specs.secrets.get(need));
    let parents = Vec::from_iter(
        parents
            .filter(|it| it.per_sandbox)
            .map(|it| it.params.clone()),
    );
    let Some(spec) = specs.secrets.get_mut(name) else {
        return Ok(());
    };
    match (&typed.per, typed.is_per_sandbox(), parents.is_empty()) {
        (Some(per), false, _) if typed.is_supplied() => {
            Err(per.error("a supplied value belongs to one sandbox, so sandboxes cannot share it"))
        }
        (Some(per), true, true) if is_fixed(&spec.source) && !typed.is_supplied() => {
            Err(per.error("this source has one value, so it cannot give each sandbox its own"))
        }
        (Some(per), false, false) => Err(per
            .error("this is made from a secret that is per sandbox, so sandboxes cannot share it")),
        _ => {
            spec.per_sandbox |= !parents.is_empty();
            spec.params.extend(parents.into_iter().flatten());
            Ok(())
        }
    }
}

fn check_references(specs: &SecretSpecs, name: &str) -> Result<(), String> {
    let mut prefixes = name
        .match_indices('.')
        .filter_map(|(dot, _)| name.get(..dot));
    let has_fields = |name: &&str| (specs.secrets.get(*name)).is_some_and(|s| !s.fields.is_empty());
    if let Some(other) = prefixes.find(has_fields) {
        return Err(format!(
            "this name reads as a field of `{other}`; choose another"
        ));
    }
    let is_per_sandbox = |name: &SecretName| specs.resolve(name).is_some_and(|it| it.1.per_sandbox);
    match specs.secrets.get(name).map(|spec| &spec.source) {
        Some(SourceSpec::Aws(aws)) => {
            let parts = Vec::from_iter(aws.keys.iter().flat_map(|keys| keys.all()));
            leases::check_one_lease(specs, &parts)?;
        }
        Some(SourceSpec::OAuth2(oauth2))
            if oauth2.revocation_url.is_some()
                && oauth2.client_secrets().into_iter().any(is_per_sandbox) =>
        {
            return Err(
                "`revocation_url` needs a `client_secret` or `client_assertion` that outlasts the sandbox".into(),
            );
        }
        _ => {}
    }
    hosts::check_source(specs, name)
}

/// Whether a source creates nothing: it gives a value that is already there.
fn is_fixed(source: &SourceSpec) -> bool {
    match source {
        SourceSpec::Aws(aws) => aws.assume_role.is_none() && aws.web_identity.is_none(),
        SourceSpec::Stored | SourceSpec::Supplied | SourceSpec::Login(_) => true,
        other => matches!(other, SourceSpec::Env(_) | SourceSpec::File(_)),
    }
}

fn spec(
    secret: &Spanned<SecretSyntax>,
    mut context: SecretContext,
) -> Result<SecretSpec, Diagnostic> {
    context.per_sandbox = secret.is_per_sandbox() || secret.is_supplied();
    context.insecure_http = secret.insecure_http.as_deref() == Some(&true);
    let source = source(secret, &mut context)?;
    let is_aws_chain = matches!(&source, SourceSpec::Aws(aws) if aws.uses_chain());
    if let Some(ttl) = secret
        .ttl
        .as_ref()
        .filter(|_| is_fixed(&source) && !is_aws_chain)
    {
        let why = "only a secret that is fetched, as from `vault` or a `command`, has a `ttl`";
        return Err(ttl.error(why));
    }
    if let Some(at) = secret.fields.at.filter(|_| secret.command.at.is_none()) {
        let why = "`fields` goes beside `command`, or inside `vault` or `aws_secrets_manager`";
        return Err(at.error(why));
    }
    if let Some(at) = secret.hosts.at.filter(|_| secret.hosts.items.is_empty()) {
        return Err(at.error("`hosts` is empty; name where the secret may go, or remove the key"));
    }
    let hosts = secret.hosts.read_each(HostPattern::parse)?;
    if let Some(timeout) = (secret.timeout.as_ref()).filter(|_| secret.command.at.is_none()) {
        return Err(timeout.error("only a `command` has a `timeout`"));
    }
    let ttl = optional(&secret.ttl, |ttl| match values::duration(ttl)? {
        ttl if ttl < MIN_TTL => Err("a `ttl` is at least 1s"),
        ttl => Ok(ttl),
    })?;
    Ok(SecretSpec {
        source,
        ttl,
        fields: reference::fields(secret.field_list())?,
        hosts: secret.hosts.at.map(|_| hosts),
        per_sandbox: context.per_sandbox,
        params: context.params,
        needs: context.needs,
        binding: None,
    })
}

fn source(
    secret: &Spanned<SecretSyntax>,
    context: &mut SecretContext,
) -> Result<SourceSpec, Diagnostic> {
    let env = optional(&secret.env, |name| values::variable(name).map(Into::into));
    let given = [
        env.map(|name| name.map(SourceSpec::Env)).transpose(),
        (context.path(&secret.file).transpose()).map(|path| path.map(SourceSpec::File)),
        secret.vault.as_ref().map(|typed| typed.compile(context)),
        secret.command.at.map(|at| command(secret, at, context)),
        (secret.stored.as_deref() == Some(&true)).then_some(Ok(SourceSpec::Stored)),
        secret.is_supplied().then_some(Ok(SourceSpec::Supplied)),
        (secret.login.as_ref()).map(|typed| typed.compile(typed.at, context)),
        (secret.oauth2.as_ref()).map(|typed| typed.compile(typed.at, context)),
        (secret.github_app.as_ref()).map(|typed| typed.compile(context)),
        (secret.registry.as_ref()).map(|typed| typed.compile(typed.at, context)),
        (secret.aws.as_ref()).map(|typed| typed.compile(typed.at, context)),
        (secret.aws_secrets_manager.as_ref()).map(|typed| typed.compile(context)),
    ];
    let mut given = given.into_iter().flatten();
    match (given.next(), given.next()) {
        (Some(source), None) => source,
        _ => Err(secret.error(ONE_SOURCE)),
    }
}

fn command(
    secret: &SecretSyntax,
    at: Position,
    context: &mut SecretContext,
) -> Result<SourceSpec, Diagnostic> {
    let as_list = "give the program and each argument apart, as in `[gh, auth, token]`";
    let (program, arguments) = (secret.command.items.split_first()).ok_or(at.error(as_list))?;
    let program = program.read(|name| match values::path(name, context.folder)? {
        _ if name.contains("${") => Err("a parameter cannot choose the program"),
        _ if name
            .split_once(' ')
            .is_some_and(|(first, _)| !first.contains('/')) =>
        {
            Err(as_list)
        }
        path if name.contains('/') => Ok(path),
        _ => Ok(name.into()),
    })?;
    let arguments = arguments.iter().map(|text| context.template(text, text.at));
    let timeout = optional(&secret.timeout, values::duration)?;
    Ok(SourceSpec::Command(CommandSpec {
        program,
        arguments: arguments.collect::<Result<_, _>>()?,
        folder: context.folder.into(),
        timeout: timeout.unwrap_or(COMMAND_TIMEOUT),
    }))
}

/// Returns the length of the longest dependency chain from `name`, which was reached by `path`. A
/// cycle or an overlong chain is an error.
fn chain_length<'a>(
    specs: &'a SecretSpecs,
    name: &'a str,
    at: Position,
    path: &mut Vec<&'a str>,
    lengths: &mut HashMap<&'a str, usize>,
) -> Result<usize, Diagnostic> {
    if path.contains(&name) {
        let cycle = path.join("` needs `");
        return Err(at.error(format!(
            "a secret cannot be made from itself: `{cycle}` needs `{name}`"
        )));
    }
    let known = lengths.get(name).copied();
    if path.len() + known.unwrap_or(1) > MAX_CHAIN {
        return Err(at.error("at most 8 secrets may be made from one another in a line"));
    }
    if let Some(length) = known {
        return Ok(length);
    }
    let needs = specs.secrets.get(name).into_iter().flat_map(|s| &s.needs);
    let mut longest = 0;
    path.push(name);
    for need in needs.map(SecretName::as_ref) {
        longest = longest.max(chain_length(specs, need, at, path, lengths)?);
    }
    path.pop();
    lengths.insert(name, longest + 1);
    Ok(longest + 1)
}
