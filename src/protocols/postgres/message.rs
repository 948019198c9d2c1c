//! The framing of messages, and those that the gateway writes itself.

use std::fmt::Display;

use crate::common::Refusal;

/// A message's type and length.
pub const HEADER: usize = 5;
pub const VERSION_3_0: u32 = 3 << 16;
pub const CANCEL_REQUEST: u32 = 1234 << 16 | 5678;
pub const SSL_REQUEST: u32 = 1234 << 16 | 5679;
pub const GSSENC_REQUEST: u32 = 1234 << 16 | 5680;

pub const AUTH_OK: u32 = 0;
pub const AUTH_CLEARTEXT: u32 = 3;
pub const AUTH_SASL: u32 = 10;
pub const AUTH_SASL_CONTINUE: u32 = 11;
pub const AUTH_SASL_FINAL: u32 = 12;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct CancelKey {
    pub process: u32,
    pub secret: Vec<u8>,
}

impl CancelKey {
    pub fn parse(mut bytes: &[u8]) -> Option<Self> {
        let process = take_u32(&mut bytes)?;
        let secret = bytes.to_vec();
        Some(Self { process, secret })
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        [&self.process.to_be_bytes()[..], &self.secret].concat()
    }
}

/// A message's type, and the length of its body. That is `None` if no message can have it.
pub fn header(bytes: &[u8]) -> Option<(u8, Option<usize>)> {
    let [tag, length @ ..] = *bytes.first_chunk::<HEADER>()?;
    let length = usize::try_from(i32::from_be_bytes(length)).ok();
    Some((tag, length.and_then(|length| length.checked_sub(4))))
}

/// Takes a string and its terminating NUL from the front of `bytes`.
pub fn take_string<'a>(bytes: &mut &'a [u8]) -> Option<&'a [u8]> {
    let (text, rest) = bytes.split_at(memchr::memchr(0, bytes)?);
    *bytes = rest.get(1..)?;
    Some(text)
}

pub fn take_u32(bytes: &mut &[u8]) -> Option<u32> {
    let (number, rest) = bytes.split_first_chunk()?;
    *bytes = rest;
    Some(u32::from_be_bytes(*number))
}

pub fn encode(tag: u8, body: &[u8]) -> Vec<u8> {
    [&[tag], &*untagged(body)].concat()
}

/// A connection's first messages have no type.
pub fn untagged(body: &[u8]) -> Vec<u8> {
    [&(body.len() as u32 + 4).to_be_bytes(), body].concat()
}

pub fn startup<'a>(parameters: impl Iterator<Item = (&'a str, &'a [u8])>) -> Vec<u8> {
    let mut body = VERSION_3_0.to_be_bytes().to_vec();
    for (name, value) in parameters {
        body.extend([name.as_bytes(), b"\0", value, b"\0"].concat());
    }
    body.push(0);
    untagged(&body)
}

pub fn cancel_request(key: &CancelKey) -> Vec<u8> {
    untagged(&[&CANCEL_REQUEST.to_be_bytes()[..], &key.to_bytes()].concat())
}

pub fn authentication(code: u32) -> Vec<u8> {
    encode(b'R', &code.to_be_bytes())
}

/// Tells a client that asked for more that it gets version 3.0, and none of these extensions.
pub fn negotiate_version(extensions: &[String]) -> Vec<u8> {
    let counts = [VERSION_3_0, extensions.len() as u32].map(u32::to_be_bytes);
    let names = extensions.iter().flat_map(|name| name.bytes().chain([0]));
    encode(
        b'v',
        &Vec::from_iter(counts.concat().into_iter().chain(names)),
    )
}

/// One field of an ErrorResponse, such as `C` for its SQLSTATE.
pub fn error_field(mut body: &[u8], code: u8) -> Option<&[u8]> {
    std::iter::from_fn(|| take_string(&mut body)).find_map(|field| field.strip_prefix(&[code]))
}

/// The ErrorResponse that ends a connection. `id` is that of the audit record.
pub fn fatal(refusal: &Refusal, id: impl Display) -> Vec<u8> {
    let (sqlstate, hint) = match (refusal, refusal.status().as_u16()) {
        (Refusal::Unauthenticated(_), _) => ("28000", "Retrying will not help."),
        (Refusal::BodyTooLarge(_), _) => ("54000", "Send it in smaller parts."),
        (Refusal::RateLimited { .. }, _) => ("53400", "Wait, then connect again."),
        (Refusal::LeaseEnded(_), _) => ("57P01", "Connect again."),
        (Refusal::UpstreamUnusable(_) | Refusal::UpstreamUntrusted(_), _) => {
            ("08001", "Retrying will not help.")
        }
        (_, 403) => ("42501", "Do not retry; ask the gateway's operator."),
        (_, 429) => (
            "53400",
            "Do not retry; ask the gateway's operator for more.",
        ),
        (_, 503) => ("57P03", "Retrying later may help."),
        (_, 500..) => ("08006", "Retrying later may help."),
        _ => ("08P01", "Retrying it unchanged will not help."),
    };
    let why = refusal.to_string().replace('\0', "");
    let fields = format!(
        "SFATAL\0VFATAL\0C{sqlstate}\0MThe Keystile egress gateway ended this connection: {why}\0\
         DThe code is {}, and the id is {id}.\0H{hint}\0\0",
        refusal.code()
    );
    encode(b'E', fields.as_bytes())
}
