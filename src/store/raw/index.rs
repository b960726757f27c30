//! The key index: one dashmap per database, whose entries are only five-byte record handles.
//!
//! Keys are stored in their records, so the tables are accessed through dashmap's raw API with a precomputed
//! hash. The table uses the low bits and the top seven bits of the hash. The middle bits select the shard and
//! contain the database number.

use std::hash::{BuildHasher, Hasher};
use std::io;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use ahash::RandomState;
use dashmap::{DashMap, RwLock, SharedValue};
use hashbrown_raw::raw::RawTable;

use super::record::RecordHeader;
use super::segment::SegmentPool;
use crate::memory::{MIB, MemoryBudget, MemoryCategory};
use crate::sys::cpu::prefetch_address;

pub const DATABASE_COUNT: usize = 16;
pub(super) const MAX_SHARD_COUNT: usize = 4096;

const SHARD_SHIFT: u32 = 40;
const DATABASE_SHIFT: u32 = SHARD_SHIFT + MAX_SHARD_COUNT.ilog2();
const DATABASE_MASK: u64 = (DATABASE_COUNT as u64 - 1) << DATABASE_SHIFT;

pub(super) type ShardTableEntry = (RecordHandle, SharedValue<()>);
pub(super) type ShardTable = RawTable<ShardTableEntry>;

/// A record's offset in the arena.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
#[repr(C, packed)]
pub(super) struct RecordHandle {
    offset_low_bits: u32,
    offset_high_bits: u8,
}

impl RecordHandle {
    #[inline]
    pub fn create_table_entry(offset: usize) -> ShardTableEntry {
        (
            Self { offset_low_bits: offset as u32, offset_high_bits: (offset >> 32) as u8 },
            SharedValue::new(()),
        )
    }

    #[inline]
    pub fn to_offset(self) -> usize {
        self.offset_low_bits as usize | usize::from(self.offset_high_bits) << 32
    }
}

/// A key with its hash, which also encodes its database.
#[derive(Clone, Copy, Debug)]
pub struct HashedKey<'a> {
    pub(super) bytes: &'a [u8],
    pub(super) hash: u64,
}

impl<'a> HashedKey<'a> {
    #[inline]
    pub fn bytes(self) -> &'a [u8] {
        self.bytes
    }

    pub(in crate::store) fn hash(self) -> u64 {
        self.hash
    }

    /// Returns the physical database number, which SWAPDB does not change.
    #[inline]
    pub fn get_physical_database(self) -> u8 {
        ((self.hash & DATABASE_MASK) >> DATABASE_SHIFT) as u8
    }

    #[inline]
    pub(in crate::store) fn with_database(self, database: u8) -> Self {
        Self { hash: self.hash & !DATABASE_MASK | u64::from(database) << DATABASE_SHIFT, ..self }
    }
}

/// Identifies a shard across all databases. Shards are locked in ascending order of id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct ShardId(pub u16);

impl ShardId {
    #[inline]
    pub fn new(database: u8, shard_index: usize) -> Self {
        Self((usize::from(database) * MAX_SHARD_COUNT + shard_index) as u16)
    }

    #[inline]
    fn to_database_and_shard(self) -> (usize, usize) {
        (usize::from(self.0) / MAX_SHARD_COUNT, usize::from(self.0) % MAX_SHARD_COUNT)
    }
}

struct DatabaseIndex {
    map: DashMap<RecordHandle, (), RandomState>,
    /// The location of each shard's table, for prefetching without its lock: the address of its control
    /// bytes shifted left by 8 bits, and log2 of its bucket count in the low byte.
    prefetch_hints: Box<[AtomicUsize]>,
}

pub struct KeyIndex {
    databases: [OnceLock<DatabaseIndex>; DATABASE_COUNT],
    shard_count: usize,
    hasher: RandomState,
    /// Present with a single worker. Every [`ShardLocks`](super::ShardLocks) holds it shared, or exclusively
    /// instead of locking individual shards.
    pub(super) index_lock: Option<parking_lot::RwLock<()>>,
    pub segment_pool: SegmentPool,
}

impl KeyIndex {
    pub fn new(budget: Arc<MemoryBudget>, has_one_worker: bool) -> io::Result<Self> {
        // Many shards keep each rehash short, but their fixed cost is too high for a small cache.
        let shard_count = (budget.limit_bytes() / MIB).clamp(256, MAX_SHARD_COUNT).next_power_of_two();
        Ok(Self {
            databases: Default::default(),
            shard_count,
            hasher: RandomState::new(),
            index_lock: has_one_worker.then(Default::default),
            segment_pool: SegmentPool::new(budget)?,
        })
    }

    /// Returns the number of shards per database.
    pub fn shard_count(&self) -> usize {
        self.shard_count
    }

    /// Returns the memory of the shards of all databases that were used, excluding their tables. It is never freed.
    pub fn get_shard_bytes(&self) -> usize {
        let databases = self.databases.iter().filter_map(OnceLock::get);
        databases.map(|index| size_of_val(index.map.shards()) + size_of_val(&*index.prefetch_hints)).sum()
    }

