//! A deterministic simulation of nodes, etcd and the network between them, on a virtual clock.

use std::collections::BTreeMap;
use std::io;

use super::machine::{Membership, MembershipAction, MembershipEvent, MembershipTask};
use super::{LEASE_TTL_MS, POLL_INTERVAL_MS};
use crate::cluster::state::TopologyView;
use crate::cluster::topology::{ClusterNode, NodeAddress, NodeId, NodeStatus, SLOT_COUNT, Topology};
use crate::cluster::transport::{EtcdSnapshot, Message};

const REQUEST_TIMEOUT_MS: u64 = 1_000;

#[derive(Clone, Default)]
pub struct EtcdData {
    revision: i64,
    topology_revision: i64,
    pub topology: Topology,
    lease_expiry_ms: BTreeMap<i64, u64>,
    statuses: BTreeMap<NodeId, (i64, NodeStatus)>,
}

pub struct SimulatedNode {
    membership: Membership,
    pub view: TopologyView,
    serves_until_ms: u64,
    pub status: NodeStatus,
    /// One bit for each of 64 evenly spaced slots that the node would serve as primary.
    primary_slot_mask: u64,
    pub paused_until_ms: u64,
    pub etcd_blocked_until_ms: u64,
    /// Until this time, the node reaches only the other partitioned nodes.
    pub partitioned_until_ms: u64,
    pub warnings: Vec<String>,
}

enum ScheduledWork {
    Execute(MembershipTask),
    Deliver(MembershipEvent),
}

#[derive(Default)]
pub struct Simulation {
    pub seed: u64,
    pub rng: fastrand::Rng,
    pub now_ms: u64,
    /// Keyed by process id. An id is never reused.
    pub processes: BTreeMap<u64, SimulatedNode>,
    pub etcd: EtcdData,
    /// Until this time, etcd applies some requests whose responses are lost.
    pub etcd_lossy_until_ms: u64,
    pub is_password_rejected: bool,
    pub etcd_request_count: usize,
    /// Set by the one case that no protocol can distinguish from a crash; see [`Self::check_hidden_nodes`].
    pub is_split_possible: bool,
    etcd_down_until_ms: u64,
    replica_count: usize,
    /// Keyed by due time and sequence number. Each value includes its process id.
    work_queue: BTreeMap<(u64, u64), (u64, ScheduledWork)>,
    sequence_number: u64,
}

impl SimulatedNode {
    fn update_primary_slots(&mut self) {
        let TopologyView { node_id, topology } = &self.view;
        let sealed_ids = &mut self.status.sealed_migration_ids;
        sealed_ids.retain(|&sealed_id| topology.moves.iter().any(|migration| migration.id == sealed_id));
        let is_served = |slot| {
            topology.find_slot_owner(slot).is_some_and(|owner| owner.id == *node_id)
                && !topology
                    .moves
                    .iter()
                    .any(|migration| sealed_ids.contains(&migration.id) && migration.slots.contains(slot))
        };
        self.primary_slot_mask =
            (0..64).filter(|bit| is_served(bit * (SLOT_COUNT / 64))).map(|bit| 1 << bit).sum();
    }
}

impl Simulation {
    pub fn new(seed: u64, replica_count: usize) -> Self {
        Self { seed, rng: fastrand::Rng::with_seed(seed), replica_count, ..Self::default() }
    }

    /// Starts a node with the client port `port`, and returns its process id.
    pub fn start_node(&mut self, port: u16) -> u64 {
        self.sequence_number += 1;
        let process_id = self.sequence_number;
        let node = ClusterNode {
            id: format!("node{process_id}"),
            address: NodeAddress { host: String::new(), port },
            ..ClusterNode::default()
        };
        let process = SimulatedNode {
            view: TopologyView { node_id: node.id.clone(), ..TopologyView::default() },
            membership: Membership::new(node, self.replica_count, self.rng.u64(..)),
            serves_until_ms: 0,
            status: NodeStatus::default(),
            primary_slot_mask: 0,
            paused_until_ms: 0,
            etcd_blocked_until_ms: 0,
            partitioned_until_ms: 0,
            warnings: Vec::new(),
        };
        self.processes.insert(process_id, process);
        self.schedule_work(0, process_id, ScheduledWork::Deliver(MembershipEvent::Started));
        process_id
    }

