//! The membership state machine, and its polling round: renew the lease, publish the status, read the snapshot,
//! and then join or coordinate.
//!
//! Two sequences of [`MembershipTask`]s run concurrently, each with one task in flight: the polling rounds and the peer
//! lease renewals.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::sync::Arc;

use super::coordinator::{TopologyProposal, TopologyWrite};
use super::peer_lease::{PeerLeaseRequest, PeerLeases};
use super::{LEASE_TTL_MS, LEASE_VALIDITY_MS, POLL_INTERVAL_MS};
use crate::cluster::state::TopologyView;
use crate::cluster::topology::{ClusterNode, NodeId, NodeStatus, Topology};
use crate::cluster::transport::{EtcdSnapshot, Message};

/// A longer interval between two reads, as in a paused process, could hide a restore of etcd.
const MAX_READ_INTERVAL_MS: u64 = 2_000;
const MIN_RETRY_DELAY_MS: u64 = 250;
const MAX_RETRY_DELAY_MS: u64 = 8_000;
/// Shorter than the `LEASE_TTL_MS` for which a new node waits before it bootstraps a cluster in an empty etcd.
const MAX_MEMBER_RETRY_DELAY_MS: u64 = 2_000;
/// Bounds the distinct errors that are logged during one failure.
const MAX_LOGGED_ERRORS: usize = 16;

/// An asynchronous operation, whose completion is an [`MembershipEvent`]. A request to etcd may end in
/// [`MembershipEvent::EtcdFailed`] instead.
pub enum MembershipTask {
    /// Ends early if the local status changes, but not before the reconciler has applied the node's current id.
    WaitForPoll {
        delay_ms: u64,
    },
    GrantLease,
    RenewLease(i64),
    PutStatus {
        node_id: NodeId,
        lease_id: i64,
        status: NodeStatus,
    },
    ReadSnapshot {
        known_revision: i64,
        node_ids: Vec<NodeId>,
    },
    WriteTopology(TopologyWrite),
    /// Tests the links between `own_node` and `member` in both directions.
    Probe {
        own_node: ClusterNode,
        member: ClusterNode,
    },
    QueryOffsets(TopologyProposal),
    WaitForPeerLeaseTimer,
    RequestPeerLeases(PeerLeaseRequest),
}

pub enum MembershipEvent {
    Started,
    /// Contains the node's local status, without `candidate`.
    PollDue(NodeStatus),
    LeaseGranted {
        lease_id: i64,
        ttl_ms: u64,
    },
    LeaseRenewed {
        is_alive: bool,
    },
    StatusWritten,
    SnapshotRead(EtcdSnapshot),
    TopologyWritten(TopologyWrite),
    /// A condition of the write did not hold.
    WriteConflicted,
    EtcdFailed(io::Error),
    ProbeFinished(io::Result<()>),
    /// Contains only the responses that arrived before the timeout, as does `PeerLeasesReceived`.
    OffsetsReceived(TopologyProposal, BTreeMap<NodeId, Message>),
    PeerLeaseTimerFired,
    PeerLeasesReceived(PeerLeaseRequest, BTreeMap<NodeId, Message>),
    PeerLeaseRequested {
        requester_id: NodeId,
        epoch: u64,
        is_serving: bool,
    },
    TopologyAnnounced(Topology),
}

