//! The body of a call to a model, in any vendor's dialect.
//!
//! Clouds and compatible services mix the dialects, so one reader knows them all. `walk` finds the
//! members that the vendor acts on, `tools` classifies tool definitions, `environment` reads
//! Google's remote machines, and `fetch` lists the hosts that the vendor is asked to contact.

mod environment;
pub mod fetch;
#[cfg(test)]
mod tests;
pub(super) mod tools;
pub(super) mod walk;
