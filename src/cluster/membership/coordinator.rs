//! Plans and writes the next topology. Safety does not depend on there being only one coordinator, because each
//! write is conditional on what was read.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::POLL_INTERVAL_MS;
use super::machine::{Membership, MembershipAction, MembershipPhase, MembershipTask};
use crate::cluster::topology::{ClusterNode, NodeId, NodeStatus, PlannerInput, Topology};
use crate::cluster::transport::Message;

/// etcd allows 128 conditions in a transaction.
const MAX_REMOVALS_PER_WRITE: usize = 100;
/// The poll interval while clients may be waiting for the next topology.
const FAST_POLL_INTERVAL_MS: u64 = 40;

/// The planner's arguments, before the replication offsets are known.
#[derive(PartialEq)]
pub struct TopologyProposal {
    base_topology: Arc<Topology>,
    planner_input: PlannerInput,
    /// The nodes to query, each with the primary whose stream offset is requested.
    pub offset_queries: Vec<(ClusterNode, NodeId)>,
}

/// The arguments of [`write_topology`](crate::cluster::transport::EtcdClient::write_topology).
pub struct TopologyWrite {
    pub revision: i64,
    pub removed_ids: Vec<NodeId>,
    pub topology: Topology,
}

impl Membership {
    /// Also bootstraps the cluster, if this node is joining and no member has a lease.
    pub(super) fn propose_topology(&mut self, statuses: BTreeMap<NodeId, NodeStatus>) {
        if !self.is_etcd_stable() {
            return self.finish_round(POLL_INTERVAL_MS / 2);
        }
        let base_topology = Arc::clone(&self.topology);
        let dead_ids: Vec<NodeId> = (base_topology.nodes.iter().map(|node| node.id.clone()))
            .filter(|id| {
                !statuses.contains_key(id)
                    && self.peer_leases.try_mark_removable(id, base_topology.epoch, self.now_ms)
            })
            .take(MAX_REMOVALS_PER_WRITE)
            .collect();
        let mut planner_input =
            PlannerInput { statuses, dead_ids, replica_count: self.replica_count, ..PlannerInput::default() };
        let mut offset_queries = Vec::new();
        if self.phase == MembershipPhase::Member {
            for primary in
                base_topology.iter_primaries().filter(|node| planner_input.dead_ids.contains(&node.id))
            {
                let replicas = base_topology
                    .iter_replicas(primary.shard)
                    .filter(|node| !planner_input.dead_ids.contains(&node.id));
                let queries: Vec<_> = replicas.map(|node| (node.clone(), primary.id.clone())).collect();
                if queries.len() > 1 {
                    offset_queries.extend(queries);
                }
            }
        } else {
            planner_input.statuses.entry(self.own_node.id.clone()).or_default().candidate =
                Some(self.own_node.clone());
            // Here the query tests liveness: the members may be serving on peer leases.
            offset_queries.extend(base_topology.nodes.iter().map(|node| (node.clone(), NodeId::new())));
        }
        self.start_task(MembershipTask::QueryOffsets(TopologyProposal {
            base_topology,
            planner_input,
            offset_queries,
        }));
    }

    pub(super) fn handle_offsets(
        &mut self,
        mut proposal: TopologyProposal,
        responses: BTreeMap<NodeId, Message>,
    ) {
        let is_outdated = !Arc::ptr_eq(&proposal.base_topology, &self.topology) || !self.is_etcd_stable();
        if is_outdated || (self.phase != MembershipPhase::Member && !responses.is_empty()) {
            return self.finish_round(POLL_INTERVAL_MS / 2);
        }
        for (replica, primary_id) in &proposal.offset_queries {
            match responses.get(&replica.id) {
                Some(&Message::ReplicationOffset(Some(offset))) => {
                    proposal.planner_input.replica_offsets.insert(replica.id.clone(), offset);
                }
                Some(_) => {}
                // This replica may have the highest offset, so the failover waits.
                None => proposal.planner_input.dead_ids.retain(|id| id != primary_id),
            }
        }
        let TopologyProposal { base_topology, planner_input, .. } = &proposal;
        let is_idle = self.idle_proposal.as_ref() == Some(&proposal);
        let mut next_topology =
            if is_idle { (**base_topology).clone() } else { base_topology.plan_next(planner_input) };
        // Any successful write ensures that an earlier one, whose response was lost, can no longer take effect.
        if next_topology == **base_topology && !self.is_write_outcome_unknown() {
            let delay_ms = if next_topology.moves.is_empty() {
                POLL_INTERVAL_MS / 2
            } else {
                self.get_fast_poll_interval_ms()
            };
            self.idle_proposal = Some(proposal);
            return self.finish_round(delay_ms);
        }
        next_topology.epoch += 1;
        if next_topology.cluster_id.is_empty() {
            next_topology.cluster_id.clone_from(&self.own_node.id);
        }
        if next_topology.nodes.iter().any(|node| base_topology.find_node(&node.id).is_none()) {
            self.peer_leases.mark_write_outcome_unknown(base_topology.epoch);
        }
        self.start_write(proposal.planner_input.dead_ids, next_topology);
    }

    pub(super) fn start_write(&mut self, removed_ids: Vec<NodeId>, topology: Topology) {
        self.start_task(MembershipTask::WriteTopology(TopologyWrite {
            revision: self.etcd.revision,
            removed_ids,
            topology,
        }));
    }

    pub(super) fn handle_written_topology(
        &mut self,
        TopologyWrite { removed_ids, topology, .. }: TopologyWrite,
    ) {
        for id in removed_ids {
            self.actions.push(MembershipAction::LogInfo(format!("removed node {id}, whose leases expired")));
        }
        let departed_nodes = self
            .topology
            .nodes
            .iter()
            .filter(|node| node.is_leaving && topology.find_node(&node.id).is_none());
        let recipients =
            topology.nodes.iter().chain(departed_nodes).filter(|node| node.id != self.own_node.id);
        self.actions.push(MembershipAction::Announce(recipients.cloned().collect(), topology.clone()));
        if self.topology.cluster_id.is_empty() {
            self.adopt_topology(topology);
        } else {
            self.adopt_if_newer(topology);
        }
        self.finish_round(self.get_fast_poll_interval_ms());
    }

    /// Every node applies every topology, so a large cluster completes more migrations in each.
    pub(super) fn get_fast_poll_interval_ms(&self) -> u64 {
        (FAST_POLL_INTERVAL_MS * (1 + self.topology.nodes.len() as u64 / 12)).min(POLL_INTERVAL_MS / 2)
    }
}