    pub fn restart_node(&mut self, process_id: u64) {
        let process = self.processes.remove(&process_id).unwrap();
        self.start_node(process.membership.own_node.address.port);
    }

    /// Stops etcd for `duration_ms`, and replaces its data with `backup` if there is one.
    pub fn restart_etcd(&mut self, duration_ms: u64, backup: Option<EtcdData>) {
        self.expire_leases();
        if let Some(backup) = backup {
            self.etcd = backup;
        }
        self.etcd_down_until_ms = self.etcd_down_until_ms.max(self.now_ms + duration_ms);
        // A new etcd leader resets every lease to its full TTL.
        for expiry_ms in self.etcd.lease_expiry_ms.values_mut() {
            *expiry_ms = self.etcd_down_until_ms + LEASE_TTL_MS;
        }
    }

    /// Advances the clock, and asserts after each event that no slot has two serving primaries.
    pub fn run_for(&mut self, duration_ms: u64) {
        let end_ms = self.now_ms + duration_ms;
        while let Some(entry) = self.work_queue.first_entry().filter(|entry| entry.key().0 <= end_ms) {
            let ((due_ms, _), (process_id, work)) = entry.remove_entry();
            self.now_ms = due_ms;
            let Some(process) = self.processes.get(&process_id) else { continue };
            match work {
                _ if due_ms < process.paused_until_ms => {
                    let delay_ms = process.paused_until_ms - due_ms + self.rng.u64(..5);
                    self.schedule_work(delay_ms, process_id, work);
                }
                ScheduledWork::Execute(task) => {
                    let (delay_ms, event) = self.execute_task(process_id, task);
                    let latency_ms = self.rng.u64(1..20);
                    self.schedule_work(delay_ms + latency_ms, process_id, ScheduledWork::Deliver(event));
                }
                ScheduledWork::Deliver(event) => _ = self.deliver_event(process_id, event),
            }
            let slot_count: u32 = self.iter_served_slots().map(u64::count_ones).sum();
            assert!(
                self.is_split_possible || slot_count == self.get_served_slots().count_ones(),
                "seed {}: a slot has two primaries at {due_ms} ms",
                self.seed
            );
        }
        self.now_ms = end_ms;
    }

    fn iter_served_slots(&self) -> impl Iterator<Item = u64> {
        let serving_processes =
            self.processes.values().filter(|process| self.now_ms < process.serves_until_ms);
        serving_processes.map(|process| process.primary_slot_mask)
    }

    pub fn get_served_slots(&self) -> u64 {
        self.iter_served_slots().fold(0, |served_slots, slots| served_slots | slots)
    }

    /// Returns true if every process is a serving member of etcd's topology, and no slot is migrating.
    pub fn is_converged(&self) -> bool {
        let topology = &self.etcd.topology;
        topology.nodes.len() == self.processes.len()
            && topology.moves.is_empty()
            && self.get_served_slots() == u64::MAX
            && self.processes.values().all(|process| {
                *process.view.topology == *topology
                    && process.view.find_local_node().is_some()
                    && self.now_ms < process.serves_until_ms
            })
    }

    fn schedule_work(&mut self, delay_ms: u64, process_id: u64, work: ScheduledWork) {
        self.sequence_number += 1;
        self.work_queue.insert((self.now_ms + delay_ms, self.sequence_number), (process_id, work));
    }

    /// Returns the response, if `event` is a peer's request.
    fn deliver_event(&mut self, process_id: u64, event: MembershipEvent) -> Option<Message> {
        let mut response = None;
        for action in self.processes.get_mut(&process_id)?.membership.handle_event(self.now_ms, event) {
            let process = self.processes.get_mut(&process_id)?;
            match action {
                MembershipAction::Start(task) => {
                    let delay_ms = match task {
                        MembershipTask::WaitForPoll { delay_ms } => delay_ms,
                        MembershipTask::WaitForPeerLeaseTimer => POLL_INTERVAL_MS / 2,
                        _ => self.rng.u64(1..20),
                    };
                    self.schedule_work(delay_ms, process_id, ScheduledWork::Execute(task));
                }
                MembershipAction::Respond(message) => response = Some(message),
                MembershipAction::Announce(nodes, topology) => {
                    for node in nodes {
                        if let Some(peer_process_id) =
                            self.find_reachable_peer(process_id, &node).filter(|_| self.rng.bool())
                        {
                            self.schedule_work(
                                5,
                                peer_process_id,
                                ScheduledWork::Deliver(MembershipEvent::TopologyAnnounced(topology.clone())),
                            );
                        }
                    }
                }
                MembershipAction::PublishView(view) => {
                    process.view = view;
                    process.update_primary_slots();
                }
                MembershipAction::SetServesUntil(time_ms) => process.serves_until_ms = time_ms,
                MembershipAction::LogWarning(message) => process.warnings.push(message),
                MembershipAction::Exit(result) => {
                    assert_eq!(result, Ok(()));
                    self.restart_node(process_id);
                }
                MembershipAction::SetStableContactTime(_)
                | MembershipAction::SetLeaseTtl(_)
                | MembershipAction::LogInfo(_) => {}
            }
        }
        response
    }

