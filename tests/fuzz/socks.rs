//! The SOCKS5 handshake. Input: a line of piece sizes, then all that the client sends.

use std::io;
use std::net::IpAddr;

use futures_util::stream;
use tokio::io::AsyncReadExt;
use tokio_util::io::StreamReader;

use super::input::{block_on, line, pieces};
use crate::common::Host;
use crate::proxy::socks::{destination, greeting};

#[derive(Debug, PartialEq)]
struct Handshake {
    password: Option<String>,
    host: Host,
    port: u16,
    /// The bytes after the handshake, which belong to the tunnel.
    rest: Vec<u8>,
}

pub fn socks(mut input: &[u8]) -> Option<()> {
    let sizes = line(&mut input)?;
    let pieces = pieces(input, sizes).into_iter().map(io::Result::Ok);
    let mut stream = tokio::io::join(StreamReader::new(stream::iter(pieces)), Vec::new());
    let read = block_on(async {
        let password = greeting(&mut stream).await.ok()?.password();
        let (host, port) = destination(&mut stream).await.ok()?.ok()?;
        let mut rest = Vec::new();
        stream.read_to_end(&mut rest).await.unwrap();
        Some(Handshake {
            password: password.map(|secret| secret.expose().into()),
            host,
            port,
            rest,
        })
    });
    assert_eq!(read, model(input));
    let said: &[u8] = if read?.password.is_some() {
        &[5, 2]
    } else {
        &[]
    };
    assert_eq!(stream.writer(), said);
    Some(())
}

/// RFC 1928 and RFC 1929.
fn model(bytes: &[u8]) -> Option<Handshake> {
    let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
    let (methods, mut rest) = counted(bytes.strip_prefix(&[5])?)?;
    let mut password = None;
    if methods.contains(&2) {
        let (user, after) = counted(rest.strip_prefix(&[1])?)?;
        let (word, after) = counted(after)?;
        password = Some(text(if word.is_empty() { user } else { word }));
        rest = after;
    } else if !methods.contains(&0) {
        return None;
    }
    let (host, rest) = match rest {
        [5, 1, _, 1, rest @ ..] => (rest.split_first_chunk::<4>())
            .map(|(ip, rest)| (IpAddr::from(*ip).to_string(), rest))?,
        [5, 1, _, 4, rest @ ..] => (rest.split_first_chunk::<16>())
            .map(|(ip, rest)| (IpAddr::from(*ip).to_string(), rest))?,
        [5, 1, _, 3, rest @ ..] => counted(rest).map(|(name, rest)| (text(name), rest))?,
        _ => return None,
    };
    let (port, rest) = rest.split_first_chunk()?;
    Some(Handshake {
        password,
        host: Host::parse(&host).ok()?,
        port: u16::from_be_bytes(*port),
        rest: rest.into(),
    })
}

fn counted(bytes: &[u8]) -> Option<(&[u8], &[u8])> {
    let (length, rest) = bytes.split_first()?;
    rest.split_at_checked(usize::from(*length))
}
