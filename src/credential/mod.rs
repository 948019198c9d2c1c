//! Secrets: fetching them, keeping them fresh, and putting them on a request in place of
//! whatever the sandbox brought.

mod inject;
mod keyring;
mod lease;
mod masks;
mod slot;
mod source;
mod spec;
mod strip;
mod vault;

pub use inject::inject;
pub use keyring::Keyring;
pub use slot::Slot;
pub use spec::*;
pub use strip::{strip_fields, strip_reply, strip_request};
