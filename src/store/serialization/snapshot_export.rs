//! A point-in-time export of the whole store, concurrent with writes.
//!
//! Keys are partitioned into small fixed groups by shard and hash tag. One thread exports the groups in order, and a
//! writer exports a key's group before it changes the key, unless the group is already exported. So each group is
//! exported once, before its first change, and needs one bit of state.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;

use super::KeyExporter;
use crate::memory::{KIB, MemoryCategory, Quota};
use crate::store::keyspace::SnapshotHook;
use crate::store::raw::{DATABASE_COUNT, HashedKey, LockedShardSet, ShardLocks, StoredValue};
use crate::store::value::HeapValue;
use crate::store::{Store, StoreGuard};

/// The approximate amount of data exported per acquisition of a shard lock.
const EXPORT_BYTES_PER_LOCK: usize = 128 * KIB;
/// The sleep after each step while clients are active. Without it, a worker on the same core that blocked on one of
/// the exporter's locks would wait until the next scheduler tick.
const YIELD_INTERVAL: Duration = Duration::from_micros(1);

/// Receives the chunks in order, on the exporting thread or on a writer that finds the backlog full.
pub type ChunkSink = Box<dyn FnMut(&[u8]) + Send>;

pub struct SnapshotExport {
    /// Indexed by physical database. An empty database has no shard state.
    databases: [DatabaseExportState; DATABASE_COUNT],
    exporter: Mutex<KeyExporter>,
    /// Locked before `exporter`, and held from taking a chunk until it is delivered.
    sink: Mutex<ChunkSink>,
    /// Writers block on `sink` when the undelivered data exceeds this size.
    max_backlog_bytes: usize,
}

struct DatabaseExportState {
    logical_database: u8,
    /// For each shard, a bitmap of the exported hash tags, guarded by the shard's lock.
    exported_hash_tags: Box<[[AtomicU64; 2]]>,
}

impl SnapshotExport {
    /// Starts an export of the current state, between two commands. Only one export may exist, and the caller must
    /// run [`SnapshotExport::export_all_shards`]. With `keeps_stubs`, values in the disk tier are exported as stubs.
    pub fn begin_export(store: &mut StoreGuard, keeps_stubs: bool, sink: ChunkSink) -> Arc<Self> {
        store.lock_all_workers();
        let shared_store = store.store();
        let databases = std::array::from_fn(|physical_database| {
            let logical_database = shared_store.get_logical_database(physical_database as u8);
            let shard_count = if shared_store.get_database_stats(logical_database).key_count > 0 {
                shared_store.index.shard_count()
            } else {
                0
            };
            DatabaseExportState {
                logical_database,
                exported_hash_tags: (0..shard_count).map(|_| Default::default()).collect(),
            }
        });
        let max_backlog_bytes = shared_store.budget.get_quota_bytes(Quota::SnapshotBacklog);
        let mut exporter = KeyExporter::new(shared_store);
        exporter.exports_stubs = keeps_stubs;
        let exporter = Mutex::new(exporter);
        let sink = Mutex::new(sink);
        let export = Arc::new(Self { databases, exporter, sink, max_backlog_bytes });
        for state in store.iter_locked_states() {
            state.snapshot_export = Some(Arc::<Self>::clone(&export));
        }
        export
    }

