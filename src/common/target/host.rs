//! Host names, addresses and origins, each parsed to one canonical form.

use std::borrow::Cow;
use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::Arc;

use crate::common::Refusal;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Scheme {
    Http,
    Https,
}

impl Scheme {
    pub fn parse(text: &str) -> Result<Self, Refusal> {
        [Self::Https, Self::Http]
            .into_iter()
            .find(|scheme| text.eq_ignore_ascii_case(scheme.as_str()))
            .ok_or_else(|| Refusal::bad_request("the scheme must be http or https"))
    }

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Http => "http",
            Self::Https => "https",
        }
    }

    pub fn default_port(self) -> u16 {
        match self {
            Self::Http => 80,
            Self::Https => 443,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Origin {
    pub scheme: Scheme,
    pub host: Host,
    pub port: u16,
}

impl Origin {
    pub fn parse(scheme: Scheme, authority: &str) -> Result<Self, Refusal> {
        let (host, port) = parse_authority(authority)?;
        let port = port.unwrap_or(scheme.default_port());
        Ok(Self { scheme, host, port })
    }

    /// Whether `authority` names this origin. The usual spelling costs no allocation.
    pub(super) fn matches_authority(&self, authority: &str) -> Result<bool, Refusal> {
        let (name, port) = split_port(authority)?;
        let same_host = name == self.host.as_str() || Host::parse(name)? == self.host;
        Ok(same_host && port.unwrap_or(self.scheme.default_port()) == self.port)
    }

    /// Host and port, without the scheme's default port.
    pub fn authority(&self) -> String {
        if self.port == self.scheme.default_port() {
            self.host.to_string()
        } else {
            format!("{}:{}", self.host, self.port)
        }
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}://{}", self.scheme.as_str(), self.authority())
    }
}

/// Reads `host` or `host:port`.
pub fn parse_authority(text: &str) -> Result<(Host, Option<u16>), Refusal> {
    let (name, port) = split_port(text)?;
    Ok((Host::parse(name)?, port))
}

/// Splits the port off an authority, without parsing the host.
pub fn split_port(text: &str) -> Result<(&str, Option<u16>), Refusal> {
    if text.as_bytes().contains(&b'@') {
        let why = "a host must not come with a user name or password";
        return Err(Refusal::bad_request(why));
    }
    let Some((name, port)) = text.rsplit_once([':']).filter(|_| !text.ends_with(']')) else {
        return Ok((text, None));
    };
    if name.as_bytes().contains(&b':') && !name.ends_with(']') {
        let why = "a host has one port, and an IPv6 address needs brackets";
        return Err(Refusal::bad_request(why));
    }
    match port.parse() {
        Ok(number) if !port.starts_with(['0', '+']) => Ok((name, Some(number))),
        _ => Err(Refusal::bad_request(
            "the port must be a number from 1 to 65535",
        )),
    }
}

/// A name (lower case, punycode, no final dot) or an address in its canonical form.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Host {
    text: Arc<str>,
    ip: Option<IpAddr>,
}

impl Host {
    pub fn parse(text: &str) -> Result<Self, Refusal> {
        let bracketed = text.strip_prefix('[').and_then(|t| t.strip_suffix(']'));
        if bracketed.is_some() || text.contains(':') {
            let ip: Ipv6Addr = (bracketed.unwrap_or(text).parse())
                .map_err(|_| Refusal::bad_request("the host is not a valid IPv6 address"))?;
            return Ok(ip.to_canonical().into());
        }
        let name =
            to_ascii(text).ok_or_else(|| Refusal::bad_request("the host is not a valid name"))?;
        let name = name.strip_suffix('.').unwrap_or(&name);
        if name.len() > 253 || !name.split('.').all(is_label) {
            return Err(Refusal::bad_request("the host is not a valid name"));
        }
        // Resolvers take `127.1`, `0x7f.1` and `2130706433` for addresses, and disagree on which.
        if name.rsplit('.').next().is_some_and(is_number) {
            let ip: Ipv4Addr = (name.parse()).map_err(|_| {
                Refusal::bad_request("an IPv4 address must be four plain decimal numbers")
            })?;
            return Ok(IpAddr::V4(ip).into());
        }
        let text = name.into();
        Ok(Self { text, ip: None })
    }

    /// An IPv6 address comes without brackets.
    pub fn as_str(&self) -> &str {
        &self.text
    }

    pub fn ip(&self) -> Option<IpAddr> {
        self.ip
    }

    /// RFC 6761 §6.3.
    pub fn is_localhost(&self) -> bool {
        self.text.rsplit('.').next() == Some("localhost")
    }
}

impl From<IpAddr> for Host {
    fn from(ip: IpAddr) -> Self {
        let ip = ip.to_canonical();
        let text = ip.to_string().into();
        Self { text, ip: Some(ip) }
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.ip {
            Some(IpAddr::V6(_)) => write!(f, "[{}]", self.text),
            _ => f.write_str(&self.text),
        }
    }
}

fn to_ascii(name: &str) -> Option<Cow<'_, str>> {
    // Bounds the work of punycode; no valid name comes near it.
    if name.len() > 1024 {
        return None;
    }
    idna::domain_to_ascii_cow(name.as_bytes(), idna::AsciiDenyList::URL).ok()
}

fn is_label(label: &str) -> bool {
    let valid = |b: u8| b.is_ascii_alphanumeric() || b == b'-' || b == b'_';
    (1..=63).contains(&label.len()) && label.bytes().all(valid)
}

fn is_number(label: &str) -> bool {
    match label.strip_prefix("0x") {
        Some(digits) => digits.bytes().all(|b| b.is_ascii_hexdigit()),
        None => label.bytes().all(|b| b.is_ascii_digit()),
    }
}
