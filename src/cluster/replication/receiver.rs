//! The receiving end of a stream.

use std::io;
use std::mem;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytes::Bytes;
use tokio::time::timeout;
use tracing::warn;

use crate::cluster::reconciler::{LocalSlotState, set_migration_paused};
use crate::cluster::threads::ClusterContext;
use crate::cluster::topology::{SlotMigration, SlotSet};
use crate::cluster::transport::{Link, Message};
use crate::memory::Quota;
use crate::replication::{DatabaseKey, EffectReplayer};
use crate::store::serialization::{CorruptDataError, chunk};
use crate::store::{MemoryPurpose, Store, reserve_memory};

/// Much longer than the sender's heartbeat interval.
const IDLE_TIMEOUT: Duration = Duration::from_secs(30);
/// Short, because clients of the migrating slots may be waiting.
const REPLICA_SYNC_TIMEOUT: Duration = Duration::from_millis(500);
const OOM_RETRY_DELAY_MS: u64 = 10_000;

/// The state of a stream since the start of its full sync. It outlives a link.
pub struct IncomingStream {
    replication_id: u64,
    /// The only link whose messages are accepted.
    link_id: u64,
    replayer: EffectReplayer,
    /// The number of the last message received, and the keys reported for it, in case the sender repeats it.
    message_number: u64,
    missing_keys: Vec<DatabaseKey>,
    /// The payloads that are not applied yet, because an atomic group may continue after them.
    buffered_payloads: Vec<Bytes>,
}

impl IncomingStream {
    fn new(store: &Store, replication_id: u64) -> Self {
        Self {
            replication_id,
            link_id: 0,
            replayer: EffectReplayer::new(store),
            message_number: 0,
            missing_keys: Vec::new(),
            buffered_payloads: Vec::new(),
        }
    }

    /// Returns true if the sender of `replication_id` may continue where it stopped. Until its first message, it may
    /// have missed the response that requested a full sync.
    fn can_resume(&self, replication_id: u64) -> bool {
        self.replication_id == replication_id && self.message_number > 0
    }

    /// Applies or buffers the next message's `payload`.
    async fn receive_payload(
        &mut self,
        context: &ClusterContext,
        payload: Bytes,
        is_continued: bool,
    ) -> Result<(), CorruptDataError> {
        let payload_bytes = payload.len();
        self.missing_keys.clear();
        self.buffered_payloads.push(payload);
        let buffered_bytes: usize = self.buffered_payloads.iter().map(Bytes::len).sum();
        if is_continued
            && buffered_bytes <= context.store.budget.get_quota_bytes(Quota::ReplicatedGroup)
            && reserve_memory(
                &mut context.store.lock_background_context(),
                payload_bytes,
                MemoryPurpose::Write,
            )
            .is_ok()
        {
            return Ok(());
        }
        let payloads = mem::take(&mut self.buffered_payloads);
        let chunks = split_chunks(&payloads)?;
        let disk_reads = EffectReplayer::start_disk_reads(&context.store, &*context.executor, &chunks);
        for reads in &disk_reads {
            reads.wait_for_completion().await;
        }
        let mut store = context.store.lock_background_context();
        for chunk in chunks {
            self.replayer.apply_chunk(&mut store, &*context.executor, chunk)?;
        }
        if self.replayer.is_group_open() {
            // The group exceeds the buffer. Reads are redirected to the primary until the next commit.
            context.cluster.last_synced_at_ms.store(0, Relaxed);
        }
        self.missing_keys = self.replayer.take_missing_keys();
        self.missing_keys.sort_unstable();
        self.missing_keys.dedup();
        Ok(())
    }
}

