//! Budgets and rates: what a sandbox may use, counted in the store.

pub mod spec;
