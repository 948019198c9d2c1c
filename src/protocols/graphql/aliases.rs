//! Finds an alias that would rename a field in the response, and so hide it from `mask_fields`.

use http::Method;

use super::request::field_names;
use crate::common::{Refusal, Target};
use crate::protocols::{BufferedBody, form};

/// Whether the path looks like a GraphQL endpoint, for requests that no `graphql` rule reads.
pub fn is_endpoint(target: &Target) -> bool {
    let may_run_query = || {
        let parts = target.query().unwrap_or_default().split(';');
        let mut pairs = parts.flat_map(|part| form_urlencoded::parse(part.as_bytes()));
        *target.method() == Method::POST
            || target.is_websocket()
            || pairs.any(|(name, _)| form::reads_as(&name, "query"))
    };
    target.readings().any(|(path, _)| {
        let path = path.trim_matches('/');
        let (folder, last) = path.rsplit_once('/').unwrap_or(("", path));
        let is = |name: &str| last.eq_ignore_ascii_case(name);
        // Deeper in a path, `graphql` may be the name of a file or a repository.
        (is("graphql") && ["", "api"].contains(&folder))
            || ((is("graphql") || is("graphql.json")) && may_run_query())
    })
}

/// The first of `names` (`key` or `parent.key`) that the request selects under an alias.
pub fn find_aliased<'n>(
    mut names: impl Iterator<Item = &'n String>,
    target: &Target,
    body: &BufferedBody,
) -> Result<Option<&'n String>, Refusal> {
    let has_no_query = body.is_empty() && target.query().is_none() && !target.is_websocket();
    if has_no_query {
        return Ok(None);
    }
    let fields = field_names(target, body)?;
    Ok(names.find(|name| {
        let aliased = Vec::from_iter(name.split('.').map(|key| fields.get(key)));
        aliased.iter().all(Option::is_some) && aliased.contains(&Some(&true))
    }))
}
