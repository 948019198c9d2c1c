//! Parses the values that secret sources share, and records what one secret depends on.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use http::Uri;

use crate::common::spanned::{At, Fault, List, Position};
use crate::common::target::parse_authority;
use crate::common::text::one_line;
use crate::config::diagnostics::suggest;
use crate::config::settings::secrets::Secret;
use crate::config::values::{self, optional};
use crate::secrets::{Endpoint, Name, Template, Token};

pub type Typed<'a> = BTreeMap<&'a str, &'a At<Secret>>;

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

    /// Resolves a reference to another secret whose value is text, not AWS keys.
    pub fn secret(&mut self, name: &At<String>) -> Result<Name, Fault> {
        self.reference(name, false)
    }

    pub fn optional_secret(&mut self, name: &Option<At<String>>) -> Result<Option<Name>, Fault> {
        name.as_ref().map(|name| self.secret(name)).transpose()
    }

    pub fn reference(&mut self, name: &At<String>, wants_aws: bool) -> Result<Name, Fault> {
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
        Err(name.fault(why))
    }

    /// Reads the keys `token_file` and `token`, of which at most one may be given.
    pub fn token(
        &mut self,
        file: &Option<At<String>>,
        name: &Option<At<String>>,
    ) -> Result<Option<Token>, Fault> {
        match (self.path(file)?, name) {
            (Some(_), Some(name)) => Err(name.fault("give `token` or `token_file`, not both")),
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

    /// Reads a list that restricts a token. An absent list means everything, so an empty one is
    /// rejected as a mistake.
    pub fn narrowing(&mut self, list: &List<String>) -> Result<Vec<Template>, Fault> {
        if let Some(at) = list.at.filter(|_| list.items.is_empty()) {
            return Err(at.fault("an empty list would narrow nothing; fill it or remove the key"));
        }
        let templates = list.items.iter();
        (templates.map(|text| self.template(&line(text)?, text.at))).collect()
    }

    pub fn path(&self, file: &Option<At<String>>) -> Result<Option<PathBuf>, Fault> {
        optional(file, |file| values::path(file, self.folder))
    }

    /// Reads the URL of a server that receives or issues a secret.
    pub fn url(&self, text: &At<String>) -> Result<String, Fault> {
        let url = text.read(|text| url(text))?;
        let authority = url.authority().map_or("", |authority| authority.as_str());
        let (host, _) = text.read(|_| parse_authority(authority).map_err(|_| NOT_A_URL))?;
        let is_local = host.as_str() == "localhost" || host.ip().is_some_and(|ip| ip.is_loopback());
        if url.scheme_str() == Some("http") && !is_local && !self.insecure_http {
            let why = "secrets would travel unencrypted; use https, or set `insecure_http: true` \
                       on this secret";
            return Err(text.fault(why));
        }
        Ok(text.value.clone())
    }

    pub fn optional_url(&self, text: &Option<At<String>>) -> Result<Option<String>, Fault> {
        text.as_ref().map(|text| self.url(text)).transpose()
    }

    pub fn endpoint(
        &self,
        url: &Option<At<String>>,
        default: &str,
        ca_file: &Option<At<String>>,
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

pub fn line(text: &At<String>) -> Result<String, Fault> {
    text.read(|text| one_line(text).map(str::to_owned))
}

pub fn optional_line(text: &Option<At<String>>) -> Result<Option<String>, Fault> {
    text.as_ref().map(line).transpose()
}
