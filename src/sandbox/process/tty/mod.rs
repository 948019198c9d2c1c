//! The user's terminal, the sandbox's pseudo-terminal, and the relay between the two.

mod modes;
pub mod pty;
pub mod relay;
pub mod terminal;
