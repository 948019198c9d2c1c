//! An origin, with TLS and without, that reads HTTP/1.1 by itself and takes only framing that no
//! two servers could read differently. It echoes the credential that it gets.

use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpListener;
use tokio_rustls::TlsAcceptor;

use super::KEY;
use super::oracle::{Oracle, ReceivedHead};
use crate::net::stream::BoxedStream;
use crate::net::tls::{CertificateAuthority, TlsInterceptor};

type Reader = BufReader<BoxedStream>;

pub async fn start(folder: &Path, oracle: Arc<Mutex<Oracle>>) -> SocketAddr {
    let authority = Arc::new(CertificateAuthority::open(folder, None).unwrap());
    let mut config = Arc::unwrap_or_clone(TlsInterceptor::new(authority).unwrap().by_sni());
    config.alpn_protocols = vec![b"http/1.1".into()];
    let acceptor = TlsAcceptor::from(Arc::new(config));
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    tokio::spawn(async move {
        while let Ok((tcp, _)) = listener.accept().await {
            let (acceptor, shared) = (acceptor.clone(), oracle.clone());
            let connection = tokio::spawn(async move {
                let mut first = [0];
                tcp.set_nodelay(true).ok()?;
                tcp.peek(&mut first).await.ok()?;
                let (scheme, stream): (_, BoxedStream) = match first {
                    [22] => ("https", Box::new(acceptor.accept(tcp).await.ok()?)),
                    _ => ("http", Box::new(tcp)),
                };
                serve(BufReader::new(stream), scheme, &shared).await
            });
            let oracle = oracle.clone();
            tokio::spawn(async move {
                if connection.await.is_err_and(|error| error.is_panic()) {
                    oracle.lock().failed = true;
                }
            });
        }
    });
    address
}

async fn serve(mut stream: Reader, scheme: &'static str, oracle: &Mutex<Oracle>) -> Option<()> {
    loop {
        let first = line(&mut stream).await?;
        let [method, target, "HTTP/1.1"] = Vec::from_iter(first.split(' '))[..] else {
            panic!("not a request line: {first:?}");
        };
        let head = ReceivedHead {
            scheme,
            method: method.into(),
            target: target.into(),
            fields: fields(&mut stream).await?,
        };
        oracle.lock().head(&head);
        let body = match (
            &head.all("content-length")[..],
            &head.all("transfer-encoding")[..],
        ) {
            ([], []) => Vec::new(),
            ([length], []) => exactly(&mut stream, number(length, 10)).await?,
            ([], [coding]) if coding.eq_ignore_ascii_case("chunked") => chunks(&mut stream).await?,
            _ => panic!("ambiguous framing: {head:?}"),
        };
        oracle.lock().body(&head, &body);
        stream.write_all(response(&head).as_bytes()).await.ok()?;
        stream.flush().await.ok()?;
    }
}

fn response(head: &ReceivedHead) -> String {
    let has_key = head.all("authorization").concat().contains(KEY[0]);
    let [a, b] = if has_key { KEY } else { ["no", "key"] };
    let (m, n) = (a.len(), b.len());
    let (framing, mut body) = match head.target.len() % 2 {
        0 => (format!("Content-Length: {}", m + n), format!("{a}{b}")),
        _ => (
            "Transfer-Encoding: chunked".into(),
            format!("{m:x}\r\n{a}\r\n{n:x}\r\n{b}\r\n0\r\nX-Last: {a}{b}\r\n\r\n"),
        ),
    };
    if head.method == "HEAD" {
        body.clear();
    }
    format!("HTTP/1.1 200 {a}{b}\r\nX-Echo: {a}{b}\r\nTrailer: X-Last\r\n{framing}\r\n\r\n{body}")
}

async fn chunks(stream: &mut Reader) -> Option<Vec<u8>> {
    let mut body = Vec::new();
    while let size @ 1.. = number(&line(stream).await?, 16) {
        body.extend(exactly(stream, size).await?);
        assert_eq!(line(stream).await?, "");
    }
    fields(stream).await?;
    Some(body)
}

async fn fields(stream: &mut Reader) -> Option<Vec<(String, String)>> {
    let is_token = |c: char| c.is_ascii_alphanumeric() || "!#$%&'*+-.^_`|~".contains(c);
    let mut fields = Vec::new();
    loop {
        let line = line(stream).await?;
        match line.split_once(':') {
            Some((name, value)) if !name.is_empty() && name.chars().all(is_token) => {
                let value = value.trim_matches([' ', '\t']);
                fields.push((name.to_ascii_lowercase(), value.into()));
            }
            _ if line.is_empty() => return Some(fields),
            _ => panic!("not a field: {line:?}"),
        }
    }
}

/// `None` if the gateway hangs up first.
async fn line(stream: &mut Reader) -> Option<String> {
    let mut line = Vec::new();
    stream.read_until(b'\n', &mut line).await.ok()?;
    let line = String::from_utf8_lossy(line.strip_suffix(b"\n")?);
    let bare = (line.strip_suffix('\r')).filter(|it| !it.contains(['\r', '\0']));
    Some(
        bare.unwrap_or_else(|| panic!("a loose line: {line:?}"))
            .into(),
    )
}

async fn exactly(stream: &mut Reader, length: u64) -> Option<Vec<u8>> {
    let mut bytes = Vec::new();
    stream.take(length).read_to_end(&mut bytes).await.ok()?;
    (bytes.len() as u64 == length).then_some(bytes)
}

fn number(text: &str, radix: u32) -> u64 {
    assert!(text.chars().all(|c| c.is_digit(radix)), "{text:?}");
    u64::from_str_radix(text, radix).unwrap()
}
