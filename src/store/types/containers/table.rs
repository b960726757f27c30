//! A hash map of byte strings: the large encoding of hashes and sets, and the member table of sorted sets.
//!
//! The hash index stores only entry positions. An entry moves only when the last one fills a vacant position, so
//! positions only decrease, and a scan in descending order misses no entry.
//!
//! [`swap_remove`](PagedHashTable::swap_remove) fills the position immediately, so a random position selects a
//! uniformly random entry. [`vacate_position`](PagedHashTable::vacate_position) leaves it for a later insertion,
//! for callers that must do expensive work when an entry moves.

use std::hash::{BuildHasher, Hasher};
use std::ops::Range;

use ahash::RandomState;
use arrayvec::ArrayVec;

use super::footprint;
use super::packed::encode_length_prefix;
use super::page_deque::PageDeque;
use super::stored_entry::StoredEntry;
use super::table_index::TableIndex;
use crate::store::types::SequenceEnd;
use crate::store::types::encoding::LargeEncoding;
use crate::sys::allocator::purge_allocator;

/// The number of entries that are prefetched together.
pub const PREFETCH_BATCH_ENTRIES: usize = 32;

/// A key and its value.
pub type TableEntry<'a> = (StoredEntry<'a>, StoredEntry<'a>);

/// The part of each entry that can be compressed. The other part is its prefix.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum CompressiblePart {
    Key,
    Value,
}

impl CompressiblePart {
    /// Converts a key and its value to a prefix and a body, and back.
    #[inline]
    fn reorder_pair<T>(self, first: T, second: T) -> (T, T) {
        if self == Self::Key { (second, first) } else { (first, second) }
    }

    /// Returns the key and value of `entry`, or `None` if it is vacant.
    #[inline]
    fn split_entry(self, entry: StoredEntry<'_>) -> Option<TableEntry<'_>> {
        entry.split_prefix().map(|(prefix, body)| self.reorder_pair(prefix.into(), body))
    }
}

#[derive(Clone)]
pub struct PagedHashTable {
    /// A vacant position holds an empty entry.
    entries: PageDeque,
    compressible_part: CompressiblePart,
    len: usize,
    /// All vacant positions, plus stale ones beyond the end of `entries`.
    vacant_positions: Vec<u32>,
    index: TableIndex,
    hasher: RandomState,
}

/// The hash of a key that was not found, so that the following insertion need not recompute it.
#[derive(Clone, Copy)]
pub struct VacantEntry(u64);

impl PagedHashTable {
    /// Builds a table from `pair_count` key-value `pairs` with distinct keys.
    pub fn from_pairs(
        compressible_part: CompressiblePart,
        pair_count: usize,
        pairs: impl Iterator<Item = (impl AsRef<[u8]>, impl AsRef<[u8]>)>,
    ) -> Self {
        let mut table = Self {
            entries: PageDeque::with_prefixes(),
            compressible_part,
            len: 0,
            vacant_positions: Vec::new(),
            index: TableIndex::with_capacity(pair_count + 1),
            hasher: RandomState::new(),
        };
        for (key, value) in pairs {
            let key = key.as_ref();
            table.insert_vacant_entry(VacantEntry(hash_key(&table.hasher, key)), key, value.as_ref());
        }
        table
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    #[inline]
    pub fn as_pages(&self) -> &PageDeque {
        &self.entries
    }

    /// Returns the entries for compression, which must not move them or change their content.
    pub fn as_pages_mut(&mut self) -> &mut PageDeque {
        &mut self.entries
    }

    /// Grows a large index that is full, in O(n). Unlike an incremental resize, it releases the old index first, so a
    /// table that is being loaded never needs more memory than it did when it was saved.
    pub fn rebuild_full_index(&mut self) {
        const MIN_REBUILT_ENTRIES: usize = 1 << 15;
        if self.len >= MIN_REBUILT_ENTRIES && self.index.needs_grow_step() {
            self.index = TableIndex::default();
            purge_allocator();
            while self.index.needs_grow_step() {
                self.resize_index();
            }
        }
    }

    /// Returns the number of positions, including vacant ones.
    pub fn count_positions(&self) -> usize {
        self.entries.len()
    }

    pub fn get_heap_bytes(&self) -> usize {
        self.entries.get_heap_bytes()
            + footprint::get_array_bytes::<u32>(self.vacant_positions.capacity())
            + self.index.get_heap_bytes()
    }

    pub fn estimate_growth_bytes(&self, entry_count: usize) -> usize {
        self.entries.estimate_growth_bytes(entry_count) + self.index.estimate_growth_bytes(entry_count)
    }

    #[inline]
    pub fn get_entry(&self, position: usize) -> TableEntry<'_> {
        self.compressible_part.split_entry(self.entries.get_aligned(position)).unwrap_or_default()
    }

