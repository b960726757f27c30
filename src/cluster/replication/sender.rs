//! The sending end of a stream. Each message is acknowledged before the next is sent.

use std::io;
use std::mem;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};
use tracing::{info, warn};

use super::OutgoingStream;
use crate::cluster::reconciler::set_migration_paused;
use crate::cluster::threads::ClusterContext;
use crate::cluster::topology::{SlotMigration, compute_key_slot};
use crate::cluster::transport::{Link, Message};
use crate::memory::{KIB, MemoryCategory, MemoryCharge};
use crate::replication::{DatabaseKey, EffectBatch, EffectSegment, export_libraries};
use crate::store::{MemoryPurpose, reserve_memory};

/// The minimum interval between batches, unless a client waits or the queue fills up. Larger batches cost less.
const BATCH_DELAY: Duration = Duration::from_millis(5);
const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(1);
const RETRY_DELAY: Duration = Duration::from_millis(100);
const SCAN_BATCH_KEYS: usize = 1024;
/// A message is sent when its payload reaches this size, or its batch ends.
const MESSAGE_BYTES: usize = 256 * KIB;
/// Slots are paused only if etcd, which must record their new owner, was reached this recently.
const MAX_LEASE_AGE_MS: u64 = 1_200;

struct ReplicationSender {
    context: Arc<ClusterContext>,
    stream: Arc<OutgoingStream>,
    progress: StreamProgress,
    last_sent_at: Instant,
}

/// The state of a stream since the start of its full sync. It outlives a link.
struct StreamProgress {
    /// The receiver deletes its keys when it gets an unknown id.
    replication_id: u64,
    has_exported_libraries: bool,
    /// Where the full sync's scan continues, or `None` if it has ended.
    scan_cursor: Option<u64>,
    /// The scanned keys that are not exported yet.
    scanned_keys: Vec<DatabaseKey>,
    /// The remainder of the batch that is being sent.
    batch: Option<EffectBatch>,
    /// The next message: its number, its chunks, and whether an atomic group may continue after it.
    message_number: u64,
    payload: Vec<u8>,
    payload_charge: MemoryCharge,
    is_continued: bool,
    /// True from sending the message until it is acknowledged. It must then be repeated unchanged.
    is_unacknowledged: bool,
}

impl StreamProgress {
    fn new(context: &ClusterContext) -> Self {
        Self {
            replication_id: fastrand::u64(..),
            has_exported_libraries: false,
            scan_cursor: Some(0),
            scanned_keys: Vec::new(),
            batch: None,
            message_number: 1,
            payload: Vec::new(),
            payload_charge: context.store.budget.charge_bytes(MemoryCategory::Transient, 0),
            is_continued: false,
            is_unacknowledged: false,
        }
    }

    fn is_syncing(&self) -> bool {
        self.scan_cursor.is_some() || !self.scanned_keys.is_empty()
    }

    /// Moves chunks from the batch to the payload, until that is full or the batch is empty.
    async fn fill_payload(&mut self) -> io::Result<()> {
        let Some(batch) = &mut self.batch else { return Ok(()) };
        while let Some(segment) = batch.segments.front_mut() {
            if segment.chunks.is_empty() {
                batch.segments.pop_front();
                self.is_continued = false;
            } else if self.payload.len() >= MESSAGE_BYTES {
                break;
            } else {
                tokio::task::coop::consume_budget().await;
                segment.chunks.get_next_reads().wait_for_completion().await;
                self.payload.extend(segment.chunks.try_take_next_chunk()?.unwrap_or_default());
                self.payload_charge.set_size(self.payload.capacity());
                self.is_continued = segment.has_atomic_group;
            }
        }
        Ok(())
    }
}

/// Sends `stream` until its migration has cut over. For a replica, it runs until the task is aborted.
pub async fn run_sender(context: Arc<ClusterContext>, stream: Arc<OutgoingStream>) {
    let progress = StreamProgress::new(&context);
    let mut sender = ReplicationSender { context, stream, progress, last_sent_at: Instant::now() };
    let mut last_error = String::new();
    while let Err(error) = sender.connect_and_send().await {
        if let Some(migration) = &sender.stream.migration {
            set_migration_paused(&sender.context, migration, false);
        }
        if last_error != error.to_string() {
            last_error = error.to_string();
            warn!(node = %sender.stream.peer.address, "replication interrupted: {error}");
        }
        sleep(RETRY_DELAY).await;
    }
}

impl ReplicationSender {
    async fn connect_and_send(&mut self) -> io::Result<()> {
        let context = Arc::clone(&self.context);
        let stream = Arc::clone(&self.stream);
        let link = &mut context.bus.connect(&context.cluster.get_view().node_id, &stream.peer).await?;
        let request = Message::OpenReplicationStream {
            epoch: context.get_epoch(),
            migration_id: stream.migration.as_ref().map(|migration| migration.id),
            replication_id: self.progress.replication_id,
        };
        match link.send_request(&request).await? {
            Message::StreamOpened(true) => info!(node = %stream.peer.address, "replication resumed"),
            Message::StreamOpened(false) => self.restart_full_sync(self.progress.replication_id),
            other => return Err(link.reject_message(&other)),
        }
        loop {
            if !self.send_next_batch(link).await? {
                continue;
            }
            match &stream.migration {
                Some(migration) if self.cut_over_slots(link, migration).await? => return Ok(()),
                Some(_) => sleep(RETRY_DELAY).await,
                None => {
                    let signals = &stream.subscription.signals;
                    let batch_ready = async {
                        // With the delay first, a busy worker never has to wake this thread.
                        sleep(BATCH_DELAY).await;
                        let _ = timeout(HEARTBEAT_INTERVAL, signals.ready.notified()).await;
                    };
                    tokio::select! {
                        () = batch_ready => {}
                        () = signals.flush.notified() => {}
                    }
                }
            }
        }
    }

