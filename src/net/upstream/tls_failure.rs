//! Names the cause of a TLS failure that will last, and the way round it. No text comes from the
//! origin.

use rustls::{AlertDescription as Alert, CertificateError, Error};

pub const CLIENT_CERTIFICATE: &str = "the origin wants a client certificate, and got none that it \
    accepts; the operator can give one in the service's `upstream.client_cert`";

const CLIENT_CERTIFICATE_ALERTS: [Alert; 7] = [
    Alert::CertificateRequired,
    Alert::BadCertificate,
    Alert::UnsupportedCertificate,
    Alert::CertificateRevoked,
    Alert::CertificateExpired,
    Alert::CertificateUnknown,
    Alert::UnknownCA,
];

pub fn of_certificate(error: &CertificateError) -> &'static str {
    use CertificateError as E;
    match error {
        E::Expired | E::ExpiredContext { .. } => {
            "the origin's certificate, or its CA's, has expired and must be renewed"
        }
        E::NotValidYet | E::NotValidYetContext { .. } => {
            "the origin's certificate is not valid yet; check the gateway's clock"
        }
        E::NotValidForName | E::NotValidForNameContext { .. } => {
            "the origin's certificate is for another name; use that name, or have the certificate \
             reissued with this one as a subject alternative name"
        }
        E::InvalidPurpose | E::InvalidPurposeContext { .. } => {
            "the origin's certificate is not for a TLS server, and must be reissued"
        }
        E::BadSignature
        | E::BadEncoding
        | E::UnhandledCriticalExtension
        | E::UnsupportedSignatureAlgorithmContext { .. }
        | E::UnsupportedSignatureAlgorithmForPublicKeyContext { .. } => {
            "the origin's certificate is malformed, or its signature is too weak (SHA-1, or RSA \
             under 2048 bits) or not by the CA that it names; reissue it, or correct `ca_file`"
        }
        _ => {
            "the origin's certificate is not from a CA that the gateway trusts, or comes without \
             its intermediate; the operator can name the CA or the certificate itself in `ca_file`"
        }
    }
}

/// `None` if the failure may pass.
pub fn of_handshake(error: &Error) -> Option<&'static str> {
    Some(match error {
        Error::AlertReceived(alert) if CLIENT_CERTIFICATE_ALERTS.contains(alert) => {
            CLIENT_CERTIFICATE
        }
        Error::AlertReceived(Alert::ProtocolVersion) | Error::PeerIncompatible(_) => {
            "the origin's TLS is too old: the gateway needs version 1.2 or 1.3. Update the origin, \
             or have the operator list it with `tunnel: true`, which attaches no secret"
        }
        Error::AlertReceived(Alert::HandshakeFailure | Alert::InsufficientSecurity) => {
            "the origin has no TLS cipher in common with the gateway, which needs TLS 1.2 or 1.3 \
             and ECDHE with AES-GCM or ChaCha20 (not CBC), or it wants a client certificate \
             (`upstream.client_cert`). Update the origin, or have the operator list it with \
             `tunnel: true`, which attaches no secret"
        }
        Error::AlertReceived(Alert::UnrecognisedName) => {
            "the origin does not serve this host name; check the name, and the service's \
             `upstream.address`"
        }
        Error::AlertReceived(Alert::NoApplicationProtocol) => {
            "the origin does not speak HTTP on this port; the operator can list it with \
             `tunnel: true`"
        }
        Error::InvalidMessage(_) => {
            "the origin does not speak TLS on this port; if it is plain HTTP, both the URL and the \
             service's host need `http://`"
        }
        Error::Other(_) => {
            "the origin's certificate has a form that the gateway cannot verify; the operator can \
             name it in `ca_file`"
        }
        _ => return None,
    })
}

/// In TLS 1.3 this alert comes after the handshake. h2 keeps only the text of an I/O error.
pub fn is_client_certificate_alert(error: &std::io::Error) -> bool {
    let text = error.to_string();
    (CLIENT_CERTIFICATE_ALERTS.iter()).any(|&alert| Error::AlertReceived(alert).to_string() == text)
}
