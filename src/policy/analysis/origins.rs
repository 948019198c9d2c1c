//! One origin for each class of hosts, schemes and ports, and the rules that apply there.

use std::collections::{BTreeSet, HashSet};

use crate::common::{ANONYMOUS, Host, Origin, Params, Scheme};
use crate::policy::decide::CallerPolicy;
use crate::policy::{Caller, Policy};

/// A host's verdict depends only on its name, its parent and its nearest listed ancestor. So it is
/// enough to try each listed name, and names one and two unlisted labels under each wildcard.
pub fn hosts(policies: &[&Policy]) -> Vec<Host> {
    let listed: BTreeSet<_> = (policies.iter())
        .flat_map(|policy| policy.listed_by.names().chain(policy.blocked.names()))
        .collect();
    let labels: HashSet<_> = listed.iter().flat_map(|name| name.0.split('.')).collect();
    let numbered = (0_usize..).map(|number| format!("x{number}"));
    let mut tried = ["x".to_owned()].into_iter().chain(numbered);
    let label = tried.find(|it| !labels.contains(&**it)).unwrap_or_default();
    let mut names = Vec::new();
    for (name, is_wildcard) in listed {
        match is_wildcard {
            true => names.extend([format!("{label}.{name}"), format!("{label}.{label}.{name}")]),
            false => names.push(name.to_owned()),
        }
    }
    names.push(format!("unlisted.{label}"));
    // A name too long to parse is too long for a request as well.
    let parsed = names.iter().filter_map(|name| Host::parse(name).ok());
    parsed.collect()
}

/// The host on each port that is listed for it, on the usual one, and on one that is not listed.
pub fn origins(host: &Host, views: &[CallerPolicy]) -> Vec<Origin> {
    let entries = views.iter().flat_map(|view| view.host_entries(host));
    let mut ports: BTreeSet<_> = entries.map(|entry| entry.pattern.port).collect();
    ports.insert(443);
    ports.extend((8443..=u16::MAX).find(|port| !ports.contains(port)));
    let origin = |scheme, port| Origin {
        scheme,
        host: host.clone(),
        port,
    };
    let both = |port| [origin(Scheme::Https, port), origin(Scheme::Http, port)];
    ports.into_iter().flat_map(both).collect()
}

/// The positions of the rules that apply at an origin, ascending. `None` if it is blocked or
/// unlisted.
pub fn rules_at(view: CallerPolicy, origin: &Origin) -> Option<Vec<usize>> {
    view.policy.check_blocks(&origin.host).ok()?;
    view.groups_at(origin).next()?;
    let indexes =
        (view.groups_at(origin)).flat_map(|group| [&group.allow, &group.ask, &group.deny]);
    let positions: BTreeSet<_> = indexes.flat_map(|index| index.all()).copied().collect();
    Some(positions.into_iter().collect())
}

pub fn role_names(policy: &Policy) -> Vec<&str> {
    match policy.roles() {
        [] => vec![ANONYMOUS],
        roles => roles.iter().map(|role| &*role.name).collect(),
    }
}

/// A value for each parameter of any role, to make examples with.
pub fn sample_params(policies: &[&Policy]) -> Params {
    let roles = policies.iter().flat_map(|policy| policy.roles());
    let names = roles.flat_map(|role| &role.params);
    let sample = |name: &String| (name.clone(), format!("my-{name}"));
    names.map(sample).collect()
}

pub fn caller<'a>(role: &'a str, params: &'a Params) -> Caller<'a> {
    let marks = &[];
    Caller {
        role,
        params,
        marks,
    }
}
