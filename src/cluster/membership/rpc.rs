//! Requests between nodes. Peer leases depend on them, so nothing here waits for the store.

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::net::TcpListener;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinSet;
use tokio::time::timeout;

use super::machine::MembershipEvent;
use crate::cluster::replication;
use crate::cluster::threads::ClusterContext;
use crate::cluster::topology::{ClusterNode, NodeId};
use crate::cluster::transport::{Link, Message, receive_publications};

const REQUEST_TIMEOUT: Duration = Duration::from_secs(1);
const ACCEPT_BACKOFF: Duration = Duration::from_millis(100);

/// Passes a peer's request to the state machine, with a channel for the response.
type RequestSender = mpsc::UnboundedSender<(MembershipEvent, oneshot::Sender<Message>)>;

pub struct RpcClient {
    context: Arc<ClusterContext>,
    /// Keyed by this node's id and the peer's.
    idle_links: Mutex<HashMap<(NodeId, NodeId), Link>>,
}

impl RpcClient {
    pub fn new(context: &Arc<ClusterContext>) -> Arc<Self> {
        Arc::new(Self { context: Arc::clone(context), idle_links: Mutex::default() })
    }

    /// Sends the requests concurrently, and returns the responses that arrive within the timeout.
    pub async fn send_requests(
        self: Arc<Self>,
        requests: Vec<(ClusterNode, Message)>,
    ) -> BTreeMap<NodeId, Message> {
        let view = self.context.latest_view.borrow().clone();
        self.idle_links.lock().retain(|(own_id, peer_id), _| {
            *own_id == view.node_id && view.topology.find_node(peer_id).is_some()
        });
        let mut tasks = JoinSet::new();
        for (node, request) in requests {
            tasks.spawn(timeout(REQUEST_TIMEOUT, Arc::clone(&self).send_request(node, request)));
        }
        tasks.join_all().await.into_iter().flatten().flatten().collect()
    }

    async fn send_request(
        self: Arc<Self>,
        node: ClusterNode,
        request: Message,
    ) -> io::Result<(NodeId, Message)> {
        let link_key = (self.context.get_node_id(), node.id.clone());
        let idle_link = self.idle_links.lock().remove(&link_key);
        let mut link = match idle_link {
            Some(link) => link,
            None => self.context.bus.connect(&link_key.0, &node).await?,
        };
        let response = link.send_request(&request).await?;
        self.idle_links.lock().insert(link_key, link);
        Ok((node.id, response))
    }

    /// Connects to `member`, and has it connect back to `own_node`.
    pub async fn probe_member(&self, own_node: ClusterNode, member: &ClusterNode) -> io::Result<()> {
        let probe_future = async {
            let mut link = self.context.bus.connect(&own_node.id, member).await?;
            match link.send_request(&Message::ProbeRequest(own_node.clone())).await? {
                Message::ProbeResult(None) => Ok(()),
                Message::ProbeResult(Some(error)) => {
                    Err(io::Error::other(format!("it cannot reach this node at {}: {error}", own_node.bus)))
                }
                other => Err(link.reject_message(&other)),
            }
        };
        probe_future.await.map_err(|error| {
            io::Error::new(error.kind(), format!("cannot join through the node at {}: {error}", member.bus))
        })
    }
}

pub async fn serve_peers(
    context: &Arc<ClusterContext>,
    listener: TcpListener,
    request_sender: RequestSender,
) -> io::Result<()> {
    let listener = tokio::net::TcpListener::from_std(listener)?;
    loop {
        let Ok((stream, remote)) = listener.accept().await else {
            tokio::time::sleep(ACCEPT_BACKOFF).await;
            continue;
        };
        let (context, request_sender) = (Arc::clone(context), request_sender.clone());
        tokio::spawn(async move {
            let tls_acceptor =
                context.executor.get_tls_acceptor().filter(|_| context.bus.dialer.0.tls_cluster);
            let serve_future = async {
                let link = context.bus.accept(&context.get_node_id(), stream, tls_acceptor).await?;
                serve_link(&context, link, &request_sender).await
            };
            let Err(error) = serve_future.await else { return };
            // A 0.1.0 node cannot report the mismatch itself, and retries several times a second.
            static VERSION_WARNING: std::sync::Once = std::sync::Once::new();
            if error.kind() == io::ErrorKind::Unsupported {
                VERSION_WARNING.call_once(|| tracing::warn!(%remote, "rejected a node link: {error}"));
            }
            tracing::debug!(%remote, %error, "an incoming node link closed");
        });
    }
}

async fn serve_link(
    context: &Arc<ClusterContext>,
    mut link: Link,
    request_sender: &RequestSender,
) -> io::Result<()> {
    let dispatch_event = |event| async {
        let (responder, response_receiver) = oneshot::channel();
        // After the state machine has stopped, this drops `responder`, so that `response_receiver` fails.
        let _ = request_sender.send((event, responder));
        response_receiver.await.map_err(io::Error::other)
    };
    loop {
        let response = match link.receive_message().await?.0 {
            Message::PeerLeaseRequest { epoch, is_serving } => {
                dispatch_event(MembershipEvent::PeerLeaseRequested {
                    requester_id: link.peer_id.clone(),
                    epoch,
                    is_serving,
                })
                .await?
            }
            Message::Announce(topology) => {
                dispatch_event(MembershipEvent::TopologyAnnounced(topology)).await?
            }
            Message::ProbeRequest(node) => {
                let result = context.bus.connect(&context.get_node_id(), &node).await;
                Message::ProbeResult(result.err().map(|error| error.to_string()))
            }
            Message::ReplicationOffsetRequest(primary_id) => {
                let replication_position = context.cluster.replication_position.lock().clone();
                Message::ReplicationOffset(
                    replication_position.filter(|(id, _)| *id == primary_id).map(|(_, offset)| offset),
                )
            }
            Message::OpenPublishStream => {
                let stream_task =
                    receive_publications(link, Arc::clone(&context.events), Arc::clone(&context.store));
                return context.replication_runtime.spawn(stream_task).await?;
            }
            Message::OpenReplicationStream { epoch, migration_id, replication_id } => {
                let stream_context = Arc::clone(context);
                let stream_task = async move {
                    replication::receive_stream(&stream_context, link, epoch, migration_id, replication_id)
                        .await
                };
                return context.replication_runtime.spawn(stream_task).await?;
            }
            other => return Err(link.reject_message(&other)),
        };
        link.send_message(&response, &[]).await?;
    }
}
