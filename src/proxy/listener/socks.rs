//! The SOCKS5 handshake (RFC 1928, with the login of RFC 1929). After it, a connection is handled
//! as after CONNECT.

use std::io;
use std::net::IpAddr;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use crate::common::{Host, Refusal, Secret};

pub const VERSION: u8 = 5;
const NO_LOGIN: u8 = 0;
const LOGIN: u8 = 2;
const NO_METHOD: u8 = 0xff;
const LOGIN_VERSION: u8 = 1;
const CONNECT: u8 = 1;

pub enum Greeting {
    /// The password, or the user name if that is all there is.
    Login(Secret),
    NoLogin,
}

/// Reads the greeting and login, up to the point at which the client expects a status.
pub async fn greeting(stream: &mut (impl AsyncRead + AsyncWrite + Unpin)) -> io::Result<Greeting> {
    expect(stream, VERSION).await?;
    let methods = length_prefixed(stream).await?;
    if methods.contains(&LOGIN) {
        send(stream, &[VERSION, LOGIN]).await?;
        expect(stream, LOGIN_VERSION).await?;
        let user = length_prefixed(stream).await?;
        let password = length_prefixed(stream).await?;
        let token = if password.is_empty() { user } else { password };
        let token = Secret::new(String::from_utf8_lossy(&token));
        Ok(Greeting::Login(token))
    } else if methods.contains(&NO_LOGIN) {
        Ok(Greeting::NoLogin)
    } else {
        send(stream, &[VERSION, NO_METHOD]).await?;
        Err(io::ErrorKind::InvalidData.into())
    }
}

impl Greeting {
    pub fn password(&self) -> Option<Secret> {
        match self {
            Self::Login(password) => Some(password.clone()),
            Self::NoLogin => None,
        }
    }

    pub fn status(&self, accepted: bool) -> [u8; 2] {
        match (self, accepted) {
            (Self::Login(_), _) => [LOGIN_VERSION, u8::from(!accepted)],
            (Self::NoLogin, true) => [VERSION, NO_LOGIN],
            (Self::NoLogin, false) => [VERSION, NO_METHOD],
        }
    }
}

pub async fn destination(
    stream: &mut (impl AsyncRead + Unpin),
) -> io::Result<Result<(Host, u16), Refusal>> {
    expect(stream, VERSION).await?;
    let refuse = |why: &'static str| Ok(Err(Refusal::BadRequest(why.into())));
    let [command, _, kind] = array(stream).await?;
    let host = match kind {
        1 => IpAddr::from(array::<4>(stream).await?).to_string(),
        3 => String::from_utf8_lossy(&length_prefixed(stream).await?).into_owned(),
        4 => IpAddr::from(array::<16>(stream).await?).to_string(),
        _ => return refuse("its SOCKS address type is unknown"),
    };
    let port = stream.read_u16().await?;
    if command != CONNECT {
        return refuse("SOCKS can only CONNECT here");
    }
    Ok(Host::parse(&host).map(|host| (host, port)))
}

/// The reply to the request. SOCKS has no room for a reason beyond its code.
pub fn reply(refusal: Option<&Refusal>) -> [u8; 10] {
    let code = match refusal.map(|refusal| refusal.status().as_u16()) {
        None => 0,
        Some(400) => 7,       // command not supported
        Some(502 | 504) => 4, // host unreachable
        Some(503) => 1,       // general failure
        Some(_) => 2,         // not allowed by ruleset
    };
    [VERSION, code, 0, 1, 0, 0, 0, 0, 0, 0]
}

pub async fn send(stream: &mut (impl AsyncWrite + Unpin), bytes: &[u8]) -> io::Result<()> {
    stream.write_all(bytes).await?;
    stream.flush().await
}

async fn expect(stream: &mut (impl AsyncRead + Unpin), byte: u8) -> io::Result<()> {
    if stream.read_u8().await? == byte {
        Ok(())
    } else {
        Err(io::ErrorKind::InvalidData.into())
    }
}

async fn array<const N: usize>(stream: &mut (impl AsyncRead + Unpin)) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    stream.read_exact(&mut bytes).await?;
    Ok(bytes)
}

/// Reads a length byte, then that many bytes.
async fn length_prefixed(stream: &mut (impl AsyncRead + Unpin)) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; stream.read_u8().await?.into()];
    stream.read_exact(&mut bytes).await?;
    Ok(bytes)
}
