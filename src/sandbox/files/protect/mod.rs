//! Chooses the overmounts for each kind of file that needs protection.

pub mod bypasses;
pub mod generated;
pub mod overmounts;
pub mod repositories;
pub mod secret_files;
pub mod settings;
