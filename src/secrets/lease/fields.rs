//! The value of a lease: one or more named fields that come from one fetch, and are masked,
//! renewed and revoked together.

use crate::common::Secret;

/// Keeps the hex dump of a long value within the length that can be masked.
const MAX_HEX_PIECE: usize = 1024;

#[derive(Clone, PartialEq)]
pub struct LeaseFields {
    /// The field that the secret's name alone refers to.
    pub primary: LeaseField,
    pub others: Vec<LeaseField>,
}

#[derive(Clone, PartialEq)]
pub struct LeaseField {
    name: String,
    value: Secret,
    masking: FieldMasking,
}

#[derive(Clone, Copy, PartialEq)]
pub enum FieldMasking {
    Masked,
    /// Also masked as hex bytes with spaces between them.
    MaskedWithHexDump,
    /// An identifier that origins show in ordinary responses.
    Public,
}

impl LeaseFields {
    pub fn is_single(&self) -> bool {
        self.others.is_empty()
    }

    pub fn primary_value(&self) -> &Secret {
        &self.primary.value
    }

    pub fn get(&self, name: &str) -> Option<&Secret> {
        Some(&self.iter().find(|field| field.name == name)?.value)
    }

    pub fn values_to_mask(&self) -> Vec<Secret> {
        let values = self.iter().flat_map(|field| match field.masking {
            FieldMasking::Masked => vec![field.value.clone()],
            FieldMasking::MaskedWithHexDump => with_hex_dump(&field.value),
            FieldMasking::Public => Vec::new(),
        });
        values.collect()
    }

    fn iter(&self) -> impl Iterator<Item = &LeaseField> {
        std::iter::once(&self.primary).chain(&self.others)
    }
}

impl From<Secret> for LeaseFields {
    fn from(value: Secret) -> Self {
        Self {
            primary: LeaseField::new("value", value, FieldMasking::Masked),
            others: Vec::new(),
        }
    }
}

impl LeaseField {
    pub fn new(name: &str, value: Secret, masking: FieldMasking) -> Self {
        Self {
            name: name.into(),
            value,
            masking,
        }
    }
}

#[expect(clippy::disallowed_methods, reason = "encoded for masking")]
fn with_hex_dump(value: &Secret) -> Vec<Secret> {
    let bytes = value.expose().as_bytes();
    let pieces = bytes.len() / MAX_HEX_PIECE + 1;
    let dump = bytes.chunks(bytes.len() / pieces + 1).map(|piece| {
        let digits: Vec<_> = piece.iter().map(|byte| hex::encode([*byte])).collect();
        Secret::new(digits.join(" "))
    });
    std::iter::once(value.clone()).chain(dump).collect()
}
