//! A sharded concurrent map from keys or channels to their listeners' state.
//!
//! Every write queries the non-empty tables, and almost always misses. A lookup therefore first reads
//! an atomic length, and takes a lock only if the key's shard has entries.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use ahash::RandomState;
use crossbeam_utils::CachePadded;
use hashbrown::HashTable;
use parking_lot::Mutex;

const SHARD_COUNT: usize = 64;

/// An entry inserted under its key's store lock is visible to every later change of that key.
pub struct KeyTable<V> {
    hasher: RandomState,
    len: AtomicUsize,
    shards: Box<[CachePadded<KeyTableShard<V>>]>,
}

struct KeyTableShard<V> {
    len: AtomicUsize,
    entries: Mutex<HashTable<KeyTableEntry<V>>>,
}

struct KeyTableEntry<V> {
    database: u8,
    key: Box<[u8]>,
    value: V,
}

/// Whether to keep or remove a visited entry.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum EntryAction {
    Keep,
    Remove,
}

impl EntryAction {
    pub fn from_should_remove(should_remove: bool) -> Self {
        if should_remove { Self::Remove } else { Self::Keep }
    }
}

impl<V> Default for KeyTable<V> {
    fn default() -> Self {
        let create_shard = |_| CachePadded::new(KeyTableShard { len: 0.into(), entries: Mutex::default() });
        Self {
            hasher: RandomState::new(),
            len: 0.into(),
            shards: (0..SHARD_COUNT).map(create_shard).collect(),
        }
    }
}

impl<V> KeyTable<V> {
    /// Estimates the memory of one entry in a table that has just doubled its capacity.
    pub fn estimate_entry_bytes(key: &[u8]) -> usize {
        key.len() + 16 + 2 * size_of::<KeyTableEntry<V>>()
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.len.load(Relaxed)
    }

    /// Calls `visit` on the entry for `key`, first inserting `create_value()` if it is missing.
    pub fn upsert_entry<T>(
        &self,
        database: u8,
        key: &[u8],
        create_value: impl FnOnce() -> V,
        visit: impl FnOnce(&mut V) -> T,
    ) -> T {
        let hash = self.hash_key(database, key);
        self.edit_shard(self.get_shard(hash), |entries| {
            let entry =
                entries.entry(hash, |entry| entry.matches_key(database, key), |entry| self.hash_entry(entry));
            visit(
                &mut entry
                    .or_insert_with(|| KeyTableEntry { database, key: key.into(), value: create_value() })
                    .get_mut()
                    .value,
            )
        })
    }

    /// Calls `visit` on the entry for `key`, if any. Returns the value if `visit` removes it.
    #[inline]
    pub fn update_entry(
        &self,
        database: u8,
        key: &[u8],
        visit: impl FnOnce(&mut V) -> EntryAction,
    ) -> Option<V> {
        if self.len() == 0 {
            return None;
        }
        let hash = self.hash_key(database, key);
        let shard = Some(self.get_shard(hash)).filter(|shard| shard.len.load(Relaxed) > 0)?;
        self.edit_shard(shard, |entries| {
            let mut occupied_entry =
                entries.find_entry(hash, |entry| entry.matches_key(database, key)).ok()?;
            (visit(&mut occupied_entry.get_mut().value) == EntryAction::Remove)
                .then(|| occupied_entry.remove().0.value)
        })
    }

    #[inline]
    pub fn visit_entry<T>(&self, database: u8, key: &[u8], visit: impl FnOnce(&mut V) -> T) -> Option<T> {
        let mut result = None;
        self.update_entry(database, key, |value| {
            result = Some(visit(value));
            EntryAction::Keep
        });
        result
    }

    #[inline]
    pub fn visit_entries(&self, mut visit: impl FnMut(u8, &[u8], &mut V)) {
        self.update_entries(|database, key, value| {
            visit(database, key, value);
            EntryAction::Keep
        });
    }

    /// Removes a random entry, and returns its key and value.
    pub fn remove_random_entry(&self) -> Option<(Box<[u8]>, V)> {
        iter_from_random_start(SHARD_COUNT).find_map(|shard_index| {
            self.edit_shard(&self.shards[shard_index], |entries| {
                let bucket_index = iter_from_random_start(entries.num_buckets())
                    .find(|&bucket_index| entries.get_bucket(bucket_index).is_some())?;
                let (entry, _) = entries.get_bucket_entry(bucket_index).ok()?.remove();
                Some((entry.key, entry.value))
            })
        })
    }

    /// Calls `visit` with the database, key and value of every entry, and applies the returned action.
    #[inline]
    pub fn update_entries(&self, mut visit: impl FnMut(u8, &[u8], &mut V) -> EntryAction) {
        if self.len() == 0 {
            return;
        }
        for shard in self.shards.iter().filter(|shard| shard.len.load(Relaxed) > 0) {
            self.edit_shard(shard, |entries| {
                entries
                    .retain(|entry| visit(entry.database, &entry.key, &mut entry.value) == EntryAction::Keep);
            });
        }
    }

    fn edit_shard<T>(
        &self,
        shard: &KeyTableShard<V>,
        edit: impl FnOnce(&mut HashTable<KeyTableEntry<V>>) -> T,
    ) -> T {
        let mut entries = shard.entries.lock();
        let previous_len = entries.len();
        let result = edit(&mut entries);
        if entries.len() != previous_len {
            shard.len.store(entries.len(), Relaxed);
            self.len.fetch_add(entries.len().wrapping_sub(previous_len), Relaxed);
            if entries.capacity() > 4 * entries.len() + 16 {
                entries.shrink_to_fit(|entry| self.hash_entry(entry));
            }
        }
        result
    }

    fn hash_key(&self, database: u8, key: &[u8]) -> u64 {
        self.hasher.hash_one((database, key))
    }

    fn hash_entry(&self, entry: &KeyTableEntry<V>) -> u64 {
        self.hash_key(entry.database, &entry.key)
    }

    /// Selects a shard by the middle bits of `hash`, because `HashTable` uses the lowest and highest bits.
    fn get_shard(&self, hash: u64) -> &KeyTableShard<V> {
        &self.shards[(hash >> 40) as usize % SHARD_COUNT]
    }
}

/// Iterates over `0..index_count`, starting at a random index and wrapping around.
fn iter_from_random_start(index_count: usize) -> impl Iterator<Item = usize> {
    let start_index = fastrand::usize(..=index_count);
    (start_index..index_count).chain(0..start_index)
}

impl<V> KeyTableEntry<V> {
    fn matches_key(&self, database: u8, key: &[u8]) -> bool {
        self.database == database && *self.key == *key
    }
}