    fn find_reachable_peer(&self, process_id: u64, node: &ClusterNode) -> Option<u64> {
        let (&peer_process_id, peer) =
            self.processes.iter().find(|(_, process)| process.view.node_id == node.id)?;
        let is_partitioned = |process: &SimulatedNode| self.now_ms < process.partitioned_until_ms;
        let is_reachable = self.now_ms >= peer.paused_until_ms
            && is_partitioned(peer) == is_partitioned(&self.processes[&process_id]);
        is_reachable.then_some(peer_process_id)
    }

    /// Returns the task's result, and its delay beyond the network's latency.
    fn execute_task(&mut self, process_id: u64, task: MembershipTask) -> (u64, MembershipEvent) {
        let get_delay_ms = |is_complete: bool| if is_complete { 0 } else { REQUEST_TIMEOUT_MS };
        match task {
            MembershipTask::WaitForPoll { .. } => {
                let process = self.processes.get_mut(&process_id).unwrap();
                let mut migrations = process.view.topology.moves.iter();
                let sealed_ids = &mut process.status.sealed_migration_ids;
                if let Some(migration) = migrations.find(|migration| {
                    migration.from == process.view.node_id && !sealed_ids.contains(&migration.id)
                }) {
                    sealed_ids.push(migration.id);
                    process.update_primary_slots();
                }
                (0, MembershipEvent::PollDue(process.status.clone()))
            }
            MembershipTask::WaitForPeerLeaseTimer => (0, MembershipEvent::PeerLeaseTimerFired),
            MembershipTask::Probe { member, .. } => {
                let result = self
                    .find_reachable_peer(process_id, &member)
                    .map(drop)
                    .ok_or(io::ErrorKind::TimedOut.into());
                (get_delay_ms(result.is_ok()), MembershipEvent::ProbeFinished(result))
            }
            MembershipTask::QueryOffsets(proposal) => {
                let nodes = proposal.offset_queries.iter().map(|(node, _)| node);
                let reachable_nodes =
                    nodes.filter(|node| self.find_reachable_peer(process_id, node).is_some());
                let responses: BTreeMap<_, _> = reachable_nodes
                    .map(|node| (node.id.clone(), Message::ReplicationOffset(Some(1))))
                    .collect();
                (
                    get_delay_ms(responses.len() == proposal.offset_queries.len()),
                    MembershipEvent::OffsetsReceived(proposal, responses),
                )
            }
            MembershipTask::RequestPeerLeases(request) => {
                let mut responses = BTreeMap::new();
                for node in &request.peers {
                    if let Some(peer_process_id) = self.find_reachable_peer(process_id, node) {
                        let requester_id = self.processes[&process_id].view.node_id.clone();
                        let event = MembershipEvent::PeerLeaseRequested {
                            requester_id,
                            epoch: request.epoch,
                            is_serving: request.is_serving,
                        };
                        responses
                            .insert(node.id.clone(), self.deliver_event(peer_process_id, event).unwrap());
                    }
                }
                (
                    get_delay_ms(responses.len() == request.peers.len()),
                    MembershipEvent::PeerLeasesReceived(request, responses),
                )
            }
            _ => self.send_etcd_request(process_id, task),
        }
    }

