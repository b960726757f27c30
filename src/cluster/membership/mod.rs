//! Cluster membership: which topology is current, and until when this node may serve.
//!
//! [`machine`] makes every decision, as a state machine without I/O or a clock. [`driver`] executes its actions.
//!
//! Two invariants keep a slot from having two primaries:
//!
//! 1. A node is removed only if its etcd lease has expired *and* so has the peer lease that the remover granted
//!    it. So it may serve while it has an etcd lease, or a peer lease from every other member. It measures
//!    either from before it sent the request, and relies on it for less than its TTL.
//! 2. etcd may have lost data whenever a node's contact with it was interrupted. Any node that has a newer
//!    topology than etcd's restores it immediately, unchanged. So a node writes a new epoch, or resumes serving
//!    on its etcd lease, only after one lease TTL of uninterrupted contact. By then the newest topology is back,
//!    and no node relies on a lease that etcd has lost.

mod coordinator;
mod driver;
mod machine;
mod peer_lease;
mod rpc;
#[cfg(test)]
mod simulation;
#[cfg(test)]
mod tests;

pub(super) use driver::run_membership;

/// The TTL of etcd leases and of peer leases.
pub(super) const LEASE_TTL_MS: u64 = 3_000;
/// How long a holder relies on a lease. The margin covers clock drift.
const LEASE_VALIDITY_MS: u64 = 2_700;
const POLL_INTERVAL_MS: u64 = 500;
