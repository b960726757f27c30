//! The assignment of slots to nodes, and the planner that changes it. This module does no I/O.

mod model;
mod planner;
mod slots;
#[cfg(test)]
mod tests;

pub use model::{ClusterNode, NodeAddress, NodeId, SlotMigration, Topology};
pub use planner::{NodeStatus, PlannerInput};
pub use slots::{SLOT_COUNT, SlotSet, compute_key_slot};
