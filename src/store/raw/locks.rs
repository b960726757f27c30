//! The shard locks that one command holds, and the index operations that require them.

use std::marker::PhantomData;
use std::mem;

use arrayvec::ArrayVec;
use parking_lot::{RwLock, RwLockReadGuard, RwLockWriteGuard};

use super::index::{DATABASE_COUNT, HashedKey, KeyIndex, MAX_SHARD_COUNT, ShardId, ShardTable};
use super::index_entry::IndexEntry;
use super::record::{LockedRecord, RecordHeader, ValueEncoding};
use crate::sys::cpu::prefetch_address;

/// The set of locked shards. It is reused across commands to avoid allocations.
#[derive(Default)]
pub struct LockedShardSet {
    shard_ids: Vec<ShardId>,
    /// Shards that [`ShardLocks::unlock_shards`] leaves locked.
    retained_shard_ids: Vec<ShardId>,
    bitmap: Vec<u64>,
}

impl LockedShardSet {
    #[inline]
    fn contains(&self, shard_id: ShardId) -> bool {
        self.bitmap[usize::from(shard_id.0) / 64] & 1 << (shard_id.0 % 64) != 0
    }

    #[inline]
    fn toggle_shard(&mut self, shard_id: ShardId) {
        self.bitmap[usize::from(shard_id.0) / 64] ^= 1 << (shard_id.0 % 64);
    }
}

/// Locks each shard on first use and holds it until [`unlock_shards`](Self::unlock_shards). A caller that uses
/// several shards concurrently with other threads must call [`lock_keys`](Self::lock_keys) first to avoid deadlock.
pub struct ShardLocks<'s> {
    index: &'s KeyIndex,
    locked_shards: LockedShardSet,
    /// At most one of the read guard and the write guard holds [`KeyIndex::index_lock`].
    index_read_guard: Option<RwLockReadGuard<'s, ()>>,
    index_write_guard: Option<RwLockWriteGuard<'s, ()>>,
    /// True if [`KeyIndex::index_lock`] is not held, so that no shard may be locked.
    is_restricted: bool,
    /// A lock must be released by the thread that acquired it.
    not_send: PhantomData<*const ()>,
}

impl<'s> ShardLocks<'s> {
    /// The number of distinct hash tags, by which [`visit_records`](Self::visit_records) partitions a shard.
    pub const HASH_TAG_COUNT: usize = 128;

    pub fn new(index: &'s KeyIndex, mut locked_shards: LockedShardSet) -> Self {
        locked_shards.bitmap.resize(DATABASE_COUNT * MAX_SHARD_COUNT / 64, 0);
        let index_read_guard = index.index_lock.as_ref().map(RwLock::read);
        Self {
            index,
            locked_shards,
            index_read_guard,
            index_write_guard: None,
            is_restricted: false,
            not_send: PhantomData,
        }
    }

    /// Creates an instance that never blocks on the index lock. Its bitmap is empty, so locking a shard panics
    /// instead of racing.
    pub fn new_restricted(index: &'s KeyIndex) -> Self {
        Self {
            index,
            locked_shards: LockedShardSet::default(),
            index_read_guard: None,
            index_write_guard: None,
            is_restricted: true,
            not_send: PhantomData,
        }
    }

    #[inline]
    pub fn is_restricted(&self) -> bool {
        self.is_restricted
    }

    /// Acquires the index lock exclusively if it is uncontended, which avoids locking each shard.
    pub fn try_lock_index(&mut self) {
        if let Some(index_lock) = &self.index.index_lock
            && self.is_unlocked()
            && self.index_read_guard.take().is_some()
        {
            self.index_write_guard = index_lock.try_write();
            self.index_read_guard = self.index_write_guard.is_none().then(|| index_lock.read());
        }
    }

    /// Downgrades an exclusive index lock to a shared one. Call it only between commands.
    #[inline]
    pub fn downgrade_index_lock(&mut self) {
        if let Some(write_guard) = self.index_write_guard.take() {
            self.index_read_guard = Some(RwLockWriteGuard::downgrade(write_guard));
        }
    }

    #[inline(always)]
    fn is_shard_locked(&self, shard_id: ShardId) -> bool {
        self.index_write_guard.is_some() || self.locked_shards.contains(shard_id)
    }

    /// Unlocks all shards, retained ones included, and returns the set. It is empty, so any index can reuse it.
    pub fn take_locked_shard_set(&mut self) -> LockedShardSet {
        self.end_lock_retention();
        self.unlock_shards();
        mem::take(&mut self.locked_shards)
    }

    #[inline]
    pub fn is_unlocked(&self) -> bool {
        self.locked_shards.shard_ids.is_empty()
    }

