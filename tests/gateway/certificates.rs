//! The interception CA is made once, can be imported or rotated, and signs strict leaves.

use std::os::unix::fs::PermissionsExt;

use x509_parser::oid_registry::{
    OID_X509_EXT_AUTHORITY_KEY_IDENTIFIER, OID_X509_EXT_SUBJECT_KEY_IDENTIFIER,
};
use x509_parser::parse_x509_certificate;
use x509_parser::time::ASN1Time;

use crate::support::*;

const EMPTY: &str = "version: 1\n";

#[test]
fn certificates_are_backdated_and_carry_what_strict_verifiers_demand() {
    let gateway = Gateway::start(EMPTY);
    let long_name = format!("{}.{}.test", "x".repeat(60), "y".repeat(60));
    let leaves = ["a.test", &long_name].map(|host| gateway.raw_tls(host).leaf());
    let leaves = leaves
        .each_ref()
        .map(|der| parse_x509_certificate(der).unwrap().1);
    let ca = certificates(&gateway.setup.read("state/ca.pem"));
    let (_, ca) = parse_x509_certificate(&ca[0]).unwrap();

    let slow_clock = ASN1Time::from_timestamp(ASN1Time::now().timestamp() - 600).unwrap();
    assert!(ca.validity().is_valid_at(slow_clock));
    assert!(ca.basic_constraints().unwrap().unwrap().critical);
    assert!(ca.key_usage().unwrap().unwrap().value.key_cert_sign());
    let extensions = ca.extensions_map().unwrap();
    assert!(extensions.contains_key(&OID_X509_EXT_SUBJECT_KEY_IDENTIFIER));
    for leaf in &leaves {
        assert!(leaf.validity().is_valid_at(slow_clock) && !leaf.is_ca());
        assert!(
            leaf.extended_key_usage()
                .unwrap()
                .unwrap()
                .value
                .server_auth
        );
        let extensions = leaf.extensions_map().unwrap();
        assert!(extensions.contains_key(&OID_X509_EXT_AUTHORITY_KEY_IDENTIFIER));
    }
    assert_ne!(leaves[0].raw_serial(), leaves[1].raw_serial());
}

#[test]
fn the_ca_is_private_and_survives_a_restart() {
    let mut gateway = Gateway::start(EMPTY);
    let key = gateway.setup.path("state/ca-key.pem").metadata().unwrap();
    assert_eq!(key.permissions().mode() & 0o777, 0o600);
    let (pem, trust) = (gateway.setup.read("state/ca.pem"), gateway.trust());
    gateway.restart();
    assert_eq!(gateway.setup.read("state/ca.pem"), pem);
    gateway.tunnel("a.test:443").tls(trust, "a.test").unwrap();
}

#[test]
fn the_bundle_holds_the_systems_roots_and_ours_and_no_key() {
    let gateway = Gateway::start(EMPTY);
    let bundle = gateway.setup.read("state/ca-bundle.pem");
    for part in ["system-roots.pem", "state/ca.pem"] {
        let part = certificates(&gateway.setup.read(part));
        assert!(certificates(&bundle).contains(&part[0]));
    }
    assert_lacks(
        &(bundle + &gateway.setup.read("state/ca.pem")),
        "PRIVATE KEY",
    );
}

#[test]
fn old_and_new_sandboxes_both_work_after_a_rotation() {
    let mut gateway = Gateway::start(EMPTY);
    let (old_pem, old) = (gateway.setup.read("state/ca.pem"), gateway.trust());
    gateway.setup.run("ca rotate").assert_exit(0);
    assert_ne!(gateway.setup.read("state/ca.pem"), old_pem);
    for _ in 0..2 {
        for trust in [old.clone(), gateway.trust()] {
            gateway.tunnel("a.test:443").tls(trust, "a.test").unwrap();
        }
        gateway.restart();
    }
}

#[test]
fn a_running_gateway_follows_a_rotation_without_overlap() {
    let gateway = Gateway::start(EMPTY);
    let handshake_succeeds = |trust| gateway.tunnel("a.test:443").tls(trust, "a.test").is_ok();
    let old_pem = gateway.setup.read("state/ca.pem");
    assert!(handshake_succeeds(gateway.trust()));
    gateway.setup.run("ca rotate --overlap 0s").assert_exit(0);
    let trusted = certificates(&gateway.setup.read("state/ca.pem"));
    assert!(!trusted.contains(&certificates(&old_pem)[0]));
    wait_until("the new CA signs", || handshake_succeeds(gateway.trust()));
}

#[test]
fn an_imported_root_or_intermediate_signs_the_leaves() {
    let root = Authority::root("Corp Root");
    for signer in [&root, &root.intermediate("Corp Egress")] {
        let gateway = Setup::new(EMPTY)
            .file("corp.pem", &signer.pem)
            .file("corp.key", &signer.key_pem)
            .flags("--ca-cert corp.pem --ca-key corp.key")
            .start();
        gateway
            .tunnel("a.test:443")
            .tls(root.trust(), "a.test")
            .unwrap();
    }
}

#[test]
fn an_imported_ca_with_the_wrong_key_stops_the_start() {
    let setup = Setup::new(EMPTY)
        .file("corp.pem", &Authority::root("Corp Root").pem)
        .file("corp.key", &Authority::root("Other").key_pem);
    let refused = setup.run("serve --ca-cert corp.pem --ca-key corp.key");
    assert_has(&refused.assert_exit(2).stderr, "key");
}

#[test]
fn a_damaged_ca_is_reported_and_not_replaced() {
    let setup = Setup::new(EMPTY);
    setup.run("ca init").assert_exit(0);
    let pem = setup.read("state/ca.pem");
    setup.write("state/ca-key.pem", "damaged");
    assert_has(&setup.run("serve").assert_exit(2).stderr, "ca-key.pem");
    assert_eq!(setup.read("state/ca.pem"), pem);
}
