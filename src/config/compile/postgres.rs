//! Compiles what is particular to a `postgres` service: its hosts, databases and login.

use std::time::Duration;

use super::CompileContext;
use crate::common::spanned::{Diagnostic, Spanned};
use crate::config::settings::{PostgresSyntax, ServiceSyntax};
use crate::config::values::optional;
use crate::policy::{Credential, HostPattern, Inject, Injection, PostgresAccess};
use crate::protocols::postgres::{DEFAULT_PORT, MAX_NAME};

/// Connection pools, listeners and long statements are silent for far longer than a response is.
pub const IDLE_TIMEOUT: Duration = Duration::from_secs(24 * 3600);

pub fn access(typed: &Spanned<PostgresSyntax>) -> Result<PostgresAccess, Diagnostic> {
    let databases = typed
        .databases
        .read_each(|text| name(text).map(Into::into))?;
    if databases.is_empty() {
        return Err(typed.error("`postgres` needs `databases`, with the names that may be used"));
    }
    Ok(PostgresAccess {
        databases,
        tls: typed.tls.as_deref() != Some(&false),
    })
}

pub fn host(text: &str, mut pattern: HostPattern) -> Result<HostPattern, String> {
    if text.contains("://") {
        return Err("a database's host has no scheme; write `HOST:PORT`".into());
    }
    if pattern.port == 443 && !text.ends_with(":443") {
        pattern.port = DEFAULT_PORT;
    }
    Ok(pattern)
}

pub fn credential(
    service: &ServiceSyntax,
    typed: &Spanned<PostgresSyntax>,
    context: &mut CompileContext,
) -> Result<Credential, Diagnostic> {
    let Some(reference) = &service.secret else {
        return Err(typed.error("`postgres` needs a `secret` beside it, with the password"));
    };
    let (secret, spec) = context.secret(reference)?;
    let has = |field: &str| spec.fields.iter().any(|name| name == field);
    let names_field = !context.secrets.secrets.contains_key(&secret);
    if spec.is_aws() || !(names_field || spec.fields.is_empty() || has("password")) {
        return Err(reference.error(
            "a database needs a password: a plain secret, one with a `password` field, or \
             `NAME.FIELD`",
        ));
    }
    match (&typed.user, has("username")) {
        (Some(user), true) => Err(user.error("the secret's `username` is the user; remove `user`")),
        (None, false) => Err(typed
            .error("`postgres` needs a `user`, or a secret with `fields: [username, password]`")),
        (user, _) => {
            let user = optional(user, |text| name(text).map(Into::into))?;
            let inject = Inject::Postgres { user };
            Ok(Credential::new(vec![Injection { secret, inject }]))
        }
    }
}

fn name(text: &str) -> Result<&str, &'static str> {
    if text.contains('*') || text.contains("${") {
        return Err("this takes an exact name, with no wildcard or parameter");
    }
    if !(1..=MAX_NAME).contains(&text.len()) || text.contains(char::is_control) {
        return Err("expected a name of 1 to 63 bytes, since PostgreSQL cuts a longer one short");
    }
    Ok(text)
}