    /// Locks the shards of all `keys` without deadlock. The shard ids are sorted only if a shard is contended.
    pub fn lock_keys<'k>(&mut self, keys: impl Iterator<Item = HashedKey<'k>> + Clone) {
        debug_assert!(self.is_unlocked());
        if self.index_write_guard.is_some() {
            return;
        }
        let index = self.index;
        let shard_ids = keys.map(|key| index.get_shard_id(key));
        if !shard_ids.clone().all(|shard_id| self.try_lock_shard(shard_id)) {
            let mut sorted_ids: Vec<ShardId> = shard_ids.collect();
            sorted_ids.sort_unstable();
            self.unlock_shards();
            for shard_id in sorted_ids {
                self.lock_table(shard_id);
            }
        }
    }

    /// Locks the shard of the record at `header` unless another thread holds it. It is safe in any lock order.
    pub fn try_lock_record(&mut self, header: RecordHeader) -> bool {
        self.try_lock_shard(self.index.get_shard_id(self.index.hash_record_key(header)))
    }

    #[inline]
    fn try_lock_shard(&mut self, shard_id: ShardId) -> bool {
        if !self.is_shard_locked(shard_id) {
            let Some(guard) = self.index.get_shard(shard_id).try_write() else { return false };
            mem::forget(guard);
            self.locked_shards.shard_ids.push(shard_id);
            self.locked_shards.toggle_shard(shard_id);
        }
        true
    }

    /// Returns true if any shard is locked, retained ones included. Blocking on another could then deadlock.
    #[inline]
    pub fn holds_shards(&self) -> bool {
        !self.is_unlocked() || self.has_retained_locks()
    }

    /// Returns the number of locked shards that are not retained.
    #[inline]
    pub fn count_locked_shards(&self) -> usize {
        self.locked_shards.shard_ids.len()
    }

    #[inline(always)]
    pub fn unlock_shards(&mut self) {
        self.unlock_shards_after(0);
    }

    /// Unlocks all shards but the retained ones and the `kept_count` that were locked first.
    #[inline(always)]
    pub fn unlock_shards_after(&mut self, kept_count: usize) {
        while self.count_locked_shards() > kept_count
            && let Some(shard_id) = self.locked_shards.shard_ids.pop()
        {
            self.locked_shards.toggle_shard(shard_id);
            // SAFETY: this instance acquired the lock and forgot its guard, and every reference into the shard
            // borrowed `self`.
            unsafe { self.index.get_shard(shard_id).force_unlock_write() };
        }
    }

    /// Keeps the current shard locks until [`end_lock_retention`](Self::end_lock_retention).
    pub fn retain_locks(&mut self) {
        self.locked_shards.retained_shard_ids.append(&mut self.locked_shards.shard_ids);
    }

    pub fn end_lock_retention(&mut self) {
        self.locked_shards.shard_ids.append(&mut self.locked_shards.retained_shard_ids);
    }

    pub fn has_retained_locks(&self) -> bool {
        !self.locked_shards.retained_shard_ids.is_empty()
    }

    /// Locks the shard of `key` and returns its index entry, occupied or vacant.
    #[inline(always)]
    pub fn lock_entry<'l>(&'l mut self, key: HashedKey<'l>) -> IndexEntry<'l> {
        let (index, shard_id) = (self.index, self.index.get_shard_id(key));
        IndexEntry::find_in_table(index, shard_id, self.lock_table(shard_id), key)
    }

    /// Returns the index entry that points to `header`, a record found by a segment scan. A live record with no
    /// entry was orphaned by a flush: it is passed to `on_orphan` and then marked dead.
    pub fn find_entry_for_record<'l>(
        &'l mut self,
        header: RecordHeader<'l>,
        on_orphan: impl FnOnce(LockedRecord),
    ) -> Option<IndexEntry<'l>> {
        let pool = &self.index.segment_pool;
        let entry = self.lock_entry(self.index.hash_record_key(header));
        if entry.as_record().is_some_and(|record| record.start_pointer == header.start_pointer) {
            return Some(entry);
        }
        if !header.is_dead() {
            assert!(pool.contains_record(header), "the record belongs to another index");
            on_orphan(LockedRecord(header));
            if header.get_encoding() == ValueEncoding::Object {
                // SAFETY: the shard is locked, and the record owns its object until it is marked dead below.
                drop(unsafe { Box::from_raw(header.get_object_pointer()) });
            }
            pool.mark_record_dead(header);
        }
        None
    }

    /// Prefetches the first record whose hash tag matches `key`. It never blocks on a lock.
    #[inline(always)]
    pub fn prefetch_record(&self, key: HashedKey) {
        let shard_id = self.index.get_shard_id(key);
        let shard = self.index.get_shard(shard_id);
        let prefetch_match = |table: &ShardTable| {
            if let Some(entry) = table.get(key.hash, |_| true) {
                for offset in [0, 64, 112] {
                    prefetch_address(self.index.get_record_address(entry).wrapping_add(offset));
                }
            }
        };
        if self.is_shard_locked(shard_id) {
            // SAFETY: the lock is held, and the table cannot be borrowed mutably while `self` is shared.
            prefetch_match(unsafe { &*shard.data_ptr() });
        } else if let Some(table) = shard.try_write() {
            prefetch_match(&table);
        }
    }

    /// Returns the shard index of `key` within its database, and its hash tag.
    pub fn get_shard_and_hash_tag(&self, key: HashedKey) -> (usize, u32) {
        (usize::from(self.index.get_shard_id(key).0) % MAX_SHARD_COUNT, (key.hash >> 57) as u32)
    }

    pub fn lock_shard(&mut self, database: u8, shard_index: usize) {
        self.lock_table(ShardId::new(database, shard_index));
    }

    pub fn count_shard_keys(&mut self, database: u8, shard_index: usize) -> usize {
        self.lock_table(ShardId::new(database, shard_index)).len()
    }

    /// Calls `visit` for each record of one shard whose hash tag satisfies `tag_predicate`. The tag is the top seven
    /// bits of the hash: it is stable across rehashing, and the table stores it in its control bytes.
    pub fn visit_records(
        &mut self,
        database: u8,
        shard_index: usize,
        tag_predicate: impl Fn(u8) -> bool,
        mut visit: impl FnMut(LockedRecord),
    ) {
        const PREFETCH_BATCH_RECORDS: usize = 32;
        let (index, table) = (self.index, &*self.lock_table(ShardId::new(database, shard_index)));
        let mut addresses = iter_record_addresses(index, table, 0..table.buckets(), tag_predicate).fuse();
        loop {
            let batch: ArrayVec<_, PREFETCH_BATCH_RECORDS> = addresses
                .by_ref()
                .take(PREFETCH_BATCH_RECORDS)
                .inspect(|&address| prefetch_address(address))
                .collect();
            for &address in &batch {
                // SAFETY: an entry of a locked table points to a live record.
                visit(LockedRecord(unsafe { RecordHeader::from_pointer(address) }));
            }
            if !batch.is_full() {
                return;
            }
        }
    }

    /// Iterates over all records of one shard, starting at bucket `random_index` modulo the bucket count.
    pub fn iter_records_from(
        &mut self,
        database: u8,
        shard_index: usize,
        random_index: usize,
    ) -> impl Iterator<Item = LockedRecord<'_>> {
        let (index, table) = (self.index, &*self.lock_table(ShardId::new(database, shard_index)));
        let start_index = random_index % table.buckets();
        let addresses =
            iter_record_addresses(index, table, (start_index..table.buckets()).chain(0..start_index), |_| {
                true
            });
        // SAFETY: an entry of a locked table points to a live record.
        addresses.map(|address| LockedRecord(unsafe { RecordHeader::from_pointer(address) }))
    }

    /// Empties a shard. Its records are orphans until a segment scan passes them to
    /// [`find_entry_for_record`](Self::find_entry_for_record).
    pub fn clear_shard(&mut self, database: u8, shard_index: usize) {
        let (index, shard_id) = (self.index, ShardId::new(database, shard_index));
        index.replace_table(shard_id, self.lock_table(shard_id), ShardTable::new());
    }

    #[inline(always)]
    fn lock_table(&mut self, shard_id: ShardId) -> &mut ShardTable {
        let shard = self.index.get_shard(shard_id);
        if !self.is_shard_locked(shard_id) {
            debug_assert!(!self.has_retained_locks(), "waiting for a shard out of order could deadlock");
            mem::forget(shard.write());
            self.locked_shards.shard_ids.push(shard_id);
            self.locked_shards.toggle_shard(shard_id);
        }
        // SAFETY: the lock is held until `unlock_shards`, which this borrow of `self` excludes.
        unsafe { &mut *shard.data_ptr() }
    }
}

