//! Operations on whole databases: scanning, sampling, flushing and swapping.

use std::sync::atomic::Ordering::Relaxed;

use super::StoreGuard;
use crate::store::libraries::LibraryChange;
use crate::store::raw::{DATABASE_COUNT, LockedRecord, ShardLocks, StoredValue};
use crate::store::value::{HeapObject, HeapValue, ValueType};

const HASH_TAG_COUNT: usize = ShardLocks::HASH_TAG_COUNT;
/// A scan counts a key once more for each multiple of this length, which bounds the bytes that one step copies.
const KEY_BYTES_PER_SCAN_COUNT: usize = 256;

impl StoreGuard<'_> {
    /// Locks all workers, so that the change is ordered with snapshots and scripts, and applies `change`.
    pub fn change_libraries(&mut self, change: &LibraryChange) {
        self.lock_all_workers();
        self.writer.counters.operations.change_count.add_delta(1);
        self.store().libraries.apply_change(change);
    }

    /// Runs `operation` while no other thread is in a command, unless this guard is restricted. No shard may be locked.
    pub fn run_exclusively<T>(&mut self, operation: impl FnOnce(&mut Self) -> T) -> T {
        if self.all_workers_lock.is_some() || self.is_restricted() {
            return operation(self);
        }
        self.lock_all_workers();
        let result = operation(self);
        self.all_workers_lock = None;
        self.downgrade_index_lock();
        result
    }

    /// Like [`contains_key`](Self::contains_key), but removes no expired key and reports nothing. No shard may be locked.
    pub fn has_record(&mut self, database: u8, key: &[u8]) -> bool {
        let (key, now_ms) = (self.hash_key(database, key), self.get_time_ms());
        let exists =
            self.locks.lock_entry(key).as_record().is_some_and(|record| is_record_visible(record, now_ms));
        self.locks.unlock_shards();
        exists
    }

    /// Passes about `max_key_count` keys from `cursor` on to `visit`, and returns the next cursor, or 0 at the end.
    ///
    /// A cursor encodes a shard and the top 7 bits of a hash. Both are constant for a key, so a key that exists
    /// during the whole iteration is visited exactly once. No shard may be locked.
    pub fn scan_keys(
        &mut self,
        database: u8,
        cursor: u64,
        max_key_count: usize,
        mut visit: impl FnMut(&[u8], ValueType),
    ) -> u64 {
        let (physical_database, now_ms) = (self.store().get_physical_database(database), self.get_time_ms());
        let next_cursor = self.scan_and_lock(physical_database, cursor, max_key_count, |record| {
            if is_record_visible(record, now_ms) {
                visit(record.get_key(), record.get_value_type());
            }
        });
        self.locks.unlock_shards();
        next_cursor
    }

    /// Like [`scan_keys`](Self::scan_keys), with expired records too. The shards are locked in ascending order and stay
    /// locked, so one call never sees a part of another thread's command or transaction.
    pub(in crate::store) fn scan_and_lock(
        &mut self,
        physical_database: u8,
        cursor: u64,
        max_key_count: usize,
        mut visit: impl FnMut(LockedRecord),
    ) -> u64 {
        let end_cursor = self.store().index.shard_count() * HASH_TAG_COUNT;
        let (mut cursor, mut remaining_key_count) = (cursor as usize, max_key_count.max(1));
        while cursor < end_cursor {
            let (shard_index, first_tag) = (cursor / HASH_TAG_COUNT, cursor % HASH_TAG_COUNT);
            let key_count = self.locks.count_shard_keys(physical_database, shard_index);
            let tag_count = if remaining_key_count >= key_count {
                HASH_TAG_COUNT
            } else {
                (remaining_key_count * HASH_TAG_COUNT).div_ceil(key_count)
            };
            let tag_range = first_tag..HASH_TAG_COUNT.min(first_tag + tag_count);
            cursor += tag_range.len();
            self.locks.visit_records(
                physical_database,
                shard_index,
                |tag| tag_range.contains(&tag.into()),
                |record| {
                    remaining_key_count = remaining_key_count
                        .saturating_sub(1 + record.get_key().len() / KEY_BYTES_PER_SCAN_COUNT);
                    visit(record);
                },
            );
            // A second pass over the same shard, for the last few keys, would cost as much as the first.
            if (remaining_key_count == 0 || tag_range.end < HASH_TAG_COUNT) && cursor < end_cursor {
                return cursor as u64;
            }
        }
        0
    }

    /// Returns a random key of `database`, or `None` if it is empty. No shard may be locked.
    pub fn get_random_key(&mut self, database: u8) -> Option<Vec<u8>> {
        // A rename can move the only key to a shard that the search has passed.
        self.find_random_key(database)
            .or_else(|| self.run_exclusively(|store| store.find_random_key(database)))
    }

    fn find_random_key(&mut self, database: u8) -> Option<Vec<u8>> {
        let physical_database = self.store().get_physical_database(database);
        let shard_count = self.store().index.shard_count();
        let now_ms = self.get_time_ms();
        let start_shard_index = self.rng().usize(..shard_count);
        // `shard_count` is a power of two, so an odd stride visits every shard once.
        let stride = self.rng().usize(..shard_count) | 1;
        let start_bucket_index = self.rng().usize(..);
        (0..shard_count).map(|step| (start_shard_index + step * stride) % shard_count).find_map(
            |shard_index| {
                let visible_record = self
                    .locks
                    .iter_records_from(physical_database, shard_index, start_bucket_index)
                    .find(|&record| is_record_visible(record, now_ms));
                let key = visible_record.map(|record| record.get_key().to_vec());
                self.locks.unlock_shards();
                key
            },
        )
    }

    /// Empties `database` by dropping its index tables; maintenance frees the records later. The listener is not
    /// notified of the individual keys.
    pub fn flush_database(&mut self, database: u8) {
        self.lock_all_workers();
        let store = self.store();
        let key_count = store.get_database_stats(database).key_count;
        if key_count == 0 {
            return;
        }
        let physical_database = store.get_physical_database(database);
        store.key_scans.log_flush(physical_database);
        for shard_index in store.index.iter_occupied_shards(physical_database) {
            if let Some(export) = &self.writer.state.snapshot_export {
                export.export_shard_before_flush(store, &mut self.locks, physical_database, shard_index);
            }
            self.locks.clear_shard(physical_database, shard_index);
            self.locks.unlock_shards();
        }
        for context in &store.worker_contexts {
            for counter in context.counters.databases[usize::from(physical_database)].to_array() {
                counter.reset_value();
            }
        }
        self.writer.counters.operations.change_count.add_delta(key_count as i64);
        store.eviction.schedule_flush_gc(&store.index.segment_pool, physical_database);
    }

    /// Empties every database, and retires the dictionaries that were trained on their values.
    pub fn flush_all_databases(&mut self) {
        for database in 0..DATABASE_COUNT as u8 {
            self.flush_database(database);
        }
        self.store().codecs.retire_all_dictionaries();
    }

    /// Returns the physical database of `database`. A key's physical database is unchanged by a swap.
    pub fn get_physical_database(&self, database: u8) -> u8 {
        self.store().get_physical_database(database)
    }

    pub fn swap_databases(&mut self, first_database: u8, second_database: u8) {
        self.lock_all_workers();
        let [first_database, second_database] = [first_database, second_database]
            .map(|database| &self.store().physical_databases[usize::from(database)]);
        first_database.store(second_database.swap(first_database.load(Relaxed), Relaxed), Relaxed);
    }
}

/// Returns false if `record` has expired at `now_ms`, or is a hash whose fields have all expired.
pub(super) fn is_record_visible(record: LockedRecord, now_ms: u64) -> bool {
    let is_unexpired =
        |expires_at_ms: Option<u64>| expires_at_ms.is_none_or(|expires_at_ms| expires_at_ms > now_ms);
    match record.get_stored_value() {
        _ if is_unexpired(record.get_next_expiry_time()) => true,
        StoredValue::Object(HeapObject { value: HeapValue::Hash(hash), .. })
            if is_unexpired(record.get_expiry_time()) =>
        {
            hash.iter().any(|(field, _)| is_unexpired(hash.get_field_expiry(field)))
        }
        _ => false,
    }
}
