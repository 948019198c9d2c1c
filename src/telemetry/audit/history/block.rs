//! What the index knows of one block of a log: its times, and the hashes of its searchable values.

use std::ops::Range;

use flate2::Crc;
use foldhash::HashSet;
use memchr::memchr;
use time::OffsetDateTime;
use time::format_description::well_known::Rfc3339;

/// The fields whose values are hashed. `labels` is not one, so a search by label reads more.
const SEARCHABLE: [&[u8]; 7] = [
    b"sandbox",
    b"sandbox_id",
    b"claimed_id",
    b"role",
    b"service",
    b"host",
    b"verdict",
];
/// How much of a block's end is compared with the log, to notice that it was rewritten.
pub const TAIL: usize = 80;

pub struct Block {
    pub bytes: Range<u64>,
    /// Its earliest and latest time, in milliseconds since 1970.
    pub times: (i64, i64),
    pub tail: u32,
    /// The hashed ids of the responses whose requests are in earlier blocks.
    pub late_responses: Box<[u32]>,
}

/// Stable across releases and machines, since hashes are stored.
pub fn hash(bytes: &[u8]) -> u32 {
    let mut crc = Crc::new();
    crc.update(bytes);
    crc.sum()
}

pub fn millis(time: OffsetDateTime) -> i64 {
    (time.unix_timestamp_nanos() / 1_000_000) as i64
}

/// The hash of a value as the gateway writes it in JSON.
pub fn key(value: &str) -> u32 {
    hash(spelling(value).as_bytes())
}

pub fn spelling(value: &str) -> String {
    let json = serde_json::Value::from(value).to_string();
    json.get(1..json.len() - 1).unwrap_or_default().to_owned()
}

impl Block {
    /// Describes whole lines that begin at `start`. Also returns their keys, in order.
    pub fn describe(start: u64, text: &[u8]) -> (Self, Vec<u32>) {
        let (mut values, mut requests) = (HashSet::default(), HashSet::default());
        let (mut late_responses, mut times) = (Vec::new(), None::<(&[u8], &[u8])>);
        for (_, line) in lines(text) {
            let mut event = &b""[..];
            for (name, value) in text_fields(line) {
                match name {
                    b"time" => {
                        let (first, last) = times.unwrap_or((value, value));
                        times = Some((first.min(value), last.max(value)));
                    }
                    b"event" => event = value,
                    b"client" if event == b"refusals" => drop(values.insert(value)),
                    b"id" if event == b"response" => {
                        late_responses.extend((!requests.contains(value)).then(|| hash(value)));
                        break;
                    }
                    b"id" if event == b"request" => drop(requests.insert(value)),
                    _ if SEARCHABLE.contains(&name) => drop(values.insert(value)),
                    _ => {}
                }
            }
        }
        let parse = |text| OffsetDateTime::parse(str::from_utf8(text).ok()?, &Rfc3339).ok();
        let times =
            times.and_then(|(first, last)| Some((millis(parse(first)?), millis(parse(last)?))));
        let mut keys = Vec::from_iter(values.into_iter().map(hash));
        keys.sort_unstable();
        let block = Self {
            bytes: start..start + text.len() as u64,
            // With a time that cannot be read, any search must look inside.
            times: times.unwrap_or((i64::MIN, i64::MAX)),
            tail: hash(
                text.get(text.len().saturating_sub(TAIL)..)
                    .unwrap_or_default(),
            ),
            late_responses: late_responses.into(),
        };
        (block, keys)
    }
}

/// Each line that has its line end, with its offset.
pub fn lines(text: &[u8]) -> impl Iterator<Item = (usize, &[u8])> {
    let mut next = 0;
    memchr::memchr_iter(b'\n', text).map(move |end| {
        let start = std::mem::replace(&mut next, end + 1);
        (start, text.get(start..end).unwrap_or_default())
    })
}

/// Each `"name":"value"` of a line, with the value's escapes as they are. Parsing every record in
/// full would cost several times as much.
pub fn text_fields(mut rest: &[u8]) -> impl Iterator<Item = (&[u8], &[u8])> {
    std::iter::from_fn(move || {
        loop {
            let (name, after) = string(rest.get(memchr(b'"', rest)? + 1..)?)?;
            rest = after;
            if let Some(value) = after.strip_prefix(b":\"") {
                let (value, after) = string(value)?;
                rest = after;
                return Some((name, value));
            }
        }
    })
}

/// Splits at the quote that ends a string.
fn string(text: &[u8]) -> Option<(&[u8], &[u8])> {
    let mut end = 0;
    loop {
        end += memchr::memchr2(b'"', b'\\', text.get(end..)?)?;
        match text.get(end)? {
            b'"' => return Some((text.get(..end)?, text.get(end + 1..)?)),
            _ => end += 2,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_response_is_late_unless_its_request_is_in_the_block() {
        let records = [
            ("request", "a"),
            ("leak", "b"),
            ("response", "a"),
            ("response", "b"),
        ];
        let text = String::from_iter(
            records.map(|(event, id)| format!("{{\"event\":\"{event}\",\"id\":\"{id}\"}}\n")),
        );
        assert_eq!(
            *Block::describe(0, text.as_bytes()).0.late_responses,
            [key("b")]
        );
    }

    proptest::proptest! {
        #[test]
        fn no_text_hides_a_later_field(path in "[\"\\\\:,a{}é\n]{0,12}", host in "[\"\\\\a]{0,5}") {
            let line = serde_json::json!({ "n": 1, "path": path, "x": null, "host": host }).to_string();
            let fields = Vec::from_iter(text_fields(line.as_bytes()));
            let [path, host] = [path, host].map(|it| spelling(&it));
            assert_eq!(fields, [(&b"path"[..], path.as_bytes()), (&b"host"[..], host.as_bytes())]);
        }
    }
}
