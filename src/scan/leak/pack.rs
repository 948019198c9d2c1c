//! Inflates the objects of a git push (see `gitformat-pack`), which are compressed one by one.
//!
//! A delta is searched without applying it: the bytes that it adds are literal, and the bytes that
//! it copies are already at the origin or elsewhere in the pack.

use flate2::Decompress;

use super::LeakFinding;
use super::search::LeakScanner;
use crate::scan::inflate::decompress;

const MALFORMED: LeakFinding = LeakFinding::Unreadable("its git pack is malformed");
const MAX_OBJECT_HEADER: usize = 64;

pub struct PackDecoder {
    state: PackState,
    /// An unfinished packet or header.
    pending: Vec<u8>,
    id_length: usize,
    objects_left: u32,
    zlib: Decompress,
    output: Vec<u8>,
}

#[derive(Clone, Copy, PartialEq)]
enum PackState {
    /// The commands and options, up to and including the pack's header.
    Packets,
    ObjectHeader,
    Object,
    Checksum,
}

impl PackDecoder {
    pub fn new() -> Self {
        Self {
            state: PackState::Packets,
            pending: Vec::new(),
            id_length: 20,
            objects_left: 0,
            zlib: Decompress::new(true),
            output: vec![0; 32 * 1024],
        }
    }

    pub fn feed(&mut self, mut input: &[u8], search: &mut LeakScanner) -> Result<(), LeakFinding> {
        while let Some((&byte, rest)) = input.split_first() {
            input = match self.state {
                PackState::Checksum => break,
                PackState::Object => self.object(input, search)?,
                PackState::Packets => self.packet_byte(byte).map(|()| rest)?,
                PackState::ObjectHeader => self.header_byte(byte).map(|()| rest)?,
            };
        }
        Ok(())
    }

    fn packet_byte(&mut self, byte: u8) -> Result<(), LeakFinding> {
        self.pending.push(byte);
        match self.pending.split_first_chunk::<4>() {
            Some((b"PACK", &[_, _, _, _, a, b, c, d])) => {
                self.objects_left = u32::from_be_bytes([a, b, c, d]);
                self.next_object();
            }
            Some((b"PACK", _)) | None => {}
            Some((digits, data)) => {
                let mut length = [0; 2];
                hex::decode_to_slice(digits, &mut length).map_err(|_| MALFORMED)?;
                if self.pending.len() >= u16::from_be_bytes(length).into() {
                    if memchr::memmem::find(data, b" object-format=sha256").is_some() {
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
    fn header_byte(&mut self, byte: u8) -> Result<(), LeakFinding> {
        self.pending.push(byte);
        let mut number_ends = (1..).zip(&self.pending).filter(|(_, byte)| **byte < 0x80);
        let mut next_end = || number_ends.next().map(|(end, _)| end);
        let length = match self.pending.first().map(|first| first >> 4 & 7) {
            Some(1..=4) => next_end(),
            Some(6) => next_end().and(next_end()),
            Some(7) => next_end().map(|end: usize| end + self.id_length),
            _ => return Err(MALFORMED),
        };
        if length == Some(self.pending.len()) {
            self.state = PackState::Object;
            self.zlib.reset(true);
        } else if self.pending.len() > MAX_OBJECT_HEADER {
            return Err(MALFORMED);
        }
        Ok(())
    }

    /// Returns the input after the object, if the object ends within `input`.
    fn object<'a>(
        &mut self,
        mut input: &'a [u8],
        search: &mut LeakScanner,
    ) -> Result<&'a [u8], LeakFinding> {
        loop {
            let (read, written, ended) =
                decompress(&mut self.zlib, input, &mut self.output).ok_or(MALFORMED)?;
            input = input.get(read..).unwrap_or_default();
            search.push(self.output.get(..written).unwrap_or_default(), ended);
            if ended {
                self.objects_left -= 1;
                self.next_object();
                return Ok(input);
            }
            if read + written == 0 {
                return input.is_empty().then_some(input).ok_or(MALFORMED);
            }
        }
    }
}
