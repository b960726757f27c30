//! The outgoing streams, and the offsets that replicas have acknowledged. An offset is a sequence number of the
//! effect log.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::watch;

use crate::cluster::topology::{ClusterNode, SlotMigration, compute_key_slot};
use crate::replication::{EffectLog, KeyFilter, Subscription};
use crate::store::Store;

const MAX_BACKPRESSURE_DELAY: Duration = Duration::from_millis(50);

/// The stream to one replica or migration target.
pub struct OutgoingStream {
    pub peer: ClusterNode,
    /// `None` for a replica, which receives every slot.
    pub migration: Option<SlotMigration>,
    pub(super) subscription: Subscription,
    acknowledged_offset: Mutex<Option<u64>>,
}

impl OutgoingStream {
    /// Returns the offset up to which the peer has every effect, or `None` before its full sync completes.
    pub fn get_acknowledged_offset(&self) -> Option<u64> {
        *self.acknowledged_offset.lock()
    }
}

pub struct ReplicaTracker {
    log: Arc<EffectLog>,
    /// The streams to replicas. Its receivers are also notified of each acknowledgement.
    replicas: watch::Sender<Vec<Arc<OutgoingStream>>>,
}

impl ReplicaTracker {
    pub fn new(log: &Arc<EffectLog>) -> Self {
        Self { log: Arc::clone(log), replicas: watch::Sender::default() }
    }

    /// Returns the offset of the latest effect.
    pub fn get_offset(&self) -> u64 {
        self.log.get_last_sequence()
    }

    pub fn list_replicas(&self) -> Vec<Arc<OutgoingStream>> {
        self.replicas.borrow().clone()
    }

    /// Returns the number of replicas that have every effect up to `offset`.
    pub fn count_replicas_at_offset(&self, offset: u64) -> usize {
        count_at_offset(&self.replicas.borrow(), offset)
    }

    /// Waits until `replica_count` replicas have every effect up to `offset`.
    pub async fn wait_for_offset(&self, offset: u64, replica_count: usize) {
        for stream in self.list_replicas() {
            stream.subscription.signals.flush.notify_one();
        }
        let mut replicas = self.replicas.subscribe();
        // The sender lives as long as `self`, so this cannot fail.
        let _ = replicas.wait_for(|replicas| count_at_offset(replicas, offset) >= replica_count).await;
    }

    /// Returns true if all replicas reach the current offset within `timeout`.
    pub(in crate::cluster) async fn wait_for_replicas(&self, timeout: Duration) -> bool {
        let replica_count = self.replicas.borrow().len();
        tokio::time::timeout(timeout, self.wait_for_offset(self.get_offset(), replica_count)).await.is_ok()
    }

    /// Pauses a bulk writer, which can outrun the replicas, while one of them lags.
    pub async fn apply_backpressure(&self) {
        if self.list_replicas().iter().any(|stream| stream.subscription.is_lagging()) {
            self.wait_for_replicas(MAX_BACKPRESSURE_DELAY).await;
        }
        tokio::task::yield_now().await;
    }

    /// Subscribes to the log for `peer`. The subscription ends when the stream is closed and dropped.
    pub(in crate::cluster) fn open_stream(
        &self,
        store: &Store,
        peer: ClusterNode,
        migration: Option<SlotMigration>,
    ) -> Arc<OutgoingStream> {
        let slots = migration.as_ref().map(|migration| migration.slots.clone());
        let filter =
            slots.map(|slots| Box::new(move |key: &[u8]| slots.contains(compute_key_slot(key))) as KeyFilter);
        let subscription = self.log.subscribe(store, filter);
        let stream =
            Arc::new(OutgoingStream { peer, migration, subscription, acknowledged_offset: Mutex::default() });
        if stream.migration.is_none() {
            self.replicas.send_modify(|replicas| replicas.push(Arc::clone(&stream)));
        }
        stream
    }

    pub(in crate::cluster) fn close_stream(&self, stream: &Arc<OutgoingStream>) {
        self.replicas.send_modify(|replicas| replicas.retain(|replica| !Arc::ptr_eq(replica, stream)));
    }

    pub(super) fn acknowledge_offset(&self, stream: &OutgoingStream, offset: Option<u64>) {
        self.replicas.send_modify(|_| *stream.acknowledged_offset.lock() = offset);
    }
}

fn count_at_offset(replicas: &[Arc<OutgoingStream>], offset: u64) -> usize {
    replicas.iter().filter(|stream| stream.get_acknowledged_offset() >= Some(offset)).count()
}
