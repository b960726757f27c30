//! The hash index of a table, which maps a key's hash to candidate positions.
//!
//! It is resized incrementally, so no edit takes O(n) time. Keys are rehashed in position order, which is much
//! faster than in hash order.

use std::mem;
use std::ops::Range;

use hashbrown::HashTable;

use super::footprint;

/// Positions migrated per resize step. The new index has 1/4 spare capacity, so it cannot fill before the last step.
const POSITIONS_PER_REHASH_STEP: usize = 128;

#[derive(Clone, Default)]
pub struct TableIndex {
    positions: HashTable<u32>,
    old_index: Option<Box<OldIndex>>,
}

/// The previous index during an incremental resize. Nothing is inserted into it.
#[derive(Clone)]
struct OldIndex {
    positions: HashTable<u32>,
    /// Positions at or above this one have been migrated to the new index.
    first_migrated_position: usize,
}

impl TableIndex {
    pub fn with_capacity(key_count: usize) -> Self {
        Self { positions: HashTable::with_capacity(key_count), old_index: None }
    }

    pub fn get_heap_bytes(&self) -> usize {
        let old_index_bytes = self
            .old_index
            .iter()
            .map(|old_index| footprint::get_box_bytes::<OldIndex>() + get_table_bytes(&old_index.positions));
        get_table_bytes(&self.positions) + old_index_bytes.sum::<usize>()
    }

    pub fn estimate_growth_bytes(&self, key_count: usize) -> usize {
        if self.get_spare_capacity() >= key_count {
            return 0;
        }
        footprint::get_box_bytes::<OldIndex>()
            + footprint::round_to_size_class(2 * self.positions.allocation_size())
    }

    /// Calls `match_entry` with each candidate position for `hash`, and returns its first `Some` result.
    #[inline]
    pub fn find_by_hash<T>(&self, hash: u64, match_entry: impl Fn(usize) -> Option<T>) -> Option<T> {
        let first_match = self.positions.iter_hash(hash).find_map(|&position| match_entry(position as usize));
        first_match.or_else(|| {
            let OldIndex { positions, first_migrated_position } = self.old_index.as_deref()?;
            positions
                .iter_hash(hash)
                .map(|&position| position as usize)
                .filter(|position| position < first_migrated_position)
                .find_map(match_entry)
        })
    }

    #[inline]
    pub fn insert(&mut self, hash: u64, position: usize) {
        self.positions.insert_unique(hash, position as u32, |_| {
            unreachable!("the index must be resized before it is full")
        });
    }

    #[inline]
    pub fn remove(&mut self, hash: u64, position: usize) {
        let remove_from_table = |table: &mut HashTable<u32>| {
            table.find_entry(hash, match_position(position)).map(|entry| _ = entry.remove()).is_ok()
        };
        if !remove_from_table(&mut self.positions)
            && let Some(old_index) = &mut self.old_index
        {
            remove_from_table(&mut old_index.positions);
        }
    }

    #[inline]
    pub fn update_position(&mut self, hash: u64, old_position: usize, new_position: usize) {
        if let Some(position) = self.positions.find_mut(hash, match_position(old_position)) {
            *position = new_position as u32;
        } else {
            self.remove(hash, old_position);
            self.insert(hash, new_position);
        }
    }

    /// Returns true if a [resize step](Self::run_resize_step) must run before an insertion.
    #[inline]
    pub fn needs_grow_step(&self) -> bool {
        self.old_index.is_some() || self.get_spare_capacity() == 0
    }

    /// Returns true if a resize step should run after a removal.
    #[inline]
    pub fn needs_shrink_step(&self, position_count: usize) -> bool {
        self.old_index.is_some() || self.positions.num_buckets() > 5 * position_count + 16
    }

    /// Migrates one batch of positions, starting a resize if none is in progress. `get_hashes` returns the
    /// position and hash of each key in a range of positions.
    pub fn run_resize_step<I: Iterator<Item = (usize, u64)>>(
        &mut self,
        key_count: usize,
        position_count: usize,
        get_hashes: impl FnOnce(Range<usize>) -> I,
    ) {
        let is_first_step = self.old_index.is_none();
        let capacity = key_count + position_count / 4 + 2;
        let mut old_index = self.old_index.take().map_or_else(
            || OldIndex {
                positions: mem::replace(&mut self.positions, HashTable::with_capacity(capacity)),
                first_migrated_position: position_count,
            },
            |old_index| *old_index,
        );
        let end_position = old_index.first_migrated_position.min(position_count);
        old_index.first_migrated_position = end_position.saturating_sub(POSITIONS_PER_REHASH_STEP);
        for (position, hash) in get_hashes(old_index.first_migrated_position..end_position) {
            // A key that was inserted or moved during the resize is already in the new index.
            if is_first_step || self.positions.find(hash, match_position(position)).is_none() {
                self.insert(hash, position);
            }
        }
        self.old_index = (old_index.first_migrated_position > 0).then(|| Box::new(old_index));
    }

    #[inline]
    fn get_spare_capacity(&self) -> usize {
        self.positions.capacity() - self.positions.len()
    }
}

fn get_table_bytes(table: &HashTable<u32>) -> usize {
    footprint::round_to_size_class(table.allocation_size())
}

#[inline]
fn match_position(position: usize) -> impl Fn(&u32) -> bool {
    move |stored_position| *stored_position as usize == position
}
