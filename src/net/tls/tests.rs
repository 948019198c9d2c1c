//! Handshakes between our own client and server configurations.

use std::sync::Arc;

use rustls::pki_types::CertificateDer;
use rustls::{ClientConfig, ClientConnection, HandshakeKind, ServerConnection};
use tempfile::tempdir;

use super::*;

/// Runs a handshake in memory, including the session tickets.
fn handshake(
    client: &Arc<ClientConfig>,
    server: Arc<rustls::ServerConfig>,
    host: &'static str,
) -> Result<ClientConnection, rustls::Error> {
    let mut client = ClientConnection::new(client.clone(), host.try_into().unwrap())?;
    let mut server = ServerConnection::new(server)?;
    while client.wants_write() || server.wants_write() {
        let (mut up, mut down) = (Vec::new(), Vec::new());
        client.write_tls(&mut up).unwrap();
        for mut piece in up.chunks(1024) {
            server.read_tls(&mut piece).unwrap();
            server.process_new_packets()?;
        }
        server.write_tls(&mut down).unwrap();
        for mut piece in down.chunks(1024) {
            client.read_tls(&mut piece).unwrap();
            client.process_new_packets()?;
        }
    }
    Ok(client)
}

#[test]
fn clients_get_http2_and_resumption_with_or_without_a_name() {
    let dir = tempdir().unwrap();
    let ca = Arc::new(CertificateAuthority::open(dir.path(), None).unwrap());
    let trust = TrustRoots::new(Vec::new(), &[]);
    let mut client = trust.client_config(&ca.certificates()).unwrap();
    client.alpn_protocols = vec![b"h2".to_vec()];
    let (client, tls) = (Arc::new(client), TlsInterceptor::new(ca).unwrap());
    for kind in [HandshakeKind::Full, HandshakeKind::Resumed] {
        let unnamed = tls.for_host("192.0.2.1").unwrap();
        for (server, host) in [(tls.by_sni(), "a.test"), (unnamed, "192.0.2.1")] {
            let done = handshake(&client, server, host).unwrap();
            assert_eq!(done.handshake_kind(), Some(kind));
            assert_eq!(done.alpn_protocol(), Some(&b"h2"[..]));
        }
    }
}

#[test]
fn our_own_ca_is_never_trusted_upstream() {
    let dir = tempdir().unwrap();
    let ca = Arc::new(CertificateAuthority::open(dir.path(), None).unwrap());
    let origin_roots = ca.origin_roots();
    let (ours, tls) = (ca.certificates(), TlsInterceptor::new(ca).unwrap());
    let trusts = |trust: TrustRoots, extra: &[CertificateDer<'static>]| {
        let client = Arc::new(trust.client_config(extra).unwrap());
        handshake(&client, tls.by_sni(), "a.test").is_ok()
    };
    assert!(trusts(TrustRoots::new(ours.clone(), &[]), &[]));
    assert!(!trusts(TrustRoots::new(ours.clone(), &ours), &[]));
    assert!(!trusts(origin_roots, &ours));
}