    fn send_etcd_request(&mut self, process_id: u64, task: MembershipTask) -> (u64, MembershipEvent) {
        let create_failure = |kind: io::ErrorKind| MembershipEvent::EtcdFailed(kind.into());
        self.etcd_request_count += 1;
        if self.is_password_rejected {
            return (0, create_failure(io::ErrorKind::PermissionDenied));
        }
        if self.now_ms < self.etcd_down_until_ms {
            return (0, create_failure(io::ErrorKind::ConnectionRefused));
        }
        if self.now_ms >= self.processes[&process_id].etcd_blocked_until_ms {
            let event = self.apply_etcd_request(process_id, task);
            let is_write = matches!(event, MembershipEvent::TopologyWritten(_));
            if self.now_ms >= self.etcd_lossy_until_ms || (!is_write && self.rng.u8(..40) > 0) {
                return (0, event);
            }
        }
        (REQUEST_TIMEOUT_MS, create_failure(io::ErrorKind::TimedOut))
    }

    fn expire_leases(&mut self) {
        let EtcdData { lease_expiry_ms, statuses, .. } = &mut self.etcd;
        lease_expiry_ms.retain(|_, expiry_ms| self.now_ms < *expiry_ms);
        statuses.retain(|_, (lease_id, _)| lease_expiry_ms.contains_key(lease_id));
    }

    fn apply_etcd_request(&mut self, process_id: u64, task: MembershipTask) -> MembershipEvent {
        self.expire_leases();
        let etcd = &mut self.etcd;
        match task {
            MembershipTask::GrantLease => {
                let lease_id = self.rng.i64(1..);
                etcd.lease_expiry_ms.insert(lease_id, self.now_ms + LEASE_TTL_MS);
                MembershipEvent::LeaseGranted { lease_id, ttl_ms: LEASE_TTL_MS }
            }
            MembershipTask::RenewLease(lease_id) => {
                etcd.lease_expiry_ms
                    .entry(lease_id)
                    .and_modify(|expiry_ms| *expiry_ms = self.now_ms + LEASE_TTL_MS);
                MembershipEvent::LeaseRenewed { is_alive: etcd.lease_expiry_ms.contains_key(&lease_id) }
            }
            MembershipTask::PutStatus { lease_id, .. } if !etcd.lease_expiry_ms.contains_key(&lease_id) => {
                MembershipEvent::EtcdFailed(io::ErrorKind::NotFound.into())
            }
            MembershipTask::PutStatus { node_id, lease_id, status } => {
                etcd.revision += 1;
                etcd.statuses.insert(node_id, (lease_id, status));
                MembershipEvent::StatusWritten
            }
            MembershipTask::ReadSnapshot { known_revision, node_ids } => {
                let revision = etcd.topology_revision;
                let is_complete = node_ids.is_empty() || revision != known_revision;
                let statuses = etcd.statuses.iter().filter(|(id, _)| is_complete || node_ids.contains(id));
                let statuses = statuses.map(|(id, (_, status))| (id.clone(), status.clone())).collect();
                let topology = (revision != known_revision && revision != 0).then(|| etcd.topology.clone());
                MembershipEvent::SnapshotRead(EtcdSnapshot { statuses, is_complete, revision, topology })
            }
            MembershipTask::WriteTopology(topology_write) => {
                if topology_write.revision != etcd.topology_revision
                    || topology_write.removed_ids.iter().any(|id| etcd.statuses.contains_key(id))
                {
                    return MembershipEvent::WriteConflicted;
                }
                etcd.revision += 1;
                etcd.topology_revision = etcd.revision;
                etcd.topology = topology_write.topology.clone();
                self.check_hidden_nodes(process_id);
                MembershipEvent::TopologyWritten(topology_write)
            }
            _ => unreachable!("the task is not a request to etcd"),
        }
    }

    /// Detects the documented exception to safety: process `writer_id` has written a new epoch, while an injected
    /// fault disconnected from etcd every node with newer state. Those are the nodes with a newer topology, or at a
    /// bootstrap the previous members.
    fn check_hidden_nodes(&mut self, writer_id: u64) {
        let writer_view = &self.processes[&writer_id].view;
        if self.etcd.topology.epoch == writer_view.topology.epoch {
            return;
        }
        let mut newer_processes = (self.processes.values())
            .filter(|SimulatedNode { view, .. }| {
                view.topology.epoch > writer_view.topology.epoch
                    || (writer_view.find_local_node().is_none() && view.find_local_node().is_some())
            })
            .peekable();
        let was_hidden = |process: &SimulatedNode| {
            let fault_end_ms = process.paused_until_ms.max(process.etcd_blocked_until_ms);
            fault_end_ms > 0 && self.now_ms < fault_end_ms + LEASE_TTL_MS
        };
        self.is_split_possible |= newer_processes.peek().is_some() && newer_processes.all(was_hidden);
    }
}
