//! git's deltas: two sizes, and then instructions that copy from the base or insert bytes.

use crate::scan::pack::little_endian;

pub struct Delta<'a> {
    base_size: u64,
    pub result_size: u64,
    instructions: &'a [u8],
}

enum Instruction<'a> {
    Copy { offset: usize, length: usize },
    Insert(&'a [u8]),
}

/// Whether a delta's result is a commit, as far as that shows without its base.
#[derive(Clone, Copy, PartialEq)]
pub enum Likelihood {
    Likely,
    /// It starts as its base does.
    Possible,
    Impossible,
}

impl<'a> Delta<'a> {
    pub fn parse(mut bytes: &'a [u8]) -> Option<Self> {
        let mut size = || {
            let end = bytes.iter().position(|&byte| byte < 0x80)?;
            little_endian(bytes.split_off(..=end)?)
        };
        Some(Self {
            base_size: size()?,
            result_size: size()?,
            instructions: bytes,
        })
    }

    pub fn apply(mut self, base: &[u8]) -> Option<Vec<u8>> {
        (self.base_size == base.len() as u64).then_some(())?;
        let mut result = Vec::new();
        while !self.instructions.is_empty() && result.len() as u64 <= self.result_size {
            result.extend(match self.next_instruction()? {
                Instruction::Copy { offset, length } => base.get(offset..)?.get(..length)?,
                Instruction::Insert(bytes) => bytes,
            });
        }
        (result.len() as u64 == self.result_size).then_some(result)
    }

    pub fn commit_likelihood(mut self) -> Likelihood {
        match self.next_instruction() {
            Some(Instruction::Insert(bytes)) if bytes.iter().zip(b"tree ").all(|(a, b)| a == b) => {
                Likelihood::Likely
            }
            Some(Instruction::Copy { offset: 0, .. }) => Likelihood::Possible,
            _ => Likelihood::Impossible,
        }
    }

    fn next_instruction(&mut self) -> Option<Instruction<'a>> {
        let code = *self.instructions.split_off_first()?;
        if code < 0x80 {
            let bytes = self.instructions.split_off(..usize::from(code))?;
            return (code != 0).then_some(Instruction::Insert(bytes));
        }
        // Each bit of the code says whether a byte of the offset or the length follows.
        let mut fields = [0; 7];
        for (bit, field) in fields.iter_mut().enumerate() {
            if code & (1 << bit) != 0 {
                *field = *self.instructions.split_off_first()?;
            }
        }
        let [a, b, c, d, e, f, g] = fields;
        let length = match u32::from_le_bytes([e, f, g, 0]) {
            0 => 0x10000,
            length => length as usize,
        };
        let offset = u32::from_le_bytes([a, b, c, d]) as usize;
        Some(Instruction::Copy { offset, length })
    }
}