    /// Returns the position and value of `key`, or a [`VacantEntry`] for inserting it.
    #[inline]
    pub fn find_key(&self, key: &[u8]) -> Result<(usize, StoredEntry<'_>), VacantEntry> {
        let hash = hash_key(&self.hasher, key);
        let match_entry = |position| {
            let (stored_key, value) = self.get_entry(position);
            stored_key.has_content(key).then_some((position, value))
        };
        self.index.find_by_hash(hash, match_entry).ok_or(VacantEntry(hash))
    }

    /// Prefetches the entries at `positions`, overlapping their cache misses.
    pub fn prefetch_positions(&self, positions: impl Iterator<Item = usize> + Clone) {
        self.entries.prefetch_aligned_entries(positions);
    }

    /// Prefetches the entries for `keys`, up to a count beyond which the first would be evicted from the CPU cache.
    pub fn prefetch_keys<K: AsRef<[u8]>>(&self, keys: impl Iterator<Item = K>) {
        // Hashing a long key twice costs more than its cache misses.
        let mut keys =
            keys.take(16 * PREFETCH_BATCH_ENTRIES).take_while(|key| key.as_ref().len() <= 256).peekable();
        while keys.peek().is_some() {
            let hashes =
                keys.by_ref().take(PREFETCH_BATCH_ENTRIES).map(|key| hash_key(&self.hasher, key.as_ref()));
            let hashes: ArrayVec<_, PREFETCH_BATCH_ENTRIES> = hashes.collect();
            let positions = hashes.iter().filter_map(|hash| self.index.find_by_hash(*hash, Some));
            self.prefetch_positions(
                positions.collect::<ArrayVec<_, PREFETCH_BATCH_ENTRIES>>().iter().copied(),
            );
        }
    }

    /// Returns the next cursor and the entries in the `max_entry_count` positions below `cursor`. Cursor 0 starts and
    /// ends a scan.
    pub fn scan_entries(
        &self,
        cursor: u64,
        max_entry_count: usize,
    ) -> (u64, impl Iterator<Item = TableEntry<'_>>) {
        let position_count = self.entries.len();
        let end_position =
            if cursor == 0 { position_count } else { cursor.min(position_count as u64) as usize };
        let start_position = end_position.saturating_sub(max_entry_count);
        (
            start_position as u64,
            self.entries
                .iter_range(start_position..end_position)
                .filter_map(|entry| self.compressible_part.split_entry(entry)),
        )
    }

    /// Sets `key` to `value`. Returns true if the key is new.
    pub fn insert(&mut self, key: &[u8], value: &[u8]) -> bool {
        match self.find_key(key) {
            Ok((_, old_value)) if old_value.len() == 0 && value.is_empty() => {}
            Ok((position, old_value)) if !old_value.is_compressed() && old_value.len() == value.len() => {
                self.overwrite_value(position, value)
            }
            Ok((position, _)) => self.write_entry(Some(position), key, value),
            Err(vacant_entry) => {
                self.insert_vacant_entry(vacant_entry, key, value);
                return true;
            }
        }
        false
    }

    /// Inserts a key that [`find_key`](Self::find_key) did not find, and returns its position.
    pub fn insert_vacant_entry(&mut self, VacantEntry(hash): VacantEntry, key: &[u8], value: &[u8]) -> usize {
        if self.index.needs_grow_step() {
            self.resize_index();
        }
        let end_position = self.entries.len();
        let vacant_position = self.pop_vacant_position();
        self.write_entry(vacant_position, key, value);
        self.index.insert(hash, vacant_position.unwrap_or(end_position));
        self.len += 1;
        vacant_position.unwrap_or(end_position)
    }

