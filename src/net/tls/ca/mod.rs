//! The certificate authority that signs the certificates which sandboxes see.

pub mod authority;
pub mod commands;
mod exact_issuer;
mod key_file;
mod signer;
pub mod state_dir;
#[cfg(test)]
mod tests;
