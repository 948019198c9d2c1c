//! Adds the gateway's CA to Chromium and Firefox, which have trust stores of their own.

use std::path::Path;

use rustls::pki_types::CertificateDer;

use super::generated_file;
use crate::net::tls::{self, nss};
use crate::sandbox::{Additions, Placement, RUNTIME_DIR};

/// Under home: where Chromium has always looked, and where it looks now if that one is absent.
const NSS_FOLDERS: [&str; 2] = [".pki/nssdb", ".local/share/pki/nssdb"];

/// Debian's Chromium launcher sources each file in this folder.
const CHROMIUM_FLAGS_FOLDER: &str = "/etc/chromium.d";

/// Where distributions and Mozilla's own archive install Firefox.
const FIREFOX_FOLDERS: &[&str] = &[
    "/usr/lib/firefox",
    "/usr/lib/firefox-esr",
    "/usr/lib64/firefox",
    "/opt/firefox",
];
const FIREFOX_POLICIES: &str = "/etc/firefox/policies/policies.json";

/// `nested` says whether the command may make user namespaces.
pub fn additions(
    gateway_cas: &[CertificateDer<'static>],
    nested: bool,
) -> anyhow::Result<Additions> {
    let mut all = firefox(gateway_cas);
    let database = nss::encode(gateway_cas)?;
    for folder in NSS_FOLDERS {
        let path = Path::new(folder).join(nss::FILE);
        (all.files).push(generated_file(path, &*database, Placement::Temporary));
    }
    // Chromium aborts if it cannot make its own sandbox. Keystile's sandbox still confines it.
    let flags = Path::new(CHROMIUM_FLAGS_FOLDER);
    if !nested && flags.is_dir() {
        let line = "export CHROMIUM_FLAGS=\"$CHROMIUM_FLAGS --no-sandbox\"\n";
        let file = generated_file(flags.join("keystile"), line, Placement::ReadOnly);
        all.files.push(file);
    }
    Ok(all)
}

/// Each profile has its own database, so an enterprise policy installs the certificates.
fn firefox(gateway_cas: &[CertificateDer<'static>]) -> Additions {
    let mut all = Additions::default();
    if !FIREFOX_FOLDERS.iter().any(|path| Path::new(path).is_dir()) {
        return all;
    }
    let mut paths = Vec::new();
    for (index, der) in gateway_cas.iter().enumerate() {
        let path = format!("{RUNTIME_DIR}/firefox-ca-{index}.pem");
        let pem = tls::encode_certificates(std::slice::from_ref(der));
        all.files
            .push(generated_file(&path, pem, Placement::ReadOnly));
        paths.push(path);
    }
    let policies = serde_json::json!({"policies": {"Certificates": {"Install": paths}}});
    let file = generated_file(FIREFOX_POLICIES, policies.to_string(), Placement::ReadOnly);
    all.files.push(file);
    all
}