    fn restart_full_sync(&mut self, replication_id: u64) {
        self.progress = StreamProgress { replication_id, ..StreamProgress::new(&self.context) };
        self.stream.subscription.restart_stream(&self.context.store);
        self.context.cluster.replicas.acknowledge_offset(&self.stream, None);
    }

    /// Sends the interrupted batch, or else the next one. Returns true if nothing more can be sent at once. The
    /// target of a migration, whose stream has no atomic groups, then has every effect that preceded the batch's end.
    async fn send_next_batch(&mut self, link: &mut Link) -> io::Result<bool> {
        let is_resumed = self.progress.batch.is_some();
        if !is_resumed {
            self.export_scanned_keys();
            // Exported before the batch is taken, so that the batch has every change that the export includes.
            let libraries = (!mem::replace(&mut self.progress.has_exported_libraries, true))
                .then(|| export_libraries(&self.context.store));
            let batch = self.stream.subscription.take_batch(&self.context.store);
            let batch = batch.inspect_err(|_| self.restart_full_sync(fastrand::u64(..)));
            let batch = self.progress.batch.insert(batch.map_err(io::Error::other)?);
            if let Some(chunks) = libraries {
                batch.segments.push_front(EffectSegment { chunks, has_atomic_group: false });
            }
        }
        while self.send_next_message(link).await? {}
        let batch = self.progress.batch.take().expect("the batch was set above");
        let is_syncing = self.progress.is_syncing();
        let offset = batch.complete_sequence.filter(|_| !is_syncing);
        if offset.is_some() || self.last_sent_at.elapsed() >= HEARTBEAT_INTERVAL {
            link.send_request(&Message::Commit(offset)).await?;
            self.last_sent_at = Instant::now();
            if offset.is_some() {
                self.context.cluster.replicas.acknowledge_offset(&self.stream, offset);
            }
        } else {
            // Most scan steps in a large store find no key of a migration's slots, and so never wait for the link.
            tokio::task::yield_now().await;
        }
        // Further exports would only accumulate behind an open atomic group.
        let is_group_open = batch.complete_sequence.is_none();
        Ok(is_group_open || !(is_syncing || batch.has_stale_keys || is_resumed))
    }

    /// Advances the full sync, if one is in progress.
    fn export_scanned_keys(&mut self) {
        let StreamProgress { scan_cursor, scanned_keys, .. } = &mut self.progress;
        if let Some(cursor) = scan_cursor.filter(|_| scanned_keys.is_empty()) {
            let migration = self.stream.migration.as_ref();
            let mut store = self.context.store.lock_background_context();
            let next_cursor = store.scan_keys(0, cursor, SCAN_BATCH_KEYS, |key, _| {
                if migration.is_none_or(|migration| migration.slots.contains(compute_key_slot(key))) {
                    scanned_keys.push((0, key.into()));
                }
            });
            // The sync proceeds even if the cache is full and may not evict.
            let _ = reserve_memory(&mut store, MESSAGE_BYTES, MemoryPurpose::Temporary);
            *scan_cursor = (next_cursor != 0).then_some(next_cursor);
        }
        let exported_count = self.stream.subscription.export_keys(&self.context.store, scanned_keys);
        scanned_keys.drain(..exported_count);
    }

    /// Sends the unacknowledged message, or else the batch's next one. Returns false if there is none.
    async fn send_next_message(&mut self, link: &mut Link) -> io::Result<bool> {
        let progress = &mut self.progress;
        if !progress.is_unacknowledged {
            progress.fill_payload().await?;
        }
        let Some(batch) = progress.batch.as_mut().filter(|_| !progress.payload.is_empty()) else {
            return Ok(false);
        };
        progress.is_unacknowledged = true;
        let message = Message::Effects {
            epoch: self.context.get_epoch(),
            number: progress.message_number,
            is_continued: progress.is_continued,
        };
        let missing_keys = match link.exchange_frames(&message, &progress.payload).await?.0 {
            Message::EffectsApplied { missing_keys } => missing_keys,
            other => return Err(link.reject_message(&other)),
        };
        if !missing_keys.is_empty() {
            self.stream.subscription.mark_keys_stale(&missing_keys, batch.first_sequence);
            batch.complete_sequence = batch.complete_sequence.min(Some(batch.first_sequence - 1));
            batch.has_stale_keys = true;
        }
        progress.is_unacknowledged = false;
        progress.message_number += 1;
        progress.payload.clear();
        self.last_sent_at = Instant::now();
        Ok(true)
    }

    /// Pauses the slots and sends their last effects. Returns false if the target's replicas or etcd are not ready.
    async fn cut_over_slots(&mut self, link: &mut Link, migration: &SlotMigration) -> io::Result<bool> {
        let context = Arc::clone(&self.context);
        let is_synced = |response| matches!(response, Message::ReplicasSynced(true));
        if !is_synced(link.send_request(&Message::WaitForReplicas { is_last: false }).await?)
            || context.store.clock.get_time_ms() > context.etcd_contact_ms.load(Relaxed) + MAX_LEASE_AGE_MS
        {
            return Ok(false);
        }
        self.send_next_batch(link).await?;
        set_migration_paused(&context, migration, true);
        while !self.send_next_batch(link).await? {}
        if !is_synced(link.send_request(&Message::WaitForReplicas { is_last: true }).await?) {
            set_migration_paused(&context, migration, false);
            return Ok(false);
        }
        context.sealed_migration_ids.lock().push(migration.id);
        context.cluster.status_changed.notify_one();
        Ok(true)
    }
}
