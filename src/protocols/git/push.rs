//! The commands that open a push, and the report that refuses them (see `gitprotocol-pack`).

use std::collections::HashSet;

use super::pkt_line::{FLUSH, split_packet, write_packet};
use crate::common::{Refusal, text};
use crate::protocols::git_ids::{FastForwards, ObjectId, RefUpdate};
use crate::protocols::unreadable;

const MAX_REF: usize = 4096;
/// The most data in one packet that both `side-band` and `side-band-64k` allow.
const BAND_DATA: usize = 995;

#[derive(Debug, PartialEq)]
pub struct Push {
    /// Never empty.
    pub commands: Vec<RefCommand>,
    side_band: bool,
}

#[derive(Debug, PartialEq)]
pub struct RefCommand {
    /// The ref in full, such as `refs/heads/main`.
    pub name: String,
    pub change: RefChange,
    pub ids: RefUpdate,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RefChange {
    Create,
    FastForward,
    /// Any update that is not proved to be a fast-forward.
    Force,
    MoveTag,
    Delete,
}

#[derive(Clone, Copy, PartialEq)]
enum Section {
    Commands,
    CertificateHeader,
    SignedCommands,
    Signature,
    /// The certificate has ended, and so must the list.
    End,
}

impl Push {
    /// `None` if there are no commands, as in the probe that git sends before a large push.
    pub(super) fn parse(mut bytes: &[u8]) -> Result<Option<Self>, Refusal> {
        let malformed = || unreadable("its git commands are malformed or cut short");
        let (mut commands, mut side_band) = (Vec::new(), false);
        let mut section = Section::Commands;
        while !bytes.starts_with(FLUSH) {
            let packet;
            (packet, bytes) = split_packet(bytes).ok_or_else(malformed)?;
            let mut line = str::from_utf8(packet).map_err(|_| malformed())?;
            if section != Section::Commands && !is_one_line(line) {
                return Err(malformed());
            }
            line = line.strip_suffix('\n').unwrap_or(line);
            if let Some((before, capabilities)) = line.split_once('\0') {
                if !commands.is_empty() || capabilities.contains(char::is_control) {
                    return Err(malformed());
                }
                side_band = capabilities.split(' ').any(|c| c.starts_with("side-band"));
                line = before;
            }
            section = (section.read(line, &mut commands)).ok_or_else(malformed)?;
        }
        match section {
            Section::Commands if commands.is_empty() && bytes == FLUSH => Ok(None),
            Section::Commands | Section::End if !commands.is_empty() => Ok(Some(Self {
                commands,
                side_band,
            })),
            _ => Err(malformed()),
        }
    }

    /// The updates that count as forced until they are proved.
    pub fn unproven(&self) -> Vec<RefUpdate> {
        let forced = (self.commands.iter()).filter(|it| it.change == RefChange::Force);
        let mut seen = HashSet::new();
        Vec::from_iter(forced.map(|it| it.ids).filter(|&ids| seen.insert(ids)))
    }

    pub(super) fn with_proof(mut self, proven: &FastForwards) -> Self {
        for command in &mut self.commands {
            if command.change == RefChange::Force && proven.contains(&command.ids) {
                command.change = RefChange::FastForward;
            }
        }
        self
    }

    /// A line for each ref, for the person who is asked to approve the push.
    pub fn describe(&self) -> String {
        let line = |RefCommand { name, change, ids }: &RefCommand| {
            let verb = match change {
                RefChange::Create => "create",
                RefChange::FastForward => "fast-forward",
                RefChange::Force => "force-push",
                RefChange::MoveTag => "move the tag",
                RefChange::Delete => "delete",
            };
            format!("{verb} {name}\n  from {}\n  to   {}\n", ids.old, ids.new)
        };
        self.commands.iter().map(line).collect()
    }

