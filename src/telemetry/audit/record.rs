//! The records of an exchange. Their fields are a released format: add, never rename.

use std::borrow::Cow;
use std::fmt;
use std::time::SystemTime;

use serde::{Serialize, Serializer};

use crate::common::Labels;

/// Longer paths are truncated to this many bytes.
pub const MAX_PATH: usize = 512;

/// Ties a `request` record to its `response`, and to the refusal that the agent saw.
#[derive(Clone, Copy)]
pub struct RequestId(u128);

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum AuditVerdict {
    Allow,
    Deny,
    Ask,
    Observe,
}

/// Method, host, port and path are null where the request was too broken to have them.
pub struct RequestRecord<'a> {
    pub id: RequestId,
    pub sandbox: Option<&'a str>,
    pub sandbox_id: Option<&'a str>,
    pub role: Option<&'a str>,
    /// Address and port.
    pub client: &'a str,
    pub service: Option<&'a str>,
    pub method: Option<&'a str>,
    pub scheme: Option<&'a str>,
    pub host: Option<&'a str>,
    pub port: Option<u16>,
    pub path: Option<&'a str>,
    pub verdict: AuditVerdict,
    pub rule: Option<&'a str>,
    pub code: Option<&'a str>,
    pub secret: Option<&'a str>,
    pub approval: Option<&'a str>,
    /// The path of the client's executable, under `run`.
    pub program: Option<&'a str>,
    pub labels: Option<&'a Labels>,
    pub parent_id: Option<&'a str>,
    /// The size of a forwarded request's path, query and headers.
    pub bytes_head: Option<u64>,
    /// The operator who approved it.
    pub approver: Option<&'a str>,
    /// What a refused client was told.
    pub message: Option<&'a str>,
    /// The sandbox that a refused login names. Nothing proves that it was that one.
    pub claimed_id: Option<&'a str>,
    /// The push for whose proof the gateway itself sends this request.
    pub push_id: Option<RequestId>,
}

pub struct ResponseRecord<'a> {
    pub id: RequestId,
    /// Null if the client disconnected before the response.
    pub status: Option<u16>,
    pub bytes_up: u64,
    pub bytes_down: u64,
    pub duration_ms: u64,
    pub masked: u64,
    /// Present for a range of compressed data, which masking could not search.
    pub unsearched: Option<bool>,
    pub tokens: Option<u64>,
    pub spend: Option<f64>,
    /// Why the exchange did not end well: a refusal's code, `client_closed` or `shutdown`.
    pub code: Option<&'a str>,
}

/// Something that a PostgreSQL session sends. `id` is that of the session's `request` record.
pub struct StatementRecord<'a> {
    pub id: RequestId,
    pub sandbox: &'a str,
    pub sandbox_id: &'a str,
    pub role: &'a str,
    pub service: &'a str,
    pub database: &'a str,
    pub kind: &'a str,
    /// Without literals and comments. A text that could not be read has only its `length`.
    pub sql: Option<Cow<'a, str>>,
    pub length: Option<u64>,
    /// The prepared statement and the portal, unless they are the unnamed ones.
    pub name: Option<Cow<'a, str>>,
    pub portal: Option<Cow<'a, str>>,
    /// The OID of a function that is called without SQL.
    pub function: Option<u64>,
    /// At startup: who the gateway logs in as, and the names of the client's settings.
    pub user: Option<Cow<'a, str>>,
    pub settings: Option<Cow<'a, str>>,
}

/// Formats a time as records and the admin API give it: RFC 3339, with milliseconds.
pub fn timestamp(time: SystemTime) -> String {
    humantime::format_rfc3339_millis(time).to_string()
}

/// The fields of a record that follow its time and event.
pub trait RecordFields {
    /// Appends each field behind a comma, and then the closing brace.
    fn write(&self, out: &mut Vec<u8>) -> serde_json::Result<()>;
}

/// The value must serialize as a struct or map with at least one field.
impl<T: Serialize> RecordFields for T {
    fn write(&self, out: &mut Vec<u8>) -> serde_json::Result<()> {
        let brace = out.len();
        serde_json::to_writer(&mut *out, self)?;
        if let Some(brace) = out.get_mut(brace) {
            *brace = b',';
        }
        Ok(())
    }
}

