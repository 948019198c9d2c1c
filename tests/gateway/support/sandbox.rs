//! The gateway as a sandbox sees it: a proxy address and a CA to trust.

use std::sync::Arc;

use tokio_rustls::TlsConnector;

use super::pki::client_config;
use super::{Client, Gateway, Http, RUNTIME, RawConnection, Reply, block_on, get};

impl Gateway {
    /// One GET from `a.test`, on a connection of its own.
    #[track_caller]
    pub fn get(&self, path: &str) -> Reply {
        self.client("a.test", Http::H1).send(get(path))
    }

    /// A client of `https://host`, by CONNECT.
    #[track_caller]
    pub fn client(&self, host: &str, http: Http) -> Client {
        self.client_with_window(host, http, None)
    }

    #[track_caller]
    pub fn client_with_window(&self, host: &str, http: Http, window: Option<u32>) -> Client {
        let tcp = self.tunnel(&format!("{host}:443")).tcp;
        tcp.set_nonblocking(true).unwrap();
        let tcp = {
            let _runtime = RUNTIME.enter();
            tokio::net::TcpStream::from_std(tcp).unwrap()
        };
        let connector = TlsConnector::from(client_config(&self.setup.read("state/ca.pem"), http));
        let handshake = connector.connect(host.to_owned().try_into().unwrap(), tcp);
        let tls = block_on("a TLS handshake", handshake).unwrap();
        Client::over(Box::new(tls), host, http, window)
    }

    /// Raw bytes inside TLS to `host`, by CONNECT.
    #[track_caller]
    pub fn raw_tls(&self, host: &str) -> RawConnection {
        let tunnel = self.tunnel(&format!("{host}:443"));
        tunnel.tls(self.trust(), host).unwrap()
    }

    /// Raw bytes after a CONNECT that must succeed.
    #[track_caller]
    pub fn tunnel(&self, authority: &str) -> RawConnection {
        let mut raw = self.raw();
        let reply = raw.ask(&format!("CONNECT {authority}"), authority);
        reply.assert_ok();
        raw
    }

    /// Raw bytes to the proxy port.
    pub fn raw(&self) -> RawConnection {
        RawConnection::connect(self.proxy)
    }

    /// An HTTP/1.1 client's settings that trust the gateway's CA as it is now.
    pub fn trust(&self) -> Arc<rustls::ClientConfig> {
        client_config(&self.setup.read("state/ca.pem"), Http::H1)
    }
}