    /// The body of a 200 response, of type `application/x-git-receive-pack-result`, that makes git
    /// print `reason` beside each ref. Git discards the body of any other status.
    pub fn refusal(&self, reason: &str) -> Vec<u8> {
        let reason = text::printable(reason);
        let mut report = Vec::new();
        write_packet(&mut report, b"unpack ok\n");
        for RefCommand { name, .. } in &self.commands {
            // Repeating a long reason for each of many refs would multiply the request's size.
            let room = if report.len() < 64 << 10 { 1000 } else { 40 };
            let line = format!("ng {name} {}\n", text::truncate(&reason, room));
            write_packet(&mut report, line.as_bytes());
        }
        report.extend(FLUSH);
        if !self.side_band {
            return report;
        }
        let mut banded = Vec::new();
        for part in report.chunks(BAND_DATA) {
            write_packet(&mut banded, &[&[1], part].concat());
        }
        banded.extend(FLUSH);
        banded
    }
}

impl Section {
    /// Consumes a line, and returns the section that the next line belongs to.
    fn read(self, line: &str, commands: &mut Vec<RefCommand>) -> Option<Self> {
        match (self, line) {
            (Self::Commands, "push-cert") if commands.is_empty() => Some(Self::CertificateHeader),
            (Self::Commands, _) if line.strip_prefix("shallow ").is_some_and(is_id) => Some(self),
            (Self::CertificateHeader, "") => Some(Self::SignedCommands),
            (Self::SignedCommands, _) if line.starts_with("-----BEGIN ") => Some(Self::Signature),
            (Self::Signature, "push-cert-end") => Some(Self::End),
            (Self::Commands | Self::SignedCommands, _) => {
                commands.push(RefCommand::parse(line)?);
                Some(self)
            }
            // Servers differ on where a certificate's parts end, so nothing else may pass for
            // a command or for the end.
            (Self::CertificateHeader | Self::Signature, _) => {
                let first_word = line.trim_start().split(' ').next().unwrap_or_default();
                (!is_id(first_word) && !line.contains("push-cert-end")).then_some(self)
            }
            (Self::End, _) => None,
        }
    }
}

impl RefCommand {
    fn parse(line: &str) -> Option<Self> {
        let (old, rest) = line.split_once(' ')?;
        let (new, name) = rest.split_once(' ')?;
        let (old, new) = (ObjectId::from_hex(old)?, ObjectId::from_hex(new)?);
        // Some servers' file systems ignore case.
        let is_tag = (name.get(..10)).is_some_and(|it| it.eq_ignore_ascii_case("refs/tags/"));
        let change = match () {
            () if new.is_zero() => RefChange::Delete,
            () if old.is_zero() => RefChange::Create,
            () if old == new => RefChange::FastForward,
            () if is_tag => RefChange::MoveTag,
            () => RefChange::Force,
        };
        (old.as_bytes().len() == new.as_bytes().len() && is_ref(name)).then(|| Self {
            name: name.into(),
            change,
            ids: RefUpdate { old, new },
        })
    }
}

/// Finds the end of a push's commands as the body arrives, without rescanning any byte.
#[derive(Default)]
pub struct CommandScanner {
    at: usize,
    has_commands: bool,
}

impl CommandScanner {
    /// Whether `bytes`, the body so far, hold all the commands. A body without any, or a
    /// compressed one, has to be read to its end.
    pub fn has_all_commands(&mut self, bytes: &[u8]) -> bool {
        while let Some((packet, rest)) = bytes.get(self.at..).and_then(split_packet) {
            self.has_commands |= !packet.starts_with(b"shallow ");
            self.at = bytes.len() - rest.len();
        }
        self.has_commands && bytes.get(self.at..self.at + FLUSH.len()) == Some(FLUSH)
    }
}

/// Git joins a certificate's packets before it splits them into lines.
fn is_one_line(packet: &str) -> bool {
    (packet.strip_suffix('\n')).is_some_and(|line| !line.contains(['\n', '\0']))
}

fn is_id(text: &str) -> bool {
    ObjectId::from_hex(text).is_some()
}

/// The rules of `git check-ref-format`, and no whitespace, which a server might trim.
fn is_ref(name: &str) -> bool {
    let is_part =
        |part: &str| !part.is_empty() && !part.starts_with('.') && !part.ends_with(".lock");
    let is_banned = |c: char| c.is_control() || c.is_whitespace() || "~^:?*[\\".contains(c);
    name.len() <= MAX_REF
        && (name.strip_prefix("refs/")).is_some_and(|rest| rest.split('/').all(is_part))
        && !(name.contains(is_banned) || name.contains("..") || name.contains("@{"))
        && !name.ends_with('.')
}
