//! Reads a git pack as it streams (see `gitformat-pack`), and inflates its objects one by one.

use aws_lc_rs::digest::{self, Context};
use flate2::Decompress;

use super::inflate::decompress;

const MAX_OBJECT_HEADER: usize = 64;
const PACK_HEADER: u64 = 12;

pub struct PackReader {
    state: PackState,
    /// An unfinished packet, header or checksum.
    pending: Vec<u8>,
    id_length: usize,
    /// Of the bytes so far, if the pack's checksum is to be verified.
    checksum: Option<Context>,
    /// The position in the pack of `pending`, or of the next byte of an object.
    offset: u64,
    objects_left: u32,
    zlib: Decompress,
    output: Vec<u8>,
}

#[derive(Clone, Copy, PartialEq)]
enum PackState {
    /// A push's commands and options, up to and including the pack's header.
    Packets,
    ObjectHeader,
    Object,
    Checksum,
    Complete,
}

pub enum PackEvent<'a> {
    Object {
        offset: u64,
        kind: ObjectKind<'a>,
        /// The stated length of its data.
        size: u64,
    },
    Data {
        bytes: &'a [u8],
        is_last: bool,
    },
}

pub enum ObjectKind<'a> {
    Commit,
    /// A tree, a blob or a tag.
    Other,
    /// A delta against the object at this offset.
    OffsetDelta(u64),
    /// A delta against the object with this id, which a thin pack may lack.
    RefDelta(&'a [u8]),
}

