//! A connection on which the test chooses every byte.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpStream};
use std::sync::Arc;

use super::{Reply, TEST_TIMEOUT, header_map, text};

pub struct RawConnection {
    pub(super) tcp: TcpStream,
    tls: Option<rustls::Connection>,
    unread: VecDeque<u8>,
}

impl RawConnection {
    #[expect(clippy::disallowed_methods, reason = "tests dial their own servers")]
    pub fn connect(address: SocketAddr) -> Self {
        assert!(address.ip().is_loopback());
        Self::new(TcpStream::connect(address).unwrap())
    }

    pub(super) fn new(tcp: TcpStream) -> Self {
        tcp.set_nonblocking(false).unwrap();
        tcp.set_nodelay(true).unwrap();
        tcp.set_read_timeout(Some(TEST_TIMEOUT)).unwrap();
        tcp.set_write_timeout(Some(TEST_TIMEOUT)).unwrap();
        Self {
            tcp,
            tls: None,
            unread: VecDeque::new(),
        }
    }

    /// Runs a TLS handshake as a client that sends `name` as SNI.
    pub fn tls(self, config: Arc<rustls::ClientConfig>, name: &str) -> io::Result<Self> {
        let name = name.to_owned().try_into().unwrap();
        self.handshake(rustls::ClientConnection::new(config, name).unwrap().into())
    }

    pub(super) fn handshake(mut self, mut tls: rustls::Connection) -> io::Result<Self> {
        while tls.is_handshaking() {
            tls.complete_io(&mut self.tcp)?;
        }
        self.tls = Some(tls);
        Ok(self)
    }

    /// The peer's own certificate.
    pub fn leaf(&self) -> Vec<u8> {
        self.tls.as_ref().unwrap().peer_certificates().unwrap()[0].to_vec()
    }

    /// Writes the bytes at once. A peer that has hung up shows on the next read.
    pub fn send(&mut self, bytes: impl AsRef<[u8]>) -> &mut Self {
        let _ = self.try_send(bytes.as_ref());
        self
    }

    pub fn try_send(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.with_stream(&mut |stream| {
            stream.write_all(bytes)?;
            stream.flush().map(|()| bytes.len())
        })
    }

    /// Sends a request with no body and reads the response.
    #[track_caller]
    pub fn ask(&mut self, method_and_target: &str, host: &str) -> Reply {
        self.send(format!(
            "{method_and_target} HTTP/1.1\r\nHost: {host}\r\n\r\n"
        ));
        self.reply()
    }

    /// Reads one response whose body, if it has one, has a length.
    #[track_caller]
    pub fn reply(&mut self) -> Reply {
        let head = self.head();
        let fields = head.lines().skip(1).filter_map(|line| line.split_once(':'));
        let fields: Vec<_> = fields.map(|(name, value)| (name, value.trim())).collect();
        let mut reply = Reply {
            status: head.split_whitespace().nth(1).unwrap().parse().unwrap(),
            headers: header_map(&fields),
            ..Reply::default()
        };
        if let [length] = reply.header("content-length")[..] {
            reply.body = self.take(length.parse().unwrap());
        }
        reply
    }

    /// Reads up to and including the next empty line.
    #[track_caller]
    pub fn head(&mut self) -> String {
        let mut head = Vec::new();
        while !head.ends_with(b"\r\n\r\n") {
            let mut byte = [0];
            assert!(self.read(&mut byte) > 0, "closed after {:?}", text(&head));
            head.extend(byte);
        }
        text(&head)
    }

    #[track_caller]
    pub fn take(&mut self, count: usize) -> Vec<u8> {
        let (mut bytes, mut filled) = (vec![0; count], 0);
        while filled < count {
            let read = self.read(&mut bytes[filled..]);
            assert!(read > 0, "closed after {:?}", text(&bytes[..filled]));
            filled += read;
        }
        bytes
    }

    /// Reads until the peer closes, cleanly or not.
    #[track_caller]
    pub fn rest(&mut self) -> String {
        let (mut all, mut buffer) = (Vec::new(), [0; 4096]);
        loop {
            match self.read(&mut buffer) {
                0 => return text(&all),
                read => all.extend_from_slice(&buffer[..read]),
            }
        }
    }

    /// Ends this direction cleanly and keeps the other open.
    pub fn half_close(&mut self) {
        if let Some(tls) = &mut self.tls {
            tls.send_close_notify();
        }
        self.send("");
        let _ = self.tcp.shutdown(Shutdown::Write);
    }

    /// Closes with a TCP reset.
    pub fn reset(self) {
        let linger = Some(std::time::Duration::ZERO);
        socket2::SockRef::from(&self.tcp)
            .set_linger(linger)
            .unwrap();
    }

    #[track_caller]
    fn read(&mut self, buffer: &mut [u8]) -> usize {
        if self.unread.is_empty() {
            let mut block = [0; 4096];
            let read = self.receive(&mut block);
            self.unread.extend(&block[..read]);
        }
        self.unread.read(buffer).unwrap()
    }

    #[track_caller]
    fn receive(&mut self, buffer: &mut [u8]) -> usize {
        loop {
            match self.with_stream(&mut |stream| stream.read(buffer)) {
                Ok(read) => return read,
                Err(error) => match error.kind() {
                    ErrorKind::Interrupted => {}
                    ErrorKind::WouldBlock | ErrorKind::TimedOut => {
                        panic!("gave up waiting for bytes or a close")
                    }
                    _ => return 0,
                },
            }
        }
    }

    fn with_stream(
        &mut self,
        action: &mut dyn FnMut(&mut dyn Stream) -> io::Result<usize>,
    ) -> io::Result<usize> {
        use rustls::Connection::{Client, Server};
        match &mut self.tls {
            None => action(&mut self.tcp),
            Some(Client(tls)) => action(&mut rustls::Stream::new(tls, &mut self.tcp)),
            Some(Server(tls)) => action(&mut rustls::Stream::new(tls, &mut self.tcp)),
        }
    }
}

trait Stream: Read + Write {}
impl<T: Read + Write> Stream for T {}
