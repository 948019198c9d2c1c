//! Creating, rotating and importing the CA.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DistinguishedName, DnType,
    GeneralSubtree, IsCa, KeyPair, KeyUsagePurpose, NameConstraints,
};
use rustls::RootCertStore;
use rustls::client::WebPkiServerVerifier;
use rustls::client::danger::ServerCertVerifier;
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use tempfile::{TempDir, tempdir};
use x509_parser::oid_registry as oid;

use super::signer::{DAY, parse};
use crate::net::tls::trust_stores::{jks, roots};
use crate::net::tls::*;

const HOUR: Duration = Duration::from_secs(3600);

fn now() -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_secs(2_000_000_000)
}

fn open(dir: &Path) -> CertificateAuthority {
    CertificateAuthority::open_at(dir, None, now).unwrap()
}

fn published(dir: &Path) -> Vec<CertificateDer<'static>> {
    read_certificates(&dir.join(CA_FILE)).unwrap()
}

/// Whether a client with these roots accepts what the authority serves for `host` at that time.
fn accepts(
    roots: &[CertificateDer<'static>],
    ca: &CertificateAuthority,
    host: &str,
    at: SystemTime,
) -> bool {
    verifies(roots, &ca.leaf_at(host, at).unwrap().cert, host, at)
}

fn verifies(
    roots: &[CertificateDer<'static>],
    chain: &[CertificateDer<'static>],
    host: &str,
    at: SystemTime,
) -> bool {
    let mut store = RootCertStore::empty();
    store.add_parsable_certificates(roots.to_vec());
    let provider = rustls::crypto::aws_lc_rs::default_provider();
    let builder = WebPkiServerVerifier::builder_with_provider(store.into(), provider.into());
    let verifier = builder.build().unwrap();
    let name = ServerName::try_from(host).unwrap();
    let at = UnixTime::since_unix_epoch(at.duration_since(SystemTime::UNIX_EPOCH).unwrap());
    (verifier.verify_server_cert(&chain[0], &chain[1..], &name, &[], at)).is_ok()
}

#[test]
fn the_ca_is_made_once_and_its_key_kept_private() {
    let temp = tempdir().unwrap();
    let dir = temp.path().join("state");
    let all: Vec<_> = std::thread::scope(|scope| {
        let starts = [(); 4].map(|()| scope.spawn(|| open(&dir).certificates()));
        starts.map(|start| start.join().unwrap()).into()
    });
    assert!(all.iter().all(|one| *one == published(&dir)));
    let about = |name| fs::metadata(dir.join(name)).unwrap();
    let modes = ["", "ca-key.pem", CA_FILE, BUNDLE_FILE, JAVA_STORE_FILE]
        .map(|name| about(name).permissions().mode() & 0o777);
    assert_eq!(modes, [0o700, 0o600, 0o644, 0o644, 0o644]);

    let written = about(BUNDLE_FILE).modified().unwrap();
    assert_eq!(open(&dir).certificates(), all[0]);
    assert_eq!(about(BUNDLE_FILE).modified().unwrap(), written);
    let bundle = read_certificates(&dir.join(BUNDLE_FILE)).unwrap();
    assert_eq!(bundle, [roots::system_roots(), all[0].clone()].concat());
}

#[test]
fn leaves_suit_strict_verifiers_and_slow_clocks() {
    let dir = tempdir().unwrap();
    let (ca, roots) = (open(dir.path()), published(dir.path()));
    let long = format!("{0}.{0}.a.test", "x".repeat(63));
    let mut serials = Vec::new();
    for host in [
        "a.test",
        "under_score.test",
        &long,
        "192.0.2.1",
        "2001:db8::1",
    ] {
        let chain = ca.leaf_at(host, now()).unwrap().cert.clone();
        assert!(verifies(&roots, &chain, host, now() - HOUR), "{host}");
        assert!(!verifies(&roots, &chain, "b.test", now()));
        let leaf = parse(&chain[0]).unwrap();
        for id in [
            oid::OID_X509_EXT_AUTHORITY_KEY_IDENTIFIER,
            oid::OID_X509_EXT_SUBJECT_KEY_IDENTIFIER,
            oid::OID_X509_EXT_EXTENDED_KEY_USAGE,
        ] {
            assert!(leaf.get_extension_unique(&id).unwrap().is_some());
        }
        assert!(!serials.contains(&leaf.serial));
        serials.push(leaf.serial.clone());
    }
    assert!(ca.leaf_at("*.a.test", now()).is_err());
}

#[test]
fn a_cached_leaf_is_minted_again_by_the_wall_clock() {
    let dir = tempdir().unwrap();
    let (ca, roots) = (open(dir.path()), published(dir.path()));
    let first = ca.leaf_at("a.test", now()).unwrap();
    let cached = ca.leaf_at("a.test", now() + HOUR).unwrap();
    assert!(Arc::ptr_eq(&first, &cached));
    let later = now() + 30 * DAY;
    assert!(!verifies(&roots, &first.cert, "a.test", later));
    assert!(accepts(&roots, &ca, "a.test", later));
    assert!(accepts(&roots, &ca, "a.test", now()), "the clock went back");
    assert!(accepts(&roots, &ca, "a.test", ca.expires() - HOUR));
    assert!(ca.leaf_at("a.test", ca.expires()).is_err());
}

#[test]
fn a_rotation_trusts_first_signs_later_and_retires_last() {
    let temp = tempdir().unwrap();
    let dir = temp.path();
    let (ca, old) = (open(dir), published(dir));
    let statuses = |at| -> Vec<_> {
        let all = describe(dir, None, at).unwrap();
        all.iter().map(|ca| ca.status).collect()
    };
    rotate(dir, 2 * HOUR, now()).unwrap();
    let both = published(dir);
    assert_eq!((both.len(), &both[0]), (2, &old[0]));

    assert!(!ca.refresh_at(|| now() + HOUR).unwrap());
    assert_eq!(ca.certificates(), both);
    assert!(accepts(&old, &ca, "a.test", now() + HOUR));
    assert_eq!(statuses(now() + HOUR), ["signing", "next"]);

    let switch = now() + 2 * HOUR;
    assert!(ca.refresh_at(|| switch).unwrap());
    assert!(accepts(&both, &ca, "a.test", switch) && !accepts(&old, &ca, "a.test", switch));
    assert_eq!(statuses(switch), ["retiring", "signing"]);

    assert!(!ca.refresh_at(|| now() + 4 * HOUR).unwrap());
    assert_eq!(published(dir), both[1..]);
    let bundle = read_certificates(&dir.join(BUNDLE_FILE)).unwrap();
    assert!(!bundle.contains(&old[0]) && bundle.contains(&both[1]));
}

#[test]
fn no_overlap_drops_every_earlier_ca_even_an_expired_one() {
    let temp = tempdir().unwrap();
    let dir = temp.path();
    let late = open(dir).expires() + DAY;
    rotate(dir, DAY, now()).unwrap();
    let earlier = published(dir);
    let error = CertificateAuthority::open_at(dir, None, || late)
        .err()
        .unwrap();
    assert!(error.to_string().contains("ca rotate --overlap 0s"));
    assert!(rotate(dir, DAY, late).is_err());
    rotate(dir, Duration::ZERO, late).unwrap();
    let ca = CertificateAuthority::open_at(dir, None, || late).unwrap();
    assert_eq!(published(dir).len(), 1);
    assert!(accepts(&published(dir), &ca, "a.test", late));
    assert!(!accepts(&earlier, &ca, "a.test", late));
}

#[test]
fn a_rotation_cut_short_leaves_a_usable_folder() {
    let temp = tempdir().unwrap();
    let (dir, key_file) = (temp.path(), temp.path().join("ca-key.pem"));
    let (old, keys) = (open(dir).certificates(), fs::read(&key_file).unwrap());
    rotate(dir, DAY, now()).unwrap();
    // The bundles were written, and the key was not.
    fs::write(&key_file, keys).unwrap();
    assert_eq!(open(dir).certificates(), old);
    assert_eq!(published(dir), old);
    rotate(dir, DAY, now()).unwrap();
}

#[test]
fn a_damaged_key_file_is_kept_and_so_is_the_last_good_ca() {
    let temp = tempdir().unwrap();
    let (dir, key_file) = (temp.path(), temp.path().join("ca-key.pem"));
    let (ca, text) = (open(dir), fs::read_to_string(&key_file).unwrap());
    fs::write(&key_file, format!("\u{feff}{}", text.replace('\n', "\r\n"))).unwrap();
    assert!(!ca.refresh_at(now).unwrap());
    for damaged in [
        "",
        crate::common::text::truncate(&text, 900),
        &text.replace("CA: 1", "CA: 2"),
    ] {
        fs::write(&key_file, damaged).unwrap();
        assert!(
            ca.refresh_at(now).is_err() && CertificateAuthority::open_at(dir, None, now).is_err()
        );
        assert_eq!(fs::read_to_string(&key_file).unwrap(), damaged);
        assert!(accepts(&published(dir), &ca, "a.test", now()));
    }
}

fn ca_params(name: &str) -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, name);
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    params
}

fn root(params: CertificateParams) -> CertifiedIssuer<'static, KeyPair> {
    CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap()
}

