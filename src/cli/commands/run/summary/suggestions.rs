//! Suggests rules that would allow exactly the refused requests. The sandbox chose their text, so
//! none of it may act as a pattern or as YAML syntax.

use std::collections::{BTreeMap, BTreeSet};

use super::LoggedRequest;
use crate::common::Host;
use crate::config::Config;
use crate::config::learn::literal;
use crate::policy::RemedyCondition;
use crate::protocols::postgres;

/// Covers only `no_rule` refusals: a `deny` rule or a block was deliberate.
pub fn suggested_rules<'a>(
    refused: impl Iterator<Item = &'a LoggedRequest>,
    config: &Config,
    role: &str,
) -> Vec<String> {
    let policy = &config.policy;
    let mut by_service = BTreeMap::<&str, BTreeSet<String>>::new();
    // An origin with an empty set of rules is suggested as a tunnel.
    let mut by_origin = BTreeMap::<String, BTreeSet<String>>::new();
    for request in refused.filter(|request| request.code.as_deref() == Some("no_rule")) {
        let Some(host) = (request.host.as_deref()).and_then(|host| Host::parse(host).ok()) else {
            continue;
        };
        // An HTTP rule would not let a database session out.
        if request.scheme.as_deref() == Some(postgres::SCHEME) {
            continue;
        }
        // Only a refused CONNECT has no scheme.
        if request.scheme.is_none() {
            if !policy.inspects(&host) {
                by_origin.entry(request.origin()).or_default();
            }
            continue;
        }
        let conditions = request.remedy.conditions.iter();
        let rules: Option<Vec<_>> = conditions.map(|it| rule(request, it)).collect();
        let Some(rules) = rules.filter(|rules| !rules.is_empty()) else {
            continue;
        };
        match editable_service(request, config) {
            Some(service) => by_service.entry(service).or_default().extend(rules),
            None => by_origin.entry(request.origin()).or_default().extend(rules),
        }
    }

    let mut lines = Vec::new();
    let items = |rules: BTreeSet<_>| (rules.into_iter()).map(|rule| format!("      - {rule}"));
    for (service, rules) in by_service {
        lines.push(format!(
            "# To allow these, add to `allow` of the service `{service}` (`also_allow` with a preset):"
        ));
        lines.extend(items(rules));
    }
    if !by_origin.is_empty() {
        lines.push(match policy.role(role) {
            Some(_) => format!("# To allow these, add to `services`, and to those of `{role}`:"),
            None => "# To allow these, add to `services`:".to_owned(),
        });
    }
    let mut taken = (policy.services().iter().map(|s| s.name.to_string())).collect();
    for (origin, rules) in by_origin {
        let name = literal::service_name(&origin, &mut taken);
        lines.push(format!("  \"{name}\":"));
        lines.push(format!("    hosts: [\"{origin}\"]"));
        lines.push(match rules.is_empty() {
            true => "    tunnel: true  # unchecked; for HTTPS, write `allow` rules instead".into(),
            false => "    allow:".into(),
        });
        lines.extend(items(rules));
    }
    lines
}

fn rule(request: &LoggedRequest, condition: &RemedyCondition) -> Option<String> {
    let method = literal::method(request.method.as_deref()?).ok()?;
    let path = literal::path(request.path.as_deref()?).ok()?;
    let list = |name: &str| Some(format!("[\"{}\"]", literal::word(name)?));
    let refs = |name: &String| list(name).filter(|_| name.starts_with("refs/"));
    let condition = match condition {
        RemedyCondition::None => return Some(format!("\"{method} {path}\"")),
        RemedyCondition::Fetch => {
            let ends = ["/info/refs", "/git-upload-pack"];
            let repository = ends.iter().find_map(|end| path.strip_suffix(end))?;
            return Some(format!(
                "{{ request: \"GET|POST {repository}/{{info/refs,git-upload-pack}}\", \
                 git: {{ fetch: true }} }}"
            ));
        }
        RemedyCondition::Websocket => "websocket: true".to_owned(),
        RemedyCondition::Push(name) => format!("git: {{ push: {} }}", refs(name)?),
        RemedyCondition::Force(name) => format!("git: {{ force: {} }}", refs(name)?),
        RemedyCondition::Delete(name) => format!("git: {{ delete: {} }}", refs(name)?),
        RemedyCondition::Tool(name) => format!("mcp: {{ tools: {} }}", list(name)?),
        RemedyCondition::Prompt(name) => format!("mcp: {{ prompts: {} }}", list(name)?),
        RemedyCondition::Field(operation, name) => format!(
            "graphql: {{ operation: {operation}, fields: {} }}",
            list(name)?
        ),
    };
    Some(format!("{{ request: \"{method} {path}\", {condition} }}"))
}

/// The service to add the rule to. The one that a refusal names may not do: it may list the host
/// only on another port or as a tunnel, or come from an agent's preset and so not be editable.
fn editable_service<'a>(request: &'a LoggedRequest, config: &Config) -> Option<&'a str> {
    let name = (request.remedy.service.as_deref()).or(request.service.as_deref())?;
    let lists_it = match config.policy.services().iter().find(|s| &*s.name == name) {
        Some(service) => service.hosts.iter().any(|host| {
            let endpoint = (Some(host.scheme.as_str()), Some(host.port));
            service.is_http() && endpoint == (request.scheme.as_deref(), request.port)
        }),
        // The service was added by a reload.
        None => true,
    };
    let mut companions = config.agents.iter().flat_map(|agent| &agent.companions);
    (lists_it && !companions.any(|other| &**other == name)).then_some(name)
}
