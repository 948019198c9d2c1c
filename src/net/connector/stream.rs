//! An HTTP/2 CONNECT stream as a byte stream. Unlike hyper's, it reports a reset as an error, so
//! that a broken connection never passes for a finished one.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use h2::{RecvStream, SendStream};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::LinkActivity;
use crate::common::runtime::capacity::CapacityGuard;

pub struct TunnelStream {
    send: SendStream<Bytes>,
    receive: RecvStream,
    unread: Bytes,
    is_shut_down: bool,
    activity: LinkActivity,
    pub(super) slot: Option<CapacityGuard>,
}

impl TunnelStream {
    pub fn new(send: SendStream<Bytes>, receive: RecvStream, activity: LinkActivity) -> Self {
        Self {
            send,
            receive,
            unread: Bytes::new(),
            is_shut_down: false,
            activity,
            slot: None,
        }
    }
}

impl AsyncRead for TunnelStream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        while self.unread.is_empty() {
            match ready!(self.receive.poll_data(cx)) {
                Some(data) => self.unread = data.map_err(broken)?,
                None => return Poll::Ready(Ok(())),
            }
            self.activity.note();
        }
        let count = self.unread.len().min(buf.remaining());
        buf.put_slice(&self.unread.split_to(count));
        // It fails only after a reset, which the next read reports.
        let _ = self.receive.flow_control().release_capacity(count);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for TunnelStream {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.send.reserve_capacity(buf.len());
        while self.send.capacity() == 0 && !buf.is_empty() {
            let capacity = ready!(self.send.poll_capacity(cx));
            capacity.ok_or(io::ErrorKind::BrokenPipe)?.map_err(broken)?;
        }
        let (data, _) = buf.split_at(self.send.capacity().min(buf.len()));
        (self.send.send_data(Bytes::copy_from_slice(data), false)).map_err(broken)?;
        self.activity.note();
        Poll::Ready(Ok(data.len()))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        if !std::mem::replace(&mut self.is_shut_down, true) {
            self.send.send_data(Bytes::new(), true).map_err(broken)?;
        }
        Poll::Ready(Ok(()))
    }
}

fn broken(error: h2::Error) -> io::Error {
    io::Error::new(io::ErrorKind::ConnectionReset, error)
}
