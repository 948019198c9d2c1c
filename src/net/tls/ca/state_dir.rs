//! The CA's files in the state directory. Each is replaced atomically, under the directory's lock.

use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::Path;
use std::time::SystemTime;

use rustls::pki_types::CertificateDer;
use tempfile::NamedTempFile;

use super::key_file::CaKeyFile;
use crate::net::tls::trust_stores::{jks, roots};
use crate::net::tls::{TlsError, pem};

pub const KEY_FILE: &str = "ca-key.pem";
/// Our certificates alone.
pub const CA_FILE: &str = "ca.pem";
/// The system's roots and our certificates.
pub const BUNDLE_FILE: &str = "ca-bundle.pem";
/// The bundle again, for Java.
pub const JAVA_STORE_FILE: &str = "ca-bundle.jks";

pub fn read_key_file(dir: &Path) -> Result<CaKeyFile, TlsError> {
    let path = dir.join(KEY_FILE);
    CaKeyFile::parse(&pem::read(&path)?).map_err(|why| TlsError::file(&path, why))
}

/// The state directory, locked so that no other process changes the CA in it.
pub struct LockedStateDir<'a> {
    dir: &'a Path,
    handle: File,
}

impl<'a> LockedStateDir<'a> {
    /// Makes the folder if need be, and waits for its lock.
    pub fn new(dir: &'a Path) -> Result<Self, TlsError> {
        let lock = || -> io::Result<File> {
            DirBuilder::new().recursive(true).mode(0o700).create(dir)?;
            let handle = File::open(dir)?;
            handle.lock()?;
            Ok(handle)
        };
        let handle =
            lock().map_err(|why| TlsError::file(dir, format!("as state folder: {why}")))?;
        Ok(Self { dir, handle })
    }

    /// Makes the first CA, unless there is one. A file that cannot be read is never replaced.
    pub fn ensure_key_file(&self, now: SystemTime) -> Result<(), TlsError> {
        match fs::symlink_metadata(self.dir.join(KEY_FILE)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                self.save_key_file(&CaKeyFile::generate(now)?)
            }
            _ => Ok(()),
        }
    }

    pub fn save_key_file(&self, key_file: &CaKeyFile) -> Result<(), TlsError> {
        self.replace(KEY_FILE, key_file.encode().as_bytes(), 0o600)
            .map(drop)
    }

    /// Writes the files that tell clients to trust `ours`, and returns the system's roots as they
    /// are afterwards.
    pub fn publish(
        &self,
        ours: &[CertificateDer<'static>],
    ) -> Result<Vec<CertificateDer<'static>>, TlsError> {
        // SSL_CERT_FILE may name our own bundle, and a retired CA must not come back through it.
        // For the same reason ca.pem, the record of what was ours, is written last.
        let before = pem::read_certificates(&self.dir.join(CA_FILE)).unwrap_or_default();
        let system = roots::system_roots();
        let mut bundle = system.clone();
        bundle.retain(|root| !before.contains(root) && !ours.contains(root));
        bundle.extend_from_slice(ours);
        let text = pem::encode_certificates;
        let is_changed = self.replace(BUNDLE_FILE, text(&bundle).as_bytes(), 0o644)?;
        self.replace(JAVA_STORE_FILE, &jks::encode(&bundle), 0o644)?;
        self.replace(CA_FILE, text(ours).as_bytes(), 0o644)?;
        Ok(if is_changed {
            roots::system_roots()
        } else {
            system
        })
    }

    /// Returns whether the file had other content.
    fn replace(&self, name: &str, content: &[u8], mode: u32) -> Result<bool, TlsError> {
        let path = self.dir.join(name);
        if fs::read(&path).is_ok_and(|present| present == content) {
            return Ok(false);
        }
        let write = || -> io::Result<()> {
            let mut file = NamedTempFile::new_in(self.dir)?;
            file.write_all(content)?;
            (file.as_file()).set_permissions(Permissions::from_mode(mode))?;
            file.as_file().sync_all()?;
            file.persist(&path)?;
            self.handle.sync_all()
        };
        write().map_err(|why| TlsError::file(&path, format!("cannot write: {why}")))?;
        Ok(true)
    }
}
