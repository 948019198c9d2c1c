//! HTTP/2 peers. The client's header blocks are our own, since h2 sends no bare `"` in a query.

use std::future::poll_fn;

use bytes::Bytes;
use h2::client::SendRequest;
use h2::{RecvStream, SendStream};
use http::{HeaderMap, HeaderName, HeaderValue, Request, Response};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::mpsc;

use super::cases::{Case, FieldList};
use super::peers::{Script, Stream};
use super::{Fields, Message, latin1};

pub struct Connection {
    sender: SendRequest<Bytes>,
    /// Each replaces the payload of the next HEADERS frame.
    blocks: mpsc::UnboundedSender<Vec<u8>>,
}

impl Connection {
    pub async fn new(stream: Stream) -> Self {
        let (mut from_peer, mut to_peer) = tokio::io::split(stream);
        let (ours, theirs) = tokio::io::duplex(1 << 16);
        let (mut from_h2, mut to_h2) = tokio::io::split(theirs);
        let (blocks, mut next_block) = mpsc::unbounded_channel::<Vec<u8>>();
        tokio::spawn(async move { tokio::io::copy(&mut from_peer, &mut to_h2).await });
        tokio::spawn(async move {
            let (mut preface, mut header) = ([0; 24], [0; 9]);
            from_h2.read_exact(&mut preface).await?;
            to_peer.write_all(&preface).await?;
            while from_h2.read_exact(&mut header).await.is_ok() {
                let mut payload = vec![0; u16::from_be_bytes([header[1], header[2]]).into()];
                from_h2.read_exact(&mut payload).await?;
                if header[3] == 1 {
                    payload = next_block.recv().await.unwrap();
                    header[1..3].copy_from_slice(&(payload.len() as u16).to_be_bytes());
                }
                to_peer.write_all(&[&header, &payload[..]].concat()).await?;
                to_peer.flush().await?;
            }
            std::io::Result::Ok(())
        });
        let (sender, driver) = h2::client::handshake(ours).await.unwrap();
        tokio::spawn(driver);
        Self { sender, blocks }
    }

    pub async fn send(&mut self, case: &Case) -> Vec<Message> {
        let mut block = b"\x87\x01\x06a.test".to_vec();
        add_literal(&mut block, ":method", case.method.as_bytes());
        add_literal(&mut block, ":path", &case.target);
        for (name, value) in &case.request_fields {
            add_literal(&mut block, &name.to_lowercase(), value);
        }
        if !case.request_is_chunked {
            let length = case.request_body.len().to_string();
            add_literal(&mut block, "content-length", length.as_bytes());
        }
        self.blocks.send(block).unwrap();
        let request = Request::builder()
            .method(case.method)
            .uri("https://a.test/");
        let is_empty = case.request_body.is_empty() && !case.request_is_chunked;
        poll_fn(|cx| self.sender.poll_ready(cx)).await.unwrap();
        let sent = (self.sender).send_request(request.body(()).unwrap(), is_empty);
        let (mut response, mut upload) = sent.unwrap();
        if !is_empty {
            write_body(&mut upload, &case.request_body, &Vec::new());
        }
        let mut responses = Vec::new();
        while let Some(interim) = poll_fn(|cx| response.poll_informational(cx)).await {
            let (head, ()) = interim.unwrap().into_parts();
            responses.push(message(head.status.as_str().into(), &head.headers));
        }
        let (head, body) = response.await.unwrap().into_parts();
        let last = message(head.status.as_str().into(), &head.headers);
        responses.push(read_body(last, body).await);
        responses
    }
}

pub async fn serve(stream: Stream, script: Script) -> Option<()> {
    let mut connection = h2::server::handshake(stream).await.ok()?;
    loop {
        let (request, mut respond) = connection.accept().await?.ok()?;
        let script = script.clone();
        tokio::spawn(async move {
            let (head, body) = request.into_parts();
            let target = latin1(head.uri.path_and_query().unwrap().as_str().as_bytes());
            let request = message(format!("{} {target}", head.method), &head.headers);
            let case = script.answer(read_body(request, body).await);
            for (status, fields) in &case.interim {
                (respond.send_informational(response(*status, fields))).unwrap();
            }
            let mut head = response(case.status, &case.response_fields);
            if case.has_length && case.status != 204 {
                (head.headers_mut()).insert("content-length", case.response_body.len().into());
            }
            let mut stream = (respond.send_response(head, !case.response_has_body())).unwrap();
            if case.response_has_body() {
                write_body(&mut stream, &case.response_body, &case.trailers);
            }
        });
    }
}

/// RFC 7541 §6.2.2.
fn add_literal(block: &mut Vec<u8>, name: &str, value: &[u8]) {
    block.push(0);
    for text in [name.as_bytes(), value] {
        match text.len().checked_sub(127) {
            None => block.push(text.len() as u8),
            Some(rest) => block.extend([127, rest as u8 | 128, (rest >> 7) as u8]),
        }
        block.extend(text);
    }
}

fn header_map(fields: &FieldList) -> HeaderMap {
    let parse = |(name, value): &(String, Vec<u8>)| {
        let name = HeaderName::try_from(name).unwrap();
        (name, HeaderValue::from_bytes(value).unwrap())
    };
    fields.iter().map(parse).collect()
}

fn response(status: u16, fields: &FieldList) -> Response<()> {
    let mut response = Response::builder().status(status).body(()).unwrap();
    *response.headers_mut() = header_map(fields);
    response
}

fn write_body(stream: &mut SendStream<Bytes>, body: &[u8], trailers: &FieldList) {
    (stream.send_data(body.to_vec().into(), trailers.is_empty())).unwrap();
    if !trailers.is_empty() {
        stream.send_trailers(header_map(trailers)).unwrap();
    }
}

fn message(start: String, headers: &HeaderMap) -> Message {
    let mut fields = Fields::new();
    for (name, value) in headers {
        (fields.entry(name.to_string()).or_default()).push(latin1(value.as_bytes()));
    }
    Message {
        start,
        fields,
        ..Message::default()
    }
}

async fn read_body(mut head: Message, mut body: RecvStream) -> Message {
    while let Some(data) = body.data().await {
        let data = data.unwrap();
        body.flow_control().release_capacity(data.len()).unwrap();
        head.body += &latin1(&data);
    }
    let trailers = body.trailers().await.unwrap().unwrap_or_default();
    head.trailers = message(String::new(), &trailers).fields;
    head
}
