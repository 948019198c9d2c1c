//! Reads the files that make up a policy, and remembers exactly which bytes were used.

use std::collections::HashMap;
use std::io;
use std::path::{Path, PathBuf};

use aws_lc_rs::digest::{SHA256, digest};
use rustls::RootCertStore;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;

use crate::common::text;

const LIMIT: u64 = 8 << 20;

#[derive(Default)]
pub struct Files {
    pub digests: Vec<(PathBuf, [u8; 32])>,
    pub private: Vec<PathBuf>,
    pub watched: Vec<PathBuf>,
    roots: HashMap<PathBuf, Vec<CertificateDer<'static>>>,
}

impl Files {
    /// Like `text::read`, but the digest must be of the very bytes that were decoded.
    pub fn read(&mut self, path: &Path) -> io::Result<String> {
        let bytes = text::read_bytes(path, LIMIT)?;
        self.digests.push((path.to_owned(), sha256(&bytes)));
        text::decode(&bytes)
    }

    /// The CA certificates in a PEM file, which is read once however many services name it.
    pub fn roots(&mut self, path: PathBuf) -> Result<Vec<CertificateDer<'static>>, String> {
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
