//! Patterns for host names and addresses.

use std::fmt;

use ipnet::IpNet;

use crate::common::target::split_port;
use crate::common::{Host, Origin, Scheme};

/// A set of host names.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum NamePattern {
    Exact(Host),
    /// `*-models.example.com`
    LabelUnder(LabelPattern, Host),
    /// `*.example.com`
    OneLabelUnder(Host),
    /// `**.example.com`
    AnyUnder(Host),
    /// `**`
    All,
    /// `10.20.0.0/16`. It matches addresses, and no name that resolves to one.
    Network(IpNet),
}

/// One label with a `*` in it, which stands for any text, even none.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct LabelPattern {
    pub prefix: Box<str>,
    pub suffix: Box<str>,
}

const ONE_WILDCARD: &str = "a host has one wildcard, in its first label: `*.example.com`, \
    `*-api.example.com`, `**.example.com` or a lone `**`";

impl LabelPattern {
    fn parse(label: &str) -> Result<Self, &'static str> {
        let label = label.to_ascii_lowercase();
        let parts = label
            .split_once('*')
            .filter(|(_, rest)| !rest.contains('*'));
        let (prefix, suffix) = parts.ok_or(ONE_WILDCARD)?;
        if prefix.starts_with("xn--") {
            return Err("a wildcard cannot stand for a part of a punycode label");
        }
        let is_valid = |byte: u8| byte.is_ascii_alphanumeric() || b"-_*".contains(&byte);
        if label.len() > 63 || !label.bytes().all(is_valid) {
            return Err("a label with a wildcard has up to 62 letters, digits, `-` and `_`");
        }
        Ok(Self {
            prefix: prefix.into(),
            suffix: suffix.into(),
        })
    }

    pub(super) fn matches(&self, label: &str) -> bool {
        let rest = label.strip_prefix(&*self.prefix);
        !label.contains('.') && rest.is_some_and(|rest| rest.ends_with(&*self.suffix))
    }

    fn is_within(&self, other: &Self) -> bool {
        self.prefix.starts_with(&*other.prefix) && self.suffix.ends_with(&*other.suffix)
    }

    pub(super) fn overlaps(&self, other: &Self) -> bool {
        (self.prefix.starts_with(&*other.prefix) || other.prefix.starts_with(&*self.prefix))
            && (self.suffix.ends_with(&*other.suffix) || other.suffix.ends_with(&*self.suffix))
    }
}

impl NamePattern {
    pub fn parse(text: &str) -> Result<Self, String> {
        if let Some(network) = parse_network(text) {
            return Self::network(network);
        }
        let (wildcard, name) = match text.split_once('.') {
            _ if text == "**" => return Ok(Self::All),
            Some((first, rest)) if first.contains('*') => (Some(first), rest),
            _ => (None, text),
        };
        if name.contains('*') {
            return Err(ONE_WILDCARD.into());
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
        Ok(match wildcard {
            None => Self::Exact(host),
            Some("*") => Self::OneLabelUnder(host),
            Some("**") => Self::AnyUnder(host),
            Some(label) => Self::LabelUnder(LabelPattern::parse(label)?, host),
        })
    }

    fn network(network: IpNet) -> Result<Self, String> {
        let (whole, one) = (network.trunc(), network.addr());
        if one.to_canonical() != one {
            return Err("write an IPv4 network as such, as in `10.20.0.0/16`".into());
        }
        match network.prefix_len() == network.max_prefix_len() {
            true => Ok(Self::Exact(one.into())),
            false if network == whole => Ok(Self::Network(network)),
            false => Err(format!(
                "write `{whole}` for the whole network, or `{one}` for that address alone"
            )),
        }
    }

    /// The addresses that it matches, if it matches no name.
    pub fn addresses(&self) -> Option<IpNet> {
        match self {
            Self::Exact(host) => host.ip().map(IpNet::from),
            Self::Network(network) => Some(*network),
            _ => None,
        }
    }

    /// The name that it spells out, without its wildcard.
    pub fn literal(&self) -> Option<&Host> {
        match self {
            Self::Exact(host)
            | Self::LabelUnder(_, host)
            | Self::OneLabelUnder(host)
            | Self::AnyUnder(host) => Some(host),
            Self::All | Self::Network(_) => None,
        }
    }

    /// Whether a single pattern of `list` matches every host that this one does.
    pub fn is_within(&self, list: &[Self]) -> bool {
        list.iter().any(|listed| match (listed, self) {
            (_, Self::Exact(host)) => listed.matches(host),
            (Self::Network(outer), Self::Network(inner)) => outer.contains(inner),
            (Self::OneLabelUnder(domain), Self::LabelUnder(_, host)) => domain == host,
            (Self::LabelUnder(outer, domain), Self::LabelUnder(inner, host)) => {
                domain == host && inner.is_within(outer)
            }
            (
                Self::AnyUnder(domain),
                Self::LabelUnder(_, host) | Self::OneLabelUnder(host) | Self::AnyUnder(host),
            ) => domain == host || listed.matches(host),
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
            Self::LabelUnder(label, domain) => prefix(domain).is_some_and(|it| label.matches(it)),
            Self::Network(network) => host.ip().is_some_and(|ip| network.contains(&ip)),
            Self::All => true,
        }
    }
}

/// An IPv6 address may have brackets, as in `[fd00::]/8`.
fn parse_network(text: &str) -> Option<IpNet> {
    let (address, length) = text.split_once('/')?;
    let bracketed = address
        .strip_prefix('[')
        .and_then(|it| it.strip_suffix(']'));
    IpNet::new(
        bracketed.unwrap_or(address).parse().ok()?,
        length.parse().ok()?,
    )
    .ok()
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
        let (names, port) = match authority.split_once('/') {
            None => split_port(authority).map_err(|why| why.to_string())?,
            Some((address, rest)) => {
                let (length, port) = split_port(rest).unwrap_or_default();
                let network = authority.get(..address.len() + 1 + length.len());
                let network = network.filter(|it| parse_network(it).is_some());
                (
                    network.ok_or("a host has no path; paths belong in `allow` and `deny`")?,
                    port,
                )
            }
        };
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

    pub(in crate::policy) fn has_scheme_and_port_of(&self, origin: &Origin) -> bool {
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
            NamePattern::LabelUnder(LabelPattern { prefix, suffix }, host) => {
                write!(f, "{prefix}*{suffix}.{host}")?
            }
            NamePattern::Network(network) => {
                write!(f, "{}/{}", Host::from(network.addr()), network.prefix_len())?
            }
        }
        if self.port != self.scheme.default_port() {
            write!(f, ":{}", self.port)?;
        }
        Ok(())
    }
}
