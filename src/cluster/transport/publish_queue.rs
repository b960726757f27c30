//! Forwards pub/sub messages to the other nodes.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use bytes::{Buf, Bytes};
use parking_lot::Mutex;
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};
use tokio::time::Instant;

use super::{ClusterBus, Link, Message};
use crate::cluster::state::TopologyView;
use crate::cluster::topology::{ClusterNode, NodeId};
use crate::memory::{KIB, MemoryBudget, MemoryCategory};
use crate::notify::{KeyEventDispatcher, SubscriptionType};
use crate::store::{MemoryPurpose, Store, reserve_memory};

/// After a failure, messages for a node are dropped for this long.
const RECONNECT_DELAY: Duration = Duration::from_millis(250);
/// Queued messages are batched into one write of about this size.
const BATCH_BYTES: usize = 32 * KIB;

pub struct PublishQueue {
    budget: Arc<MemoryBudget>,
    queues: Mutex<Vec<PeerQueue>>,
}

/// The queue of frames to send to one peer.
struct PeerQueue {
    node_id: NodeId,
    frame_sender: UnboundedSender<Bytes>,
    queued_bytes: Arc<AtomicUsize>,
}

impl PublishQueue {
    pub fn new(budget: &Arc<MemoryBudget>) -> Self {
        Self { budget: Arc::clone(budget), queues: Mutex::default() }
    }

    /// Queued messages are charged as client buffers. A peer with a full queue misses the message, so that it
    /// cannot exhaust the quota of the other peers.
    pub fn enqueue_message(&self, is_sharded: bool, channel: &[u8], message: &[u8]) {
        let queues = self.queues.lock();
        if queues.is_empty()
            || self.budget.get_charged_bytes(MemoryCategory::ClientBuffers)
                > self.budget.get_client_buffer_hard_limit()
        {
            return;
        }
        let header = Message::Publish { is_sharded, channel_length: channel.len() };
        let frame = [&header.encode_frame_header(channel.len() + message.len()), channel, message].concat();
        let frame = self.budget.track_client_buffer(frame);
        for queue in queues
            .iter()
            .filter(|queue| queue.queued_bytes.load(Relaxed) < self.budget.get_client_buffer_overdraft())
        {
            queue.queued_bytes.fetch_add(estimate_footprint(&frame), Relaxed);
            // A queue closes only when the server stops.
            let _ = queue.frame_sender.send(frame.clone());
        }
    }

    /// Keeps a queue, and a task that drains it, for each other node of `view`.
    pub fn update_peers(&self, bus: &ClusterBus, view: &TopologyView) {
        let mut queues = self.queues.lock();
        queues.retain(|queue| view.topology.find_node(&queue.node_id).is_some());
        for peer in view.topology.nodes.iter().filter(|node| node.id != view.node_id) {
            if !queues.iter().any(|queue| queue.node_id == peer.id) {
                queues.push(spawn_sender(bus.clone(), view.node_id.clone(), peer.clone()));
            }
        }
    }
}

/// Returns the approximate memory that `frame` occupies in a queue.
fn estimate_footprint(frame: &Bytes) -> usize {
    frame.len() + 128
}

async fn open_stream(bus: &ClusterBus, own_id: &str, peer: &ClusterNode) -> io::Result<Link> {
    let mut link = bus.connect(own_id, peer).await?;
    link.send_message(&Message::OpenPublishStream, &[]).await.map(|()| link)
}

fn spawn_sender(bus: ClusterBus, own_id: NodeId, peer: ClusterNode) -> PeerQueue {
    let (frame_sender, mut frame_receiver) = unbounded_channel::<Bytes>();
    let queued_bytes = Arc::default();
    let queue = PeerQueue { node_id: peer.id.clone(), frame_sender, queued_bytes: Arc::clone(&queued_bytes) };
    tokio::spawn(async move {
        let mut link = None::<Link>;
        let mut retry_at = Instant::now();
        while let Some(mut last_frame) = frame_receiver.recv().await {
            if link.is_none() && Instant::now() >= retry_at {
                link = open_stream(&bus, &own_id, &peer).await.ok();
                retry_at = Instant::now() + RECONNECT_DELAY;
            }
            let mut earlier_frames = Vec::new();
            let mut batch_bytes = estimate_footprint(&last_frame);
            while batch_bytes < BATCH_BYTES
                && let Ok(next_frame) = frame_receiver.try_recv()
            {
                batch_bytes += estimate_footprint(&next_frame);
                earlier_frames.extend_from_slice(&std::mem::replace(&mut last_frame, next_frame));
            }
            if let Some(open_link) = &mut link
                && open_link.send_frames(Buf::chain(&earlier_frames[..], last_frame)).await.is_err()
            {
                link = None;
            }
            queued_bytes.fetch_sub(batch_bytes, Relaxed);
        }
    });
    queue
}

/// Delivers the messages that arrive on `link` to this node's subscribers.
pub async fn receive_publications(
    mut link: Link,
    events: Arc<KeyEventDispatcher>,
    store: Arc<Store>,
) -> io::Result<()> {
    loop {
        let (header, payload) = link.receive_message().await?;
        let Message::Publish { is_sharded, channel_length } = header else {
            return Err(link.reject_message(&header));
        };
        let (channel, message) =
            payload.split_at_checked(channel_length).ok_or_else(|| link.reject_message(&header))?;
        let subscription_type =
            if is_sharded { SubscriptionType::ShardChannel } else { SubscriptionType::Channel };
        if events.publish_message(subscription_type, channel, message) > 0
            && reserve_memory(&mut store.lock_background_context(), payload.len(), MemoryPurpose::Temporary)
                .is_err()
        {
            events.clients.enforce_memory_limit();
        }
    }
}