fn split_chunks(payloads: &[Bytes]) -> Result<Vec<&[u8]>, CorruptDataError> {
    let mut chunks = Vec::new();
    for mut payload in payloads.iter().map(|payload| &payload[..]) {
        while !payload.is_empty() {
            let length = chunk::parse_length(payload.first_chunk().ok_or(CorruptDataError::Malformed)?)?;
            chunks.push(payload.split_off(..length).ok_or(CorruptDataError::Malformed)?);
        }
    }
    Ok(chunks)
}

/// Receives the stream of the migration `migration_id`, or the primary's if that is `None`, until `link` fails.
pub async fn receive_stream(
    context: &ClusterContext,
    mut link: Link,
    epoch: u64,
    migration_id: Option<u64>,
    replication_id: u64,
) -> io::Result<()> {
    let link_id = fastrand::u64(1..);
    wait_for_epoch(context, epoch).await?;
    let mut slot_state = context.reconciler.slot_state.lock().await;
    let migration = validate_stream_source(context, &link.peer_id, migration_id)?;
    if migration.is_some() && context.store.clock.get_time_ms() < slot_state.reject_migrations_until_ms {
        return Err(build_out_of_memory_error());
    }
    let known_stream =
        slot_state.incoming_streams.remove(&migration_id).filter(|stream| stream.can_resume(replication_id));
    let is_resumed = known_stream.is_some();
    if !is_resumed {
        start_full_sync(context, &mut slot_state, migration.as_ref()).await;
    }
    let stream = known_stream.unwrap_or_else(|| IncomingStream::new(&context.store, replication_id));
    slot_state.incoming_streams.insert(migration_id, IncomingStream { link_id, ..stream });
    drop(slot_state);
    link.send_message(&Message::StreamOpened(is_resumed), &[]).await?;
    let result = receive_messages(context, link, migration_id, link_id).await;
    // This fails if a newer link has superseded this one.
    let _ = context.cluster.primary_link_id.compare_exchange(link_id, 0, Relaxed, Relaxed);
    result
}

async fn receive_messages(
    context: &ClusterContext,
    mut link: Link,
    migration_id: Option<u64>,
    link_id: u64,
) -> io::Result<()> {
    let cluster = &context.cluster;
    loop {
        let (message, payload) = timeout(IDLE_TIMEOUT, link.receive_message()).await??;
        if let Message::Effects { epoch, .. } = message {
            wait_for_epoch(context, epoch).await?;
            cluster.replicas.apply_backpressure().await;
        }
        let are_replicas_synced = matches!(message, Message::WaitForReplicas { .. })
            && context.store.clock.get_time_ms() < cluster.lease_valid_until_ms()
            && cluster.replicas.wait_for_replicas(REPLICA_SYNC_TIMEOUT).await;
        let mut slot_state = context.reconciler.slot_state.lock().await;
        let migration = validate_stream_source(context, &link.peer_id, migration_id)?;
        let stream =
            slot_state.incoming_streams.get_mut(&migration_id).filter(|stream| stream.link_id == link_id);
        let stream = stream.ok_or_else(|| io::Error::other("replication connection superseded"))?;
        let had_memory = stream.replayer.get_import_stats().rejected_key_count == 0;
        let response = match (message, &migration) {
            (Message::Effects { number, is_continued, .. }, _) => {
                // Clients manage the libraries of a shard that has slots. A new shard copies those of its sources.
                stream
                    .replayer
                    .set_ignores_libraries(migration.is_some() && cluster.get_view().has_own_slots());
                if mem::replace(&mut stream.message_number, number) != number
                    && let Err(error) = stream.receive_payload(context, payload, is_continued).await
                {
                    // The next link starts a full sync.
                    slot_state.incoming_streams.remove(&migration_id);
                    return Err(io::Error::other(error));
                }
                Message::EffectsApplied { missing_keys: stream.missing_keys.clone() }
            }
            (Message::Commit(Some(offset)), None) => {
                *cluster.replication_position.lock() = Some((link.peer_id.clone(), offset));
                cluster.last_synced_at_ms.store(context.store.clock.get_time_ms(), Relaxed);
                cluster.primary_link_id.store(link_id, Relaxed);
                Message::Ack
            }
            (Message::Commit(_), _) => Message::Ack,
            (Message::WaitForReplicas { is_last }, Some(migration)) => {
                // Clients may be redirected here before this node has the topology that makes it the owner.
                if is_last && are_replicas_synced {
                    set_migration_paused(context, migration, true);
                }
                Message::ReplicasSynced(are_replicas_synced)
            }
            (other, _) => return Err(link.reject_message(&other)),
        };
        if had_memory && stream.replayer.get_import_stats().rejected_key_count > 0 {
            handle_out_of_memory(context, &mut slot_state, migration).await?;
        }
        drop(slot_state);
        link.send_message(&response, &[]).await?;
    }
}

