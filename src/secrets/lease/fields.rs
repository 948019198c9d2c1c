//! The value of a lease: one or more named fields that come from one fetch, and are masked,
//! renewed and revoked together.

use std::collections::BTreeSet;

use super::schemes::bare_forms;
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
    /// False for a field that no service sends, which need not fit in a header.
    is_sent: bool,
}

/// What the policy does with the `fields` of a secret, where that is not to send and mask them.
#[derive(Clone, Default, PartialEq)]
pub struct FieldUse {
    pub unsent: BTreeSet<String>,
    pub public: BTreeSet<String>,
    /// The user name and the password of each Basic login.
    pub logins: BTreeSet<(String, String)>,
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

    /// The named field, or else the only value.
    pub fn select(&self, field: Option<&str>) -> Option<&Secret> {
        match field {
            Some(name) => self.get(name),
            None => self.is_single().then(|| self.primary_value()),
        }
    }

    #[expect(clippy::disallowed_methods, reason = "joined for masking")]
    pub fn apply(&mut self, field_use: &FieldUse) {
        for (user, password) in &field_use.logins {
            let parts = self.get(user).zip(self.get(password));
            let pair = parts.map(|(user, password)| [user.expose(), password.expose()].join(":"));
            let field = |pair| LeaseField::new(":", Secret::new(pair), FieldMasking::Masked);
            self.others.extend(pair.map(field));
        }
        for field in std::iter::once(&mut self.primary).chain(&mut self.others) {
            field.is_sent = !field_use.unsent.contains(&field.name);
            if field_use.public.contains(&field.name) {
                field.masking = FieldMasking::Public;
            }
        }
    }

    pub fn values_to_mask(&self) -> Vec<Secret> {
        let masked = (self.iter()).filter(|field| field.masking == FieldMasking::Masked);
        let bare = masked.flat_map(|field| bare_forms(&field.value));
        let whole = self.iter().flat_map(LeaseField::masked_forms);
        whole.chain(bare).collect()
    }

    /// The part of `values_to_mask` that a service may send.
    pub fn sent_values(&self) -> Vec<Secret> {
        let sent = self.iter().filter(|field| field.is_sent);
        sent.flat_map(LeaseField::masked_forms).collect()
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
            is_sent: true,
        }
    }

    fn masked_forms(&self) -> Vec<Secret> {
        match self.masking {
            FieldMasking::Masked => vec![self.value.clone()],
            FieldMasking::MaskedWithHexDump => with_hex_dump(&self.value),
            FieldMasking::Public => Vec::new(),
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
