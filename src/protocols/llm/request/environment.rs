//! The `environment` of a Gemini interaction: a machine at Google that runs the model's commands.

use super::walk::one_or_many;
use crate::common::Refusal;
use crate::protocols::Json;

pub enum EnvironmentAccess<'a> {
    /// The URL of a repository or a bucket that is copied in.
    Source(Option<Json<'a>>),
    /// A name from its allowlist, which may start with `*`.
    Allowed(Option<Json<'a>>),
    /// The text names the cause in the refusal.
    AnyHost(&'static str),
}

pub fn accesses(environment: Json<'_>) -> Result<Vec<EnvironmentAccess<'_>>, Refusal> {
    let any_host = |what| Ok(vec![EnvironmentAccess::AnyHost(what)]);
    let is =
        |value: Option<Json>, text: &str| value.and_then(Json::as_str).as_deref() == Some(text);
    if environment.get_non_null("environment_id")?.is_some() {
        return any_host("an `environment` that was set up earlier");
    }
    let mode = environment.get_non_null("mode")?;
    let is_at_google = |mode: &str| !mode.to_ascii_lowercase().contains("self");
    if mode.is_some_and(|mode| !mode.as_str().is_some_and(|mode| is_at_google(&mode))) {
        return any_host("a self-hosted `environment`");
    }

    let network = environment.get_non_null("network")?;
    let allowlist = network.map(|network| network.get_non_null("allowlist"));
    let allowlist = allowlist.transpose()?.flatten();
    let mut found = Vec::new();
    for entry in allowlist.into_iter().flat_map(Json::items) {
        found.push(EnvironmentAccess::Allowed(entry.get_non_null("domain")?));
    }
    if found.is_empty() && !is(network, "disabled") && !is(allowlist, "disabled") {
        return any_host("an `environment` whose `network` is neither disabled nor an allowlist");
    }
    let sources = environment.get_non_null("sources")?;
    for source in sources.into_iter().flat_map(one_or_many) {
        let url = source.get_non_null("source")?;
        if url.is_some() || !is(source.get("type")?, "inline") {
            found.push(EnvironmentAccess::Source(url));
        }
    }
    Ok(found)
}
