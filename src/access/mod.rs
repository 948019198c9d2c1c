//! Access control that needs state: who is calling, their limits, approvals and `after` marks.

pub mod actor;
pub mod approval;
pub mod decider;
pub mod identity;
pub mod limits;
pub mod marks;
mod signature;