/// The driver executes actions in order.
pub enum MembershipAction {
    Start(MembershipTask),
    /// Responds to the peer whose request was the event.
    Respond(Message),
    /// Sends the topology to the nodes, so that they need not wait for their next poll.
    Announce(Vec<ClusterNode>, Topology),
    PublishView(TopologyView),
    SetServesUntil(u64),
    /// The start of the latest round in which etcd's contact was stable.
    SetStableContactTime(u64),
    SetLeaseTtl(u64),
    LogInfo(String),
    LogWarning(String),
    /// The node has left the cluster, or else has a fatal error.
    Exit(Result<(), String>),
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum MembershipPhase {
    /// The node has not verified its links to a member yet.
    Probing,
    /// Its status requests admission from the coordinator.
    Candidate,
    /// Some topology has listed its id.
    Member,
}

/// The node's cached copy of the etcd state. A loss of contact with etcd resets it.
#[derive(Default)]
pub(super) struct EtcdState {
    /// The modification revision and the epoch of the stored topology; both are 0 if there is none.
    pub revision: i64,
    epoch: u64,
    published_status: Option<NodeStatus>,
    /// An older member with a lease. While it has one, this node reads only that status and its own.
    coordinator_id: Option<NodeId>,
    pub last_read_ms: Option<u64>,
    /// The time at which contact with etcd will have been uninterrupted for `LEASE_TTL_MS`.
    stable_at_ms: u64,
}

#[derive(Default)]
struct PollRound {
    started_ms: u64,
    /// The epoch known at `started_ms`. A read in this round returns a lower one only if etcd has lost data.
    known_epoch: u64,
    status: NodeStatus,
}

pub struct Membership {
    pub(super) own_node: ClusterNode,
    pub(super) replica_count: usize,
    pub(super) phase: MembershipPhase,
    /// The newest topology that etcd is known to have accepted.
    pub(super) topology: Arc<Topology>,
    pub(super) serves_until_ms: u64,
    pub(super) etcd: EtcdState,
    pub(super) peer_leases: PeerLeases,
    /// The last proposal that changed nothing, which need not be planned again.
    pub(super) idle_proposal: Option<TopologyProposal>,
    /// The time of the current event.
    pub(super) now_ms: u64,
    pub(super) actions: Vec<MembershipAction>,
    lease_id: Option<i64>,
    round: PollRound,
    retry_delay_ms: u64,
    logged_errors: BTreeSet<String>,
    rng: fastrand::Rng,
}

impl Membership {
    /// `seed` determines the ids that the node takes when it rejoins.
    pub fn new(own_node: ClusterNode, replica_count: usize, seed: u64) -> Self {
        Self {
            own_node,
            replica_count,
            phase: MembershipPhase::Probing,
            topology: Arc::default(),
            serves_until_ms: 0,
            etcd: EtcdState::default(),
            peer_leases: PeerLeases::default(),
            idle_proposal: None,
            now_ms: 0,
            actions: Vec::new(),
            lease_id: None,
            round: PollRound::default(),
            retry_delay_ms: MIN_RETRY_DELAY_MS,
            logged_errors: BTreeSet::new(),
            rng: fastrand::Rng::with_seed(seed),
        }
    }

    pub fn get_lease_id(&self) -> Option<i64> {
        self.lease_id
    }

    /// `now_ms` must come from a monotonic clock that also advances while the process is paused.
    pub fn handle_event(&mut self, now_ms: u64, event: MembershipEvent) -> Vec<MembershipAction> {
        self.now_ms = now_ms;
        match event {
            MembershipEvent::Started => {
                self.schedule_poll(0);
                self.start_task(MembershipTask::WaitForPeerLeaseTimer);
            }
            MembershipEvent::PollDue(status) => self.start_round(status),
            MembershipEvent::LeaseGranted { lease_id, ttl_ms } => self.handle_new_lease(lease_id, ttl_ms),
            MembershipEvent::LeaseRenewed { is_alive: true } => self.publish_status(),
            MembershipEvent::LeaseRenewed { is_alive: false } => self.start_task(MembershipTask::GrantLease),
            MembershipEvent::StatusWritten => self.read_snapshot(),
            MembershipEvent::SnapshotRead(snapshot) => self.handle_snapshot(snapshot),
            MembershipEvent::TopologyWritten(topology_write) => self.handle_written_topology(topology_write),
            MembershipEvent::WriteConflicted => self.finish_round(self.get_fast_poll_interval_ms()),
            MembershipEvent::EtcdFailed(error) => {
                self.etcd = EtcdState::default();
                let max_delay_ms = if self.phase == MembershipPhase::Member {
                    MAX_MEMBER_RETRY_DELAY_MS
                } else {
                    MAX_RETRY_DELAY_MS
                };
                // Each attempt with a wrong password costs etcd a bcrypt hash.
                self.retry_delay_ms = match error.kind() {
                    io::ErrorKind::PermissionDenied => (self.retry_delay_ms * 2).min(max_delay_ms),
                    _ => MIN_RETRY_DELAY_MS,
                };
                self.fail_round(error.to_string());
            }
            MembershipEvent::ProbeFinished(result) => self.handle_probe_result(result),
            MembershipEvent::OffsetsReceived(proposal, responses) => self.handle_offsets(proposal, responses),
            MembershipEvent::PeerLeaseTimerFired => self.request_peer_leases(),
            MembershipEvent::PeerLeasesReceived(request, responses) => {
                self.handle_peer_leases(&request, responses)
            }
            MembershipEvent::PeerLeaseRequested { requester_id, epoch, is_serving } => {
                self.grant_peer_lease(requester_id, epoch, is_serving);
            }
            MembershipEvent::TopologyAnnounced(topology) => {
                self.adopt_if_newer(topology);
                self.actions.push(MembershipAction::Respond(Message::Ack));
            }
        }
        std::mem::take(&mut self.actions)
    }

