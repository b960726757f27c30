//! Computes the next topology: failover, joins, leaves, replica placement and slot balance.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::model::{ClusterNode, NodeId, SlotMigration, SlotRange, Topology};
use super::slots::SLOT_COUNT;

/// What a node publishes in etcd. The key is attached to the node's lease, and expires with it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct NodeStatus {
    /// Set only until the node is first admitted, so that a removed node never returns with its old id.
    pub candidate: Option<ClusterNode>,
    /// The outgoing migrations whose targets have every key. The node no longer serves their slots.
    #[serde(rename = "sealed")]
    pub sealed_migration_ids: Vec<u64>,
    pub is_leaving: bool,
}

#[derive(Default, PartialEq)]
pub struct PlannerInput {
    pub statuses: BTreeMap<NodeId, NodeStatus>,
    /// Nodes that are guaranteed to have stopped serving.
    pub dead_ids: Vec<NodeId>,
    /// The replication offsets of the dead primaries' replicas.
    pub replica_offsets: BTreeMap<NodeId, u64>,
    /// The target number of replicas for each primary.
    pub replica_count: usize,
}

#[derive(Clone, Copy, Default, PartialEq)]
struct SlotOwner {
    shard: u64,
    /// See [`SlotRange::created_epoch`].
    created_epoch: u64,
}

impl Topology {
    /// Returns the next topology, which equals `self` if no change is needed. The caller increments the epoch.
    pub fn plan_next(&self, input: &PlannerInput) -> Self {
        let mut owners = vec![SlotOwner::default(); SLOT_COUNT.into()];
        for &SlotRange { first, last, shard, created_epoch } in &self.spans {
            owners[first.into()..=last.into()].fill(SlotOwner { shard, created_epoch });
        }
        let mut next_topology = self.clone();
        next_topology.remove_dead_nodes(input);
        next_topology.complete_migrations(input, &mut owners);
        next_topology.remove_leaving_nodes(input, &owners);
        next_topology.admit_nodes(input);
        next_topology.separate_replicas();
        next_topology.assign_orphaned_slots(&mut owners);
        if next_topology.moves.is_empty() {
            next_topology.balance_slots(&owners);
        }
        next_topology.spans =
            if next_topology.nodes.is_empty() { Vec::new() } else { group_into_ranges(&owners) };
        next_topology
    }

    /// Also promotes each dead primary's replica with the highest offset, and cancels the affected migrations.
    fn remove_dead_nodes(&mut self, input: &PlannerInput) {
        let is_dead = |id: &NodeId| input.dead_ids.contains(id);
        let dead_nodes: Vec<ClusterNode> = self.nodes.extract_if(.., |node| is_dead(&node.id)).collect();
        for primary in dead_nodes.iter().filter(|node| node.is_primary) {
            let replicas = self.nodes.iter_mut().filter(|node| node.shard == primary.shard);
            if let Some(replica) = replicas.max_by_key(|node| input.replica_offsets.get(&node.id)) {
                replica.is_primary = true;
            }
        }
        self.moves.retain(|migration| !is_dead(&migration.from) && !is_dead(&migration.to));
    }

    fn complete_migrations(&mut self, input: &PlannerInput, owners: &mut [SlotOwner]) {
        let is_sealed = |migration: &mut SlotMigration| {
            let source_status = input.statuses.get(&migration.from);
            source_status.is_some_and(|status| status.sealed_migration_ids.contains(&migration.id))
        };
        for migration in self.moves.extract_if(.., is_sealed).collect::<Vec<_>>() {
            if let Some(target_node) = self.find_node(&migration.to) {
                for slot in migration.slots.iter() {
                    owners[usize::from(slot)].shard = target_node.shard;
                }
            }
        }
    }

    /// A leaving primary is kept while it owns slots or is the target of a migration.
    fn remove_leaving_nodes(&mut self, input: &PlannerInput, owners: &[SlotOwner]) {
        for node in &mut self.nodes {
            node.is_leaving |= input.statuses.get(&node.id).is_some_and(|status| status.is_leaving);
        }
        let has_slots = |node: &ClusterNode| {
            node.is_primary
                && (owners.iter().any(|owner| owner.shard == node.shard)
                    || self.moves.iter().any(|migration| migration.to == node.id))
        };
        self.nodes.retain(|node| !node.is_leaving || has_slots(node));
    }

    /// Assigns a shard to each joining node, and to each replica whose primary has left.
    fn admit_nodes(&mut self, input: &PlannerInput) {
        let shards: Vec<u64> = self.iter_primaries().map(|node| node.shard).collect();
        let candidates = input.statuses.values().filter_map(|status| status.candidate.clone());
        let mut unassigned_nodes: Vec<ClusterNode> =
            candidates.filter(|node| self.find_node(&node.id).is_none()).collect();
        unassigned_nodes.extend(self.nodes.extract_if(.., |node| !shards.contains(&node.shard)));
        for node in unassigned_nodes {
            let under_replicated_shard = (self.iter_primaries().filter(|primary| !primary.is_leaving))
                .map(|primary| (self.iter_replicas(primary.shard).count(), primary.shard))
                .filter(|&(replica_count, _)| replica_count < input.replica_count)
                .min_by_key(|&(replica_count, shard)| (replica_count, self.count_colocated(&node, shard)));
            let shard = under_replicated_shard.map_or_else(|| self.allocate_id(), |(_, shard)| shard);
            self.nodes.push(ClusterNode { shard, is_primary: under_replicated_shard.is_none(), ..node });
        }
    }

