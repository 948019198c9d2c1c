//! Whole messages over a stream, for the logins on both sides.

use std::io;

use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::net::stream::{BoxedStream, rewind};
use crate::protocols::postgres::message::{self, HEADER};

/// The longest message of a login. It leaves room for a JWT as the password.
const MAX_MESSAGE: usize = 16 * 1024;

pub struct MessageStream {
    stream: BoxedStream,
    /// What has arrived and has not been taken.
    pub unread: Vec<u8>,
}

impl MessageStream {
    pub fn new(stream: BoxedStream) -> Self {
        let unread = Vec::new();
        Self { stream, unread }
    }

    /// The stream, which begins with what was not taken.
    pub fn into_stream(self) -> BoxedStream {
        rewind(&self.unread, self.stream)
    }

    pub async fn read_more(&mut self) -> io::Result<()> {
        self.unread.reserve(1024);
        match self.stream.read_buf(&mut self.unread).await? {
            0 => Err(io::ErrorKind::UnexpectedEof.into()),
            _ => Ok(()),
        }
    }

    /// The next message's type and body. Fails with `InvalidData` if its length is not acceptable.
    pub async fn receive(&mut self) -> io::Result<(u8, Vec<u8>)> {
        loop {
            if let Some((tag, length)) = message::header(&self.unread) {
                let length = length.filter(|&length| length <= MAX_MESSAGE);
                let end = HEADER + length.ok_or(io::ErrorKind::InvalidData)?;
                if end <= self.unread.len() {
                    return Ok((tag, self.unread.drain(..end).skip(HEADER).collect()));
                }
            }
            self.read_more().await?;
        }
    }

    pub async fn send(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.stream.write_all(bytes).await?;
        self.stream.flush().await
    }
}
