//! The protocol between `run` and the sandbox's init process, over a socket on its standard input.
//!
//! Init sends the proxy's listener, /proc and a UDP socket. `run` sends [`StartMessage`] and the CA
//! bundles. Then the terminal, the streams and the exec watch are set up in turn. While the command
//! runs, `run` sends [`InitRequest`]s and init sends [`InitReport`]s. Nothing passes through a
//! command line or an environment, which /proc would show.

use std::ffi::OsString;
use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};

use super::streams::StreamSource;
use super::{ExitReason, SandboxJob};
use crate::net::tls;

/// The files of the state folder that the command gets a copy of.
pub const BUNDLES: [&str; 2] = [tls::BUNDLE_FILE, tls::JAVA_STORE_FILE];

/// The proxy's port inside. It is not a usual one, since the gateway never dials its own address,
/// and a parent proxy on the host's loopback is likely to use a usual port.
pub const PROXY_PORT: u16 = 31280;

#[derive(Serialize, Deserialize)]
pub struct StartMessage {
    pub job: SandboxJob,
    pub streams: [StreamSource; 3],
    pub has_terminal: bool,
    /// `run` has a controlling terminal, so it is part of a shell's job.
    pub in_job: bool,
    pub has_cgroup: bool,
    /// The host's sockets that the command may use.
    pub sockets: Vec<OsString>,
}

#[derive(Serialize, Deserialize)]
pub enum InitRequest {
    SignalCommand(i32),
    /// Signals the terminal's foreground process group.
    SignalForeground(i32),
    /// Stops every process, until a `Continue`.
    Freeze,
    Continue,
}

#[derive(Serialize, Deserialize)]
pub enum InitReport {
    /// The command has stopped, and the other processes are frozen until a `Continue`.
    Stopped,
    /// The answer to `Freeze`.
    Frozen,
    Ended(ExitReason),
}

/// Prefixes the length, so that the reader does not consume a descriptor that follows.
pub fn send_message(mut socket: &UnixStream, message: &impl Serialize) -> io::Result<()> {
    let text = serde_json::to_vec(message)?;
    socket.write_all(&text.len().to_ne_bytes())?;
    socket.write_all(&text)
}

pub fn receive_message<T: DeserializeOwned>(mut socket: &UnixStream) -> io::Result<T> {
    let mut length = 0_usize.to_ne_bytes();
    socket.read_exact(&mut length)?;
    let mut text = vec![0; usize::from_ne_bytes(length)];
    socket.read_exact(&mut text)?;
    Ok(serde_json::from_slice(&text)?)
}

/// The socket after set-up, when it carries one JSON message per line.
pub struct InitChannel {
    pub stream: BufReader<tokio::net::UnixStream>,
    line: Vec<u8>,
}

impl InitChannel {
    pub fn new(socket: UnixStream) -> io::Result<Self> {
        socket.set_nonblocking(true)?;
        Ok(Self {
            stream: BufReader::new(tokio::net::UnixStream::from_std(socket)?),
            line: Vec::new(),
        })
    }

    pub async fn send(&mut self, message: &impl Serialize) -> io::Result<()> {
        let mut line = serde_json::to_vec(message)?;
        line.push(b'\n');
        self.stream.write_all(&line).await
    }

    /// Cancel safe.
    pub async fn receive<T: DeserializeOwned>(&mut self) -> io::Result<T> {
        self.stream.read_until(b'\n', &mut self.line).await?;
        Ok(serde_json::from_slice(&std::mem::take(&mut self.line))?)
    }
}
