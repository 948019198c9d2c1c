//! HTTP/1.1 peers that write as sloppily as real servers do, and read as leniently as a browser.

use fastrand::Rng;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};

use super::cases::{Case, FieldList};
use super::peers::{Script, Stream};
use super::{Fields, Message, latin1};

pub type Connection = BufReader<Stream>;

/// Returns the responses, and whether the connection may be used again.
pub async fn send(connection: &mut Connection, case: &Case) -> (Vec<Message>, bool) {
    let mut out = [case.method.as_bytes(), &case.target, b"HTTP/1.1\r\n"].join(&b' ');
    out.extend(format!("Host: a.test\r\n{}", case.http1_offer).bytes());
    write_fields(&mut out, &case.request_fields, ": ", "\r\n");
    if case.request_is_chunked {
        out.extend(b"Transfer-Encoding: chunked\r\n\r\n");
        write_chunks(&mut out, &case.request_body, "", "\r\n");
        out.extend(b"\r\n");
    } else {
        out.extend(format!("Content-Length: {}\r\n\r\n", case.request_body.len()).bytes());
        out.extend(&case.request_body);
    }
    connection.write_all(&out).await.unwrap();
    connection.flush().await.unwrap();

    let mut responses = Vec::new();
    loop {
        let mut response = read_head(connection).await.expect("no response");
        response.start = response.start.split_whitespace().nth(1).unwrap().into();
        let is_final = !response.start.starts_with('1');
        if is_final && (case.response_has_body() || response.start != case.status.to_string()) {
            read_body(connection, &mut response).await;
        }
        let closes = (response.fields.get("connection")).is_some_and(|it| *it == ["close"]);
        responses.push(response);
        if is_final {
            return (responses, !closes);
        }
    }
}

pub async fn serve(mut connection: Connection, script: &Script) -> Option<()> {
    loop {
        let mut request = read_head(&mut connection).await?;
        request.start = request.start.strip_suffix(" HTTP/1.1").unwrap().into();
        let framing = ["content-length", "transfer-encoding"];
        if framing
            .iter()
            .any(|name| request.fields.contains_key(*name))
        {
            read_body(&mut connection, &mut request).await;
        }
        let (bytes, closes) = response(&script.answer(request));
        connection.write_all(&bytes).await.ok()?;
        connection.flush().await.ok()?;
        if closes {
            // Without TLS's close_notify.
            return None;
        }
    }
}

/// The bytes of the responses, and whether the connection closes after them.
fn response(case: &Case) -> (Vec<u8>, bool) {
    let (mut out, random) = (Vec::new(), &mut Rng::with_seed(case.style));
    let mut sometimes = |usual: &'static str, odd: &[&'static str]| match random.u8(..4) {
        0 => *random.choice(odd).unwrap(),
        _ => usual,
    };
    let (end, colon) = (
        sometimes("\r\n", &["\n"]),
        sometimes(": ", &[":", " : ", ":\t"]),
    );
    for (status, fields) in &case.interim {
        out.extend(format!("HTTP/1.1 {status} Soon{end}").bytes());
        write_fields(&mut out, fields, colon, end);
        out.extend(end.bytes());
    }
    let version = sometimes(
        "HTTP/1.1",
        &["HTTP/1.1 ", "http/1.1", "HTTP/2", "\r\nHTTP/1.1"],
    );
    let reason = sometimes(" OK", &["", " ", " Très bien", "  a\tb"]);
    out.extend(format!("{version} {}{reason}{end}", case.status).bytes());
    write_fields(&mut out, &case.response_fields, colon, end);
    let odd_lines = [
        "Served By: x",
        "no colon",
        ": x",
        "X-Fold: a\n  b\n\tc",
        "X-Bell: \x07",
        "Größe: 1",
    ];
    out.extend(
        format!("{}\n", sometimes("X-Usual: 1", &odd_lines))
            .replace('\n', end)
            .bytes(),
    );

    let (length, mut body) = (case.response_body.len(), case.response_body.clone());
    let mut closes = false;
    let framing = if case.has_length {
        let odd = [
            "Content-Length: N, N",
            "Content-Length: N\nContent-Length: N",
        ];
        sometimes("Content-Length: N", &odd).replace('N', &length.to_string())
    } else if case.trailers.is_empty() && sometimes("", &["closes"]) == "closes" {
        closes = true;
        let odd = ["Transfer-Encoding: identity\n", "Content-Length: unknown\n"];
        format!("{}Connection: close", sometimes("", &odd))
    } else {
        body.clear();
        write_chunks(
            &mut body,
            &case.response_body,
            sometimes("", &[" ", ";a=b"]),
            end,
        );
        write_fields(&mut body, &case.trailers, colon, end);
        body.extend(end.bytes());
        let odd = [
            "Chunked",
            "chunked\nTransfer-Encoding: chunked",
            "chunked\nContent-Length: 3",
        ];
        format!("Transfer-Encoding: {}", sometimes("chunked", &odd))
    };
    out.extend(format!("{framing}\n\n").replace('\n', end).bytes());
    if case.response_has_body() {
        out.extend(body);
    }
    (out, closes)
}

