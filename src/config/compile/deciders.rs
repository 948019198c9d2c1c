//! Compiles the `deciders` block.

use std::sync::Arc;
use std::time::Duration;

use super::CompileContext;
use crate::common::spanned::{Diagnostic, Map};
use crate::config::settings::{DeciderSyntax, RequestPart};
use crate::config::values;
use crate::policy::Decider;

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(3);
const MAX_TIMEOUT: Duration = Duration::from_secs(60);

pub fn compile(
    typed: &Map<DeciderSyntax>,
    context: &mut CompileContext,
) -> Result<Vec<Arc<Decider>>, Diagnostic> {
    let each = typed.0.iter().map(|(name, typed)| {
        let sends = |part| typed.send.items.iter().any(|it| it.value == part);
        let timeout = values::optional(&typed.timeout, |text| match values::duration(text)? {
            timeout if timeout > MAX_TIMEOUT => Err("a decider has at most 60s"),
            timeout => Ok(timeout),
        })?;
        Ok(Arc::new(Decider {
            name: name.read(|name| values::name(name))?.into(),
            url: context.gateway_secret(&typed.url)?,
            secret: context.gateway_secret(&typed.secret)?,
            timeout: timeout.unwrap_or(DEFAULT_TIMEOUT),
            sends_query: sends(RequestPart::Query),
            sends_body: sends(RequestPart::Body),
            roots: context.files.roots(typed.ca_file.as_ref())?,
        }))
    });
    each.collect()
}