    pub(super) fn start_task(&mut self, task: MembershipTask) {
        self.actions.push(MembershipAction::Start(task));
    }

    pub(super) fn is_in_topology(&self) -> bool {
        self.topology.find_node(&self.own_node.id).is_some()
    }

    pub(super) fn is_serving(&self) -> bool {
        self.now_ms < self.serves_until_ms
    }

    /// Returns true if the latest read followed one lease TTL of uninterrupted contact, and is recent.
    pub(super) fn is_etcd_stable(&self) -> bool {
        self.etcd.last_read_ms.is_some_and(|read_ms| {
            read_ms >= self.etcd.stable_at_ms && self.now_ms < read_ms + MAX_READ_INTERVAL_MS
        })
    }

    pub(super) fn extend_serving(&mut self, requested_at_ms: u64) {
        self.serves_until_ms = self.serves_until_ms.max(requested_at_ms + LEASE_VALIDITY_MS);
        self.actions.push(MembershipAction::SetServesUntil(self.serves_until_ms));
    }

    pub(super) fn adopt_if_newer(&mut self, topology: Topology) {
        if topology.cluster_id == self.topology.cluster_id && topology.epoch > self.topology.epoch {
            self.adopt_topology(topology);
        }
    }

    pub(super) fn adopt_topology(&mut self, topology: Topology) {
        self.topology = Arc::new(topology);
        self.peer_leases.discard_received();
        if self.phase != MembershipPhase::Member && self.is_in_topology() {
            self.phase = MembershipPhase::Member;
            // The other members may rely on peer leases from before this node was one of the grantors.
            self.peer_leases.grant_to_all(&self.topology, self.now_ms);
        }
        self.publish_view();
    }

    fn publish_view(&mut self) {
        let view = TopologyView { node_id: self.own_node.id.clone(), topology: Arc::clone(&self.topology) };
        self.actions.push(MembershipAction::PublishView(view));
    }

    fn start_round(&mut self, mut status: NodeStatus) {
        if self.phase == MembershipPhase::Member && !self.is_in_topology() {
            if !status.is_leaving {
                return self.rejoin_with_new_id();
            }
            self.actions
                .push(MembershipAction::LogInfo(format!("node {} has left the cluster", self.own_node.id)));
            return self.actions.push(MembershipAction::Exit(Ok(())));
        }
        status.candidate = (self.phase == MembershipPhase::Candidate).then(|| self.own_node.clone());
        self.round = PollRound { started_ms: self.now_ms, known_epoch: self.topology.epoch, status };
        self.start_task(self.lease_id.map_or(MembershipTask::GrantLease, MembershipTask::RenewLease));
    }

