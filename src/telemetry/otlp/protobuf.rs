//! OTLP's binary encoding. Messages are built in its JSON encoding and translated here, with the
//! field numbers of opentelemetry-proto.

use serde_json::{Value, json};

const VARINT: u64 = 0;
const FIXED64: u64 = 1;
const DELIMITED: u64 = 2;
const FIXED32: u64 = 5;

type MessageSchema = &'static [(&'static str, u64, FieldType)];

#[derive(Clone, Copy)]
enum FieldType {
    Text,
    /// Bytes, which JSON gives in hex.
    Id,
    Integer,
    Timestamp,
    Double,
    Message(MessageSchema),
}

use FieldType::{Double, Id, Integer, Message, Text, Timestamp};

const ANY_VALUE: FieldType = Message(&[
    ("stringValue", 1, Text),
    ("boolValue", 2, Integer),
    ("intValue", 3, Integer),
    ("doubleValue", 4, Double),
]);
const KEY_VALUE: FieldType = Message(&[("key", 1, Text), ("value", 2, ANY_VALUE)]);
const RESOURCE: FieldType = Message(&[("attributes", 1, KEY_VALUE)]);
const SCOPE: FieldType = Message(&[("name", 1, Text), ("version", 2, Text)]);
const LOG_RECORD: FieldType = Message(&[
    ("timeUnixNano", 1, Timestamp),
    ("severityNumber", 2, Integer),
    ("body", 5, ANY_VALUE),
    ("attributes", 6, KEY_VALUE),
    ("traceId", 9, Id),
    ("spanId", 10, Id),
    ("eventName", 12, Text),
]);
const STATUS: FieldType = Message(&[("message", 2, Text), ("code", 3, Integer)]);
const SPAN: FieldType = Message(&[
    ("traceId", 1, Id),
    ("spanId", 2, Id),
    ("name", 5, Text),
    ("kind", 6, Integer),
    ("startTimeUnixNano", 7, Timestamp),
    ("endTimeUnixNano", 8, Timestamp),
    ("attributes", 9, KEY_VALUE),
    ("status", 15, STATUS),
]);
/// From here up, logs and traces differ only in their fields' names.
const SCOPE_ITEMS: FieldType = Message(&[
    ("scope", 1, SCOPE),
    ("logRecords", 2, LOG_RECORD),
    ("spans", 2, SPAN),
]);
const RESOURCE_ITEMS: FieldType = Message(&[
    ("resource", 1, RESOURCE),
    ("scopeLogs", 2, SCOPE_ITEMS),
    ("scopeSpans", 2, SCOPE_ITEMS),
]);
const REQUEST: MessageSchema = &[
    ("resourceLogs", 1, RESOURCE_ITEMS),
    ("resourceSpans", 1, RESOURCE_ITEMS),
];

pub fn encode_request(request: &Value) -> Vec<u8> {
    encode(request, REQUEST)
}

/// A response's `partial_success` as in JSON, with its count under the key `rejected`.
pub fn decode_partial_success(response: &[u8], rejected: &str) -> Option<Value> {
    let (_, partial) = find_field(response, 1)?;
    let count = find_field(partial, 1).map(|(count, _)| count);
    let message = find_field(partial, 2).map(|(_, text)| String::from_utf8_lossy(text));
    Some(json!({ rejected: count, "errorMessage": message }))
}

fn encode(message: &Value, schema: MessageSchema) -> Vec<u8> {
    let mut out = Vec::new();
    for &(name, number, kind) in schema {
        let values = match message.get(name) {
            Some(Value::Array(values)) => values.as_slice(),
            Some(value) => std::slice::from_ref(value),
            None => &[],
        };
        for value in values {
            put_field(&mut out, number, kind, value);
        }
    }
    out
}

fn put_field(out: &mut Vec<u8>, number: u64, kind: FieldType, value: &Value) {
    let text = value.as_str().unwrap_or_default();
    // JSON gives 64-bit integers as strings.
    let integer = || {
        let plain = value.as_i64().or(value.as_bool().map(i64::from));
        (plain.or_else(|| text.parse().ok()).unwrap_or_default()).cast_unsigned()
    };
    let mut put = |wire_type: u64, varint: Option<u64>, bytes: &[u8]| {
        put_varint(out, (number << 3) | wire_type);
        if let Some(varint) = varint {
            put_varint(out, varint);
        }
        out.extend_from_slice(bytes);
    };
    let mut delimited = |bytes: &[u8]| put(DELIMITED, Some(bytes.len() as u64), bytes);
    match kind {
        Text => delimited(text.as_bytes()),
        Id => delimited(&hex::decode(text).unwrap_or_default()),
        Message(schema) => delimited(&encode(value, schema)),
        Integer => put(VARINT, Some(integer()), &[]),
        Timestamp => put(FIXED64, None, &integer().to_le_bytes()),
        Double => put(FIXED64, None, &value.as_f64().unwrap_or(0.0).to_le_bytes()),
    }
}

fn put_varint(out: &mut Vec<u8>, mut number: u64) {
    while number >= 0x80 {
        out.push(number as u8 | 0x80);
        number >>= 7;
    }
    out.push(number as u8);
}

/// The first field with this number: its varint, and its bytes if it has any.
fn find_field(mut message: &[u8], number: u64) -> Option<(u64, &[u8])> {
    loop {
        let tag = take_varint(&mut message)?;
        let (varint, length) = match tag & 7 {
            VARINT => (take_varint(&mut message)?, 0),
            FIXED64 => (0, 8),
            DELIMITED => (0, take_varint(&mut message)?),
            FIXED32 => (0, 4),
            _ => return None,
        };
        let (bytes, rest) = message.split_at_checked(length.try_into().ok()?)?;
        if tag >> 3 == number {
            return Some((varint, bytes));
        }
        message = rest;
    }
}

fn take_varint(bytes: &mut &[u8]) -> Option<u64> {
    let mut number = 0;
    for shift in (0..64).step_by(7) {
        let (&byte, rest) = bytes.split_first()?;
        *bytes = rest;
        number |= u64::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return Some(number);
        }
    }
    None
}