fn files(dir: &TempDir, cert: &str, key: &str) -> ImportedCa {
    let imported = ImportedCa {
        cert: dir.path().join("corp.pem"),
        key: dir.path().join("corp.key"),
    };
    fs::write(&imported.cert, cert).unwrap();
    fs::write(&imported.key, key).unwrap();
    imported
}

fn import(dir: &TempDir, cert: &str, key: &str) -> Result<CertificateAuthority, TlsError> {
    CertificateAuthority::open_at(dir.path(), Some(&files(dir, cert, key)), now)
}

#[test]
fn rsa_and_ec_keys_import_in_each_form() {
    let dir = tempdir().unwrap();
    for (algorithm, label) in [
        (&rcgen::PKCS_RSA_SHA256, "RSA PRIVATE KEY"),
        (&rcgen::PKCS_ECDSA_P256_SHA256, "EC PRIVATE KEY"),
    ] {
        use x509_parser::asn1_rs::{Any, FromDer};
        let key = KeyPair::generate_for(algorithm).unwrap();
        let cert = ca_params("Corp").self_signed(&key).unwrap();
        // PKCS#8 wraps the older form in its third member.
        let wrapped = der::elements(key.serialized_der()).unwrap()[2];
        let older = pem::encode(label, Any::from_der(wrapped).unwrap().1.data);
        for key in [key.serialize_pem(), older] {
            let ca = import(&dir, &cert.pem(), &key).unwrap();
            assert!(accepts(&[cert.der().clone()], &ca, "a.test", now()));
        }
    }
}

