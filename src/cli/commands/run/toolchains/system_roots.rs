//! Adds the gateway's CA to the sandbox's system roots, for programs that read no CA variable.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Context;
use rustls::pki_types::CertificateDer;

use super::generated_file;
use crate::net::tls;
use crate::sandbox::{Additions, Placement};

const BUNDLES: &[&str] = &[
    // Debian, Ubuntu, Arch and Alpine
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/ssl/cert.pem",
    // Fedora and RHEL
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem",
    // openSUSE
    "/etc/ssl/ca-bundle.pem",
];

const JAVA_STORES: &[&str] = &["/etc/ssl/certs/java/cacerts", "/etc/pki/java/cacerts"];

/// OpenSSL's folder of certificates by hash.
const FOLDER: &str = "/etc/ssl/certs";

pub fn additions(
    state_dir: &Path,
    gateway_cas: &[CertificateDer<'static>],
) -> anyhow::Result<Additions> {
    let mut all = Additions::default();
    for (paths, name) in [
        (BUNDLES, tls::BUNDLE_FILE),
        (JAVA_STORES, tls::JAVA_STORE_FILE),
    ] {
        let content =
            fs::read(state_dir.join(name)).with_context(|| format!("cannot read {name}"))?;
        let present: BTreeSet<_> = paths.iter().filter_map(|place| real_path(place)).collect();
        let covers = present.into_iter();
        (all.files).extend(covers.map(|path| generated_file(path, &*content, Placement::ReadOnly)));
    }
    let Some(folder) = real_path(FOLDER) else {
        return Ok(all);
    };
    for der in gateway_cas {
        let hash = tls::subject_hash(der).context("a CA certificate is not well formed")?;
        // Certificates with one hash are numbered from 0.
        let mut names = (0..u8::MAX).map(|number| folder.join(format!("{hash}.{number}")));
        let free = names.find(|path| {
            path.symlink_metadata().is_err() && all.files.iter().all(|file| file.path != *path)
        });
        let pem = tls::encode_certificates(std::slice::from_ref(der));
        (all.files).extend(free.map(|path| generated_file(path, pem, Placement::ReadOnly)));
    }
    Ok(all)
}

/// The real path, unless a link leads out of what the sandbox sees.
fn real_path(path: &str) -> Option<PathBuf> {
    let real = fs::canonicalize(path).ok()?;
    let shown = ["/etc", "/usr", "/nix/store"];
    (shown.iter().any(|folder| real.starts_with(folder))).then_some(real)
}
