//! The blocking connections and HTTP requests that the checks are made with.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::Duration;

use anyhow::ensure;

/// RFC 6761: no such name can exist.
pub const PROBE_HOST: &str = "doctor.keystile.invalid";
const MAX_HEAD: usize = 16 * 1024;

pub trait BlockingStream: Read + Write {}
impl<T: Read + Write> BlockingStream for T {}

#[expect(clippy::disallowed_methods, reason = "probes for a way out")]
pub fn connect(address: SocketAddr, timeout: Duration) -> io::Result<TcpStream> {
    let stream = TcpStream::connect_timeout(&address, timeout)?;
    stream.set_read_timeout(Some(timeout))?;
    stream.set_write_timeout(Some(timeout))?;
    Ok(stream)
}

/// Keystile refuses a dot segment under any policy, so this request goes no further.
pub fn is_keystile(stream: &mut dyn BlockingStream) -> bool {
    let request = format!("GET /keystile-doctor/.. HTTP/1.1\r\nHost: {PROBE_HOST}\r\n\r\n");
    let head = send_request(stream, &request).unwrap_or_default();
    head.to_ascii_lowercase().contains("\r\nkeystile-refusal:")
}

/// Sends the request and returns the response head, reading no byte past it.
pub fn send_request(stream: &mut dyn BlockingStream, request: &str) -> anyhow::Result<String> {
    stream.write_all(request.as_bytes())?;
    stream.flush()?;
    let mut head = Vec::new();
    while !head.ends_with(b"\r\n\r\n") {
        ensure!(head.len() < MAX_HEAD, "the reply is not HTTP");
        let mut byte = [0];
        stream.read_exact(&mut byte)?;
        head.extend(byte);
    }
    Ok(String::from_utf8_lossy(&head).into_owned())
}
