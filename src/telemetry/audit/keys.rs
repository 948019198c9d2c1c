//! The Ed25519 key that signs checkpoints, in the PEM forms that OpenSSL reads and writes.

use std::fs::{self, DirBuilder};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::Context;
use aws_lc_rs::signature::{ED25519, Ed25519KeyPair, KeyPair, UnparsedPublicKey};
use base64::prelude::{BASE64_STANDARD, Engine};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{PrivatePkcs8KeyDer, SubjectPublicKeyInfoDer};

use crate::common::{keys, text_file};

const MAX_FILE: u64 = 64 * 1024;
/// What comes before the key's 32 bytes in a SubjectPublicKeyInfo (RFC 8410).
const SPKI: &[u8] = b"\x30\x2a\x30\x05\x06\x03\x2b\x65\x70\x03\x21\x00";

pub struct SigningKey(Ed25519KeyPair);

pub struct PublicKey(Vec<u8>);

impl SigningKey {
    /// Loads the `given` key, or else the state folder's own, and writes the public key to that
    /// folder.
    pub fn open(state_dir: &Path, given: Option<&Path>) -> anyhow::Result<Self> {
        (DirBuilder::new().recursive(true).mode(0o700)).create(state_dir)?;
        let own = state_dir.join("audit.key");
        if given.is_none() && !own.exists() {
            let der = Ed25519KeyPair::generate()?.to_pkcs8v1()?;
            create(&own, "PRIVATE KEY", der.as_ref(), 0o600)?;
        }
        let path = given.unwrap_or(&own);
        let key = Self::read(path).with_context(|| path.display().to_string())?;
        let public = key.public();
        let named = format!("audit-{}.pub", public.id());
        let usual = state_dir.join("audit.pub");
        // Older records may need the key that is there, so it is never replaced.
        let path = match usual.exists().then(|| PublicKey::read(&usual)) {
            Some(Ok(there)) if there.0 == public.0 => return Ok(key),
            Some(_) => state_dir.join(named),
            None => usual,
        };
        if !path.exists() {
            create(&path, "PUBLIC KEY", &[SPKI, &public.0].concat(), 0o644)?;
        }
        Ok(key)
    }

    fn read(path: &Path) -> anyhow::Result<Self> {
        let pem = text_file::read(path, MAX_FILE)?;
        let der = PrivatePkcs8KeyDer::from_pem_slice(pem.as_bytes()).ok();
        let pair = der.and_then(|der| Ed25519KeyPair::from_pkcs8(der.secret_pkcs8_der()).ok());
        pair.map(Self).context(
            "not an Ed25519 private key in PEM; `openssl genpkey -algorithm ed25519` makes one",
        )
    }

    pub fn public(&self) -> PublicKey {
        PublicKey(self.0.public_key().as_ref().to_vec())
    }

    pub fn sign(&self, message: &[u8]) -> String {
        hex::encode(self.0.sign(message))
    }
}

impl PublicKey {
    pub fn read(path: &Path) -> anyhow::Result<Self> {
        let pem = text_file::read(path, MAX_FILE)?;
        let der = SubjectPublicKeyInfoDer::from_pem_slice(pem.as_bytes()).ok();
        let key = der.and_then(|der| Some(der.as_ref().strip_prefix(SPKI)?.to_vec()));
        key.map(Self).context("not an Ed25519 public key in PEM")
    }

    /// The files of the keys that gateways with this state folder have signed with.
    pub fn files_in(state_dir: &Path) -> io::Result<Vec<PathBuf>> {
        let mut files = Vec::new();
        for entry in fs::read_dir(state_dir)? {
            let entry = entry?;
            let name = entry.file_name().to_string_lossy().into_owned();
            if name.starts_with("audit") && name.ends_with(".pub") {
                files.push(entry.path());
            }
        }
        Ok(files)
    }

    pub fn id(&self) -> String {
        hex::encode(self.0.get(..8).unwrap_or_default())
    }

    pub fn verify(&self, message: &[u8], signature: &[u8]) -> bool {
        let key = UnparsedPublicKey::new(&ED25519, &self.0);
        key.verify(message, signature).is_ok()
    }
}

fn create(path: &Path, label: &str, der: &[u8], mode: u32) -> io::Result<()> {
    let body = BASE64_STANDARD.encode(der);
    let pem = format!("-----BEGIN {label}-----\n{body}\n-----END {label}-----");
    keys::create(path, &pem, mode)
}
