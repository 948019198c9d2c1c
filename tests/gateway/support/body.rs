//! Bodies that a test writes and reads piece by piece.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll};

use bytes::Bytes;
use http::HeaderMap;
use http_body::{Frame, SizeHint};
use http_body_util::BodyExt;
use tokio::sync::mpsc;

use super::{block_on, header_map, text};

type Piece = io::Result<Frame<Bytes>>;

/// The writing end. Dropping it ends the body cleanly.
pub struct Writer(mpsc::Sender<Piece>);

impl Writer {
    /// False once the other side has gone.
    #[track_caller]
    pub fn send(&self, data: impl AsRef<[u8]>) -> bool {
        self.push(Ok(Frame::data(Bytes::copy_from_slice(data.as_ref()))))
    }

    pub fn trailers(self, trailers: &[(&str, &str)]) {
        self.push(Ok(Frame::trailers(header_map(trailers))));
    }

    pub fn abort(self) {
        self.push(Err(io::Error::other("aborted by the test")));
    }

    #[track_caller]
    pub fn wait_for_hang_up(&self) {
        block_on("the other side to hang up", self.0.closed());
    }

    #[track_caller]
    fn push(&self, piece: Piece) -> bool {
        block_on("room to write a body", self.0.send(piece)).is_ok()
    }
}

pub struct Outgoing {
    pieces: mpsc::Receiver<Piece>,
    length: Option<u64>,
}

pub fn channel(length: Option<u64>) -> (Writer, Outgoing) {
    let (sender, pieces) = mpsc::channel(4);
    (Writer(sender), Outgoing { pieces, length })
}

impl http_body::Body for Outgoing {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Piece>> {
        self.pieces.poll_recv(cx)
    }

    fn is_end_stream(&self) -> bool {
        self.length == Some(0)
    }

    fn size_hint(&self) -> SizeHint {
        self.length.map(SizeHint::with_exact).unwrap_or_default()
    }
}

/// The reading end.
pub struct Reader {
    body: hyper::body::Incoming,
    pub trailers: HeaderMap,
    /// The body ended with an error rather than cleanly.
    pub broken: bool,
}

impl Reader {
    pub(super) fn new(body: hyper::body::Incoming) -> Self {
        Self {
            body,
            trailers: HeaderMap::new(),
            broken: false,
        }
    }

    #[track_caller]
    pub fn piece(&mut self) -> Option<Bytes> {
        while !self.broken {
            match block_on("more of a body", self.body.frame())?.map(Frame::into_data) {
                Ok(Ok(data)) => return Some(data),
                Ok(Err(frame)) => self.trailers = frame.into_trailers().unwrap(),
                Err(_) => self.broken = true,
            }
        }
        None
    }

    /// Waits for exactly these bytes.
    #[track_caller]
    pub fn receive(&mut self, expected: &str) {
        let mut got = Vec::new();
        while got.len() < expected.len() {
            let Some(piece) = self.piece() else { break };
            got.extend_from_slice(&piece);
        }
        assert_eq!(text(&got), expected);
    }

    #[track_caller]
    pub fn rest(&mut self) -> Vec<u8> {
        let mut all = Vec::new();
        while let Some(piece) = self.piece() {
            all.extend_from_slice(&piece);
        }
        all
    }

    #[track_caller]
    pub fn assert_breaks(&mut self) {
        self.rest();
        assert!(self.broken, "the body ended cleanly");
    }

    #[track_caller]
    pub fn assert_ends(&mut self) {
        assert_eq!(text(&self.rest()), "");
        assert!(!self.broken, "the body ended with an error");
    }
}