#[test]
fn an_enterprise_intermediate_signs_under_its_exact_name() {
    let dir = tempdir().unwrap();
    let top = root(ca_params("Corp root"));
    let mut params = ca_params("Corp agents");
    let name = &mut params.distinguished_name;
    name.push(DnType::OrganizationalUnitName, "Platform");
    name.push(DnType::CustomDnType(vec![2, 5, 4, 11]), "Agents");
    params.name_constraints = Some(NameConstraints {
        permitted_subtrees: vec![GeneralSubtree::DnsName("a.test".into())],
        excluded_subtrees: Vec::new(),
    });
    let key = KeyPair::generate().unwrap();
    let middle = params.signed_by(&key, &top).unwrap();
    let ca = import(&dir, &(top.pem() + &middle.pem()), &key.serialize_pem()).unwrap();
    assert!(accepts(&[top.der().clone()], &ca, "api.a.test", now()));
    assert!(!accepts(&[top.der().clone()], &ca, "b.test", now()));
    let chain = [middle.der().clone(), top.der().clone()];
    assert_eq!(published(dir.path()), chain);
    assert_eq!(ca.certificates(), [middle.der().clone()]);

    let namesake = root(ca_params("Corp root")).pem();
    assert!(import(&dir, &(middle.pem() + &namesake), &key.serialize_pem()).is_err());
}

