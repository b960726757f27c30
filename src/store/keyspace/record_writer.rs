//! Finds, writes and removes records, and does the accounting for each: statistics, queue sizes, the
//! expiry schedule and the change notification.

use std::sync::Arc;

use parking_lot::FairMutexGuard;

use super::command_memory::CommandMemory;
use super::databases::is_record_visible;
use super::worker_context::WorkerState;
use crate::store::changes::KeyChange;
use crate::store::eviction::{LockRequest, RecordMetadata};
use crate::store::raw::{
    HashedKey, IndexEntry, LockedRecord, NewRecord, NewValue, RecordHeader, RecordPadding, ShardLocks,
    StoredValue, ValueEncoding,
};
use crate::store::segment_metadata::EvictionQueue;
use crate::store::stats::WorkerCounters;
use crate::store::types::Hash;
use crate::store::value::{HeapObject, StorableCollection, ValueType};
use crate::store::{Store, StoreError};

pub struct RecordWriter<'s> {
    pub store: &'s Store,
    pub state: FairMutexGuard<'s, WorkerState>,
    pub counters: &'s WorkerCounters,
    pub now_ms: u64,
    pub client_id: u64,
    pub is_reading: bool,
    /// False if lookups must not count as accesses.
    pub touches_keys: bool,
    /// True once the current command has changed a key, after which it cannot be retried.
    pub has_changed_key: bool,
    /// Suppresses [`KeyChange::Updated`], because the caller reports the update itself.
    pub is_update_deferred: bool,
    pub memory: CommandMemory<'s>,
    /// The keys that the latest transaction or script has accessed.
    pub pinned_key_hashes: Vec<u64>,
}

impl<'s> RecordWriter<'s> {
    pub fn new(
        store: &'s Store,
        state: FairMutexGuard<'s, WorkerState>,
        counters: &'s WorkerCounters,
    ) -> Self {
        Self {
            store,
            state,
            counters,
            now_ms: store.clock.get_time_ms(),
            client_id: 0,
            is_reading: false,
            touches_keys: true,
            has_changed_key: false,
            is_update_deferred: false,
            memory: CommandMemory::new(store),
            pinned_key_hashes: Vec::new(),
        }
    }

    /// Locks and returns the index entry of `key`, after removing the key or its fields if they have expired.
    #[inline(always)]
    pub fn find_entry<'l>(&mut self, locks: &'l mut ShardLocks, key: HashedKey<'l>) -> IndexEntry<'l> {
        if let Some(export) = self.state.snapshot_export.as_ref().filter(|_| !self.is_reading) {
            export.export_before_write(self.store, locks, key);
        }
        let mut entry = locks.lock_entry(key);
        if self.is_expiry_due(&entry) {
            // `entry` stays in registers if its address is never taken, so the cold path gets a copy.
            let mut expired_entry = entry;
            self.expire_entry(&mut expired_entry);
            entry = expired_entry;
        }
        if self.is_reading {
            if entry.as_record().is_some() {
                self.counters.operations.hit_count.add_delta(1);
            } else {
                self.counters.operations.miss_count.add_delta(1);
                self.notify_listener(key, KeyChange::Missed);
            }
        }
        entry
    }

