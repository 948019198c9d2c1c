//! Compiles the `secrets` and `vault` blocks into the specs that `crate::secrets` fetches.

mod aws;
mod context;
mod github;
mod oauth2;
mod registry;
#[cfg(test)]
mod tests;
mod vault;

use std::collections::HashMap;
use std::path::Path;
use std::time::Duration;

use crate::common::spanned::{At, Fault, Map, Position};
use crate::config::settings::secrets::{Secret, Vault};
use crate::config::values::{self, optional};
use crate::secrets::{Command, Name, Source, Spec, Specs};
use context::{Reader, Typed};

const ONE_SOURCE: &str = "a secret has one source: `{ env: NAME }`, `{ file: PATH }`, \
    `{ vault: { path: PATH, field: FIELD } }`, `command`, `oauth2`, `github_app`, `registry`, \
    `aws` or `aws_secrets_manager`; its value is never in the policy";
const COMMAND_TIMEOUT: Duration = Duration::from_secs(10);
const MIN_TTL: Duration = Duration::from_secs(1);
/// The longest chain of secrets in which each is derived from the next.
const MAX_CHAIN: usize = 8;

pub fn compile(
    secrets: &Map<At<Secret>>,
    vault: Option<&Vault>,
    folder: &Path,
) -> Result<Specs, Fault> {
    let typed: Typed = secrets.0.iter().map(|(n, s)| (n.as_str(), s)).collect();
    let mut specs = Specs::default();
    if let Some(vault) = vault {
        specs.vault = vault.compile(&mut Reader::new(&typed, folder))?;
    }
    for (name, secret) in &secrets.0 {
        let name = name.read(|name| values::name(name))?;
        let mut spec = spec(secret, Reader::new(&typed, folder))?;
        if secret.vault.is_some() {
            spec.needs.extend(specs.vault.needs().cloned());
        }
        specs.secrets.insert(name.into(), spec);
    }
    let mut lengths = HashMap::new();
    for (name, _) in &secrets.0 {
        chain(&specs, name, name.at, &mut Vec::new(), &mut lengths)?;
    }
    Ok(specs)
}

fn spec(secret: &At<Secret>, mut reader: Reader) -> Result<Spec, Fault> {
    reader.per_sandbox = secret.is_per_sandbox();
    reader.insecure_http = secret.insecure_http.as_deref() == Some(&true);
    let source = source(secret, &mut reader)?;
    let is_fixed = match &source {
        Source::Aws(aws) => aws.assume_role.is_none() && aws.web_identity.is_none(),
        other => matches!(other, Source::Env(_) | Source::File(_)),
    };
    if let Some(ttl) = secret.ttl.as_ref().filter(|_| is_fixed) {
        let why = "only a secret that is fetched, as from `vault` or a `command`, has a `ttl`";
        return Err(ttl.fault(why));
    }
    if let Some(per) = (secret.per.as_ref()).filter(|_| is_fixed && reader.per_sandbox) {
        let why = "this source has one value, so it cannot give each sandbox its own";
        return Err(per.fault(why));
    }
    if let Some(timeout) = (secret.timeout.as_ref()).filter(|_| secret.command.at.is_none()) {
        return Err(timeout.fault("only a `command` has a `timeout`"));
    }
    let ttl = optional(&secret.ttl, |ttl| match values::duration(ttl)? {
        ttl if ttl < MIN_TTL => Err("a `ttl` is at least 1s"),
        ttl => Ok(ttl),
    })?;
    Ok(Spec {
        source,
        ttl,
        per_sandbox: reader.per_sandbox,
        params: reader.params,
        needs: reader.needs,
    })
}

fn source(secret: &At<Secret>, reader: &mut Reader) -> Result<Source, Fault> {
    let env = optional(&secret.env, |name| values::variable(name).map(Into::into));
    let given = [
        env.map(|name| name.map(Source::Env)).transpose(),
        (reader.path(&secret.file).transpose()).map(|path| path.map(Source::File)),
        secret.vault.as_ref().map(|typed| typed.compile(reader)),
        secret.command.at.map(|at| command(secret, at, reader)),
        (secret.oauth2.as_ref()).map(|typed| typed.compile(typed.at, reader)),
        (secret.github_app.as_ref()).map(|typed| typed.compile(reader)),
        (secret.registry.as_ref()).map(|typed| typed.compile(typed.at, reader)),
        (secret.aws.as_ref()).map(|typed| typed.compile(typed.at, reader)),
        (secret.aws_secrets_manager.as_ref()).map(|typed| typed.compile(reader)),
    ];
    let mut given = given.into_iter().flatten();
    match (given.next(), given.next()) {
        (Some(source), None) => source,
        _ => Err(secret.fault(ONE_SOURCE)),
    }
}

fn command(secret: &Secret, at: Position, reader: &mut Reader) -> Result<Source, Fault> {
    let as_list = "give the program and each argument apart, as in `[gh, auth, token]`";
    let (program, arguments) = (secret.command.items.split_first()).ok_or(at.fault(as_list))?;
    let program = program.read(|name| match values::path(name, reader.folder)? {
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
    let arguments = arguments.iter().map(|text| reader.template(text, text.at));
    let timeout = optional(&secret.timeout, values::duration)?;
    Ok(Source::Command(Command {
        program,
        arguments: arguments.collect::<Result<_, _>>()?,
        folder: reader.folder.into(),
        timeout: timeout.unwrap_or(COMMAND_TIMEOUT),
    }))
}

/// Returns the length of the longest dependency chain from `name`, which was reached by `path`. A
/// cycle or an overlong chain is an error.
fn chain<'a>(
    specs: &'a Specs,
    name: &'a str,
    at: Position,
    path: &mut Vec<&'a str>,
    lengths: &mut HashMap<&'a str, usize>,
) -> Result<usize, Fault> {
    if path.contains(&name) {
        let circle = path.join("` needs `");
        return Err(at.fault(format!(
            "a secret cannot be made from itself: `{circle}` needs `{name}`"
        )));
    }
    let known = lengths.get(name).copied();
    if path.len() + known.unwrap_or(1) > MAX_CHAIN {
        return Err(at.fault("at most 8 secrets may be made from one another in a line"));
    }
    if let Some(length) = known {
        return Ok(length);
    }
    let needs = specs.secrets.get(name).into_iter().flat_map(|s| &s.needs);
    let mut longest = 0;
    path.push(name);
    for need in needs.map(Name::as_ref) {
        longest = longest.max(chain(specs, need, at, path, lengths)?);
    }
    path.pop();
    lengths.insert(name, longest + 1);
    Ok(longest + 1)
}
