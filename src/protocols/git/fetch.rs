//! The gateway's own fetch of commits from an origin, in version 2 or 0 of git's protocol (see
//! `gitprotocol-v2` and `gitprotocol-pack`).

use super::pkt_line::{DELIMITER, FLUSH, split_packet, stated_length, write_packet};
use crate::protocols::git_ids::ObjectId;

const MAX_ADVERTISEMENT: usize = 128 * 1024;
/// The options of version 0 that are used if the server has them.
const OPTIONS: [&str; 6] = [
    "multi_ack_detailed",
    "side-band-64k",
    "ofs-delta",
    "no-progress",
    "shallow",
    "filter",
];

/// Words to follow "the origin". They never quote it.
pub type FetchError = &'static str;
const NOT_GIT: FetchError = "does not answer in git's smart protocol";

pub enum CommitQuery {
    /// The commits that `tips` lead to and `known` does not.
    Since {
        tips: Vec<ObjectId>,
        known: ObjectId,
    },
    /// These objects, without their history.
    Only(Vec<ObjectId>),
}

impl CommitQuery {
    pub fn wants(&self) -> &[ObjectId] {
        let (Self::Since { tips: wants, .. } | Self::Only(wants)) = self;
        wants
    }
}

/// What a server says that it can do.
pub struct UploadPack {
    is_version_2: bool,
    capabilities: Vec<String>,
}

impl UploadPack {
    /// Reads the start of the response to `info/refs`. `None` if more of it is needed.
    pub fn parse(mut bytes: &[u8]) -> Result<Option<Self>, FetchError> {
        if bytes.len() > MAX_ADVERTISEMENT {
            bytes = bytes.split_at(MAX_ADVERTISEMENT).0;
            return Self::parse(bytes)?.map(Some).ok_or(NOT_GIT);
        }
        let (mut is_version_2, mut capabilities) = (false, Vec::new());
        loop {
            let Some((packet, rest)) = next_packet(bytes)? else {
                return Ok(None);
            };
            bytes = rest;
            let line = String::from_utf8_lossy(packet);
            match (line.trim_end(), is_version_2) {
                ("", true) => break,
                (line, true) => {
                    let features = line.strip_prefix("fetch=").unwrap_or_default();
                    capabilities.extend(features.split(' ').map(String::from));
                }
                ("version 2", false) => is_version_2 = true,
                ("" | "version 1" | "# service=git-upload-pack", false) => {}
                (line, false) => {
                    let (_, offered) = line.split_once('\0').ok_or(NOT_GIT)?;
                    capabilities.extend(offered.split(' ').map(String::from));
                    break;
                }
            }
        }
        let server = Self {
            is_version_2,
            capabilities,
        };
        (is_version_2 || server.has("side-band-64k"))
            .then_some(Some(server))
            .ok_or("lacks git's `side-band-64k`")
    }

    pub fn is_version_2(&self) -> bool {
        self.is_version_2
    }

    /// The body of a POST to `git-upload-pack`. Where it can, the server leaves out trees and blobs.
    pub fn request(&self, query: &CommitQuery) -> Vec<u8> {
        let (wants, known) = match query {
            CommitQuery::Since { tips, known } => (tips, Some(known)),
            CommitQuery::Only(objects) => (objects, None),
        };
        let is_sha256 = matches!(wants.first(), Some(ObjectId::Sha256(_)));
        let format = is_sha256.then_some("object-format=sha256");
        let mut wants = Vec::from_iter(wants.iter().map(|id| format!("want {id}")));
        let limits = [
            (known.is_none() && self.has("shallow")).then_some("deepen 1"),
            self.has("filter").then_some("filter tree:0"),
        ];
        let haves = known.map(|id| format!("have {id}"));

        let mut body = Vec::new();
        if self.is_version_2 {
            write_lines(&mut body, ["command=fetch"].into_iter().chain(format));
            body.extend(DELIMITER);
            write_lines(&mut body, ["ofs-delta", "no-progress"]);
        } else if let Some(first) = wants.first_mut() {
            let options = OPTIONS.into_iter().filter(|it| self.has(it)).chain(format);
            first.extend(options.flat_map(|option| [" ", option]));
        }
        write_lines(&mut body, &wants);
        write_lines(&mut body, limits.into_iter().flatten());
        if !self.is_version_2 {
            body.extend(FLUSH);
        }
        write_lines(&mut body, haves.as_deref().into_iter().chain(["done"]));
        if self.is_version_2 {
            body.extend(FLUSH);
        }
        body
    }

    /// A server may offer filters and refuse ours. Returns false if none was in use.
    pub fn drop_filter(&mut self) -> bool {
        self.capabilities
            .extract_if(.., |it| it == "filter")
            .count()
            > 0
    }

    fn has(&self, capability: &str) -> bool {
        self.capabilities.iter().any(|it| it == capability)
    }
}

/// Takes the pack out of the response to a fetch.
#[derive(Default)]
pub struct FetchResponse {
    /// An unfinished packet.
    unread: Vec<u8>,
}

impl FetchResponse {
    /// Adds the next bytes of the pack to `pack`.
    pub fn feed(&mut self, input: &[u8], pack: &mut Vec<u8>) -> Result<(), FetchError> {
        self.unread.extend(input);
        let mut bytes = &self.unread[..];
        while let Some((packet, rest)) = next_packet(bytes)? {
            match packet {
                [1, data @ ..] => pack.extend(data),
                [3, ..] | [b'E', b'R', b'R', b' ', ..] => {
                    return Err("lacks a commit that the push builds on, or will not send it");
                }
                // Progress, acknowledgements and the names of sections.
                _ => {}
            }
            bytes = rest;
        }
        self.unread = bytes.to_vec();
        Ok(())
    }
}

/// A packet's data, and what follows it.
type SplitPacket<'a> = (&'a [u8], &'a [u8]);

/// A flush or a delimiter has no data. `None` if the packet is unfinished.
fn next_packet(bytes: &[u8]) -> Result<Option<SplitPacket<'_>>, FetchError> {
    let Some((_, rest)) = bytes.split_first_chunk::<4>() else {
        return Ok(None);
    };
    match stated_length(bytes).ok_or(NOT_GIT)? {
        ..=4 => Ok(Some((&[], rest))),
        length if length > bytes.len() => Ok(None),
        _ => split_packet(bytes).map(Some).ok_or(NOT_GIT),
    }
}

fn write_lines(body: &mut Vec<u8>, lines: impl IntoIterator<Item = impl AsRef<str>>) {
    for line in lines {
        write_packet(body, format!("{}\n", line.as_ref()).as_bytes());
    }
}
