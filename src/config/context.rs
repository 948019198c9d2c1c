//! What one part of the policy may refer to: secrets by name, and files by path.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};

use super::error::{Fault, suggest};
use super::files::Files;
use super::limits::Counters;
use super::values;
use super::yaml::At;
use crate::net::upstream::ClientIdentity;
use crate::secrets::{Spec, Specs};

pub struct Context<'a> {
    pub secrets: &'a Specs,
    pub folder: &'a Path,
    pub files: &'a mut Files,
    /// The secrets that have been named.
    pub used: HashSet<Arc<str>>,
    pub counters: Counters,
}

impl<'a> Context<'a> {
    pub fn secret(&mut self, name: &At<String>) -> Result<(Arc<str>, &'a Spec), Fault> {
        let secrets = &self.secrets.secrets;
        let (name, spec) = secrets.get_key_value(name.as_str()).ok_or_else(|| {
            let advice = suggest(name, secrets.keys().map(|name| &**name));
            (name.at).fault(format!(
                "this takes a name from `secrets`, never a value, and this is not one; {advice}"
            ))
        })?;
        self.used.insert(name.clone());
        Ok((name.clone(), spec))
    }

    /// A secret that the gateway uses itself, outside any sandbox's request.
    pub fn gateway_secret(&mut self, name: &At<String>) -> Result<Arc<str>, Fault> {
        match self.secret(name)? {
            (_, spec) if spec.per_sandbox || spec.is_aws() => Err(name.at.fault(
                "this needs a secret with one plain value, so not `per: sandbox` and not `aws`",
            )),
            (name, _) => Ok(name),
        }
    }

    pub fn roots(
        &mut self,
        file: Option<&At<String>>,
    ) -> Result<Vec<CertificateDer<'static>>, Fault> {
        let Some(file) = file else {
            return Ok(Vec::new());
        };
        let path = self.path(file)?;
        file.read(|_| self.files.roots(path))
    }

    pub fn client_identity(
        &mut self,
        cert: &At<String>,
        key: &At<String>,
    ) -> Result<ClientIdentity, Fault> {
        let chain = self.roots(Some(cert))?;
        let path = self.private_path(key)?;
        let fail = |why: &str| {
            key.at
                .fault(format!("cannot use {}: {why}", path.display()))
        };
        let text = (self.files.read(&path)).map_err(|why| fail(&why.to_string()))?;
        let key = PrivateKeyDer::from_pem_slice(text.as_bytes())
            .map_err(|_| fail("it holds no unencrypted private key in PEM form"))?;
        ClientIdentity::new(chain, key)
            .map_err(|why| fail(&format!("it does not go with `client_cert`: {why}")))
    }

    pub fn private_path(&mut self, file: &At<String>) -> Result<PathBuf, Fault> {
        let path = self.path(file)?;
        self.files.private.push(path.clone());
        Ok(path)
    }

    pub fn watched_path(&mut self, file: &At<String>) -> Result<PathBuf, Fault> {
        let path = self.path(file)?;
        self.files.watched.push(path.clone());
        Ok(path)
    }

    fn path(&self, file: &At<String>) -> Result<PathBuf, Fault> {
        file.read(|file| values::path(file, self.folder))
    }
}
