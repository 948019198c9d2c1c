//! A client's address, put in words once for all its records.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, OnceLock};

use super::local_user::LocalUser;

#[derive(Clone)]
pub struct Peer {
    ip: IpAddr,
    text: Arc<str>,
    /// Only where the gateway can look it up.
    program: Option<Arc<OnceLock<String>>>,
    pub user: LocalUser,
}

impl Peer {
    pub fn new(address: SocketAddr) -> Self {
        let ip = address.ip().to_canonical();
        let text = SocketAddr::new(ip, address.port()).to_string().into();
        Self {
            ip,
            text,
            program: None,
            user: LocalUser::default(),
        }
    }

    /// With room for the path of its program.
    pub fn local(address: SocketAddr) -> Self {
        Self {
            program: Some(Arc::default()),
            ..Self::new(address)
        }
    }

    pub fn set_program(&self, path: String) {
        if let Some(program) = &self.program {
            let _ = program.set(path);
        }
    }

    pub fn program(&self) -> Option<&str> {
        Some(self.program.as_ref()?.get()?)
    }

    pub fn ip(&self) -> IpAddr {
        self.ip
    }

    pub fn as_str(&self) -> &str {
        &self.text
    }
}

impl fmt::Display for Peer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}
