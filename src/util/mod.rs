//! Utilities that depend on no other module.

pub mod glob;
pub mod number;
pub mod striped;
