//! Fuzzes the proof of a fast-forward, and the other readers of git's objects and responses.
//!
//! Input: a line that names the reader, and then its data. No fuzzer finds a hash, so for `history`
//! the data is a list of choices, from which a history and its pack are made.

use std::io::Write;
use std::sync::Arc;

use aws_lc_rs::digest::{SHA1_FOR_LEGACY_USE_ONLY, digest};
use flate2::Compression;
use flate2::write::ZlibEncoder;

use super::input::line;
use crate::protocols::git::SignableObject;
use crate::protocols::git::ancestry::AncestryProof;
use crate::protocols::git::fetch::{FetchResponse, UploadPack};
use crate::protocols::git_ids::{ObjectId, RefUpdate};

const COMMIT: u8 = 1;
const BLOB: u8 = 3;
const OFFSET_DELTA: u8 = 6;
const REF_DELTA: u8 = 7;

pub fn pack(mut input: &[u8]) -> Option<()> {
    match line(&mut input)? {
        b"history" => history(input),
        b"objects" => objects(input),
        b"response" => response(input),
        b"signable" => signable(input),
        _ => None,
    }
}

#[derive(Default)]
struct PackWriter {
    objects: Vec<u8>,
    count: u32,
}

impl PackWriter {
    fn offset(&self) -> usize {
        12 + self.objects.len()
    }

    fn add(&mut self, kind: u8, base: &[u8], data: &[u8]) {
        let more = if data.len() > 15 { 0x80 } else { 0 };
        self.objects.push(more | kind << 4 | data.len() as u8 & 15);
        if more != 0 {
            self.objects.extend(number(data.len() >> 4));
        }
        self.objects.extend(base);
        let mut zlib = ZlibEncoder::new(&mut self.objects, Compression::none());
        zlib.write_all(data).unwrap();
        zlib.finish().unwrap();
        self.count += 1;
    }

    fn distance_to(&self, base: usize) -> Vec<u8> {
        let mut distance = self.offset() - base;
        let mut bytes = vec![distance as u8 & 0x7f];
        while distance > 0x7f {
            distance = (distance >> 7) - 1;
            bytes.insert(0, distance as u8 | 0x80);
        }
        bytes
    }

    fn finish(self) -> Vec<u8> {
        let pack = [
            b"PACK\0\0\0\x02",
            &self.count.to_be_bytes()[..],
            &self.objects,
        ]
        .concat();
        [&pack, digest(&SHA1_FOR_LEGACY_USE_ONLY, &pack).as_ref()].concat()
    }
}

fn number(mut value: usize) -> Vec<u8> {
    let mut bytes = Vec::new();
    while value > 0x7f {
        bytes.push(value as u8 | 0x80);
        value >>= 7;
    }
    [bytes, vec![value as u8]].concat()
}

/// Copies the common start, and inserts the rest.
fn delta(base: &[u8], result: &[u8]) -> Vec<u8> {
    let common = base
        .iter()
        .zip(result)
        .take_while(|(a, b)| a == b)
        .count()
        .min(255);
    let mut delta = [
        number(base.len()),
        number(result.len()),
        vec![0x90, common as u8],
    ]
    .concat();
    for part in result[common..].chunks(127) {
        delta.extend([&[part.len() as u8], part].concat());
    }
    delta
}

fn id_of(commit: &[u8]) -> ObjectId {
    let object = [format!("commit {}\0", commit.len()).as_bytes(), commit].concat();
    ObjectId::from_bytes(digest(&SHA1_FOR_LEGACY_USE_ONLY, &object).as_ref()).unwrap()
}

fn proof(old: ObjectId, new: ObjectId) -> AncestryProof {
    let folder = Arc::from(std::env::temp_dir());
    AncestryProof::new(vec![RefUpdate { old, new }], &folder, "fuzz")
}

