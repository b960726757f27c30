//! The cluster state that commands read.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{Notify, watch};

use super::membership::LEASE_TTL_MS;
use super::replication::ReplicaTracker;
use super::topology::{ClusterNode, NodeAddress, NodeId, SLOT_COUNT, SlotSet, Topology};
use super::transport::PublishQueue;
use crate::config::Config;
use crate::memory::MemoryBudget;
use crate::replication::EffectLog;

/// The time that a failover may take beyond the lease TTL.
const FAILOVER_MARGIN: Duration = Duration::from_secs(5);
const SLOT_PAUSE_TIMEOUT: Duration = Duration::from_secs(3);
/// A replica that has received no batch for this long stops serving reads. It exceeds the duration of a failover.
const MAX_REPLICA_STALENESS_MS: u64 = 5_000;

/// How this node handles requests for a slot.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SlotState {
    Redirect,
    Serve,
    /// This node is a replica for the slot.
    ServeReads,
    /// The slot's migration is cutting over, and requests wait for it.
    Paused,
}

/// The topology that is in effect on this node.
#[derive(Clone, Default)]
pub struct TopologyView {
    pub node_id: NodeId,
    pub topology: Arc<Topology>,
}

impl TopologyView {
    /// Returns true if this node's shard owns a slot.
    pub fn has_own_slots(&self) -> bool {
        let own_shard = self.find_local_node().map(|node| node.shard);
        self.topology.iter_slot_ranges().any(|(.., shard)| Some(shard) == own_shard)
    }

    pub fn find_local_node(&self) -> Option<&ClusterNode> {
        self.topology.find_node(&self.node_id)
    }

    /// Returns this node's primary, if this node is a replica.
    pub fn find_own_primary(&self) -> Option<&ClusterNode> {
        self.topology.find_primary(self.find_local_node().filter(|local_node| !local_node.is_primary)?.shard)
    }
}

pub struct ClusterState {
    /// Changed only while all workers are locked, so never during a command.
    slot_states: Box<[AtomicU8]>,
    /// On the store's clock. Until this time, this node's slots cannot be assigned to another node.
    pub(super) lease_valid_until_ms: AtomicU64,
    /// The TTL that etcd granted, which may exceed the requested one.
    pub(super) lease_ttl_ms: AtomicU64,
    pub(super) view: watch::Sender<TopologyView>,
    pub replicas: ReplicaTracker,
    pub(super) publish_queue: PublishQueue,
    /// On a replica that has completed a full sync: its primary, and the offset that it has applied.
    pub(super) replication_position: Mutex<Option<(NodeId, u64)>>,
    /// When the replica last applied a complete batch, on the store's clock; 0 before a full sync completes.
    pub(super) last_synced_at_ms: AtomicU64,
    /// The id of the link that delivered that batch, or 0 if the link has closed.
    pub(super) primary_link_id: AtomicU64,
    pub(super) is_leaving: AtomicBool,
    /// Signals that the node's status must be written to etcd.
    pub(super) status_changed: Notify,
}

impl ClusterState {
    /// Creates the state of a node that serves every slot without etcd, and otherwise none until it has joined.
    pub fn new(config: &Config, budget: &Arc<MemoryBudget>, effects: &Arc<EffectLog>) -> Arc<Self> {
        let node_id = generate_node_id();
        let is_standalone = config.cluster_etcd.is_empty();
        let local_node = ClusterNode {
            id: node_id.clone(),
            address: get_announced_address(config, ""),
            ..ClusterNode::default()
        };
        let (topology, slot_state) = if is_standalone {
            (Topology::with_single_node(local_node), SlotState::Serve)
        } else {
            (Topology::default(), SlotState::Redirect)
        };
        Arc::new(Self {
            slot_states: (0..SLOT_COUNT).map(|_| AtomicU8::new(slot_state as u8)).collect(),
            lease_valid_until_ms: AtomicU64::new(if is_standalone { u64::MAX } else { 0 }),
            lease_ttl_ms: AtomicU64::new(LEASE_TTL_MS),
            view: watch::Sender::new(TopologyView { node_id, topology: Arc::new(topology) }),
            replicas: ReplicaTracker::new(effects),
            publish_queue: PublishQueue::new(budget),
            replication_position: Mutex::default(),
            last_synced_at_ms: AtomicU64::new(0),
            primary_link_id: AtomicU64::new(0),
            is_leaving: AtomicBool::new(false),
            status_changed: Notify::new(),
        })
    }

