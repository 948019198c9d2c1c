//! Reads the values that sources have in common, and notes what one secret depends on.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use http::Uri;

use super::Typed;
use crate::common::target::parse_authority;
use crate::config::error::{Fault, Position, suggest};
use crate::config::values;
use crate::config::yaml::{At, List};
use crate::secrets::{Endpoint, Name, Template, Token};

pub type Text = At<String>;

pub struct Reader<'a> {
    secrets: &'a Typed<'a>,
    pub folder: &'a Path,
    pub per_sandbox: bool,
    pub insecure_http: bool,
    pub params: BTreeSet<String>,
    pub needs: BTreeSet<Name>,
}

impl<'a> Reader<'a> {
    pub fn new(secrets: &'a Typed<'a>, folder: &'a Path) -> Self {
        Self {
            secrets,
            folder,
            per_sandbox: false,
            insecure_http: false,
            params: BTreeSet::new(),
            needs: BTreeSet::new(),
        }
    }

    /// The name of another secret, whose value is text.
    pub fn secret(&mut self, name: &Text) -> Result<Name, Fault> {
        self.reference(name, false)
    }

    pub fn optional_secret(&mut self, name: &Option<Text>) -> Result<Option<Name>, Fault> {
        name.as_ref().map(|name| self.secret(name)).transpose()
    }

    pub fn reference(&mut self, name: &Text, wants_aws: bool) -> Result<Name, Fault> {
        let why = match self.secrets.get(name.as_str()) {
            None => &format!(
                "this takes a name from `secrets`, never a value, and this is not one; {}",
                suggest(name, self.secrets.keys().copied())
            ),
            Some(other) if other.is_per_sandbox() => {
                "nothing can be made from a secret that is `per: sandbox`"
            }
            Some(other) if other.aws.is_none() && wants_aws => "this takes an `aws` secret",
            Some(other) if other.aws.is_some() && !wants_aws => "an `aws` secret can only sign",
            Some(_) => {
                let name = Name::from(name.as_str());
                self.needs.insert(name.clone());
                return Ok(name);
            }
        };
        Err(name.at.fault(why))
    }

    /// From the keys `token_file` and `token`, of which one at most is given.
    pub fn token(
        &mut self,
        file: &Option<Text>,
        name: &Option<Text>,
    ) -> Result<Option<Token>, Fault> {
        match (self.path(file)?, name) {
            (Some(_), Some(name)) => Err(name.at.fault("give `token` or `token_file`, not both")),
            (Some(path), None) => Ok(Some(Token::File(path))),
            (None, name) => Ok(self.optional_secret(name)?.map(Token::Secret)),
        }
    }

    pub fn template(&mut self, text: &str, at: Position) -> Result<Template, Fault> {
        let template = Template::parse(text);
        if !self.per_sandbox && template.params().next().is_some() {
            return Err(at.fault(
                "`${name}` is a sandbox's parameter, so this secret needs `per: sandbox`; \
                 write `$${` for a literal `${`",
            ));
        }
        self.params.extend(template.params().map(Into::into));
        Ok(template)
    }

    /// A list whose absence asks for everything, so that an empty one is surely a mistake.
    pub fn narrowing(&mut self, list: &List<String>) -> Result<Vec<Template>, Fault> {
        if let Some(at) = list.at.filter(|_| list.items.is_empty()) {
            return Err(at.fault("an empty list would narrow nothing; fill it or remove the key"));
        }
        let templates = list.items.iter();
        (templates.map(|text| self.template(&line(text)?, text.at))).collect()
    }

    pub fn path(&self, file: &Option<Text>) -> Result<Option<PathBuf>, Fault> {
        optional(file, |file| values::path(file, self.folder))
    }

    /// The URL of a server that is shown a secret, or hands one out.
    pub fn url(&self, text: &Text) -> Result<String, Fault> {
        let url = text.read(|text| url(text))?;
        let authority = url.authority().map_or("", |authority| authority.as_str());
        let (host, _) = text.read(|_| parse_authority(authority).map_err(|_| NOT_A_URL))?;
        let is_local = host.as_str() == "localhost" || host.ip().is_some_and(|ip| ip.is_loopback());
        if url.scheme_str() == Some("http") && !is_local && !self.insecure_http {
            let why = "secrets would travel unencrypted; use https, or set `insecure_http: true` \
                       on this secret";
            return Err(text.at.fault(why));
        }
        Ok(text.value.clone())
    }

    pub fn optional_url(&self, text: &Option<Text>) -> Result<Option<String>, Fault> {
        text.as_ref().map(|text| self.url(text)).transpose()
    }

    pub fn endpoint(
        &self,
        url: &Option<Text>,
        default: &str,
        ca_file: &Option<Text>,
    ) -> Result<Endpoint, Fault> {
        Ok(Endpoint {
            url: self.optional_url(url)?.unwrap_or_else(|| default.into()),
            ca_file: self.path(ca_file)?,
        })
    }
}

const NOT_A_URL: &str = "expected a URL without a login, such as `https://vault.corp.example:8200`";

pub fn url(text: &str) -> Result<Uri, &'static str> {
    let url = (text.parse::<Uri>().ok())
        .filter(|url| matches!(url.scheme_str(), Some("http" | "https")))
        .filter(|_| !text.contains(['@', '#']));
    url.ok_or(NOT_A_URL)
}

pub fn line(text: &Text) -> Result<String, Fault> {
    let valid = !text.trim().is_empty() && !text.contains(char::is_control);
    (valid.then(|| text.value.clone())).ok_or_else(|| text.at.fault("expected one line of text"))
}

pub fn optional_line(text: &Option<Text>) -> Result<Option<String>, Fault> {
    text.as_ref().map(line).transpose()
}

pub fn optional<T>(
    text: &Option<Text>,
    read: impl FnOnce(&str) -> Result<T, &'static str>,
) -> Result<Option<T>, Fault> {
    (text.as_ref().map(|text| text.read(|text| read(text)))).transpose()
}
