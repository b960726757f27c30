//! Runs the state machine: executes its actions, and passes it their results and the peers' requests.

use std::io;
use std::net::TcpListener;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::sync::{Mutex, mpsc, watch};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tracing::{info, warn};

use super::machine::{Membership, MembershipAction, MembershipEvent, MembershipTask};
use super::rpc::{RpcClient, serve_peers};
use super::{LEASE_TTL_MS, POLL_INTERVAL_MS};
use crate::cluster::state::generate_random_bytes;
use crate::cluster::threads::{ClusterContext, wait_for_shutdown};
use crate::cluster::topology::{ClusterNode, NodeStatus};
use crate::cluster::transport::{EtcdClient, Message};

/// A node that has left the cluster redirects its clients for this long before it stops.
const DRAIN_PERIOD: Duration = Duration::from_secs(2);

struct MembershipDriver {
    context: Arc<ClusterContext>,
    etcd: Mutex<EtcdClient>,
    rpc: Arc<RpcClient>,
}

pub(in crate::cluster) async fn run_membership(
    context: Arc<ClusterContext>,
    etcd: EtcdClient,
    listener: TcpListener,
    own_node: ClusterNode,
    stop_receiver: watch::Receiver<bool>,
) {
    let own_node = ClusterNode { id: context.get_node_id(), ..own_node };
    let seed = u64::from_le_bytes(generate_random_bytes());
    let mut membership = Membership::new(own_node, context.bus.dialer.0.cluster_replicas, seed);
    let driver = Arc::new(MembershipDriver {
        context: Arc::clone(&context),
        etcd: Mutex::new(etcd),
        rpc: RpcClient::new(&context),
    });
    let (request_sender, mut request_receiver) = mpsc::unbounded_channel();
    let event_loop = async {
        let mut tasks = JoinSet::new();
        tasks.spawn(async { MembershipEvent::Started });
        loop {
            let (event, responder) = tokio::select! {
                Some(result) = tasks.join_next() => (result.expect("no task is aborted or panics"), None),
                Some((event, responder)) = request_receiver.recv() => (event, Some(responder)),
            };
            let response = driver.execute_actions(
                membership.handle_event(context.store.clock.get_time_ms(), event),
                &mut tasks,
            );
            if let Some((responder, response)) = responder.zip(response) {
                // This fails only if the peer's link has closed.
                let _ = tokio::sync::oneshot::Sender::send(responder, response);
            }
        }
    };
    tokio::select! {
        () = wait_for_shutdown(&context, stop_receiver) => {}
        () = event_loop => {}
        Err(error) = serve_peers(&context, listener, request_sender) => {
            context.stop_with_error(format!("cannot listen for other nodes: {error}"));
        }
    }
    if let Some(lease_id) = membership.get_lease_id() {
        // If this fails, the lease expires after its TTL.
        let _ = driver.etcd.lock().await.revoke_lease(lease_id).await;
    }
}

impl MembershipDriver {
    /// Executes `actions` in order, spawning into `tasks`. Returns the response to the peer, if `actions` has one.
    fn execute_actions(
        self: &Arc<Self>,
        actions: Vec<MembershipAction>,
        tasks: &mut JoinSet<MembershipEvent>,
    ) -> Option<Message> {
        let context = &self.context;
        let mut response = None;
        for action in actions {
            match action {
                MembershipAction::Start(task) => {
                    let driver = Arc::clone(self);
                    tasks.spawn(async move {
                        driver.execute_task(task).await.unwrap_or_else(MembershipEvent::EtcdFailed)
                    });
                }
                MembershipAction::Respond(message) => response = Some(message),
                MembershipAction::Announce(nodes, topology) => {
                    let requests = nodes.into_iter().map(|node| (node, Message::Announce(topology.clone())));
                    tokio::spawn(Arc::clone(&self.rpc).send_requests(requests.collect()));
                }
                MembershipAction::PublishView(view) => _ = context.latest_view.send_replace(view),
                MembershipAction::SetServesUntil(time_ms) => {
                    context.cluster.lease_valid_until_ms.store(time_ms, Relaxed)
                }
                MembershipAction::SetStableContactTime(time_ms) => {
                    context.etcd_contact_ms.store(time_ms, Relaxed)
                }
                MembershipAction::SetLeaseTtl(ttl_ms) => context.cluster.lease_ttl_ms.store(ttl_ms, Relaxed),
                MembershipAction::LogInfo(message) => info!("{message}"),
                MembershipAction::LogWarning(message) => warn!("{message}"),
                MembershipAction::Exit(Err(message)) => context.stop_with_error(message),
                MembershipAction::Exit(Ok(())) => {
                    let context = Arc::clone(context);
                    tokio::spawn(async move {
                        sleep(DRAIN_PERIOD).await;
                        context.executor.stop_server();
                    });
                }
            }
        }
        response
    }

