//! Compiles the `secrets` and `vault` blocks into the specs that `crate::secrets` fetches.

mod aws;
mod context;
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
use crate::secrets::{CommandSpec, SecretName, SecretSpec, SecretSpecs, SourceSpec};
use context::{SecretContext, TypedSecrets};

const ONE_SOURCE: &str = "a secret has one source: `{ env: NAME }`, `{ file: PATH }`, \
    `{ vault: { path: PATH, field: FIELD } }`, `command`, `oauth2`, `github_app`, `registry`, \
    `aws` or `aws_secrets_manager`; its value is never in the policy";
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
    if let Some(vault) = vault {
        specs.vault = vault.compile(&mut SecretContext::new(&typed, folder))?;
    }
    for (name, secret) in &secrets.0 {
        let name = name.read(|name| values::name(name))?;
        let mut spec = spec(secret, SecretContext::new(&typed, folder))?;
        if secret.vault.is_some() {
            spec.needs.extend(specs.vault.needs().cloned());
        }
        specs.secrets.insert(name.into(), spec);
    }
    let mut lengths = HashMap::new();
    for (name, _) in &secrets.0 {
        chain_length(&specs, name, name.at, &mut Vec::new(), &mut lengths)?;
    }
    Ok(specs)
}

fn spec(
    secret: &Spanned<SecretSyntax>,
    mut context: SecretContext,
) -> Result<SecretSpec, Diagnostic> {
    context.per_sandbox = secret.is_per_sandbox();
    context.insecure_http = secret.insecure_http.as_deref() == Some(&true);
    let source = source(secret, &mut context)?;
    let is_fixed = match &source {
        SourceSpec::Aws(aws) => aws.assume_role.is_none() && aws.web_identity.is_none(),
        other => matches!(other, SourceSpec::Env(_) | SourceSpec::File(_)),
    };
    if let Some(ttl) = secret.ttl.as_ref().filter(|_| is_fixed) {
        let why = "only a secret that is fetched, as from `vault` or a `command`, has a `ttl`";
        return Err(ttl.error(why));
    }
    if let Some(per) = (secret.per.as_ref()).filter(|_| is_fixed && context.per_sandbox) {
        let why = "this source has one value, so it cannot give each sandbox its own";
        return Err(per.error(why));
    }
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
        per_sandbox: context.per_sandbox,
        params: context.params,
        needs: context.needs,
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
