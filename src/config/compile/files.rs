//! Reads the files that a policy names, and records a digest of the bytes that were used.

use std::collections::HashMap;
use std::io;
use std::path::{Path, PathBuf};

use aws_lc_rs::digest::{SHA256, digest};
use rustls::RootCertStore;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};

use crate::common::spanned::{Diagnostic, Spanned};
use crate::common::text;
use crate::config::values;
use crate::net::upstream::ClientIdentity;

const MAX_FILE_SIZE: u64 = 8 << 20;

#[derive(Default)]
pub struct PolicyFiles {
    /// The policy's folder, against which relative paths are resolved.
    pub folder: PathBuf,
    pub digests: Vec<(PathBuf, [u8; 32])>,
    pub private: Vec<PathBuf>,
    pub watched: Vec<PathBuf>,
    roots: HashMap<PathBuf, Vec<CertificateDer<'static>>>,
}

impl PolicyFiles {
    pub fn read_policy(&mut self, file: &Path) -> io::Result<String> {
        // Symlinks are left unresolved: Kubernetes swaps the folder behind one.
        let mut path = std::path::absolute(file)?;
        let text = self.read(&path)?;
        path.pop();
        self.folder = path;
        Ok(text)
    }

    pub fn roots(
        &mut self,
        file: Option<&Spanned<String>>,
    ) -> Result<Vec<CertificateDer<'static>>, Diagnostic> {
        let Some(file) = file else {
            return Ok(Vec::new());
        };
        let path = self.path(file)?;
        file.read(|_| self.read_roots(path))
    }

    pub fn client_identity(
        &mut self,
        cert: &Spanned<String>,
        key: &Spanned<String>,
    ) -> Result<ClientIdentity, Diagnostic> {
        let chain = self.roots(Some(cert))?;
        let path = self.private_path(key)?;
        let fail = |why: &str| key.error(format!("cannot use {}: {why}", path.display()));
        let text = self.read(&path).map_err(|why| fail(&why.to_string()))?;
        let key = PrivateKeyDer::from_pem_slice(text.as_bytes())
            .map_err(|_| fail("it holds no unencrypted private key in PEM form"))?;
        ClientIdentity::new(chain, key)
            .map_err(|why| fail(&format!("it does not go with `client_cert`: {why}")))
    }

    pub fn private_path(&mut self, file: &Spanned<String>) -> Result<PathBuf, Diagnostic> {
        let path = self.path(file)?;
        self.private.push(path.clone());
        Ok(path)
    }

    pub fn watched_path(&mut self, file: &Spanned<String>) -> Result<PathBuf, Diagnostic> {
        let path = self.path(file)?;
        self.watched.push(path.clone());
        Ok(path)
    }

    fn path(&self, file: &Spanned<String>) -> Result<PathBuf, Diagnostic> {
        file.read(|file| values::path(file, &self.folder))
    }

    /// Like `text::read`, but records the digest of the same bytes that it decodes.
    fn read(&mut self, path: &Path) -> io::Result<String> {
        let bytes = text::read_bytes(path, MAX_FILE_SIZE)?;
        self.digests.push((path.to_owned(), sha256(&bytes)));
        text::decode(&bytes)
    }

    /// The CA certificates in a PEM file, which is read once however many services name it.
    fn read_roots(&mut self, path: PathBuf) -> Result<Vec<CertificateDer<'static>>, String> {
        if let Some(roots) = self.roots.get(&path) {
            return Ok(roots.clone());
        }
        let fail = |why: &dyn std::fmt::Display| format!("cannot use {}: {why}", path.display());
        let text = self.read(&path).map_err(|why| fail(&why))?;
        let usable = |root: &CertificateDer| RootCertStore::empty().add(root.clone()).is_ok();
        let roots = CertificateDer::pem_slice_iter(text.as_bytes())
            .map(|root| root.ok().filter(usable))
            .collect::<Option<Vec<_>>>()
            .ok_or_else(|| fail(&"a certificate in it is damaged"))?;
        if roots.is_empty() {
            return Err(fail(&"it holds no `BEGIN CERTIFICATE` block"));
        }
        self.roots.insert(path, roots.clone());
        Ok(roots)
    }
}

pub fn sha256(bytes: &[u8]) -> [u8; 32] {
    let mut sum = [0; 32];
    sum.copy_from_slice(digest(&SHA256, bytes).as_ref());
    sum
}
