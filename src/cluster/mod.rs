//! Cluster mode, with the Redis Cluster protocol. `docs/cluster.md` has the design.
//!
//! `membership` agrees on the topology through etcd, and maintains this node's lease. `reconciler` applies the
//! topology, and `replication` sends keys to replicas and migration targets. Membership has its own thread, so that
//! a busy store cannot make the lease expire. Commands see only the [`ClusterState`].

mod membership;
mod reconciler;
mod replication;
mod state;
#[cfg(test)]
mod tests;
mod threads;
mod topology;
mod transport;

pub use state::{ClusterState, SlotState, TopologyView, get_announced_address};
pub use threads::{ClusterThreads, CommandExecutor};
pub use topology::{ClusterNode, NodeAddress, SLOT_COUNT, compute_key_slot};