/// Iterates over the record addresses in the occupied buckets at `bucket_indexes` whose hash tag satisfies
/// `tag_predicate`.
#[inline]
fn iter_record_addresses(
    index: &KeyIndex,
    table: &ShardTable,
    bucket_indexes: impl Iterator<Item = usize>,
    tag_predicate: impl Fn(u8) -> bool,
) -> impl Iterator<Item = *mut u8> {
    // SAFETY: a table has one control byte for each bucket, and they start at the end of its data.
    let control_bytes =
        unsafe { std::slice::from_raw_parts(table.data_end().as_ptr().cast::<u8>(), table.buckets()) };
    let matching_indexes = bucket_indexes.filter(move |&bucket_index| {
        tag_predicate(control_bytes[bucket_index])
            && usize::from(control_bytes[bucket_index]) < ShardLocks::HASH_TAG_COUNT
    });
    // SAFETY: a control byte below 128 marks an occupied bucket.
    matching_indexes
        .map(|bucket_index| index.get_record_address(unsafe { table.bucket(bucket_index).as_ref() }))
}

impl KeyIndex {
    /// Returns the SCAN cursor at which a scan starts with the shard and hash tag of `key`.
    pub fn get_scan_cursor(&self, key: HashedKey) -> u64 {
        (usize::from(self.get_shard_id(key).0) % MAX_SHARD_COUNT * ShardLocks::HASH_TAG_COUNT) as u64
            + (key.hash >> 57)
    }
}

impl Drop for ShardLocks<'_> {
    fn drop(&mut self) {
        self.end_lock_retention();
        self.unlock_shards();
        // With an unfair unlock, the worker would reacquire the lock before a waiting thread wakes.
        if let Some(write_guard) = self.index_write_guard.take() {
            RwLockWriteGuard::unlock_fair(write_guard);
        }
    }
}