    /// Overwrites the value at `position` with `value`, which must be raw and have the same length.
    #[inline]
    pub fn overwrite_value(&mut self, position: usize, value: &[u8]) {
        let entry = self.entries.get_aligned_mut(position);
        let value_offset = match self.compressible_part {
            CompressiblePart::Key => encode_length_prefix(value.len()).len(),
            CompressiblePart::Value => entry.len() - value.len(),
        };
        entry[value_offset..][..value.len()].copy_from_slice(value);
    }

    pub fn remove(&mut self, key: &[u8]) -> bool {
        let Ok((position, _)) = self.find_key(key) else { return false };
        self.swap_remove(position);
        true
    }

    /// Removes the entry at `position` and moves the last entry there. The table must have no vacant positions.
    pub fn swap_remove(&mut self, position: usize) {
        self.remove_from_index(position);
        self.move_last_entry(position);
        self.shrink_index_if_needed();
    }

    /// Removes the entry at `position` without moving another. Afterwards, call
    /// [`fill_vacant_position`](Self::fill_vacant_position) until it returns `None`.
    pub fn vacate_position(&mut self, position: usize) {
        self.remove_from_index(position);
        self.entries.replace(position, &[]);
        self.vacant_positions.push(position as u32);
    }

    /// Moves the last entry to a vacant position if more than half are vacant. Returns its old and new positions.
    pub fn fill_vacant_position(&mut self) -> Option<(usize, usize)> {
        while self.entries.len() > 2 * self.len {
            let last_position = self.entries.len() - 1;
            if self.entries.get_aligned(last_position).as_stored_bytes().is_empty() {
                self.entries.trim_entries(SequenceEnd::Back, 1);
            } else {
                let vacant_position = self.pop_vacant_position()?;
                self.move_last_entry(vacant_position);
                return Some((last_position, vacant_position));
            }
        }
        if self.vacant_positions.capacity() > 4 * self.entries.len() {
            self.vacant_positions.retain(|vacant_position| (*vacant_position as usize) < self.entries.len());
            self.vacant_positions.shrink_to_fit();
        }
        self.shrink_index_if_needed();
        None
    }

    /// Replaces the entry at `position`, or appends one if that is `None`.
    #[inline]
    fn write_entry(&mut self, position: Option<usize>, key: &[u8], value: &[u8]) {
        let (prefix, body) = self.compressible_part.reorder_pair(key, value);
        let parts = [&encode_length_prefix(prefix.len())[..], prefix, body];
        match position {
            Some(position) => self.entries.replace(position, &parts),
            None => self.entries.push(SequenceEnd::Back, &parts),
        }
    }

    #[inline]
    fn pop_vacant_position(&mut self) -> Option<usize> {
        let end_position = self.entries.len();
        std::iter::from_fn(|| self.vacant_positions.pop())
            .map(|vacant_position| vacant_position as usize)
            .find(|vacant_position| *vacant_position < end_position)
    }

    fn remove_from_index(&mut self, position: usize) {
        self.index.remove(hash_key(&self.hasher, &self.get_entry(position).0.decode()), position);
        self.len -= 1;
    }

    fn move_last_entry(&mut self, position: usize) {
        let last_position = self.entries.len() - 1;
        if position != last_position {
            self.index.update_position(
                hash_key(&self.hasher, &self.get_entry(last_position).0.decode()),
                last_position,
                position,
            );
        }
        self.entries.swap_remove(position);
    }

    /// Runs one resize step if the index is oversized or a resize is in progress.
    #[inline]
    pub fn shrink_index_if_needed(&mut self) {
        if self.index.needs_shrink_step(self.entries.len()) {
            self.resize_index();
        }
    }

    #[inline(never)]
    fn resize_index(&mut self) {
        let Self { entries, compressible_part, hasher, index, len, .. } = self;
        index.run_resize_step(*len, entries.len(), |positions: Range<usize>| {
            let entries = positions.clone().zip(entries.iter_range(positions));
            entries.filter_map(|(position, entry)| {
                Some((position, hash_key(hasher, &compressible_part.split_entry(entry)?.0.decode())))
            })
        });
    }
}

#[inline]
fn hash_key(hasher: &RandomState, key: &[u8]) -> u64 {
    let mut hasher = hasher.build_hasher();
    hasher.write(key);
    hasher.finish()
}
