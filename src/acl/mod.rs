//! Access control: users, their passwords, Redis's ACL rules, and the log of denials.
//!
//! This module does not depend on the command table. The dispatcher passes it a [`CommandCatalog`] once, and an
//! [`AclRequest`] for each command of a restricted user.

mod catalog;
mod file;
mod log;
mod password;
mod rules;
mod selector;
#[cfg(test)]
mod tests;
mod users;

pub use catalog::{CommandCatalog, CommandCatalogEntry};
pub use log::{AclDenial, AclLog};
pub use password::generate_password;
pub use rules::KeyAccess;
pub use selector::{AclRequest, AclSelector, ChannelTarget, DenialReason, KeyPermissions};
pub use users::{AclUser, UserRegistry};