    #[inline]
    pub fn get_slot_state(&self, slot: u16) -> SlotState {
        const STATES: [SlotState; 4] =
            [SlotState::Redirect, SlotState::Serve, SlotState::ServeReads, SlotState::Paused];
        STATES[usize::from(self.slot_states[usize::from(slot)].load(Relaxed) & 3)]
    }

    #[inline]
    pub fn lease_valid_until_ms(&self) -> u64 {
        self.lease_valid_until_ms.load(Relaxed)
    }

    /// Returns the time within which a failed primary is expected to be replaced.
    pub fn get_failover_timeout(&self) -> Duration {
        Duration::from_millis(self.lease_ttl_ms.load(Relaxed)) + FAILOVER_MARGIN
    }

    pub fn get_view(&self) -> TopologyView {
        self.view.borrow().clone()
    }

    /// Waits until `slot` is not [`SlotState::Paused`], for at most [`SLOT_PAUSE_TIMEOUT`].
    pub async fn wait_for_slot_unpaused(&self, slot: u16) {
        let mut view_receiver = self.view.subscribe();
        // The caller checks the slot's state again, also after a timeout.
        let _ = tokio::time::timeout(
            SLOT_PAUSE_TIMEOUT,
            view_receiver.wait_for(|_| self.get_slot_state(slot) != SlotState::Paused),
        )
        .await;
    }

    /// Waits until `node` has been removed from the topology. Never completes if the node is leaving voluntarily.
    pub async fn wait_for_node_removal(&self, node: &ClusterNode) {
        // The sender lives as long as `self`, so this cannot fail.
        let _ = self
            .view
            .subscribe()
            .wait_for(|view| !node.is_leaving && view.topology.find_node(&node.id).is_none())
            .await;
    }

    /// Returns the offset that this replica has applied, or `None` before its full sync completes.
    pub fn get_replica_offset(&self) -> Option<u64> {
        self.replication_position.lock().as_ref().map(|&(_, offset)| offset)
    }

    /// Returns true if this replica has completed a full sync and is recent enough to serve reads.
    #[inline]
    pub fn is_replica_fresh(&self, now_ms: u64) -> bool {
        now_ms < self.last_synced_at_ms.load(Relaxed) + MAX_REPLICA_STALENESS_MS
    }

    /// Returns true if this replica is fresh and connected to its primary.
    pub fn is_replication_link_up(&self, now_ms: u64) -> bool {
        self.is_replica_fresh(now_ms) && self.primary_link_id.load(Relaxed) != 0
    }

    /// Forwards `message` to the subscribers of `channel` on all other nodes.
    pub fn publish_message(&self, is_sharded: bool, channel: &[u8], message: &[u8]) {
        self.publish_queue.enqueue_message(is_sharded, channel, message);
    }

    /// Requests that this node migrate its slots to the other primaries, and then stop.
    pub fn request_leave(&self) -> Result<(), &'static str> {
        let view = self.get_view();
        if view.find_local_node().is_none() {
            return Err("this node has not joined a cluster");
        }
        if !view.topology.iter_primaries().any(|node| node.id != view.node_id && !node.is_leaving) {
            return Err("no other primary is available for slot migration");
        }
        self.is_leaving.store(true, Relaxed);
        self.status_changed.notify_one();
        Ok(())
    }

    /// Sets the state of `slots`. The caller must have locked all workers.
    pub(super) fn set_slot_states(&self, slots: &SlotSet, slot_state: SlotState) {
        for slot in slots.iter() {
            self.slot_states[usize::from(slot)].store(slot_state as u8, Relaxed);
        }
    }
}

pub(super) fn generate_node_id() -> NodeId {
    hex::encode(generate_random_bytes::<20>())
}

pub(super) fn generate_random_bytes<const N: usize>() -> [u8; N] {
    use ring::rand::{SecureRandom, SystemRandom};
    let mut bytes = [0; N];
    SystemRandom::new().fill(&mut bytes).expect("system random number generator failed");
    bytes
}

/// Returns the address announced to clients. An empty host means the address that the client connected to.
pub fn get_announced_address(config: &Config, own_host: &str) -> NodeAddress {
    let host = config.cluster_announce_ip.as_deref().unwrap_or(own_host).into();
    let own_port = if config.announces_tls() { config.tls_port } else { config.port };
    NodeAddress {
        host,
        port: Some(config.cluster_announce_port).filter(|&port| port != 0).unwrap_or(own_port),
    }
}
