//! Compiles the `connectors` block, and a service's `upstream.via`.

use std::sync::Arc;

use super::{CompileContext, FileKind};
use crate::common::spanned::{Diagnostic, Spanned};
use crate::config::diagnostics::suggest;
use crate::config::settings::{PolicySyntax, UpstreamSyntax};
use crate::config::values;
use crate::policy::ConnectorTokens;

pub fn compile(
    file: &PolicySyntax,
    context: &mut CompileContext,
) -> Result<ConnectorTokens, Diagnostic> {
    let roles = file.roles.iter().flat_map(|roles| &roles.0);
    let logins = roles.flat_map(|(_, role)| &role.identify.items);
    let of_roles = Vec::from_iter(logins.filter_map(|login| login.token.as_deref()));
    let mut connectors = ConnectorTokens::new();
    for (name, typed) in &file.connectors.0 {
        if of_roles.contains(&&typed.token.value) {
            return Err(typed.token.error(
                "a role logs in with this secret too, so its sandboxes could pose as the connector",
            ));
        }
        let name = name.read(|name| values::name(name))?;
        connectors.insert(name.into(), context.gateway_secret(&typed.token)?);
    }
    Ok(connectors)
}

/// A boundary has no connectors, and names those of the policy.
pub fn via(
    upstream: &UpstreamSyntax,
    name: &Spanned<String>,
    context: &CompileContext,
) -> Result<Arc<str>, Diagnostic> {
    if let Some(at) = upstream.networks.at {
        return Err(at.error(
            "with `via`, the connector's --allow says what may be dialled; remove `networks`",
        ));
    }
    if !matches!(context.kind, FileKind::Boundary) {
        check_known(name, context)?;
    }
    Ok(name.as_str().into())
}

pub fn check_known(name: &Spanned<String>, context: &CompileContext) -> Result<(), Diagnostic> {
    if context.connectors.contains_key(name.as_str()) {
        return Ok(());
    }
    let advice = suggest(name, context.connectors.keys().map(|it| &**it));
    Err(name.error(format!("`connectors` has no such entry; {advice}")))
}