/// What is wrong with the pack.
#[derive(Debug)]
pub struct CorruptPack(pub &'static str);

const BAD_HEADER: CorruptPack = CorruptPack("an object's header is malformed");

impl PackReader {
    /// Takes the length of ids from the push's capabilities, and ignores the checksum.
    pub fn lenient() -> Self {
        Self {
            state: PackState::Packets,
            pending: Vec::new(),
            id_length: 20,
            checksum: None,
            offset: PACK_HEADER,
            objects_left: 0,
            zlib: Decompress::new(true),
            output: vec![0; 32 * 1024],
        }
    }

    pub fn verifying(id_length: usize) -> Self {
        let algorithm = match id_length {
            20 => &digest::SHA1_FOR_LEGACY_USE_ONLY,
            _ => &digest::SHA256,
        };
        Self {
            id_length,
            checksum: Some(Context::new(algorithm)),
            ..Self::lenient()
        }
    }

    pub fn feed<E: From<CorruptPack>>(
        &mut self,
        mut input: &[u8],
        mut visit: impl FnMut(PackEvent) -> Result<(), E>,
    ) -> Result<(), E> {
        while let Some((&byte, rest)) = input.split_first() {
            input = match self.state {
                PackState::Complete => break,
                PackState::Object => self.object(input, &mut visit)?,
                PackState::Packets => self.packet_byte(byte).map(|()| rest)?,
                PackState::ObjectHeader => self.header_byte(byte, &mut visit).map(|()| rest)?,
                PackState::Checksum => self.checksum_byte(byte).map(|()| rest)?,
            };
        }
        Ok(())
    }

    pub fn end(&self) -> Result<(), CorruptPack> {
        (self.state == PackState::Complete)
            .then_some(())
            .ok_or(CorruptPack("it is cut short"))
    }

    fn packet_byte(&mut self, byte: u8) -> Result<(), CorruptPack> {
        self.pending.push(byte);
        match self.pending.split_first_chunk::<4>() {
            Some((b"PACK", &[_, _, _, _, a, b, c, d])) => {
                self.objects_left = u32::from_be_bytes([a, b, c, d]);
                (self.checksum.iter_mut()).for_each(|sum| sum.update(&self.pending));
                self.next_object();
            }
            Some((b"PACK", _)) | None => {}
            Some((digits, data)) => {
                let mut length = [0; 2];
                hex::decode_to_slice(digits, &mut length)
                    .map_err(|_| CorruptPack("it does not start with PACK"))?;
                if self.pending.len() >= u16::from_be_bytes(length).into() {
                    if self.checksum.is_none()
                        && memchr::memmem::find(data, b" object-format=sha256").is_some()
                    {
                        self.id_length = 32;
                    }
                    self.pending.clear();
                }
            }
        }
        Ok(())
    }

    fn next_object(&mut self) {
        self.pending.clear();
        self.state = match self.objects_left {
            0 => PackState::Checksum,
            _ => PackState::ObjectHeader,
        };
    }

    /// An object header holds a type, a size and, for a delta, the offset or id of its base.
    fn header_byte<E: From<CorruptPack>>(
        &mut self,
        byte: u8,
        visit: &mut impl FnMut(PackEvent) -> Result<(), E>,
    ) -> Result<(), E> {
        self.pending.push(byte);
        if self.pending.len() > MAX_OBJECT_HEADER {
            return Err(BAD_HEADER.into());
        }
        let Some(size_end) = self.pending.iter().position(|&byte| byte < 0x80) else {
            return Ok(());
        };
        let (size, base) = self.pending.split_at(size_end + 1);
        let (&first, size) = size.split_first().ok_or(BAD_HEADER)?;
        let kind = match first >> 4 & 7 {
            1 => ObjectKind::Commit,
            2..=4 => ObjectKind::Other,
            6 if !base.is_empty() && byte < 0x80 => {
                let distance = base_distance(base).ok_or(BAD_HEADER)?;
                ObjectKind::OffsetDelta(self.offset.saturating_sub(distance))
            }
            7 if base.len() == self.id_length => ObjectKind::RefDelta(base),
            6 | 7 => return Ok(()),
            _ => return Err(BAD_HEADER.into()),
        };
        let size = little_endian(size).and_then(|high| high.checked_mul(16));
        let size = size.ok_or(BAD_HEADER)? | u64::from(first & 15);
        let offset = self.offset;
        visit(PackEvent::Object { offset, kind, size })?;

        (self.checksum.iter_mut()).for_each(|sum| sum.update(&self.pending));
        self.offset += self.pending.len() as u64;
        self.state = PackState::Object;
        self.zlib.reset(true);
        Ok(())
    }

    /// Returns the input after the object, if the object ends within `input`.
    fn object<'a, E: From<CorruptPack>>(
        &mut self,
        mut input: &'a [u8],
        visit: &mut impl FnMut(PackEvent) -> Result<(), E>,
    ) -> Result<&'a [u8], E> {
        const BAD_DATA: CorruptPack = CorruptPack("an object's data does not inflate");
        loop {
            let (read, written, is_last) =
                decompress(&mut self.zlib, input, &mut self.output).ok_or(BAD_DATA)?;
            let stored;
            (stored, input) = input.split_at(read);
            (self.checksum.iter_mut()).for_each(|sum| sum.update(stored));
            self.offset += read as u64;
            let (bytes, _) = self.output.split_at(written);
            visit(PackEvent::Data { bytes, is_last })?;
            if is_last {
                self.objects_left -= 1;
                self.next_object();
                return Ok(input);
            }
            if read + written == 0 {
                return Ok(input.is_empty().then_some(input).ok_or(BAD_DATA)?);
            }
        }
    }

    fn checksum_byte(&mut self, byte: u8) -> Result<(), CorruptPack> {
        self.pending.push(byte);
        if self.pending.len() == self.id_length {
            if (self.checksum.take()).is_some_and(|sum| sum.finish().as_ref() != self.pending) {
                return Err(CorruptPack("its checksum is wrong"));
            }
            self.state = PackState::Complete;
        }
        Ok(())
    }
}

/// A number in the low seven bits of each byte, least significant first.
pub fn little_endian(bytes: &[u8]) -> Option<u64> {
    let add = |number: u64, byte: &u8| Some(number.checked_mul(128)? | u64::from(byte & 0x7f));
    bytes.iter().rev().try_fold(0, add)
}

/// Most significant first, with one added for each byte that continues.
fn base_distance(bytes: &[u8]) -> Option<u64> {
    let (first, rest) = bytes.split_first()?;
    let add = |number: u64, byte: &u8| {
        Some(number.checked_add(1)?.checked_mul(128)? | u64::from(byte & 0x7f))
    };
    rest.iter().try_fold(u64::from(first & 0x7f), add)
}