    fn handle_new_lease(&mut self, lease_id: i64, ttl_ms: u64) {
        if ttl_ms > LEASE_TTL_MS {
            self.actions.push(MembershipAction::LogWarning(format!(
                "etcd granted a lease TTL of {} s instead of {} s, so failover is delayed by that TTL; \
                 an --election-timeout of at most 2000 in etcd avoids this",
                ttl_ms / 1000,
                LEASE_TTL_MS / 1000
            )));
        }
        self.actions.push(MembershipAction::SetLeaseTtl(ttl_ms));
        self.lease_id = Some(lease_id);
        self.etcd = EtcdState::default();
        self.publish_status();
    }

    fn publish_status(&mut self) {
        match self.lease_id {
            Some(lease_id) if self.etcd.published_status.as_ref() != Some(&self.round.status) => {
                let status = self.round.status.clone();
                self.start_task(MembershipTask::PutStatus {
                    node_id: self.own_node.id.clone(),
                    lease_id,
                    status,
                });
            }
            _ => self.read_snapshot(),
        }
    }

    fn read_snapshot(&mut self) {
        let coordinator_id = self.etcd.coordinator_id.clone().filter(|_| !self.is_write_outcome_unknown());
        let node_ids = coordinator_id.map_or_default(|id| vec![id, self.own_node.id.clone()]);
        self.start_task(MembershipTask::ReadSnapshot { known_revision: self.etcd.revision, node_ids });
    }

    fn handle_snapshot(&mut self, mut snapshot: EtcdSnapshot) {
        if snapshot.revision != self.etcd.revision {
            self.etcd.revision = snapshot.revision;
            self.etcd.epoch = snapshot.topology.as_ref().map_or(0, |stored_topology| stored_topology.epoch);
        }
        if let Some(stored_topology) = snapshot.topology.take() {
            let is_diverged = stored_topology.cluster_id != self.topology.cluster_id
                || (stored_topology.epoch == self.topology.epoch && stored_topology != *self.topology);
            if !is_diverged {
                self.adopt_if_newer(stored_topology);
            } else if self.phase == MembershipPhase::Member {
                // Two histories cannot be merged. The one in etcd takes precedence.
                self.topology = Arc::new(stored_topology);
                return self.rejoin_with_new_id();
            } else {
                self.round.known_epoch = stored_topology.epoch;
                self.adopt_topology(stored_topology);
            }
        }
        self.etcd.published_status = snapshot.statuses.get(&self.own_node.id).cloned();
        let has_status = self.etcd.published_status.is_some();
        let is_rolled_back = self.etcd.epoch < self.round.known_epoch;
        let previous_read_ms = self.etcd.last_read_ms.replace(self.round.started_ms);
        if is_rolled_back
            || !has_status
            || previous_read_ms.is_none_or(|read_ms| self.now_ms >= read_ms + MAX_READ_INTERVAL_MS)
        {
            self.etcd.stable_at_ms = self.now_ms + LEASE_TTL_MS;
        }
        self.peer_leases.record_unleased(&self.topology, &snapshot);
        if self.is_etcd_stable() {
            self.actions.push(MembershipAction::SetStableContactTime(self.round.started_ms));
        }
        // A node that is still serving cannot have been removed, even if etcd has lost data.
        if has_status && self.is_in_topology() && (self.is_serving() || self.is_etcd_stable()) {
            self.extend_serving(self.round.started_ms);
        }
        if is_rolled_back {
            let message = format!(
                "etcd has lost data: restoring the topology of epoch {} over epoch {}",
                self.topology.epoch, self.etcd.epoch
            );
            self.log_error(message);
            self.start_write(Vec::new(), (*self.topology).clone());
        } else if !has_status || (self.phase == MembershipPhase::Member && !self.is_in_topology()) {
            self.finish_round(0);
        } else {
            self.select_role(snapshot);
        }
    }