    /// Runs `task` and returns its completion event. Fails only if a request to etcd fails.
    async fn execute_task(&self, task: MembershipTask) -> io::Result<MembershipEvent> {
        let cluster = &self.context.cluster;
        let rpc = Arc::clone(&self.rpc);
        Ok(match task {
            MembershipTask::WaitForPoll { delay_ms } => {
                let _ = timeout(Duration::from_millis(delay_ms), cluster.status_changed.notified()).await;
                let own_id = self.context.get_node_id();
                // The sender lives as long as `cluster`, so this cannot fail.
                let _ = cluster.view.subscribe().wait_for(|view| view.node_id == own_id).await;
                MembershipEvent::PollDue(NodeStatus {
                    candidate: None,
                    sealed_migration_ids: self.context.sealed_migration_ids.lock().clone(),
                    is_leaving: cluster.is_leaving.load(Relaxed),
                })
            }
            MembershipTask::GrantLease => {
                let (lease_id, ttl_seconds) = self.etcd.lock().await.grant_lease(LEASE_TTL_MS / 1000).await?;
                MembershipEvent::LeaseGranted { lease_id, ttl_ms: ttl_seconds.saturating_mul(1000) }
            }
            MembershipTask::RenewLease(lease_id) => MembershipEvent::LeaseRenewed {
                is_alive: self.etcd.lock().await.renew_lease(lease_id).await?,
            },
            MembershipTask::PutStatus { node_id, lease_id, status } => {
                self.etcd.lock().await.put_status(&node_id, lease_id, &status).await?;
                MembershipEvent::StatusWritten
            }
            MembershipTask::ReadSnapshot { known_revision, node_ids } => MembershipEvent::SnapshotRead(
                self.etcd.lock().await.read_snapshot(known_revision, &node_ids).await?,
            ),
            MembershipTask::WriteTopology(topology_write) => {
                let mut etcd = self.etcd.lock().await;
                match etcd
                    .write_topology(
                        topology_write.revision,
                        &topology_write.removed_ids,
                        &topology_write.topology,
                    )
                    .await?
                {
                    true => MembershipEvent::TopologyWritten(topology_write),
                    false => MembershipEvent::WriteConflicted,
                }
            }
            MembershipTask::Probe { own_node, member } => {
                MembershipEvent::ProbeFinished(rpc.probe_member(own_node, &member).await)
            }
            MembershipTask::QueryOffsets(proposal) => {
                let queries = proposal.offset_queries.iter().cloned();
                let requests = queries
                    .map(|(node, primary_id)| (node, Message::ReplicationOffsetRequest(primary_id)))
                    .collect();
                MembershipEvent::OffsetsReceived(proposal, rpc.send_requests(requests).await)
            }
            MembershipTask::WaitForPeerLeaseTimer => {
                sleep(Duration::from_millis(POLL_INTERVAL_MS / 2)).await;
                MembershipEvent::PeerLeaseTimerFired
            }
            MembershipTask::RequestPeerLeases(request) => {
                let create_message =
                    || Message::PeerLeaseRequest { epoch: request.epoch, is_serving: request.is_serving };
                let requests = request.peers.iter().map(|node| (node.clone(), create_message())).collect();
                MembershipEvent::PeerLeasesReceived(request, rpc.send_requests(requests).await)
            }
        })
    }
}
