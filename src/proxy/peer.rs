//! What is known of a client's socket: its address, its owner and its program.

use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, OnceLock};

use crate::common::Refusal;

#[derive(Clone)]
pub struct Peer {
    ip: IpAddr,
    text: Arc<str>,
    /// Set only under `run`, where the gateway can look the program up.
    program: Option<Arc<OnceLock<String>>>,
    pub user: LocalUser,
}

/// Whether the owner of a loopback client's socket may use the gateway without a login.
#[derive(Clone, Copy)]
pub enum LocalUser {
    /// Also any client whose owner is not checked, such as one on another machine.
    Served,
    Other,
    Unknown,
}

impl Peer {
    pub fn new(address: SocketAddr) -> Self {
        let ip = address.ip().to_canonical();
        let text = SocketAddr::new(ip, address.port()).to_string().into();
        Self {
            ip,
            text,
            program: None,
            user: LocalUser::Served,
        }
    }

    pub fn with_program(address: SocketAddr) -> Self {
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

impl LocalUser {
    pub fn check(self) -> Result<(), Refusal> {
        let why = match self {
            Self::Served => return Ok(()),
            Self::Other => {
                "it comes from another user than the gateway's; its operator can name the user \
                 with `serve --agent-uid`, or pass --allow-anonymous without --agent-uid"
            }
            Self::Unknown => {
                "the system does not say which user it comes from; the gateway's operator can \
                 allow AF_NETLINK, or pass --allow-anonymous without --agent-uid"
            }
        };
        Err(Refusal::Unauthenticated(why.into()))
    }
}
