//! Encrypts values for the store, which other processes and other machines may read.

use std::fs::DirBuilder;
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;

use anyhow::{Context, ensure};
use aws_lc_rs::aead::{AES_256_GCM, Aad, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use aws_lc_rs::{hmac, rand};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;

use crate::common::{Secret, keys, text_file};

pub struct SealingKey(hmac::Key);

impl SealingKey {
    /// Every process that knows `secret` derives the same key.
    #[expect(clippy::disallowed_methods, reason = "a key is derived from it")]
    pub fn from_secret(secret: &Secret) -> Self {
        let bytes = secret.expose().as_bytes();
        Self(hmac::Key::new(hmac::HMAC_SHA256, bytes))
    }

    /// Creates the key file if there is none. If two processes race, the first wins.
    pub fn from_file(folder: &Path, name: &str) -> anyhow::Result<Self> {
        let path = folder.join(name);
        let load = || {
            if !path.try_exists()? {
                (DirBuilder::new().recursive(true).mode(0o700)).create(folder)?;
                keys::create(&path, &keys::random_hex::<32>(), 0o600)?;
            }
            let key = text_file::read(&path, 4096)?;
            ensure!(key.trim().len() >= 32, "it is shorter than 32 characters");
            Ok(Self::from_secret(&Secret::new(key.trim())))
        };
        load().with_context(|| path.display().to_string())
    }

    /// Derives a record name that reveals nothing about the key.
    pub fn record_name(&self, context: &str) -> String {
        hex::encode(hmac::sign(&self.0, format!("name {context}").as_bytes()))
    }

    /// The result decrypts only with the same `context`.
    #[expect(clippy::disallowed_methods, reason = "to be encrypted")]
    pub fn encrypt(&self, context: &str, value: &Secret) -> anyhow::Result<String> {
        let mut nonce = [0; NONCE_LEN];
        rand::fill(&mut nonce)?;
        let mut bytes = value.expose().as_bytes().to_vec();
        let unique = Nonce::assume_unique_for_key(nonce);
        (self.cipher()?).seal_in_place_append_tag(unique, Aad::from(context), &mut bytes)?;
        Ok(STANDARD.encode([&nonce, bytes.as_slice()].concat()))
    }

    pub fn decrypt(&self, context: &str, sealed: &str) -> Option<Secret> {
        let mut bytes = STANDARD.decode(sealed).ok()?;
        let (nonce, rest) = bytes.split_first_chunk_mut()?;
        let (cipher, nonce) = (self.cipher().ok()?, Nonce::assume_unique_for_key(*nonce));
        let plain = cipher.open_in_place(nonce, Aad::from(context), rest).ok()?;
        Some(Secret::new(str::from_utf8(plain).ok()?))
    }

    fn cipher(&self) -> anyhow::Result<LessSafeKey> {
        let key = hmac::sign(&self.0, b"cipher");
        let key = UnboundKey::new(&AES_256_GCM, key.as_ref())?;
        Ok(LessSafeKey::new(key))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sealed_value_opens_only_with_its_key_and_context() {
        let (folder, value) = (tempfile::tempdir().unwrap(), Secret::new("a-token"));
        let seal = || SealingKey::from_file(folder.path(), "key").unwrap();
        let sealed = seal().encrypt("here", &value).unwrap();
        assert_eq!(seal().decrypt("here", &sealed), Some(value.clone()));
        assert_eq!(seal().decrypt("there", &sealed), None);
        let other_key = SealingKey::from_secret(&value);
        assert_eq!(other_key.decrypt("here", &sealed), None);
        assert_ne!(seal().encrypt("here", &value).unwrap(), sealed);
    }
}
