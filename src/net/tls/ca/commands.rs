//! The CA operations behind the CLI, which are safe while a gateway uses the same state directory.

use std::path::Path;
use std::time::{Duration, SystemTime};

use aws_lc_rs::digest::{SHA256, digest};
use rustls::pki_types::CertificateDer;

use super::authority::{CertificateAuthority, ImportedCa};
use super::key_file::CaKeyFile;
use super::signer::{self, DAY};
use super::state_dir::{self, BUNDLE_FILE, CA_FILE, JAVA_STORE_FILE, KEY_FILE, LockedStateDir};
use crate::net::tls::trust_stores::jks;
use crate::net::tls::{TlsError, pem};

const MAX_OVERLAP: Duration = DAY.saturating_mul(365);
const MAX_GENERATIONS: usize = 16;

/// One certificate that clients are told to trust.
pub struct CaSummary {
    pub subject: String,
    /// The fingerprint of the certificate's DER form, in hex.
    pub sha256: String,
    pub expires: SystemTime,
    /// `signing`, `next` or `retiring`; `imported` if the key is not in the folder.
    pub status: &'static str,
    pub signs_from: Option<SystemTime>,
    pub trusted_until: Option<SystemTime>,
}

/// Ensures that the bundles exist, with this version's Java agent. Existing bundles need no CA key.
pub fn ensure_published(dir: &Path, imported: Option<&ImportedCa>) -> Result<(), TlsError> {
    let published = pem::read_certificates(&dir.join(CA_FILE)).unwrap_or_default();
    let mut ready = !published.is_empty()
        && dir.join(BUNDLE_FILE).is_file()
        && dir.join(JAVA_STORE_FILE).is_file();
    if let Some(imported) = imported {
        let wanted = pem::read_certificates(&imported.cert)?;
        ready &= published.iter().all(|der| wanted.contains(der));
    }
    if !ready {
        return init(dir, imported);
    }
    match std::fs::read(dir.join(JAVA_STORE_FILE)) {
        Ok(store) if !store.ends_with(jks::AGENT) => {
            let locked = LockedStateDir::new(dir)?;
            locked
                .publish(&pem::read_certificates(&dir.join(CA_FILE))?)
                .map(drop)
        }
        _ => Ok(()),
    }
}

/// Makes or checks the CA, and publishes it.
pub fn init(dir: &Path, imported: Option<&ImportedCa>) -> Result<(), TlsError> {
    if imported.is_none() {
        let _locked = LockedStateDir::new(dir)?;
        refuse_if_imported(dir)?;
    }
    CertificateAuthority::open(dir, imported).map(drop)
}

/// Adds a CA that is trusted at once and signs after `overlap`.
pub fn rotate(dir: &Path, overlap: Duration, now: SystemTime) -> Result<(), TlsError> {
    if overlap > MAX_OVERLAP {
        return Err(TlsError::Rotate("the overlap is at most 365 days".into()));
    }
    let locked = LockedStateDir::new(dir)?;
    refuse_if_imported(dir)?;
    let old = own_key_file(dir)?
        .ok_or_else(|| TlsError::Rotate("there is none yet; run `keystile ca init`".into()))?;
    let signer = summarise(dir, &old.signer(now).certificate, None, now)?;
    if !overlap.is_zero() && signer.expires <= now + overlap {
        let why = "the present one does not outlast the overlap; give a shorter one, or 0s";
        return Err(TlsError::Rotate(why.into()));
    }
    let mut both = old.trusted(now);
    let new = old.with_next_ca(overlap, now)?;
    let after = new.trusted(now);
    if after.len() > MAX_GENERATIONS {
        let why = format!("{MAX_GENERATIONS} already overlap; wait, or give --overlap 0s");
        return Err(TlsError::Rotate(why));
    }
    // In this order, the bundle contains the signing CA even after a crash between two steps.
    both.extend(after.last().cloned());
    locked.publish(&both)?;
    locked.save_key_file(&new)?;
    locked.publish(&after).map(drop)
}

/// Describes the imported certificates if given, or else the published ones. It writes nothing.
pub fn describe(
    dir: &Path,
    imported: Option<&ImportedCa>,
    now: SystemTime,
) -> Result<Vec<CaSummary>, TlsError> {
    let published = dir.join(CA_FILE);
    let (path, key_file) = match imported {
        Some(imported) => (&imported.cert, None),
        None if matches!(published.try_exists(), Ok(false)) => {
            return Err(TlsError::file(
                dir,
                "no CA here yet; run `keystile ca init`",
            ));
        }
        None => (&published, own_key_file(dir)?),
    };
    (pem::read_certificates(path)?.iter())
        .map(|der| summarise(path, der, key_file.as_ref(), now))
        .collect()
}

/// A gateway may be signing with an imported CA, and its sandboxes need the bundle as it is.
fn refuse_if_imported(dir: &Path) -> Result<(), TlsError> {
    let path = dir.join(CA_FILE);
    let Ok(published) = pem::read_certificates(&path) else {
        return Ok(());
    };
    let ours = |file: CaKeyFile| {
        file.generations()
            .any(|e| published.contains(&e.certificate))
    };
    if own_key_file(dir)?.is_some_and(ours) {
        return Ok(());
    }
    let why = "this CA is imported, or its key is gone. Name it with --ca-cert and --ca-key, and \
               rotate it by replacing those files; or delete this file to use the folder's own CA";
    Err(TlsError::file(&path, why))
}

fn own_key_file(dir: &Path) -> Result<Option<CaKeyFile>, TlsError> {
    match dir.join(KEY_FILE).try_exists() {
        Ok(false) => Ok(None),
        _ => state_dir::read_key_file(dir).map(Some),
    }
}

fn summarise(
    path: &Path,
    der: &CertificateDer<'_>,
    key_file: Option<&CaKeyFile>,
    now: SystemTime,
) -> Result<CaSummary, TlsError> {
    let cert = signer::parse(der).map_err(|why| TlsError::file(path, why))?;
    let entry =
        key_file.and_then(|file| file.generations().find(|entry| entry.certificate == *der));
    let status = match entry.zip(key_file) {
        None => "imported",
        Some((_, file)) if file.signer(now).certificate == *der => "signing",
        Some((entry, _)) if entry.signs_from > now => "next",
        Some(_) => "retiring",
    };
    Ok(CaSummary {
        subject: cert.subject().to_string(),
        sha256: hex::encode(digest(&SHA256, der)),
        // Dates are printed from 1970 on.
        expires: SystemTime::UNIX_EPOCH.max(cert.validity().not_after.to_datetime().into()),
        status,
        signs_from: entry.map(|entry| entry.signs_from),
        trusted_until: entry.and_then(|entry| entry.trusted_until),
    })
}
