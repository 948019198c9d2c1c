//! The `login` source: signing in by OAuth, refreshing the tokens, and signing out.

mod browser;
mod challenge;
mod device;
mod discovery;
mod error;
mod pinned;
mod redirect;
mod registration;
mod servers;
mod sign_in;
mod sign_out;
mod source;

pub use browser::CodeRequest;
pub use error::LoginRefused;
pub use redirect::RedirectListener;
pub use sign_in::{LoginPrompt, SignIn};
pub use sign_out::{Revocation, sign_out};
pub use source::LoginSource;

/// A login's grant has one access token at a time.
const VARIANT: &str = "";
