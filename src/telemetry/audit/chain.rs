//! The chain's format, written and read. `docs/audit.md` specifies it for other verifiers.

use std::io::Write;
use std::time::SystemTime;

use aws_lc_rs::digest::{Context, SHA256};
use serde::{Deserialize, Serialize};

use super::keys::{PublicKey, SigningKey};

/// A checkpoint follows this many records at the latest, so no crash leaves more unsigned.
pub const MAX_UNSIGNED: u64 = 1000;
pub const LINE_PREFIX: &[u8] = br#"{"v":1,"instance":""#;
const HASH: &[u8] = br#","hash":""#;
const SIGNATURE: &[u8] = br#","signature":""#;

pub type ChainHash = [u8; 32];

/// The last record of a chain.
#[derive(Clone, Copy)]
pub struct ChainHead {
    pub instance: u64,
    pub seq: u64,
    pub hash: ChainHash,
    /// Records since the last checkpoint.
    pub unsigned: u64,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum CheckpointReason {
    /// A process's first record. It does not vouch for earlier records in the file.
    Start,
    Interval,
    /// The last record before a change of file.
    Rotate,
    /// The first record after a change of file.
    Continue,
    Stop,
}

/// A parsed line whose hash and signature have not been checked.
pub struct ChainedLine<'a> {
    pub head: ChainHead,
    pub time: &'a [u8],
    pub is_checkpoint: bool,
    line: &'a [u8],
    hashed: &'a [u8],
}

#[derive(Deserialize)]
pub struct Checkpoint {
    pub reason: CheckpointReason,
    pub key: String,
    prev: String,
    signature: String,
}

impl ChainHead {
    pub fn new() -> Self {
        Self {
            instance: fastrand::u64(..),
            seq: 0,
            hash: ChainHash::default(),
            unsigned: 0,
        }
    }

    /// Appends a line. `fields` ends in the record's closing brace.
    pub fn record(&mut self, out: &mut Vec<u8>, fields: &[u8]) {
        let start = self.begin(out);
        out.extend(fields.strip_suffix(b"}").unwrap_or(fields));
        self.finish(out, start);
        self.unsigned += 1;
    }

    pub fn checkpoint(&mut self, out: &mut Vec<u8>, reason: CheckpointReason, key: &SigningKey) {
        let start = self.begin(out);
        let _ = write!(
            out,
            r#""time":"{}","event":"checkpoint","reason":{},"key":"{}","prev":"{}""#,
            humantime::format_rfc3339_millis(SystemTime::now()),
            serde_json::json!(reason),
            key.public().id(),
            hex::encode(self.hash),
        );
        let signature = key.sign(out.get(start..).unwrap_or_default());
        out.extend(SIGNATURE);
        out.extend(signature.as_bytes());
        out.push(b'"');
        self.finish(out, start);
        self.unsigned = 0;
    }

    fn begin(&mut self, out: &mut Vec<u8>) -> usize {
        let start = out.len();
        self.seq = self.seq.saturating_add(1);
        out.extend(LINE_PREFIX);
        let mut instance = [0; 16];
        let _ = hex::encode_to_slice(self.instance.to_be_bytes(), &mut instance);
        out.extend(&instance);
        out.extend(br#"","seq":"#);
        out.extend(itoa::Buffer::new().format(self.seq).as_bytes());
        out.push(b',');
        start
    }

    fn finish(&mut self, out: &mut Vec<u8>, start: usize) {
        self.hash = hash(&self.hash, out.get(start..).unwrap_or_default());
        let mut digits = [0; 64];
        let _ = hex::encode_to_slice(self.hash, &mut digits);
        out.extend(HASH);
        out.extend(&digits);
        out.extend(b"\"}\n");
    }
}

impl<'a> ChainedLine<'a> {
    /// `line` has no line ending.
    pub fn parse(line: &'a [u8]) -> Option<Self> {
        let (rest, digits) = line.strip_suffix(b"\"}")?.split_last_chunk::<64>()?;
        let hashed = rest.strip_suffix(HASH)?;
        let mut hash = ChainHash::default();
        hex::decode_to_slice(digits, &mut hash).ok()?;
        // No hash covers these digits, so only lower case is accepted.
        if digits.iter().any(u8::is_ascii_uppercase) {
            return None;
        }
        let (instance, rest) = hashed.strip_prefix(LINE_PREFIX)?.split_at_checked(16)?;
        let rest = rest.strip_prefix(br#"","seq":"#)?;
        let (seq, rest) = rest.split_at_checked(memchr::memchr(b',', rest)?)?;
        let (time, rest) = rest.strip_prefix(br#","time":""#)?.split_at_checked(24)?;
        Some(Self {
            head: ChainHead {
                instance: u64::from_str_radix(str::from_utf8(instance).ok()?, 16).ok()?,
                seq: str::from_utf8(seq).ok()?.parse().ok()?,
                hash,
                unsigned: 0,
            },
            time,
            is_checkpoint: rest.starts_with(br#"","event":"checkpoint""#),
            line,
            hashed,
        })
    }

    pub fn follows(&self, previous: &ChainHash) -> bool {
        hash(previous, self.hashed) == self.head.hash
    }

    pub fn checkpoint(&self) -> Option<Checkpoint> {
        (self.is_checkpoint).then(|| serde_json::from_slice(self.line).ok())?
    }

    pub fn is_signed(&self, checkpoint: &Checkpoint, key: &PublicKey) -> bool {
        let message = (self.hashed.strip_suffix(b"\""))
            .and_then(|rest| rest.strip_suffix(checkpoint.signature.as_bytes()))
            .and_then(|rest| rest.strip_suffix(SIGNATURE));
        let signature = hex::decode(&checkpoint.signature).ok();
        (message.zip(signature)).is_some_and(|(message, signature)| key.verify(message, &signature))
    }
}

impl Checkpoint {
    pub fn previous(&self) -> Option<ChainHash> {
        hex::FromHex::from_hex(&self.prev).ok()
    }
}

fn hash(previous: &ChainHash, bytes: &[u8]) -> ChainHash {
    let mut context = Context::new(&SHA256);
    context.update(previous);
    context.update(bytes);
    context.finish().as_ref().try_into().unwrap_or_default()
}