    /// Iterates over the shards of `database` that have an allocated table. It takes no lock, so it may be stale.
    pub fn iter_occupied_shards(&self, database: u8) -> impl Iterator<Item = usize> {
        let hints =
            self.databases[usize::from(database)].get().map_or(&[][..], |database| &database.prefetch_hints);
        (0..hints.len()).filter(|&shard_index| hints[shard_index].load(Relaxed) as u8 > 0)
    }

    #[inline]
    pub fn hash_key<'k>(&self, database: u8, bytes: &'k [u8]) -> HashedKey<'k> {
        let mut hasher = self.hasher.build_hasher();
        hasher.write(bytes);
        HashedKey { bytes, hash: hasher.finish() }.with_database(database)
    }

    #[inline]
    pub fn hash_record_key<'k>(&self, header: RecordHeader<'k>) -> HashedKey<'k> {
        self.hash_key(header.get_physical_database(), header.get_key())
    }

    /// Prefetches what a lookup of `key` reads first: its shard lock, control bytes and buckets.
    #[inline]
    pub fn prefetch_entry(&self, key: HashedKey) {
        let (database_index, shard_index) = self.locate_shard(self.get_shard_id(key));
        prefetch_address(std::ptr::from_ref(&database_index.map.shards()[shard_index]).cast());
        let hint = database_index.prefetch_hints[shard_index].load(Relaxed);
        let control_bytes = std::ptr::without_provenance::<u8>(hint >> 8);
        let bucket_index = key.hash as usize & ((1 << (hint & 63)) - 1);
        prefetch_address(control_bytes.wrapping_add(bucket_index));
        // Entries are stored below the control bytes, in reverse order. The key is usually in the first few.
        prefetch_address(control_bytes.wrapping_sub(bucket_index * size_of::<ShardTableEntry>() + 1));
        prefetch_address(control_bytes.wrapping_sub((bucket_index + 4) * size_of::<ShardTableEntry>()));
    }

    #[inline]
    pub(super) fn get_shard_id(&self, key: HashedKey) -> ShardId {
        ShardId::new(key.get_physical_database(), (key.hash >> SHARD_SHIFT) as usize & (self.shard_count - 1))
    }

    #[inline]
    pub(super) fn get_shard(&self, shard_id: ShardId) -> &RwLock<ShardTable> {
        let (database_index, shard_index) = self.locate_shard(shard_id);
        &database_index.map.shards()[shard_index]
    }

    #[inline]
    pub(super) fn get_record_address(&self, entry: &ShardTableEntry) -> *mut u8 {
        self.segment_pool.arena.get_pointer(entry.0.to_offset())
    }

    /// Rehashes a locked shard into a right-sized table without tombstones. hashbrown's own growth would double
    /// the table whenever tombstones fill it, and would take a cache miss on each key.
    #[cold]
    pub(super) fn rebuild_table(&self, shard_id: ShardId, table: &mut ShardTable, extra_capacity: usize) {
        const PREFETCH_DISTANCE: usize = 16;
        let mut new_table = ShardTable::with_capacity(table.len() + table.len() / 8 + extra_capacity);
        // SAFETY: the table outlives the iterator and is not modified during iteration.
        let entries = unsafe { table.iter().map(|bucket| bucket.as_ref()) };
        // SAFETY: as above.
        let mut prefetch_entries =
            unsafe { table.iter().map(|bucket| bucket.as_ref()) }.skip(PREFETCH_DISTANCE);
        for entry in entries {
            if let Some(upcoming_entry) = prefetch_entries.next() {
                prefetch_address(self.get_record_address(upcoming_entry));
            }
            // SAFETY: an entry of a locked table points to a live record.
            let hash = self
                .hash_record_key(unsafe { RecordHeader::from_pointer(self.get_record_address(entry)) })
                .hash;
            new_table
                .insert(hash, entry.clone(), |_| unreachable!("the new table has capacity for all entries"));
        }
        self.replace_table(shard_id, table, new_table);
    }

    /// Replaces the locked `table` of shard `shard_id`, and updates the memory charge and the prefetch hint.
    pub(super) fn replace_table(&self, shard_id: ShardId, table: &mut ShardTable, new_table: ShardTable) {
        let get_table_bytes = |table: &ShardTable| table.allocation_info().1.size();
        self.segment_pool.budget.adjust_charge(MemoryCategory::Index, 0, get_table_bytes(&new_table));
        self.segment_pool.budget.adjust_charge(MemoryCategory::Index, get_table_bytes(table), 0);
        let (database_index, shard_index) = self.locate_shard(shard_id);
        database_index.prefetch_hints[shard_index]
            .store(new_table.data_end().addr().get() << 8 | new_table.buckets().ilog2() as usize, Relaxed);
        *table = new_table;
    }

    #[inline]
    fn locate_shard(&self, shard_id: ShardId) -> (&DatabaseIndex, usize) {
        let (database, shard_index) = shard_id.to_database_and_shard();
        let create_database = || DatabaseIndex {
            map: DashMap::with_hasher_and_shard_amount(self.hasher.clone(), self.shard_count),
            prefetch_hints: (0..self.shard_count).map(|_| AtomicUsize::new(0)).collect(),
        };
        (self.databases[database].get_or_init(create_database), shard_index)
    }
}
