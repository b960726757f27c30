//! Peer leases, with which a node serves while etcd is unavailable. The grantor of one does not remove the
//! holder from the topology until it expires.

use std::collections::{BTreeMap, BTreeSet};

use super::LEASE_TTL_MS;
use super::machine::{Membership, MembershipAction, MembershipTask};
use crate::cluster::topology::{ClusterNode, NodeId, Topology};
use crate::cluster::transport::{EtcdSnapshot, Message};

/// Peer leases are requested once the last read of etcd is this old, and each is renewed at this age.
const RENEWAL_AGE_MS: u64 = 1_200;

#[derive(Default)]
pub(super) struct PeerLeases {
    /// The expiry time of each lease that this node has granted.
    granted_expiry_ms: BTreeMap<NodeId, u64>,
    /// The request time of each lease that this node holds, all under the current topology.
    received_request_ms: BTreeMap<NodeId, u64>,
    /// The epoch on which this node may have based a topology with different members.
    unknown_outcome_epoch: Option<u64>,
    /// The members without an etcd lease at the last read.
    unleased_ids: BTreeSet<NodeId>,
}

pub struct PeerLeaseRequest {
    pub peers: Vec<ClusterNode>,
    pub epoch: u64,
    pub is_serving: bool,
    requester_id: NodeId,
    sent_at_ms: u64,
}

impl PeerLeases {
    pub fn discard_received(&mut self) {
        self.received_request_ms.clear();
    }

    pub fn grant_to_all(&mut self, topology: &Topology, now_ms: u64) {
        self.granted_expiry_ms
            .extend(topology.nodes.iter().map(|node| (node.id.clone(), now_ms + LEASE_TTL_MS)));
    }

    pub fn record_unleased(&mut self, topology: &Topology, snapshot: &EtcdSnapshot) {
        let node_ids = topology.nodes.iter().map(|node| &node.id);
        self.unleased_ids = node_ids
            .filter(|id| snapshot.is_complete && !snapshot.statuses.contains_key(*id))
            .cloned()
            .collect();
        self.granted_expiry_ms.retain(|id, _| topology.find_node(id).is_some());
    }

    /// Returns true if `node_id` may be removed from the topology of `epoch`. No lease is granted in that epoch
    /// afterwards.
    pub fn try_mark_removable(&mut self, node_id: &str, epoch: u64, now_ms: u64) -> bool {
        let is_removable =
            self.granted_expiry_ms.get(node_id).is_none_or(|&expires_at_ms| expires_at_ms <= now_ms);
        if is_removable {
            self.mark_write_outcome_unknown(epoch);
        }
        is_removable
    }

    pub fn mark_write_outcome_unknown(&mut self, epoch: u64) {
        self.unknown_outcome_epoch = Some(epoch);
    }
}

impl Membership {
    /// Returns true if a write of this node may have changed the members. Until it reads a later epoch, it neither
    /// grants peer leases nor relies on them.
    pub(super) fn is_write_outcome_unknown(&self) -> bool {
        self.peer_leases.unknown_outcome_epoch == Some(self.topology.epoch)
    }

    fn has_recent_read(&self) -> bool {
        self.etcd.last_read_ms.is_some_and(|read_ms| self.now_ms < read_ms + RENEWAL_AGE_MS)
    }

    pub(super) fn grant_peer_lease(&mut self, requester_id: NodeId, epoch: u64, is_serving: bool) {
        // A node that has no etcd lease and lacks some peer lease would otherwise keep slots that it cannot serve.
        let is_unleased =
            !is_serving && self.peer_leases.unleased_ids.contains(&requester_id) && self.has_recent_read();
        let is_granted = self.topology.find_node(&requester_id).is_some()
            && !is_unleased
            && !self.is_write_outcome_unknown();
        if is_granted {
            self.peer_leases.granted_expiry_ms.insert(requester_id, self.now_ms + LEASE_TTL_MS);
        }
        let newer_topology = (self.topology.epoch > epoch).then(|| (*self.topology).clone());
        self.actions
            .push(MembershipAction::Respond(Message::PeerLeaseResponse { is_granted, newer_topology }));
    }

    /// Requests the peer leases that are due. Also runs while contact with etcd is not stable yet, because a
    /// response contains the peer's topology if that is newer.
    pub(super) fn request_peer_leases(&mut self) {
        if !self.is_in_topology() || (self.is_serving() && self.has_recent_read() && self.is_etcd_stable()) {
            return self.start_task(MembershipTask::WaitForPeerLeaseTimer);
        }
        let is_due = |node: &&ClusterNode| {
            let requested_at_ms = self.peer_leases.received_request_ms.get(&node.id);
            requested_at_ms.is_none_or(|&time_ms| time_ms + RENEWAL_AGE_MS <= self.now_ms)
        };
        self.start_task(MembershipTask::RequestPeerLeases(PeerLeaseRequest {
            peers: self.iter_peers().filter(is_due).cloned().collect(),
            epoch: self.topology.epoch,
            is_serving: self.is_serving(),
            requester_id: self.own_node.id.clone(),
            sent_at_ms: self.now_ms,
        }));
    }

    pub(super) fn handle_peer_leases(
        &mut self,
        request: &PeerLeaseRequest,
        responses: BTreeMap<NodeId, Message>,
    ) {
        self.start_task(MembershipTask::WaitForPeerLeaseTimer);
        let mut grantor_ids = Vec::new();
        for (peer_id, response) in responses {
            match response {
                Message::PeerLeaseResponse { newer_topology: Some(topology), .. } => {
                    self.adopt_if_newer(topology)
                }
                Message::PeerLeaseResponse { is_granted: true, .. } => grantor_ids.push(peer_id),
                _ => {}
            }
        }
        if request.requester_id != self.own_node.id
            || request.epoch != self.topology.epoch
            || self.is_write_outcome_unknown()
        {
            return;
        }
        self.peer_leases
            .received_request_ms
            .extend(grantor_ids.into_iter().map(|peer_id| (peer_id, request.sent_at_ms)));
        // `None`, for a missing lease, is the minimum.
        let oldest_request_ms =
            self.iter_peers().map(|node| self.peer_leases.received_request_ms.get(&node.id).copied()).min();
        // A node without peers cannot detect that it was replaced during a pause, so it may only continue serving.
        if let Some(oldest_request_ms) =
            oldest_request_ms.unwrap_or(request.is_serving.then_some(request.sent_at_ms))
        {
            self.extend_serving(oldest_request_ms);
        }
    }

    fn iter_peers(&self) -> impl Iterator<Item = &ClusterNode> {
        self.topology.nodes.iter().filter(|node| node.id != self.own_node.id)
    }
}