    /// Counts the other nodes of `shard` that are on the machine of `node`.
    fn count_colocated(&self, node: &ClusterNode, shard: u64) -> usize {
        let other_nodes = self.nodes.iter().filter(|other| other.shard == shard && other.id != node.id);
        other_nodes.filter(|other| other.machine == node.machine).count()
    }

    /// Swaps the shards of two replicas if fewer nodes then share a machine with their own shard.
    fn separate_replicas(&mut self) {
        let replica_indexes: Vec<usize> =
            (0..self.nodes.len()).filter(|&index| !self.nodes[index].is_primary).collect();
        let is_colocated =
            |&&index: &&usize| self.count_colocated(&self.nodes[index], self.nodes[index].shard) > 0;
        let colocated_indexes: Vec<usize> = replica_indexes.iter().filter(is_colocated).copied().collect();
        for first_index in colocated_indexes {
            for &second_index in &replica_indexes {
                let (first_node, second_node) = (&self.nodes[first_index], &self.nodes[second_index]);
                let current_colocated_count = self.count_colocated(first_node, first_node.shard)
                    + self.count_colocated(second_node, second_node.shard);
                let swapped_colocated_count = self.count_colocated(first_node, second_node.shard)
                    + self.count_colocated(second_node, first_node.shard);
                if first_node.machine != second_node.machine
                    && swapped_colocated_count < current_colocated_count
                {
                    (self.nodes[first_index].shard, self.nodes[second_index].shard) =
                        (second_node.shard, first_node.shard);
                }
            }
        }
    }

    /// Assigns the slots of shards that no longer exist to shards with a deficit, where they start empty.
    fn assign_orphaned_slots(&self, owners: &mut [SlotOwner]) {
        let surplus_by_shard = self.compute_surplus(owners);
        let mut target_shards = iter_target_shards(&surplus_by_shard);
        for owner in owners.iter_mut().filter(|owner| !surplus_by_shard.contains_key(&owner.shard)) {
            *owner =
                SlotOwner { shard: target_shards.next().unwrap_or_default(), created_epoch: self.epoch + 1 };
        }
    }

    /// Starts migrations, only from shards with a surplus to shards with a deficit.
    fn balance_slots(&mut self, owners: &[SlotOwner]) {
        let surplus_by_shard = self.compute_surplus(owners);
        let mut target_shards = iter_target_shards(&surplus_by_shard);
        let mut slots_by_route = BTreeMap::<_, Vec<u16>>::new();
        for (&source_shard, &surplus_slots) in
            surplus_by_shard.iter().filter(|(_, surplus_slots)| **surplus_slots > 0)
        {
            let slots = (0..SLOT_COUNT).rev().filter(|&slot| owners[usize::from(slot)].shard == source_shard);
            for (slot, target_shard) in slots.take(surplus_slots as usize).zip(&mut target_shards) {
                slots_by_route.entry((source_shard, target_shard)).or_default().push(slot);
            }
        }
        for ((source_shard, target_shard), slots) in slots_by_route {
            let [from, to] = [source_shard, target_shard]
                .map(|shard| self.find_primary(shard).map(|node| node.id.clone()));
            if let (Some(from), Some(to)) = (from, to) {
                let id = self.allocate_id();
                self.moves.push(SlotMigration { id, from, to, slots: slots.into_iter().collect() });
            }
        }
    }

    /// Returns each shard's slot count minus its quota. The remainder of the division is assigned to shards with
    /// the most slots, which minimizes migration.
    fn compute_surplus(&self, owners: &[SlotOwner]) -> BTreeMap<u64, isize> {
        let mut surplus_by_shard: BTreeMap<u64, isize> =
            self.iter_primaries().map(|node| (node.shard, 0)).collect();
        for range in owners.chunk_by(|a, b| a.shard == b.shard) {
            surplus_by_shard
                .entry(range[0].shard)
                .and_modify(|surplus_slots| *surplus_slots += range.len() as isize);
        }
        let are_all_leaving = self.iter_primaries().all(|node| node.is_leaving);
        let mut remaining_shards: Vec<u64> = self
            .iter_primaries()
            .filter(|node| are_all_leaving || !node.is_leaving)
            .map(|node| node.shard)
            .collect();
        remaining_shards.sort_by_key(|shard| Reverse(surplus_by_shard[shard]));
        for (rank, shard) in remaining_shards.iter().enumerate() {
            let slot_quota =
                (usize::from(SLOT_COUNT) + remaining_shards.len() - 1 - rank) / remaining_shards.len();
            surplus_by_shard.entry(*shard).and_modify(|surplus_slots| *surplus_slots -= slot_quota as isize);
        }
        surplus_by_shard
    }

    fn allocate_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }
}

/// Yields each shard once for every slot of its deficit.
fn iter_target_shards(surplus_by_shard: &BTreeMap<u64, isize>) -> impl Iterator<Item = u64> {
    surplus_by_shard.iter().flat_map(|(&shard, &surplus_slots)| (surplus_slots..0).map(move |_| shard))
}

fn group_into_ranges(owners: &[SlotOwner]) -> Vec<SlotRange> {
    let mut end_slot = 0;
    let to_range = |group: &[SlotOwner]| {
        let first_slot = end_slot;
        end_slot += group.len() as u16;
        SlotRange {
            first: first_slot,
            last: end_slot - 1,
            shard: group[0].shard,
            created_epoch: group[0].created_epoch,
        }
    };
    owners.chunk_by(|a, b| a == b).map(to_range).collect()
}