/// Writes what a derived `Serialize` would, without scanning each key for characters to escape,
/// since every request or statement writes one. Fields after the semicolon are omitted if `None`.
macro_rules! fields {
    ($record:ident: $($always:ident),+; $($optional:ident),+) => {
        impl RecordFields for $record<'_> {
            fn write(&self, out: &mut Vec<u8>) -> serde_json::Result<()> {
                let Self { $($always,)+ $($optional,)+ } = self;
                $(fields!(out, $always);)+
                $(if $optional.is_some() { fields!(out, $optional); })+
                out.push(b'}');
                Ok(())
            }
        }
    };
    ($out:ident, $field:ident) => {
        $out.extend_from_slice(concat!(",\"", stringify!($field), "\":").as_bytes());
        $field.write_value($out)?;
    };
}

/// A field's value. Most need no escape, and so skip serde.
trait FieldValue: Serialize {
    fn write_value(&self, out: &mut Vec<u8>) -> serde_json::Result<()> {
        serde_json::to_writer(out, self)
    }
}

impl FieldValue for bool {}
impl FieldValue for u16 {}
impl FieldValue for u64 {}
impl FieldValue for f64 {}
impl FieldValue for &Labels {}

impl FieldValue for &str {
    fn write_value(&self, out: &mut Vec<u8>) -> serde_json::Result<()> {
        let is_plain = |byte| byte >= b' ' && byte != b'"' && byte != b'\\';
        if !self.bytes().fold(true, |all, byte| all & is_plain(byte)) {
            return serde_json::to_writer(out, self);
        }
        quote(out, self.as_bytes());
        Ok(())
    }
}

impl FieldValue for Cow<'_, str> {
    fn write_value(&self, out: &mut Vec<u8>) -> serde_json::Result<()> {
        (&**self).write_value(out)
    }
}

impl FieldValue for AuditVerdict {
    fn write_value(&self, out: &mut Vec<u8>) -> serde_json::Result<()> {
        self.as_str().write_value(out)
    }
}

impl FieldValue for RequestId {
    fn write_value(&self, out: &mut Vec<u8>) -> serde_json::Result<()> {
        quote(out, &self.digits());
        Ok(())
    }
}

impl<T: FieldValue> FieldValue for Option<T> {
    fn write_value(&self, out: &mut Vec<u8>) -> serde_json::Result<()> {
        match self {
            Some(value) => value.write_value(out),
            None => serde_json::to_writer(out, self),
        }
    }
}

fn quote(out: &mut Vec<u8>, text: &[u8]) {
    out.push(b'"');
    out.extend_from_slice(text);
    out.push(b'"');
}

fields!(RequestRecord: id, sandbox, sandbox_id, role, client, service, method, scheme, host, port, path,
    verdict, rule, code, secret; approval, program, labels, parent_id, bytes_head, approver, message, claimed_id,
    push_id);
fields!(ResponseRecord: id, status, bytes_up, bytes_down, duration_ms, masked, code; tokens, spend, unsearched);
fields!(StatementRecord: id, sandbox, sandbox_id, role, service, database, kind; sql, length, name,
    portal, function, user, settings);

impl RequestId {
    pub fn new() -> Self {
        Self(fastrand::u128(..))
    }

    fn digits(self) -> [u8; 32] {
        let mut digits = [0; 32];
        let _ = hex::encode_to_slice(self.0.to_be_bytes(), &mut digits);
        digits
    }
}

impl fmt::Display for RequestId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:032x}", self.0)
    }
}

impl Serialize for RequestId {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(str::from_utf8(&self.digits()).unwrap_or_default())
    }
}

impl AuditVerdict {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Allow => "allow",
            Self::Deny => "deny",
            Self::Ask => "ask",
            Self::Observe => "observe",
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    proptest::proptest! {
        #[test]
        fn text_is_written_as_serde_would(text in "(?s)[\\x00-\\x7f]{0,4}|.{0,40}") {
            let mut written = Vec::new();
            text.as_str().write_value(&mut written).unwrap();
            assert_eq!(written, serde_json::to_vec(&text).unwrap());
        }
    }
}