#[test]
fn an_unfit_ca_is_refused_with_the_reason() {
    let dir = tempdir().unwrap();
    let refusal = |cert: &str, key: &str| import(&dir, cert, key).err().unwrap().to_string();
    let spoilt = |spoil: fn(&mut CertificateParams)| {
        let mut params = ca_params("Corp");
        spoil(&mut params);
        let ca = root(params);
        refusal(&ca.pem(), &ca.key().serialize_pem())
    };
    assert!(spoilt(|p| p.is_ca = IsCa::ExplicitNoCa).contains("not a CA"));
    assert!(spoilt(|p| p.key_usages = vec![KeyUsagePurpose::CrlSign]).contains("keyCertSign"));
    assert!(spoilt(|p| p.not_after = (now() - DAY).into()).contains("expired"));
    assert!(spoilt(|p| p.not_before = (now() + DAY).into()).contains("not valid until"));
    let cert = root(ca_params("Corp")).pem();
    let key = KeyPair::generate().unwrap().serialize_pem();
    assert!(refusal(&cert, &key).contains("matches the key"));
    assert!(refusal(&key, &cert).contains("holds no certificate"));
    assert!(refusal(&cert, &key.replace("PRIVATE", "ENCRYPTED PRIVATE")).contains("passphrase"));
    assert!(!dir.path().join(CA_FILE).exists());
}

#[test]
fn replaced_files_are_followed_once_they_match() {
    let dir = tempdir().unwrap();
    let (old, new) = (root(ca_params("Old")), root(ca_params("New")));
    let ca = import(&dir, &old.pem(), &old.key().serialize_pem()).unwrap();
    files(&dir, &new.pem(), &old.key().serialize_pem());
    assert!(ca.refresh_at(now).is_err());
    assert!(accepts(&[old.der().clone()], &ca, "a.test", now()));
    files(&dir, &new.pem(), &new.key().serialize_pem());
    assert!(ca.refresh_at(now).unwrap());
    assert_eq!(published(dir.path()), [new.der().clone()]);
    assert!(accepts(&[new.der().clone()], &ca, "a.test", now()));
}

#[test]
fn commands_leave_an_imported_ca_published_and_need_no_key() {
    let dir = tempdir().unwrap();
    let corp = root(ca_params("Corp"));
    let mut imported = files(&dir, &corp.pem(), &corp.key().serialize_pem());
    ensure_published(dir.path(), None).unwrap();
    ensure_published(dir.path(), Some(&imported)).unwrap();
    fs::remove_file(&imported.key).unwrap();
    ensure_published(dir.path(), Some(&imported)).unwrap();
    ensure_published(dir.path(), None).unwrap();
    assert!(init(dir.path(), None).is_err() && rotate(dir.path(), DAY, now()).is_err());
    assert_eq!(published(dir.path()), [corp.der().clone()]);

    imported.cert = dir.path().join(CA_FILE);
    let error = init(dir.path(), Some(&imported)).unwrap_err().to_string();
    assert!(error.contains("outside the state folder"));
}

#[test]
fn a_java_store_without_the_agent_gets_it_with_no_key() {
    let dir = tempdir().unwrap();
    open(dir.path());
    let path = dir.path().join(JAVA_STORE_FILE);
    let whole = fs::read(&path).unwrap();
    fs::write(&path, whole.strip_suffix(jks::AGENT).unwrap()).unwrap();
    fs::remove_file(dir.path().join("ca-key.pem")).unwrap();
    ensure_published(dir.path(), None).unwrap();
    assert!(fs::read(&path).unwrap() == whole);
}
