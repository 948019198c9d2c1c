//! One origin for each class of hosts, schemes and ports, and the rules that apply there.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::net::IpAddr;

use ipnet::{IpAdd, IpNet};

use crate::common::{ANONYMOUS, Host, Origin, Params, Scheme};
use crate::policy::decide::CallerPolicy;
use crate::policy::{LabelPattern, Policy};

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
    let maps = || {
        policies
            .iter()
            .map(|policy| (&policy.listed_by, &policy.blocked))
    };
    let mut by_domain = BTreeMap::<_, Vec<_>>::new();
    for (label, domain) in maps().flat_map(|(one, other)| one.labels().chain(other.labels())) {
        by_domain.entry(domain).or_default().push(label);
    }
    let mut names = Vec::new();
    for (domain, patterns) in by_domain {
        names.extend(names_under(domain, &patterns, &listed));
    }
    let networks = maps().flat_map(|(one, other)| one.networks().chain(other.networks()));
    let addresses = addresses_in(&networks.collect(), &listed);
    names.extend(addresses.iter().map(ToString::to_string));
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

/// A label's class depends on the longest prefix and the longest suffix that it has, and on how far
/// those overlap.
fn names_under(
    domain: &str,
    patterns: &[&LabelPattern],
    listed: &BTreeSet<(&str, bool)>,
) -> BTreeSet<String> {
    let prefixes = BTreeSet::from_iter(patterns.iter().map(|it| &*it.prefix).chain([""]));
    let suffixes = BTreeSet::from_iter(patterns.iter().map(|it| &*it.suffix).chain([""]));
    let mut names = BTreeSet::new();
    for (prefix, suffix) in prefixes
        .iter()
        .flat_map(|p| suffixes.iter().map(move |s| (p, s)))
    {
        // The filler must not make a longer prefix or suffix, or a listed name.
        let is_new = |&filler: &char| {
            let (start, end) = (format!("{prefix}{filler}"), format!("{filler}{suffix}"));
            !prefixes.iter().any(|it| it.starts_with(&start))
                && !suffixes.iter().any(|it| it.ends_with(&end))
        };
        let filler = ('x'..='z')
            .chain('0'..='9')
            .chain('a'..='w')
            .chain(['_', '-'])
            .find(is_new);
        let filler = filler.unwrap_or('x').to_string();
        let mut filled =
            (1..).map(|count| format!("{prefix}{}{suffix}.{domain}", filler.repeat(count)));
        names.extend(filled.find(|name| !listed.contains(&(name.as_str(), false))));
        let splits = (0..=suffix.len()).filter_map(|at| suffix.split_at_checked(at));
        for (_, rest) in splits.filter(|(shared, _)| prefix.ends_with(shared)) {
            names.insert(format!("{prefix}{rest}.{domain}"));
        }
    }
    names
}

/// The first of each run of addresses that lie in the same networks and are not listed themselves.
fn addresses_in(networks: &BTreeSet<IpNet>, listed: &BTreeSet<(&str, bool)>) -> BTreeSet<IpAddr> {
    let single = listed
        .iter()
        .filter_map(|(name, _)| name.parse::<IpAddr>().ok());
    let single = single.map(IpNet::from).filter(|_| !networks.is_empty());
    let after = |network: IpNet| match network.broadcast() {
        IpAddr::V4(last) => IpAddr::V4(last.saturating_add(1)),
        IpAddr::V6(last) => IpAddr::V6(last.saturating_add(1)),
    };
    let firsts = networks.iter().map(IpNet::network);
    firsts
        .chain(networks.iter().copied().chain(single).map(after))
        .collect()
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
    match policy.is_anonymous() {
        true => vec![ANONYMOUS],
        false => policy.roles().iter().map(|role| &*role.name).collect(),
    }
}

/// A value for each parameter of any role, to make examples with.
pub fn sample_params(policies: &[&Policy]) -> Params {
    let roles = policies.iter().flat_map(|policy| policy.roles());
    let names = roles.flat_map(|role| &role.params);
    let sample = |name: &String| (name.clone(), format!("my-{name}"));
    names.map(sample).collect()
}