fn write_fields(out: &mut Vec<u8>, fields: &FieldList, colon: &str, end: &str) {
    for (name, value) in fields {
        out.extend([name.as_bytes(), colon.as_bytes(), value, end.as_bytes()].concat());
    }
}

/// Up to where the trailers begin.
fn write_chunks(out: &mut Vec<u8>, body: &[u8], extension: &str, end: &str) {
    for chunk in body.chunks(5000) {
        out.extend(format!("{:x}{extension}{end}", chunk.len()).bytes());
        out.extend([chunk, end.as_bytes()].concat());
    }
    out.extend(format!("0{end}").bytes());
}

async fn read_line(connection: &mut Connection) -> Option<String> {
    let mut line = Vec::new();
    connection.read_until(b'\n', &mut line).await.ok()?;
    Some(latin1(line.strip_suffix(b"\n")?.trim_ascii_end()))
}

async fn read_head(connection: &mut Connection) -> Option<Message> {
    let mut head = Message::default();
    while head.start.is_empty() {
        head.start = read_line(connection).await?;
    }
    head.fields = read_fields(connection).await;
    Some(head)
}

/// Leaves out what is no field.
async fn read_fields(connection: &mut Connection) -> Fields {
    let mut lines: Vec<String> = Vec::new();
    loop {
        match read_line(connection).await.unwrap() {
            line if line.is_empty() => break,
            line if line.starts_with([' ', '\t']) => {
                *lines.last_mut().unwrap() += &format!(" {}", line.trim_ascii());
            }
            line => lines.push(line),
        }
    }
    let mut fields = Fields::new();
    for (name, value) in lines.iter().filter_map(|line| line.split_once(':')) {
        if let Ok(name) = http::HeaderName::try_from(name.trim_ascii())
            && !value.contains('\x07')
        {
            let values = fields.entry(name.to_string()).or_default();
            values.push(value.trim_ascii().into());
        }
    }
    fields
}

async fn read_body(connection: &mut Connection, message: &mut Message) {
    let first = |name: &str| {
        Some(
            message.fields.get(name)?[0]
                .split(',')
                .next()?
                .to_lowercase(),
        )
    };
    let mut body = Vec::new();
    if first("transfer-encoding").as_deref() == Some("chunked") {
        loop {
            let line = read_line(connection).await.unwrap();
            let size = u64::from_str_radix(line.split(';').next().unwrap(), 16).unwrap();
            if size == 0 {
                break;
            }
            connection.take(size).read_to_end(&mut body).await.unwrap();
            assert_eq!(read_line(connection).await.unwrap(), "");
        }
        message.trailers = read_fields(connection).await;
    } else if let Some(Ok(length)) = first("content-length").map(|it| it.parse()) {
        body.resize(length, 0);
        connection.read_exact(&mut body).await.unwrap();
    } else {
        let _ = connection.read_to_end(&mut body).await;
    }
    message.body = latin1(&body);
}
