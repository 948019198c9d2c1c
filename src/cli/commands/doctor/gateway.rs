//! Checks that the proxy is reachable, that it is Keystile, and that the sandbox trusts its CA.

use std::io;
use std::net::ToSocketAddrs;
use std::time::Duration;

use anyhow::{Context, bail};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use rustls::pki_types::ServerName;
use rustls::{ClientConnection, StreamOwned};

use super::CheckStatus::{Fail, Pass, Untested};
use super::{BlockingStream, CheckResult, PROBE_HOST, connect, is_keystile, send_request};
use crate::cli::sandbox_env::ProxyUrl;
use crate::net::tls::TrustRoots;

pub fn check(url: Option<&str>, timeout: Duration) -> Vec<CheckResult> {
    let no_trust = Untested.for_check("trust", "it takes a tunnel through the gateway");
    let Some(url) = url else {
        let why = "HTTPS_PROXY is not set; if traffic is redirected instead, pass --proxy";
        return vec![Fail.for_check("gateway", why), no_trust];
    };
    let (address, tunnel) = match open_tunnel(url, timeout) {
        Ok(opened) => opened,
        Err(error) => return vec![Fail.for_check("gateway", format!("{error:#}")), no_trust],
    };
    let trusted = "its CA is among the roots that SSL_CERT_FILE or the system gives";
    match tls_handshake(tunnel, PROBE_HOST) {
        Ok(mut stream) => {
            let gateway = match is_keystile(&mut stream) {
                true => Pass.for_check("gateway", format!("Keystile answers at {address}")),
                false => Fail.for_check("gateway", format!("{address} is not Keystile")),
            };
            vec![gateway, Pass.for_check("trust", trusted)]
        }
        Err(error) => {
            let why = format!("{error:#}; SSL_CERT_FILE must name the gateway's ca-bundle.pem");
            let gateway = Pass.for_check("gateway", format!("a proxy answers at {address}"));
            vec![gateway, Fail.for_check("trust", why)]
        }
    }
}

/// Also returns the gateway's address, without the login.
#[expect(clippy::disallowed_methods, reason = "the user names the gateway")]
fn open_tunnel(url: &str, timeout: Duration) -> anyhow::Result<(String, Box<dyn BlockingStream>)> {
    let over_tls = url.strip_prefix("https://");
    let proxy: ProxyUrl = (over_tls.unwrap_or(url).parse()).context("the proxy's URL")?;
    let address = format!("{}:{}", proxy.host, proxy.port);
    let mut socket = Err(io::ErrorKind::NotFound.into());
    for candidate in (address.to_socket_addrs()).with_context(|| address.clone())? {
        socket = socket.or_else(|_| connect(candidate, timeout));
    }
    let mut stream: Box<dyn BlockingStream> =
        Box::new(socket.with_context(|| format!("cannot connect to {address}"))?);
    if over_tls.is_some() {
        stream =
            tls_handshake(stream, proxy.host.trim_matches(['[', ']'])).context(address.clone())?;
    }
    let login = proxy.login().map(|login| STANDARD.encode(login.join(":")));
    let login = login.map(|login| format!("Proxy-Authorization: Basic {login}\r\n"));
    let login = login.unwrap_or_default();
    let request =
        format!("CONNECT {PROBE_HOST}:443 HTTP/1.1\r\nHost: {PROBE_HOST}:443\r\n{login}\r\n");
    let head = send_request(&mut stream, &request)
        .with_context(|| format!("{address} does not answer"))?;
    let status = head.split(' ').nth(1).and_then(|text| text.parse().ok());
    match status {
        Some(200_u16) => Ok((address, stream)),
        Some(407) => bail!("{address} does not accept this sandbox's identity"),
        _ => bail!("{address} does not open a tunnel, as Keystile would"),
    }
}

fn tls_handshake(
    mut stream: Box<dyn BlockingStream>,
    name: &str,
) -> anyhow::Result<Box<dyn BlockingStream>> {
    let config = TrustRoots::system().client_config(&[])?;
    let mut session = ClientConnection::new(config.into(), ServerName::try_from(name.to_owned())?)?;
    session.complete_io(&mut stream)?;
    Ok(Box::new(StreamOwned::new(session, stream)))
}
