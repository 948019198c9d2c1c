//! Parses the values that secret sources share, and records what one secret depends on.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use http::Uri;

use super::reference;
use crate::common::parse_authority;
use crate::common::spanned::{Diagnostic, List, Position, Spanned};
use crate::config::settings::SecretSyntax;
use crate::config::values::{self, line, optional};
use crate::secrets::{IdentityToken, SecretName, SourceEndpoint, Template, resolve};

pub type TypedSecrets<'a> = BTreeMap<&'a str, &'a Spanned<SecretSyntax>>;

pub struct SecretContext<'a> {
    secrets: &'a TypedSecrets<'a>,
    pub folder: &'a Path,
    pub per_sandbox: bool,
    pub insecure_http: bool,
    pub params: BTreeSet<String>,
    pub needs: BTreeSet<SecretName>,
}

impl<'a> SecretContext<'a> {
    pub fn new(secrets: &'a TypedSecrets<'a>, folder: &'a Path) -> Self {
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
    pub fn secret(&mut self, name: &Spanned<String>) -> Result<SecretName, Diagnostic> {
        self.reference(name, false)
    }

    pub fn optional_secret(
        &mut self,
        name: &Option<Spanned<String>>,
    ) -> Result<Option<SecretName>, Diagnostic> {
        name.as_ref().map(|name| self.secret(name)).transpose()
    }

    pub fn reference(
        &mut self,
        name: &Spanned<String>,
        wants_aws: bool,
    ) -> Result<SecretName, Diagnostic> {
        let found = resolve(name, |name| self.secrets.get_key_value(name));
        let Some(((&entry, other), field)) = found else {
            return Err(reference::unknown(name, self.secrets.keys().copied()));
        };
        let fields = other.field_list().items.iter().map(|it| it.as_str());
        name.read(|_| reference::check_one_value(entry, &Vec::from_iter(fields), field))?;
        match (other.aws.is_some(), wants_aws) {
            (false, true) => Err(name.error("this takes an `aws` secret")),
            (true, false) => Err(name.error("an `aws` secret can only sign")),
            _ => {
                self.needs.insert(entry.into());
                Ok(name.as_str().into())
            }
        }
    }

    /// Reads the keys `token_file` and `token`, of which at most one may be given.
    pub fn token(
        &mut self,
        file: &Option<Spanned<String>>,
        name: &Option<Spanned<String>>,
    ) -> Result<Option<IdentityToken>, Diagnostic> {
        match (self.path(file)?, name) {
            (Some(_), Some(name)) => Err(name.error("give `token` or `token_file`, not both")),
            (Some(path), None) => Ok(Some(IdentityToken::File(path))),
            (None, name) => Ok(self.optional_secret(name)?.map(IdentityToken::Secret)),
        }
    }

    pub fn template(&mut self, text: &str, at: Position) -> Result<Template, Diagnostic> {
        let template = Template::parse(text);
        if !self.per_sandbox && template.params().next().is_some() {
            return Err(at.error(
                "`${name}` is a sandbox's parameter, so this secret needs `per: sandbox`; \
                 write `$${` for a literal `${`",
            ));
        }
        self.params.extend(template.params().map(Into::into));
        Ok(template)
    }

    /// Reads a list that restricts a token. An absent list means everything, so an empty one is
    /// rejected as a mistake.
    pub fn restriction_list(&mut self, list: &List<String>) -> Result<Vec<Template>, Diagnostic> {
        if let Some(at) = list.at.filter(|_| list.items.is_empty()) {
            return Err(at.error("an empty list would narrow nothing; fill it or remove the key"));
        }
        let templates = list.items.iter();
        (templates.map(|text| self.template(&line(text)?, text.at))).collect()
    }

    pub fn path(&self, file: &Option<Spanned<String>>) -> Result<Option<PathBuf>, Diagnostic> {
        optional(file, |file| values::path(file, self.folder))
    }

    /// Reads the URL of a server that receives or issues a secret.
    pub fn url(&self, text: &Spanned<String>) -> Result<String, Diagnostic> {
        let url = text.read(|text| url(text))?;
        let authority = url.authority().map_or("", |authority| authority.as_str());
        let (host, _) = text.read(|_| parse_authority(authority).map_err(|_| NOT_A_URL))?;
        let is_local = host.as_str() == "localhost" || host.ip().is_some_and(|ip| ip.is_loopback());
        if url.scheme_str() == Some("http") && !is_local && !self.insecure_http {
            let why = "secrets would travel unencrypted; use https, or set `insecure_http: true` \
                       on this secret";
            return Err(text.error(why));
        }
        Ok(text.value.clone())
    }

    pub fn optional_url(
        &self,
        text: &Option<Spanned<String>>,
    ) -> Result<Option<String>, Diagnostic> {
        text.as_ref().map(|text| self.url(text)).transpose()
    }

    pub fn endpoint(
        &self,
        url: &Option<Spanned<String>>,
        default: &str,
        ca_file: &Option<Spanned<String>>,
    ) -> Result<SourceEndpoint, Diagnostic> {
        Ok(SourceEndpoint {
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
