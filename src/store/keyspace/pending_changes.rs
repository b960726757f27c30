//! Collects the changes of one command, which the listener receives before their keys are unlocked.

use std::ops::Range;

use super::StoreGuard;
use crate::memory::KIB;
use crate::store::changes::KeyChange;
use crate::store::raw::HashedKey;

/// Between commands, the buffers of [`PendingChanges`] are freed if they exceed this size.
const MAX_IDLE_BUFFER_BYTES: usize = 16 * KIB;

/// The keys that the running command has written or deleted, and the deltas that describe these changes. The
/// content of a delta is opaque to the store.
#[derive(Default)]
pub struct PendingChanges {
    entries: Vec<PendingEntry>,
    /// The range of each delta in `bytes`.
    delta_ranges: Vec<Range<usize>>,
    bytes: Vec<u8>,
}

struct PendingEntry {
    database: u8,
    key_range: Range<usize>,
    delta_indexes: Range<usize>,
    /// False if the key was created or deleted, or a change has no possible delta.
    accepts_deltas: bool,
    /// True if a delta follows the key's last change.
    has_current_delta: bool,
    exists: bool,
}

pub struct ChangedKey<'a> {
    pub database: u8,
    pub key: &'a [u8],
    pub exists: bool,
    delta_ranges: &'a [Range<usize>],
    bytes: &'a [u8],
}

impl<'a> ChangedKey<'a> {
    /// Returns the deltas that reproduce the key's changes. If there is none, only its value does.
    pub fn iter_deltas(&self) -> impl Iterator<Item = &'a [u8]> {
        self.delta_ranges.iter().map(|range| &self.bytes[range.clone()])
    }
}

impl PendingChanges {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// Calls `look_up_key` with each database and key. It returns `None` if the key is absent, and otherwise whether
    /// to keep its deltas.
    pub fn resolve_keys(&mut self, mut look_up_key: impl FnMut(u8, &[u8]) -> Option<bool>) {
        for entry in &mut self.entries {
            let keeps_deltas = look_up_key(entry.database, &self.bytes[entry.key_range.clone()]);
            entry.exists = keeps_deltas.is_some();
            if !(keeps_deltas == Some(true) && entry.accepts_deltas && entry.has_current_delta) {
                entry.delta_indexes = 0..0;
            }
        }
    }

    /// Returns the keys in the order of their changes. [`resolve_keys`](Self::resolve_keys) must be called first.
    pub fn iter_keys(&self) -> impl Iterator<Item = ChangedKey<'_>> {
        self.entries.iter().map(|entry| ChangedKey {
            database: entry.database,
            key: &self.bytes[entry.key_range.clone()],
            exists: entry.exists,
            delta_ranges: &self.delta_ranges[entry.delta_indexes.clone()],
            bytes: &self.bytes,
        })
    }

    pub(super) fn add_change(&mut self, database: u8, key: &[u8], change: KeyChange) {
        let is_update = match change {
            KeyChange::Updated | KeyChange::StreamStateUpdated { .. } => true,
            KeyChange::Created | KeyChange::Deleted | KeyChange::DeletedAbsent => false,
            _ => return,
        };
        if let Some(last_entry) = self.entries.last_mut()
            && (last_entry.database, &self.bytes[last_entry.key_range.clone()]) == (database, key)
        {
            last_entry.accepts_deltas &= is_update;
            last_entry.has_current_delta = false;
            return;
        }
        self.bytes.extend_from_slice(key);
        self.entries.push(PendingEntry {
            database,
            key_range: self.bytes.len() - key.len()..self.bytes.len(),
            delta_indexes: self.delta_ranges.len()..self.delta_ranges.len(),
            accepts_deltas: is_update,
            has_current_delta: false,
            exists: true,
        });
    }

    fn add_delta(&mut self, database: u8, key: &[u8], write_delta: impl FnOnce(&mut Vec<u8>)) {
        let Some((last_entry, earlier_entries)) = self.entries.split_last_mut() else { return };
        let has_key =
            |entry: &PendingEntry| (entry.database, &self.bytes[entry.key_range.clone()]) == (database, key);
        // An earlier entry may be logged as the key's final value, which would already include this delta.
        if last_entry.accepts_deltas && has_key(last_entry) && !earlier_entries.iter().any(has_key) {
            let start_offset = self.bytes.len();
            write_delta(&mut self.bytes);
            self.delta_ranges.push(start_offset..self.bytes.len());
            last_entry.delta_indexes.end = self.delta_ranges.len();
            last_entry.accepts_deltas = self.bytes.len() > start_offset;
            last_entry.has_current_delta = true;
        }
    }

    fn clear(&mut self) {
        if self.bytes.capacity() + self.entries.capacity() * size_of::<PendingEntry>() > MAX_IDLE_BUFFER_BYTES
        {
            *self = Self::default();
        }
        self.entries.clear();
        self.delta_ranges.clear();
        self.bytes.clear();
    }
}

impl StoreGuard<'_> {
    #[inline]
    pub fn has_pending_changes(&self) -> bool {
        !self.writer.state.pending_changes.is_empty()
    }

    /// If `key` is the key that the command updated last, has `write_delta` append a delta for its changes since the
    /// previous one. If it appends nothing, all deltas of the key are discarded.
    pub fn describe_change(&mut self, key: HashedKey, write_delta: impl FnOnce(&mut Vec<u8>)) {
        let database = self.store().get_logical_database(key.get_physical_database());
        self.writer.state.pending_changes.add_delta(database, key.bytes(), write_delta);
    }

    #[inline(never)]
    pub(super) fn commit_pending_changes(&mut self) {
        let mut changes = std::mem::take(&mut self.writer.state.pending_changes);
        self.store().listener.commit_changes(self, &mut changes);
        changes.clear();
        self.writer.state.pending_changes = changes;
    }
}
