//! The socket between `run` and the jail's first process, which has it as standard input.
//!
//! Out come the listener, /proc and a UDP socket. In go `Start` and the CA bundles; then the terminal, the streams
//! and the watch on programs are set up in turn. While the command runs, `Request`s go in and
//! `Report`s come out. Nothing passes through a command line or an environment, which /proc would
//! show.

use std::ffi::OsString;
use std::io::{self, IoSlice, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;

use rustix::io::{FdFlags, fcntl_setfd};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};

use super::streams::Source;
use super::{Ending, Job};
use crate::net::tls;

/// The files of the state folder that the command gets a copy of.
pub const BUNDLES: [&str; 2] = [tls::BUNDLE_FILE, tls::JAVA_STORE_FILE];

/// Not a usual proxy port: the gateway never dials its own address, and a parent proxy on the
/// host's loopback may well have one of those.
pub const PORT: u16 = 31280;

#[derive(Serialize, Deserialize)]
pub struct Start {
    pub job: Job,
    pub streams: [Source; 3],
    pub has_terminal: bool,
    /// `run` has a controlling terminal, so it is part of a shell's job.
    pub in_job: bool,
    pub has_cgroup: bool,
    /// The host's sockets that the command may use.
    pub sockets: Vec<OsString>,
}

#[derive(Serialize, Deserialize)]
pub enum Request {
    SignalCommand(i32),
    /// To the terminal's foreground group.
    SignalForeground(i32),
    /// Stops every process, until a `Continue`.
    Freeze,
    Continue,
}

#[derive(Serialize, Deserialize)]
pub enum Report {
    /// The command has stopped, and the rest with it, until a `Continue`.
    Stopped,
    /// The answer to `Freeze`.
    Frozen,
    Ended(Ending),
}

/// With its length first, so that the reader does not read into a descriptor that follows.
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

pub fn send_descriptor(socket: &UnixStream, descriptor: BorrowedFd<'_>) -> io::Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let descriptors = [descriptor];
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&descriptors));
    let byte = [IoSlice::new(&[0])];
    sendmsg(socket, &byte, &mut control, SendFlags::empty())?;
    Ok(())
}

pub fn receive_descriptor(socket: &UnixStream) -> io::Result<OwnedFd> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let mut byte = [0];
    let mut buffers = [IoSliceMut::new(&mut byte)];
    recvmsg(socket, &mut buffers, &mut control, RecvFlags::empty())?;
    let descriptor = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
        _ => None,
    });
    let descriptor = descriptor.ok_or(io::ErrorKind::UnexpectedEof)?;
    fcntl_setfd(&descriptor, FdFlags::CLOEXEC)?;
    Ok(descriptor)
}

/// The socket, once the descriptors have passed.
pub struct Channel {
    pub stream: BufReader<tokio::net::UnixStream>,
    line: Vec<u8>,
}

impl Channel {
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

    /// Loses nothing if it is cancelled.
    pub async fn receive<T: DeserializeOwned>(&mut self) -> io::Result<T> {
        self.stream.read_until(b'\n', &mut self.line).await?;
        Ok(serde_json::from_slice(&std::mem::take(&mut self.line))?)
    }
}