/// Under a policy that may not evict keys, a migration may not lose any either: it fails, and the source keeps its slots.
async fn handle_out_of_memory(
    context: &ClusterContext,
    slot_state: &mut LocalSlotState,
    migration: Option<SlotMigration>,
) -> io::Result<()> {
    let Some(migration) = migration.filter(|_| !context.store.get_eviction_policy().can_evict_key(false))
    else {
        warn!("dropping replicated keys that do not fit in 'maxmemory'");
        return Ok(());
    };
    warn!("{}", build_out_of_memory_error());
    slot_state.incoming_streams.remove(&Some(migration.id));
    slot_state.purge_slots(context, &migration.slots).await;
    slot_state.reject_migrations_until_ms = context.store.clock.get_time_ms() + OOM_RETRY_DELAY_MS;
    Err(build_out_of_memory_error())
}

fn build_out_of_memory_error() -> io::Error {
    io::Error::other("slot migration rejected: its keys do not fit in 'maxmemory'")
}

/// Waits until this node has applied the topology `epoch`, which the sender's next effects depend on.
async fn wait_for_epoch(context: &ClusterContext, epoch: u64) -> io::Result<()> {
    let mut view = context.cluster.view.subscribe();
    timeout(IDLE_TIMEOUT, view.wait_for(|view| view.topology.epoch >= epoch))
        .await?
        .map_err(io::Error::other)?;
    Ok(())
}

/// Fails unless the topology has this stream from the node `sender_id`. Returns its migration, if it is one.
fn validate_stream_source(
    context: &ClusterContext,
    sender_id: &str,
    migration_id: Option<u64>,
) -> io::Result<Option<SlotMigration>> {
    let view = context.cluster.view.borrow();
    let source = match migration_id {
        None => view.find_own_primary().filter(|primary| primary.id == sender_id).map(|_| None),
        Some(id) => {
            let is_match = |migration: &&SlotMigration| {
                migration.id == id && migration.from == sender_id && migration.to == view.node_id
            };
            view.topology.moves.iter().find(is_match).cloned().map(Some)
        }
    };
    source.ok_or_else(|| io::Error::other(format!("the topology has no such stream from node {sender_id}")))
}

/// Deletes the keys that the full sync replaces, because it does not list the keys that no longer exist.
async fn start_full_sync(
    context: &ClusterContext,
    slot_state: &mut LocalSlotState,
    migration: Option<&SlotMigration>,
) {
    match migration {
        Some(migration) => slot_state.purge_slots(context, &migration.slots).await,
        None => slot_state.flush_all_keys(context),
    }
    slot_state.occupied_slots.add(migration.map_or(&SlotSet::all(), |migration| &migration.slots));
}

#[cfg(test)]
mod tests {
    use super::IncomingStream;
    use crate::command::testing::TestClient;

    #[test]
    fn stream_resumes_only_after_its_first_message() {
        let mut stream = IncomingStream::new(&TestClient::new().server.store, 7);
        assert!(!stream.can_resume(7));
        stream.message_number = 1;
        assert!(stream.can_resume(7));
        assert!(!stream.can_resume(8));
    }
}