/// The proof succeeds exactly if the old commit is an ancestor, in any order and encoding of the
/// commits, with some left for a second pack. A damaged pack proves nothing that is false.
fn history(input: &[u8]) -> Option<()> {
    let (&[old, step, damage_at, damage], choices) = input.split_first_chunk()?;
    let (choices, _) = choices.as_chunks::<4>();
    let choices = choices
        .get(..choices.len().min(40))
        .filter(|it| it.len() > 1)?;
    let (mut commits, mut ancestors) = (Vec::<Vec<u8>>::new(), Vec::<u64>::new());
    for (index, &[first, second, ..]) in choices.iter().enumerate() {
        let parents = [first % 4, second]
            .into_iter()
            .filter_map(|back| index.checked_sub(1 + usize::from(back)));
        let (mut text, mut reached) = (format!("tree {}\n", "7".repeat(40)), 0);
        for parent in parents {
            text += &format!("parent {}\n", id_of(&commits[parent]));
            reached |= 1 << parent | ancestors[parent];
        }
        // Neither a later header nor the message names a parent.
        let decoy = commits
            .first()
            .map(|it| format!("parent {}\n", id_of(it)))
            .unwrap_or_default();
        commits.push(format!("{text}author {index}\n{decoy}\n{decoy}").into_bytes());
        ancestors.push(reached);
    }
    let (old, new) = (usize::from(old) % (commits.len() - 1), commits.len() - 1);

    let mut order = Vec::from_iter(0..commits.len());
    order.sort_by_key(|&index| choices[index][2]);
    let (mut packs, mut offsets) = (
        [PackWriter::default(), PackWriter::default()],
        vec![None; commits.len()],
    );
    for index in order {
        let (commit, how) = (&commits[index], usize::from(choices[index][3]));
        let which = usize::from(how & 0x80 != 0);
        let (writer, base) = (&mut packs[which], index.checked_sub(1 + (how >> 2 & 7)));
        if how & 0x40 != 0 {
            writer.add(BLOB, &[], &commits[old]);
        }
        let offset = writer.offset();
        match (how & 3, base, base.and_then(|base| offsets[base])) {
            (1, Some(base), _) => writer.add(
                REF_DELTA,
                id_of(&commits[base]).as_bytes(),
                &delta(&commits[base], commit),
            ),
            (2.., Some(base), Some((pack, at))) if pack == which => {
                writer.add(
                    OFFSET_DELTA,
                    &writer.distance_to(at),
                    &delta(&commits[base], commit),
                );
            }
            _ => writer.add(COMMIT, &[], commit),
        }
        offsets[index] = Some((which, offset));
    }

    let mut packs = packs.map(PackWriter::finish);
    let is_damaged = damage & 3 == 3;
    if is_damaged {
        let at = usize::from(damage_at) * packs[0].len() / 256;
        packs[0][at] ^= damage >> 2 | 0x40;
    }
    let mut proof = proof(id_of(&commits[old]), id_of(&commits[new]));
    let read = packs.iter().try_for_each(|pack| {
        (pack.chunks(1 + usize::from(step))).try_for_each(|part| proof.feed(part))?;
        proof.end_pack().map(|()| proof.next_pack())
    });
    let (is_proved, is_ancestor) = (proof.open().is_empty(), ancestors[new] & 1 << old != 0);
    assert_eq!(read.is_err(), is_damaged);
    assert!(is_proved == is_ancestor || (is_damaged && !is_proved));
    read.ok()
}

/// Any bytes, as a pack, a commit or a delta, prove nothing about a commit that they do not hold.
fn objects(input: &[u8]) -> Option<()> {
    let base = format!("tree {}\n\nbase\n", "7".repeat(40));
    let [old, new] = [b"old", b"new"].map(|it| id_of(it));
    let packs = [COMMIT, REF_DELTA].map(|kind| {
        let (mut writer, id) = (PackWriter::default(), id_of(base.as_bytes()));
        writer.add(
            kind,
            if kind == COMMIT { &[] } else { id.as_bytes() },
            input,
        );
        writer.add(COMMIT, &[], base.as_bytes());
        writer.finish()
    });
    let read = [input, &packs[0], &packs[1]].map(|pack| {
        let mut proof = proof(old, new);
        let read = proof.feed(pack).and_then(|()| proof.end_pack());
        assert_eq!(
            proof.missing_commits(RefUpdate { old, new }).unwrap(),
            [new]
        );
        read.ok()
    });
    read.into_iter().flatten().next()
}

/// An origin's response is read alike however it is split.
fn response(input: &[u8]) -> Option<()> {
    let first = (0..=input.len()).find_map(|end| UploadPack::parse(&input[..end]).transpose());
    let version =
        |parsed: Option<Result<UploadPack, _>>| parsed.map(|it| it.map(|it| it.is_version_2()));
    assert_eq!(
        version(first),
        version(UploadPack::parse(input).transpose())
    );
    let [bytewise, whole] = [1, input.len().max(1)].map(|step| {
        let (mut reader, mut pack) = (FetchResponse::default(), Vec::new());
        let read = input
            .chunks(step)
            .try_for_each(|part| reader.feed(part, &mut pack));
        read.map(|()| pack)
    });
    assert_eq!(bytewise, whole);
    whole.ok().map(drop)
}

/// What is signed has the headers of a commit or a tag, in git's order.
fn signable(input: &[u8]) -> Option<()> {
    let object = SignableObject::parse(input)?;
    let text = String::from_utf8_lossy(input);
    let (headers, _) = text.split_once("\n\n").unwrap();
    let names = Vec::from_iter(
        headers
            .split('\n')
            .map(|line| line.split(' ').next().unwrap()),
    );
    let parents = vec!["parent"; object.parents.len()];
    let expected = match object.kind {
        "tag" => vec!["object", "type", "tag", "tagger"],
        _ => [&["tree"], &parents[..], &["author", "committer"]].concat(),
    };
    assert!(names.starts_with(&expected) && !input.contains(&0));
    Some(())
}

#[cfg(test)]
proptest::proptest! {
    #[test]
    fn random_histories_get_the_right_verdict(input in proptest::collection::vec(0_u8.., 12..160)) {
        history(&input);
    }
}
