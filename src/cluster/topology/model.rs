//! The topology, which is stored in etcd as one JSON value.
//!
//! Slots belong to a *shard*: a primary and its replicas. A failover keeps the shard.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::slots::{SLOT_COUNT, SlotSet};

/// 40 hexadecimal digits. A node generates a new id at each start and each rejoin.
pub type NodeId = String;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct NodeAddress {
    pub host: String,
    pub port: u16,
}

/// Redis Cluster's format, which has no brackets around an IPv6 address.
impl fmt::Display for NodeAddress {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}:{}", self.host, self.port)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ClusterNode {
    pub id: NodeId,
    /// The address for clients.
    pub address: NodeAddress,
    /// The address for other nodes.
    pub bus: NodeAddress,
    /// The HTTP port on the host of `bus`, or 0 if HTTP is disabled.
    pub http_port: u16,
    /// The failure domain: nodes with the same value are assumed to fail together.
    pub machine: String,
    pub shard: u64,
    pub is_primary: bool,
    pub is_leaving: bool,
}

/// An inclusive range of slots that belong to one shard.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SlotRange {
    pub first: u16,
    pub last: u16,
    pub shard: u64,
    /// The epoch at which these slots last started empty. Keys from earlier epochs must not be served.
    #[serde(rename = "born")]
    pub created_epoch: u64,
}

/// Slots that are being copied to another shard. The source owns them until it has sealed the migration.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SlotMigration {
    pub id: u64,
    pub from: NodeId,
    pub to: NodeId,
    pub slots: SlotSet,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Topology {
    /// Distinguishes this cluster from an earlier one with the same name.
    #[serde(rename = "founder")]
    pub cluster_id: NodeId,
    pub epoch: u64,
    /// The last id that was allocated to a shard or a migration.
    #[serde(rename = "serial")]
    pub last_id: u64,
    /// Oldest first.
    pub nodes: Vec<ClusterNode>,
    /// Sorted by slot. They cover every slot, unless there is no node.
    pub spans: Vec<SlotRange>,
    pub moves: Vec<SlotMigration>,
}

impl Topology {
    pub fn with_single_node(node: ClusterNode) -> Self {
        let spans = vec![SlotRange { first: 0, last: SLOT_COUNT - 1, shard: 1, created_epoch: 1 }];
        let cluster_id = node.id.clone();
        let nodes = vec![ClusterNode { shard: 1, is_primary: true, ..node }];
        Self { cluster_id, epoch: 1, last_id: 1, nodes, spans, moves: Vec::new() }
    }

    pub fn find_node(&self, node_id: &str) -> Option<&ClusterNode> {
        self.nodes.iter().find(|node| node.id == node_id)
    }

    pub fn iter_primaries(&self) -> impl Iterator<Item = &ClusterNode> {
        self.nodes.iter().filter(|node| node.is_primary)
    }

    pub fn find_primary(&self, shard: u64) -> Option<&ClusterNode> {
        self.iter_primaries().find(|node| node.shard == shard)
    }

    pub fn iter_replicas(&self, shard: u64) -> impl Iterator<Item = &ClusterNode> {
        self.nodes.iter().filter(move |node| node.shard == shard && !node.is_primary)
    }

    pub fn find_slot_owner(&self, slot: u16) -> Option<&ClusterNode> {
        self.find_primary(self.spans.get(self.spans.partition_point(|range| range.last < slot))?.shard)
    }

    pub fn get_shard_slots(&self, shard: u64) -> SlotSet {
        self.select_slots(|range| range.shard == shard)
    }

    pub fn select_slots(&self, predicate: impl Fn(&SlotRange) -> bool) -> SlotSet {
        self.spans
            .iter()
            .filter(|range| predicate(range))
            .flat_map(|range| range.first..=range.last)
            .collect()
    }

    /// Returns the maximal ranges of slots that have one shard, as (first slot, last slot, shard).
    pub fn iter_slot_ranges(&self) -> impl Iterator<Item = (u16, u16, u64)> {
        let shard_ranges = self.spans.chunk_by(|a, b| a.shard == b.shard);
        shard_ranges.map(|ranges| (ranges[0].first, ranges[ranges.len() - 1].last, ranges[0].shard))
    }
}
