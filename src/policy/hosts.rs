//! Host patterns, and a map that finds those covering a name in one look-up per label.

use std::fmt;

use foldhash::HashMap;

use crate::common::target::split_port;
use crate::common::{Host, Origin, Scheme};

/// A set of host names.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum NamePattern {
    Exact(Host),
    /// `*.example.com`
    OneLabelUnder(Host),
    /// `**.example.com`
    AnyUnder(Host),
    /// `**`
    All,
}

impl NamePattern {
    pub fn parse(text: &str) -> Result<Self, String> {
        let (kind, name): (fn(Host) -> Self, _) = match text.split_once('.') {
            _ if text == "**" => return Ok(Self::All),
            Some(("*", rest)) => (Self::OneLabelUnder, rest),
            Some(("**", rest)) => (Self::AnyUnder, rest),
            _ => (Self::Exact, text),
        };
        if name.contains('*') {
            return Err("a wildcard must be the whole first label: \
                        `*.example.com`, `**.example.com` or a lone `**`"
                .into());
        }
        if name.starts_with('.') {
            return Err("a host cannot start with a dot; for subdomains write \
                        `**.example.com`"
                .into());
        }
        let host = Host::parse(name).map_err(|why| why.to_string())?;
        if host.ip().is_some() && name != text {
            return Err("an address cannot have a wildcard".into());
        }
        Ok(kind(host))
    }

    /// Whether a single pattern of `list` matches every host that this one does.
    pub fn is_within(&self, list: &[Self]) -> bool {
        list.iter().any(|listed| match (listed, self) {
            (_, Self::Exact(host)) => listed.matches(host),
            (Self::AnyUnder(domain), Self::OneLabelUnder(host) | Self::AnyUnder(host)) => {
                domain == host || listed.matches(host)
            }
            _ => listed == self,
        })
    }

    pub fn matches(&self, host: &Host) -> bool {
        let prefix =
            |domain: &Host| (host.as_str().strip_suffix(domain.as_str()))?.strip_suffix('.');
        match self {
            Self::Exact(name) => name == host,
            Self::OneLabelUnder(domain) => prefix(domain).is_some_and(|it| !it.contains('.')),
            Self::AnyUnder(domain) => prefix(domain).is_some(),
            Self::All => true,
        }
    }
}

/// An entry of a service's `hosts`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct HostPattern {
    pub scheme: Scheme,
    pub names: NamePattern,
    pub port: u16,
}

impl HostPattern {
    pub fn parse(text: &str) -> Result<Self, String> {
        let (scheme, authority) = text.split_once("://").unwrap_or(("https", text));
        let scheme = Scheme::parse(scheme).map_err(|why| why.to_string())?;
        let authority = authority.strip_suffix('/').unwrap_or(authority);
        if authority.contains('/') {
            return Err("a host has no path; paths belong in `allow` and `deny`".into());
        }
        let (names, port) = split_port(authority).map_err(|why| why.to_string())?;
        Ok(Self {
            scheme,
            names: NamePattern::parse(names)?,
            port: port.unwrap_or(scheme.default_port()),
        })
    }

    /// Whether a single pattern of `list` matches every origin that this one does.
    pub fn is_within(&self, list: &[Self]) -> bool {
        list.iter().any(|listed| {
            (self.scheme, self.port) == (listed.scheme, listed.port)
                && self.names.is_within(std::slice::from_ref(&listed.names))
        })
    }

    pub(super) fn has_scheme_and_port_of(&self, origin: &Origin) -> bool {
        (self.scheme, self.port) == (origin.scheme, origin.port)
    }
}

impl fmt::Display for HostPattern {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        if self.scheme == Scheme::Http {
            f.write_str("http://")?;
        }
        match &self.names {
            NamePattern::Exact(host) => write!(f, "{host}")?,
            NamePattern::OneLabelUnder(host) => write!(f, "*.{host}")?,
            NamePattern::AnyUnder(host) => write!(f, "**.{host}")?,
            NamePattern::All => f.write_str("**")?,
        }
        if self.port != self.scheme.default_port() {
            write!(f, ":{}", self.port)?;
        }
        Ok(())
    }
}

type NameTable<T> = HashMap<Box<str>, Vec<T>>;

pub struct HostMap<T> {
    exact: NameTable<T>,
    one_label_under: NameTable<T>,
    any_under: NameTable<T>,
    all: Vec<T>,
}

impl<T> Default for HostMap<T> {
    fn default() -> Self {
        Self {
            exact: NameTable::default(),
            one_label_under: NameTable::default(),
            any_under: NameTable::default(),
            all: Vec::new(),
        }
    }
}

impl<T> HostMap<T> {
    pub fn insert(&mut self, names: &NamePattern, value: T) {
        let (table, host) = match names {
            NamePattern::Exact(host) => (&mut self.exact, host),
            NamePattern::OneLabelUnder(host) => (&mut self.one_label_under, host),
            NamePattern::AnyUnder(host) => (&mut self.any_under, host),
            NamePattern::All => return self.all.push(value),
        };
        let entry = table.entry(host.as_str().into());
        entry.or_insert_with(|| Vec::with_capacity(1)).push(value);
    }

    /// The values whose pattern covers `host`, a lone `**` aside.
    pub fn get<'a>(&'a self, host: &Host) -> impl Iterator<Item = &'a T> {
        let name = host.as_str();
        let exact = self.exact.get(name).into_iter().flatten();
        let has_wildcards = !self.one_label_under.is_empty() || !self.any_under.is_empty();
        exact.chain(self.wildcards(has_wildcards.then(|| parent(name)).flatten()))
    }

    /// Every name that a pattern spells, and whether a wildcard stands before it.
    pub fn names(&self) -> impl Iterator<Item = (&str, bool)> {
        let under = self.one_label_under.keys().chain(self.any_under.keys());
        let exact = self.exact.keys().map(|name| (&**name, false));
        exact.chain(under.map(|name| (&**name, true)))
    }

    /// The values under a lone `**`.
    pub fn catch_all(&self) -> &[T] {
        &self.all
    }

    /// Values whose pattern overlaps `names`. Of two overlapping patterns, at least one finds the
    /// other. A lone `**` yields to every other pattern, so it overlaps only itself.
    pub fn overlapping<'a>(
        &'a self,
        names: &'a NamePattern,
    ) -> Box<dyn Iterator<Item = &'a T> + 'a> {
        match names {
            NamePattern::Exact(host) => Box::new(self.get(host)),
            NamePattern::OneLabelUnder(host) | NamePattern::AnyUnder(host) => {
                Box::new(self.wildcards(Some(host.as_str())))
            }
            NamePattern::All => Box::new(self.all.iter()),
        }
    }

    /// The wildcards that cover the names one label under `domain`.
    fn wildcards<'a>(&'a self, domain: Option<&str>) -> impl Iterator<Item = &'a T> {
        let near = domain.and_then(|domain| self.one_label_under.get(domain));
        let far = std::iter::successors(domain, |domain| parent(domain))
            .filter_map(|domain| self.any_under.get(domain));
        near.into_iter().chain(far).flatten()
    }
}

fn parent(name: &str) -> Option<&str> {
    Some(name.split_once('.')?.1)
}