    /// The coordinator is the oldest member with a lease.
    fn select_role(&mut self, snapshot: EtcdSnapshot) {
        if !snapshot.is_complete {
            let is_coordinator_expired =
                self.etcd.coordinator_id.take_if(|id| !snapshot.statuses.contains_key(id)).is_some();
            return self.finish_round(if is_coordinator_expired { 0 } else { POLL_INTERVAL_MS });
        }
        self.etcd.coordinator_id = None;
        let topology = Arc::clone(&self.topology);
        let leased_members: Vec<&ClusterNode> =
            topology.nodes.iter().filter(|node| snapshot.statuses.contains_key(&node.id)).collect();
        match leased_members.first() {
            Some(_) if self.phase != MembershipPhase::Member => self.join_cluster(&leased_members),
            Some(oldest_member)
                if oldest_member.id != self.own_node.id && !self.is_write_outcome_unknown() =>
            {
                self.etcd.coordinator_id = Some(oldest_member.id.clone());
                self.finish_round(POLL_INTERVAL_MS);
            }
            _ => self.propose_topology(snapshot.statuses),
        }
    }

    /// A node that its peers cannot reach would be assigned slots and never receive their keys, so it probes first.
    fn join_cluster(&mut self, leased_members: &[&ClusterNode]) {
        // After a crash and a restart, the node waits for the removal of its old id, and then takes that role.
        if let Some(node) = self.topology.nodes.iter().find(|node| node.address == self.own_node.address) {
            return self.fail_round(format!(
                "waiting for the removal of node {}, which has this node's address {}",
                node.id, node.address
            ));
        }
        match self.rng.choice(leased_members) {
            Some(&member) if self.phase == MembershipPhase::Probing => {
                self.start_task(MembershipTask::Probe {
                    own_node: self.own_node.clone(),
                    member: member.clone(),
                });
            }
            _ => self.finish_round(POLL_INTERVAL_MS),
        }
    }

    fn handle_probe_result(&mut self, result: io::Result<()>) {
        match result {
            Ok(()) => {
                self.phase = self.phase.max(MembershipPhase::Candidate);
                self.finish_round(0);
            }
            // The secret or the protocol version differs.
            Err(error)
                if matches!(error.kind(), io::ErrorKind::PermissionDenied | io::ErrorKind::Unsupported) =>
            {
                self.actions.push(MembershipAction::Exit(Err(error.to_string())));
            }
            Err(error) => self.fail_round(error.to_string()),
        }
    }

    /// The reconciler flushes the store when the id changes, and the next round waits for that.
    fn rejoin_with_new_id(&mut self) {
        let message =
            format!("node {} was removed from the topology; flushing and rejoining", self.own_node.id);
        self.actions.extend([MembershipAction::LogWarning(message), MembershipAction::SetServesUntil(0)]);
        let mut id_bytes = [0; 20];
        self.rng.fill(&mut id_bytes);
        let own_node = ClusterNode { id: hex::encode(id_bytes), ..self.own_node.clone() };
        *self = Self {
            topology: Arc::clone(&self.topology),
            actions: std::mem::take(&mut self.actions),
            ..Self::new(own_node, self.replica_count, self.rng.u64(..))
        };
        self.publish_view();
        self.schedule_poll(0);
    }

    pub(super) fn finish_round(&mut self, delay_ms: u64) {
        // Until the contact is stable, the failed write has not been retried.
        if self.is_etcd_stable() && !std::mem::take(&mut self.logged_errors).is_empty() {
            self.actions.push(MembershipAction::LogInfo("cluster control loop recovered".into()));
        }
        self.retry_delay_ms = MIN_RETRY_DELAY_MS;
        self.schedule_poll(delay_ms);
    }

    fn fail_round(&mut self, message: String) {
        self.log_error(message);
        self.schedule_poll(self.retry_delay_ms);
    }

    fn log_error(&mut self, message: String) {
        if self.logged_errors.len() < MAX_LOGGED_ERRORS && self.logged_errors.insert(message.clone()) {
            self.actions.push(MembershipAction::LogWarning(message));
        }
    }

    fn schedule_poll(&mut self, delay_ms: u64) {
        self.start_task(MembershipTask::WaitForPoll { delay_ms });
    }
}
