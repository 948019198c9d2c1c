//! How a service's origins are reached. Equal settings share connections; unequal ones never do.

use std::time::Duration;

use ipnet::IpNet;
use rustls::pki_types::CertificateDer;

use crate::target::Host;

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Settings {
    /// Dial here instead, keeping the request's host for TLS.
    pub address: Option<(Host, u16)>,
    /// Networks that may be dialled although they are not public.
    pub networks: Vec<IpNet>,
    /// Trusted beside the system's roots.
    pub roots: Vec<CertificateDer<'static>>,
    pub timeouts: Timeouts,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Timeouts {
    /// For name resolution, TCP and TLS together.
    pub connect: Duration,
    /// From the last byte of the request to the reply's headers.
    pub response: Duration,
    /// Between bytes, in either direction, once the reply has begun.
    pub idle: Duration,
}

impl Default for Timeouts {
    fn default() -> Self {
        Self {
            connect: Duration::from_secs(10),
            response: Duration::from_secs(15 * 60),
            idle: Duration::from_secs(15 * 60),
        }
    }
}
