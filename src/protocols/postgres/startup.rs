//! A client's first packet. The gateway writes the server a new one from what it has read here.

use super::message::{self, CancelKey, take_string, take_u32};
use crate::common::Refusal;

/// The server cuts a name to this many bytes, after which it could be another's.
pub const MAX_NAME: usize = 63;
/// The server's own limit.
const MAX_PACKET: usize = 10_000;
/// As settings, these would choose another identity or database, or another protocol.
const RESERVED: [&str; 6] = [
    "role",
    "session_authorization",
    "user",
    "database",
    "options",
    "replication",
];

#[derive(Debug, PartialEq)]
pub enum StartupPacket {
    SslRequest,
    GssEncRequest,
    Cancel(CancelKey),
    Startup(Startup),
}

#[derive(Debug, Default, PartialEq)]
pub struct Startup {
    pub database: String,
    /// Run-time parameters, those from `options` first, as the server applies them.
    pub settings: Vec<(String, Vec<u8>)>,
    /// The reply to a client that asked for a later version or for extensions, or else empty.
    pub negotiation: Vec<u8>,
}

impl StartupPacket {
    /// Returns the packet and its length, or `None` until all of it has arrived.
    pub fn parse(bytes: &[u8]) -> Result<Option<(Self, usize)>, Refusal> {
        let Some(length) = take_u32(&mut { bytes }).map(|length| length as usize) else {
            return Ok(None);
        };
        if !(8..=MAX_PACKET).contains(&length) {
            let why = "it does not begin with a PostgreSQL startup packet of 8 to 10,000 bytes";
            return Err(Refusal::bad_request(why));
        }
        let Some(mut body) = bytes.get(4..length) else {
            return Ok(None);
        };
        let packet = match take_u32(&mut body).ok_or_else(malformed)? {
            message::SSL_REQUEST if body.is_empty() => Self::SslRequest,
            message::GSSENC_REQUEST if body.is_empty() => Self::GssEncRequest,
            message::CANCEL_REQUEST => Self::Cancel(CancelKey::parse(body).ok_or_else(malformed)?),
            version if version >> 16 == 3 => Self::Startup(Startup::parse(version, body)?),
            _ => {
                return Err(Refusal::bad_request(
                    "only version 3 of the protocol is spoken here",
                ));
            }
        };
        Ok(Some((packet, length)))
    }
}

impl Startup {
    fn parse(version: u32, mut body: &[u8]) -> Result<Self, Refusal> {
        let (mut user, mut database, mut options) = (None, None, None);
        let (mut given, mut extensions) = (Vec::new(), Vec::new());
        while body != [0] {
            let name = take_string(&mut body).ok_or_else(malformed)?;
            let value = take_string(&mut body).ok_or_else(malformed)?;
            let once = match name {
                b"user" => &mut user,
                b"database" => &mut database,
                b"options" => &mut options,
                b"replication" if matches!(value, b"false" | b"off" | b"no" | b"0") => continue,
                _ if name.starts_with(b"_pq_.") => {
                    extensions.push(String::from_utf8_lossy(name).into_owned());
                    continue;
                }
                _ => {
                    given.push(setting(name, value)?);
                    continue;
                }
            };
            if once.replace(value).is_some() {
                return Err(Refusal::bad_request(
                    "its startup packet repeats a parameter",
                ));
            }
        }
        let database = database.filter(|name| !name.is_empty()).or(user);
        let database = (database.and_then(|name| str::from_utf8(name).ok()))
            .filter(|name| (1..=MAX_NAME).contains(&name.len()))
            .ok_or_else(|| {
                Refusal::bad_request("it must name a database, in 1 to 63 bytes of UTF-8")
            })?;
        let mut settings = settings_in(options.unwrap_or_default())?;
        settings.extend(given);
        let negotiation = match version == message::VERSION_3_0 && extensions.is_empty() {
            true => Vec::new(),
            false => message::negotiate_version(&extensions),
        };
        Ok(Self {
            database: database.to_owned(),
            settings,
            negotiation,
        })
    }
}

fn setting(name: &[u8], value: &[u8]) -> Result<(String, Vec<u8>), Refusal> {
    let is_plain = |byte: &u8| byte.is_ascii_alphanumeric() || b"_.".contains(byte);
    let is_name = !name.is_empty() && name.iter().all(is_plain) && !name.starts_with(b"_pq_.");
    let name = str::from_utf8(name).ok().filter(|_| is_name);
    let name =
        name.ok_or_else(|| Refusal::bad_request("a startup parameter has a malformed name"))?;
    match RESERVED.iter().find(|it| it.eq_ignore_ascii_case(name)) {
        Some(name) => Err(Refusal::BadRequest(
            format!("`{name}` cannot be set at startup").into(),
        )),
        None => Ok((name.to_owned(), value.to_vec())),
    }
}

/// `options` is a server's command line. Only its settings pass, each as a parameter of its own.
fn settings_in(options: &[u8]) -> Result<Vec<(String, Vec<u8>)>, Refusal> {
    let unknown =
        || Refusal::bad_request("`options` may hold only `-c NAME=VALUE` and `--NAME=VALUE`");
    let (mut words, mut settings) = (split_words(options).into_iter(), Vec::new());
    while let Some(word) = words.next() {
        let mut pair = match word.as_slice() {
            b"-c" => words.next().ok_or_else(unknown)?,
            [b'-', b'c' | b'-', pair @ ..] => pair.to_vec(),
            _ => return Err(unknown()),
        };
        let value = pair.split_off(memchr::memchr(b'=', &pair).ok_or_else(unknown)?);
        let name = pair.iter().map(|&b| if b == b'-' { b'_' } else { b });
        let value = value.get(1..).unwrap_or_default();
        settings.push(setting(&Vec::from_iter(name), value)?);
    }
    Ok(settings)
}

/// Splits at white space that no backslash escapes.
fn split_words(text: &[u8]) -> Vec<Vec<u8>> {
    let (mut bytes, mut word, mut words) = (text.iter().copied(), Vec::new(), Vec::new());
    while let Some(byte) = bytes.next() {
        match byte {
            b'\\' => word.extend(bytes.next()),
            _ if byte.is_ascii_whitespace() => words.push(std::mem::take(&mut word)),
            _ => word.push(byte),
        }
    }
    words.push(word);
    words.retain(|word| !word.is_empty());
    words
}

fn malformed() -> Refusal {
    Refusal::bad_request("its startup packet is malformed")
}