    /// Locks and returns the index entry that points to the record at `header`, if the record is live. A record of a
    /// flushed database is freed instead; the flush has already reset the statistics.
    pub fn find_entry_for_record<'l>(
        &self,
        locks: &'l mut ShardLocks,
        header: RecordHeader<'l>,
    ) -> Option<IndexEntry<'l>> {
        locks.find_entry_for_record(header, |flushed_record| {
            self.release_value_references(flushed_record);
            self.update_queue_bytes(flushed_record, -1);
        })
    }

    /// Like [`find_typed_entry`](Self::find_typed_entry), and loads the value into memory if it is on disk.
    #[inline(always)]
    pub fn load_typed_entry<'l>(
        &mut self,
        locks: &'l mut ShardLocks,
        key: HashedKey<'l>,
        value_type: ValueType,
    ) -> Result<IndexEntry<'l>, StoreError> {
        self.find_typed_entry(locks, key, value_type).and_then(|entry| self.promote_if_on_disk(entry))
    }

    #[inline(always)]
    pub fn promote_if_on_disk<'l>(&mut self, entry: IndexEntry<'l>) -> Result<IndexEntry<'l>, StoreError> {
        if entry.as_record().is_some_and(|record| record.get_encoding() == ValueEncoding::OnDisk) {
            self.load_and_promote_value(entry)
        } else {
            Ok(entry)
        }
    }

    /// Like [`find_entry`](Self::find_entry), but fails unless the key is absent or has `value_type`. Increments
    /// the key's frequency.
    #[inline(always)]
    pub fn find_typed_entry<'l>(
        &mut self,
        locks: &'l mut ShardLocks,
        key: HashedKey<'l>,
        value_type: ValueType,
    ) -> Result<IndexEntry<'l>, StoreError> {
        let entry = self.find_entry(locks, key);
        match entry.as_record() {
            Some(record) if record.get_value_type() != value_type => return Err(StoreError::WrongType),
            Some(record) => self.touch_record(key, record),
            None => {}
        }
        Ok(entry)
    }

    /// Counts an access to `record`, which belongs to `key`.
    #[inline(always)]
    pub fn touch_record(&self, key: HashedKey, record: LockedRecord) {
        if self.touches_keys {
            record.increment_frequency();
            self.store.access_times.record_access(key.hash(), self.now_ms);
        }
    }

    #[inline(always)]
    pub fn expire_entry_if_due(&mut self, entry: &mut IndexEntry) {
        if self.is_expiry_due(entry) {
            self.expire_entry(entry);
        }
    }

    #[inline(always)]
    fn is_expiry_due(&self, entry: &IndexEntry) -> bool {
        entry
            .as_record()
            .and_then(LockedRecord::get_next_expiry_time)
            .is_some_and(|expires_at_ms| expires_at_ms <= self.now_ms)
    }

    /// Returns `metadata` with its lock mark set if the lock quota grants `request` now, and cleared otherwise.
    pub fn apply_lock_quota(
        &self,
        key: &[u8],
        metadata: RecordMetadata,
        value_len: usize,
        request: LockRequest,
    ) -> RecordMetadata {
        self.store.eviction.apply_lock_quota(key, metadata, value_len, request, self.now_ms)
    }

    /// Appends `new_record` to `queue`, replacing the record of `entry`. The caller reports the change, if any.
    pub fn write_record(&mut self, entry: &mut IndexEntry, new_record: NewRecord, queue: EvictionQueue) {
        // A new key often gets a TTL next, and a value whose length has changed is likely to change again.
        // The padding for either is dropped when the record is relocated.
        let padding = match (&new_record.value, entry.as_record().map(LockedRecord::get_stored_value)) {
            _ if queue != EvictionQueue::Window => RecordPadding::None,
            // The lock quota counts a record by its value length, which therefore must not change in place.
            (NewValue::Raw(new_value), Some(StoredValue::Raw(old_value)))
                if new_value.len() != old_value.len() && !new_record.eviction.is_lock_key =>
            {
                RecordPadding::Resizable
            }
            _ => RecordPadding::ForExpiry,
        };
        // A scan filters by type and skips expired records, so a change of either is a removal and a creation.
        let is_logged = self.store.key_scans.is_active()
            && (entry
                .as_record()
                .is_none_or(|old_record| old_record.get_value_type() != new_record.value_type)
                || new_record.expires_at_ms.is_some_and(|expires_at_ms| expires_at_ms <= self.now_ms));
        if is_logged {
            self.log_removal(entry);
        }
        let previous_stats = get_stats_contribution(entry);
        if let Some(old_record) = entry.as_record() {
            self.update_queue_bytes(old_record, -1);
            if !matches!(new_record.value, NewValue::Inherited) {
                self.release_value_references(old_record);
            }
        }
        let store = self.store;
        let mut background_segments = None;
        let open_segments = match &mut self.state.open_segments {
            Some(open_segments) => open_segments,
            None => &mut **background_segments.insert(store.background_segments.lock()),
        };
        let segment_writer = &mut open_segments[queue as usize];
        let replaced_object = entry.put_record(new_record, padding, |record_bytes| {
            store.eviction.queues.get_segment_writer(
                &store.index.segment_pool,
                &store.codecs,
                queue,
                segment_writer,
                record_bytes,
                self.now_ms,
            )
        });
        drop(background_segments);
        self.update_database_stats(entry, previous_stats);
        if let Some(written_record) = entry.as_record() {
            self.update_queue_bytes(written_record, 1);
            self.consume_memory(written_record.get_memory_bytes());
            self.schedule_expiry(written_record);
            if is_logged {
                store.key_scans.log_creation(store, entry.key(), written_record);
            }
            if let StoredValue::Compressed(frame) = written_record.get_stored_value() {
                store
                    .index
                    .segment_pool
                    .get_record_segment(*written_record)
                    .metadata
                    .record_frame_dictionary(frame);
            }
            self.record_element_dictionaries(written_record);
        }
        self.defer_object_drop(replaced_object);
    }

    /// Removes the record of `entry`, and reports `reason` as the change.
    pub fn delete_record(&mut self, entry: &mut IndexEntry, reason: KeyChange) {
        // For expired fields, `expire_entry` has logged the record while it still had them.
        if self.store.key_scans.is_active() && !matches!(reason, KeyChange::FieldsExpired { .. }) {
            self.log_removal(entry);
        }
        let previous_stats = get_stats_contribution(entry);
        if let Some(record) = entry.as_record() {
            self.update_queue_bytes(record, -1);
            self.release_value_references(record);
        }
        let removed_object = entry.remove_record();
        self.update_database_stats(entry, previous_stats);
        self.defer_object_drop(removed_object);
        self.report_change(entry.key(), reason);
    }

    #[cold]
    fn log_removal(&self, entry: &IndexEntry) {
        if let Some(record) = entry.as_record() {
            self.store.key_scans.log_removal(self.store, entry.key(), record);
        }
    }

    /// Updates the accounting after the heap object of `entry` was modified in place.
    pub fn update_object_footprint(&mut self, entry: &mut IndexEntry) {
        let growth_bytes = entry.as_object_mut().and_then(|object| {
            object.update_blob_reference();
            let (old_footprint, new_footprint) = (object.footprint, object.measure_footprint());
            (old_footprint != new_footprint)
                .then(|| new_footprint.stored_bytes.saturating_sub(old_footprint.stored_bytes))
        });
        if let (Some(growth_bytes), Some(record)) = (growth_bytes, entry.as_record()) {
            let previous_stats = get_stats_contribution(entry);
            self.update_queue_bytes(record, -1);
            if let Some(object) = entry.as_object_mut() {
                object.update_footprint();
            }
            if let Some(record) = entry.as_record() {
                self.update_queue_bytes(record, 1);
            }
            self.update_database_stats(entry, previous_stats);
            self.consume_memory(growth_bytes);
        }
    }

    /// Sets `expires_at_ms` in place, and returns false if the record must be rewritten instead. That includes an earlier
    /// time within `NEAR_EXPIRY_THRESHOLD_MS`, because each such update would make the sweeper scan this segment again.
    #[inline]
    pub fn try_update_expiry(&self, entry: &mut IndexEntry, expires_at_ms: Option<u64>) -> bool {
        const NEAR_EXPIRY_THRESHOLD_MS: u64 = 30_000;
        let Some(old_expiry_ms) = entry.as_record().map(LockedRecord::get_expiry_time) else { return false };
        if old_expiry_ms == expires_at_ms {
            return true;
        }
        // The lock quota counts a record when it is written and removed, and only if it has a TTL.
        if old_expiry_ms.is_some() != expires_at_ms.is_some()
            && entry.as_record().is_some_and(|record| record.get_eviction_metadata().is_lock_key)
        {
            return false;
        }
        let earlier_expiry_ms = expires_at_ms
            .filter(|&new_expiry_ms| old_expiry_ms.is_none_or(|old_expiry_ms| new_expiry_ms < old_expiry_ms));
        if earlier_expiry_ms
            .is_some_and(|new_expiry_ms| new_expiry_ms < self.now_ms + NEAR_EXPIRY_THRESHOLD_MS)
            || !entry.try_set_expiry_time(expires_at_ms)
        {
            return false;
        }
        let expiring_key_count =
            &self.counters.databases[usize::from(entry.key().get_physical_database())].expiring_key_count;
        expiring_key_count.add_delta(i64::from(expires_at_ms.is_some()) - i64::from(old_expiry_ms.is_some()));
        if let (Some(earlier_ms), Some(record)) = (earlier_expiry_ms, entry.as_record()) {
            self.store.index.segment_pool.get_record_segment(*record).metadata.schedule_rescan(earlier_ms);
        }
        true
    }

    /// Resizes a raw value to `new_len` bytes in place, if its record allows. Added bytes are zero.
    #[inline]
    pub fn try_resize_value<'v>(&self, entry: &'v mut IndexEntry, new_len: usize) -> Option<&'v mut [u8]> {
        let growth_bytes = new_len as i64 - entry.as_raw_mut()?.len() as i64;
        if growth_bytes != 0 {
            entry.try_resize_in_place(new_len).then_some(())?;
            let stats = &self.counters.databases[usize::from(entry.key().get_physical_database())];
            stats.raw_bytes.add_delta(growth_bytes);
            stats.stored_bytes.add_delta(growth_bytes);
        }
        entry.as_raw_mut()
    }

    /// Schedules a sweep of the segment of `record` for its next expiry time.
    #[inline]
    pub fn schedule_expiry(&self, record: LockedRecord) {
        if let Some(expires_at_ms) = record.get_next_expiry_time() {
            self.store.index.segment_pool.get_record_segment(*record).metadata.schedule_scan(expires_at_ms);
        }
    }

    #[inline]
    pub fn report_change(&mut self, key: HashedKey, change: KeyChange) {
        let stats = &self.counters.operations;
        match change {
            KeyChange::Created
            | KeyChange::Updated
            | KeyChange::StreamStateUpdated { .. }
            | KeyChange::Deleted => {
                self.has_changed_key = true;
                stats.change_count.add_delta(1);
                self.store.access_times.record_access(key.hash(), self.now_ms);
            }
            KeyChange::Expired => stats.expired_key_count.add_delta(1),
            KeyChange::Evicted => {
                stats.evicted_key_count.add_delta(1);
                self.store.eviction.log_first_eviction();
            }
            KeyChange::DeletedAbsent | KeyChange::FieldsExpired { .. } | KeyChange::Missed => {}
        }
        self.notify_listener(key, change);
    }

    #[inline]
    pub fn notify_listener(&mut self, key: HashedKey, change: KeyChange) {
        if !self.store.listener_count.is_empty() && (change != KeyChange::Updated || !self.is_update_deferred)
        {
            let database = self.store.get_logical_database(key.get_physical_database());
            self.store.listener.handle_key_change(database, key.bytes(), change, self.client_id);
            if self.store.listener.collects_changes() {
                self.state.pending_changes.add_change(database, key.bytes(), change);
            }
        }
    }

    #[cold]
    fn expire_entry(&mut self, entry: &mut IndexEntry) {
        if entry
            .as_record()
            .and_then(LockedRecord::get_expiry_time)
            .is_some_and(|expires_at_ms| expires_at_ms <= self.now_ms)
        {
            return self.delete_record(entry, KeyChange::Expired);
        }
        if self.store.key_scans.is_active()
            && entry.as_record().is_some_and(|record| !is_record_visible(record, self.now_ms))
        {
            self.log_removal(entry);
        }
        let Some(hash) = entry.as_object_mut().and_then(|object| Hash::downcast_mut(&mut object.value))
        else {
            return;
        };
        self.counters
            .operations
            .expired_field_count
            .add_delta(Arc::make_mut(hash).remove_expired_fields(self.now_ms) as i64);
        if hash.is_empty() {
            return self.delete_record(entry, KeyChange::FieldsExpired { is_key_deleted: true });
        }
        self.update_object_footprint(entry);
        self.report_change(entry.key(), KeyChange::FieldsExpired { is_key_deleted: false });
    }

    #[inline]
    fn update_database_stats(&self, entry: &IndexEntry, previous_stats: [i64; 4]) {
        // Each counter is updated once, or a lock-free reader could miss a key that is only being relocated.
        let counters = self.counters.databases[usize::from(entry.key().get_physical_database())].to_array();
        for ((counter, current_value), previous_value) in
            counters.into_iter().zip(get_stats_contribution(entry)).zip(previous_stats)
        {
            counter.add_delta(current_value - previous_value);
        }
    }

    /// Adds (`sign` 1) or subtracts (`sign` -1) a heap object's size for its record's queue, and a lock's size for
    /// the lock quota.
    #[inline]
    fn update_queue_bytes(&self, record: LockedRecord, sign: i64) {
        self.store.eviction.lock_quota.count_record(record, sign);
        if let StoredValue::Object(object) = record.get_stored_value() {
            let queue = self.store.index.segment_pool.get_record_segment(*record).metadata.queue();
            self.store.eviction.queues.add_bytes(queue, sign as isize * object.get_memory_bytes() as isize);
        }
    }

    #[inline]
    fn release_value_references(&self, record: LockedRecord) {
        match record.get_stored_value() {
            StoredValue::Compressed(frame) => self.store.codecs.release_frame(frame),
            StoredValue::OnDisk(stub) => self.release_stub(stub),
            StoredValue::Raw(_) | StoredValue::Object(_) => {}
        }
    }

    #[inline]
    fn defer_object_drop(&mut self, object: Option<Box<HeapObject>>) {
        if let Some(object) = object {
            if let Some(export) = &self.state.snapshot_export {
                export.flush_shared_value(&object.value);
            }
            self.state.pending_drops.push(*object);
        }
    }
}

/// Returns what the record of `entry` adds to each field of its `DatabaseStats`.
#[inline]
fn get_stats_contribution(entry: &IndexEntry) -> [i64; 4] {
    entry.as_record().map_or_default(|record| {
        let footprint = record.get_footprint();
        [
            1,
            record.get_expiry_time().is_some().into(),
            footprint.raw_bytes as i64,
            footprint.stored_bytes as i64,
        ]
    })
}
