//! Secrets: fetching, refreshing and revoking them, and injecting them into requests in place of
//! any credential that the sandbox sent.
//!
//! A `spec` says where a secret comes from, and a `source` fetches it. Each fetched value is a
//! `lease`. The `keyring` holds the leases of one policy, and `inject` adds them to requests.

mod ambient;
mod binding;
mod inject;
mod keyring;
mod lease;
mod login_spec;
mod probe;
mod reference;
mod signing_key;
pub mod sigv4;
mod source;
mod spec;
mod stored;
mod supplied;
mod template;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC};

pub use ambient::AmbientInputs;
pub use binding::{StoreBinding, StoredKind};
pub use inject::postgres::{DatabaseLogin, database_login};
pub use inject::strip::{strip_headers, strip_request, strip_response};
pub use inject::{InjectedLease, inject, remove};
pub use keyring::{MissingSecret, MissingSecrets, SecretKeyring, SupplyError};
pub use lease::{LeaseManager, LeaseStore, MISSING_TARGET, SecretUnset, merge_access_tokens};
pub use login_spec::{LoginNetwork, LoginSpec};
pub use probe::{fetch_value, probe};
pub use reference::resolve;
pub use signing_key::CommitSigningKey;
pub use source::merge_refresh_tokens;
pub use source::{
    CodeRequest, LoginPrompt, LoginRefused, RedirectListener, Revocation, SignIn,
    parse_stored_value, sign_out,
};
pub use spec::*;
pub use stored::{
    SecretAction, SecretSignal, SignalFeed, StoredEntry, StoredSecrets, merge_stored_secrets,
};
pub use template::Template;

/// Every character but the unreserved ones of RFC 3986 §2.3.
const RESERVED: &AsciiSet = &NON_ALPHANUMERIC
    .remove(b'-')
    .remove(b'.')
    .remove(b'_')
    .remove(b'~');
