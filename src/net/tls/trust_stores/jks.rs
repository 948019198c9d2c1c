//! A trust store in JKS, which every Java version reads, and without a password. A Java agent
//! follows it in the same file: a key store is read from its start, and a jar from its end. A JVM
//! aborts if its agent is missing, so the agent must not be one more file to mount.

use aws_lc_rs::digest::{Context, SHA1_FOR_LEGACY_USE_ONLY};
use rustls::pki_types::CertificateDer;

const MAGIC: u32 = 0xFEED_FEED;
const VERSION: u32 = 2;
const TRUSTED_CERTIFICATE: u32 = 2;
/// Java's customary one. It only keys a checksum, which a reader with no password skips.
const PASSWORD: &str = "changeit";
/// Fixed by the format.
const SALT: &[u8] = b"Mighty Aphrodite";
/// Built from `java/ProxyLogin.java` by `scripts/build-java-agent`.
pub const AGENT: &[u8] = include_bytes!("../java/proxy-login.jar");

pub fn encode(certificates: &[CertificateDer<'_>]) -> Vec<u8> {
    let mut store = Vec::new();
    for word in [MAGIC, VERSION, certificates.len() as u32] {
        store.extend(word.to_be_bytes());
    }
    for (index, der) in certificates.iter().enumerate() {
        store.extend(TRUSTED_CERTIFICATE.to_be_bytes());
        push_text(&mut store, &format!("ca-{index}"));
        // No creation date, so that the same certificates give the same file.
        store.extend(0_u64.to_be_bytes());
        push_text(&mut store, "X.509");
        store.extend((der.len() as u32).to_be_bytes());
        store.extend_from_slice(der);
    }
    let mut checksum = Context::new(&SHA1_FOR_LEGACY_USE_ONLY);
    for unit in PASSWORD.encode_utf16() {
        checksum.update(&unit.to_be_bytes());
    }
    checksum.update(SALT);
    checksum.update(&store);
    store.extend_from_slice(checksum.finish().as_ref());
    store.extend_from_slice(AGENT);
    store
}

fn push_text(store: &mut Vec<u8>, ascii: &str) {
    store.extend((ascii.len() as u16).to_be_bytes());
    store.extend_from_slice(ascii.as_bytes());
}
