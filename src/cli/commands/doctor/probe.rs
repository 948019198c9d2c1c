//! The blocking connections and HTTP requests that the checks are made with.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::Duration;

use anyhow::ensure;

/// RFC 6761: no such name can exist.
pub const NAME: &str = "doctor.keystile.invalid";
const MAX_HEAD: usize = 16 * 1024;

pub trait Stream: Read + Write {}
impl<T: Read + Write> Stream for T {}

pub fn connect(address: SocketAddr, patience: Duration) -> io::Result<TcpStream> {
    let stream = TcpStream::connect_timeout(&address, patience)?;
    stream.set_read_timeout(Some(patience))?;
    stream.set_write_timeout(Some(patience))?;
    Ok(stream)
}

/// Keystile refuses a dot segment under any policy, so this request goes no further.
pub fn is_keystile(stream: &mut dyn Stream) -> bool {
    let request = format!("GET /keystile-doctor/.. HTTP/1.1\r\nHost: {NAME}\r\n\r\n");
    let head = ask(stream, &request).unwrap_or_default();
    head.to_ascii_lowercase().contains("\r\nkeystile-refusal:")
}

/// Sends the request and returns the response head, reading no byte past it.
pub fn ask(stream: &mut dyn Stream, request: &str) -> anyhow::Result<String> {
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
