//! Writes an injected header's name as the policy spells it, for origins that mind its case.
//!
//! hyper replays the case of headers that it parsed, but has no way to set the case of another.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::stream::Stream;

/// A request extension: a header name, in the case that HTTP/1.1 should carry.
#[derive(Clone)]
pub struct Spelling(pub Arc<str>);

/// Set just before a request is handed to an idle connection, whose next write starts its head.
pub type Next = Arc<Mutex<Option<Spelling>>>;

pub struct Speller {
    pub stream: Stream,
    pub next: Next,
}

/// Only the case of letters changes, and only in the head.
fn respell(bytes: &[u8], name: &str) -> Vec<u8> {
    let mut bytes = bytes.to_vec();
    let lines = bytes.split_mut(|&byte| byte == b'\n');
    for line in lines.take_while(|line| *line != b"\r").skip(1) {
        if let Some((start, [b':', ..])) = line.split_at_mut_checked(name.len())
            && start.eq_ignore_ascii_case(name.as_bytes())
        {
            start.copy_from_slice(name.as_bytes());
        }
    }
    bytes
}

impl AsyncWrite for Speller {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(buf)])
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let Self { stream, next } = self.get_mut();
        let mut next = next.lock();
        let (Some(Spelling(name)), [head, rest @ ..]) = (&*next, bufs) else {
            return Pin::new(stream).poll_write_vectored(cx, bufs);
        };
        let head = respell(head, name);
        let bufs = [&[IoSlice::new(&head)], rest].concat();
        let written = Pin::new(stream).poll_write_vectored(cx, &bufs);
        if written.is_ready() {
            *next = None;
        }
        written
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}

impl AsyncRead for Speller {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(cx, buf)
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_that_name_in_the_head_changes() {
        let sent = super::respell(
            b"GET / HTTP/1.1\r\nx-key: a\r\nx-keys: b\r\n\r\nx-key: c",
            "X-KEY",
        );
        assert_eq!(
            sent,
            b"GET / HTTP/1.1\r\nX-KEY: a\r\nx-keys: b\r\n\r\nx-key: c"
        );
    }
}