    /// Exports the remaining groups, and returns true if the export is complete. `report_progress` receives the
    /// completed fraction and returns false to cancel. The calling thread must hold no worker context.
    pub fn export_all_shards(&self, store: &Store, mut report_progress: impl FnMut(f64) -> bool) -> bool {
        let mut locks = ShardLocks::new(&store.index, LockedShardSet::default());
        let shard_bytes =
            store.budget.get_charged_bytes(MemoryCategory::Segments) / store.index.shard_count();
        let tags_per_step = (ShardLocks::HASH_TAG_COUNT * EXPORT_BYTES_PER_LOCK / shard_bytes.max(1))
            .clamp(1, ShardLocks::HASH_TAG_COUNT);
        let shards: Vec<(u8, usize)> = (0..)
            .zip(&self.databases)
            .flat_map(|(physical_database, database)| {
                (0..database.exported_hash_tags.len())
                    .map(move |shard_index| (physical_database, shard_index))
            })
            .collect();
        let mut operation_stats = store.get_operation_stats();
        let is_complete = shards.iter().enumerate().all(|(index, &(physical_database, shard_index))| {
            for first_tag in (0..ShardLocks::HASH_TAG_COUNT).step_by(tags_per_step) {
                self.export_key_groups(
                    store,
                    &mut locks,
                    physical_database,
                    shard_index,
                    u128::MAX >> (ShardLocks::HASH_TAG_COUNT - tags_per_step) << first_tag,
                );
                locks.unlock_shards();
                self.deliver_chunks(KeyExporter::take_next_full_chunk);
                if std::mem::replace(&mut operation_stats, store.get_operation_stats()) != operation_stats {
                    std::thread::sleep(YIELD_INTERVAL);
                }
            }
            report_progress((index + 1) as f64 / shards.len() as f64)
        });
        if is_complete {
            self.deliver_chunks(KeyExporter::take_next_chunk);
        }
        let mut guard = store.lock_background_context();
        guard.lock_all_workers();
        for state in guard.iter_locked_states() {
            state.snapshot_export = None;
        }
        is_complete
    }

    /// See [`KeyExporter::check_reads`].
    pub fn check_reads(&self) -> std::io::Result<()> {
        self.exporter.lock().check_reads()
    }

    fn export_key_groups(
        &self,
        store: &Store,
        locks: &mut ShardLocks,
        physical_database: u8,
        shard_index: usize,
        tag_mask: u128,
    ) {
        let database = &self.databases[usize::from(physical_database)];
        let Some([low_bits, high_bits]) = database.exported_hash_tags.get(shard_index) else { return };
        locks.lock_shard(physical_database, shard_index);
        let exported_mask = u128::from(low_bits.load(Relaxed)) | u128::from(high_bits.load(Relaxed)) << 64;
        if tag_mask & !exported_mask == 0 {
            return;
        }
        low_bits.store((exported_mask | tag_mask) as u64, Relaxed);
        high_bits.store(((exported_mask | tag_mask) >> 64) as u64, Relaxed);
        let mut exporter = None;
        let is_selected = |tag: u8| (tag_mask & !exported_mask).unbounded_shr(tag.into()) & 1 == 1;
        locks.visit_records(physical_database, shard_index, is_selected, |record| {
            let locked_exporter = exporter.get_or_insert_with(|| self.exporter.lock());
            locked_exporter.add_record(store, database.logical_database, record);
            if locked_exporter.get_backlog_bytes() > self.max_backlog_bytes {
                exporter = None;
                self.deliver_chunks(KeyExporter::take_next_full_chunk);
            }
        });
    }

    fn deliver_chunks(&self, take_chunk: fn(&mut KeyExporter) -> Option<Vec<u8>>) {
        let mut sink = self.sink.lock();
        for chunk in std::iter::from_fn(|| take_chunk(&mut self.exporter.lock())) {
            sink(&chunk);
        }
    }
}

impl SnapshotHook for SnapshotExport {
    #[cold]
    fn export_before_write(&self, store: &Store, locks: &mut ShardLocks, key: HashedKey) {
        let (shard_index, tag) = locks.get_shard_and_hash_tag(key);
        self.export_key_groups(store, locks, key.get_physical_database(), shard_index, 1 << tag);
        if let Some(StoredValue::Object(object)) =
            locks.lock_entry(key).as_record().map(|record| record.get_stored_value())
        {
            self.flush_shared_value(&object.value);
        }
    }

    fn export_shard_before_flush(
        &self,
        store: &Store,
        locks: &mut ShardLocks,
        physical_database: u8,
        shard_index: usize,
    ) {
        self.export_key_groups(store, locks, physical_database, shard_index, u128::MAX);
        self.deliver_chunks(KeyExporter::take_next_full_chunk);
    }

    #[cold]
    fn flush_shared_value(&self, value: &HeapValue) {
        if !matches!(value, HeapValue::String(_)) && value.is_shared() {
            self.deliver_chunks(KeyExporter::take_next_full_chunk);
        }
    }
}
