//! Secrets: fetching them, keeping them fresh, revoking them, and putting them on a request in
//! place of whatever the sandbox brought.
//!
//! A `Keyring` holds one policy's secrets. Each value sits in a `slot`, which a `keeper` task fills
//! from a `source`. `Leases` is what all of them share for the life of the process.

mod books;
mod grant;
mod held;
mod inject;
mod keeper;
mod keyring;
mod lease;
mod leases;
mod ledger;
mod masks;
mod missing;
mod place;
mod probe;
pub mod remove;
mod seal;
pub mod sigv4;
mod slot;
mod source;
mod spec;
mod status;
mod strip;
mod template;
mod tokens;

pub use inject::inject;
pub use keyring::Keyring;
pub use leases::Leases;
pub use missing::{MISSING_TARGET, Missing, MissingSecrets};
pub use probe::probe;
pub use source::merge_refresh_tokens;
pub use spec::*;
pub use strip::{strip_fields, strip_reply, strip_request};
pub use template::Template;
