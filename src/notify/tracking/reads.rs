//! Records which tracking clients have read each key. The table is bounded: evicting a key invalidates it.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::TrackingTable;
use crate::memory::{MemoryCategory, Quota};
use crate::notify::KeyEventDispatcher;
use crate::notify::key_table::{EntryAction, KeyTable};

/// The size of a client id in a vector that has just doubled its capacity.
const BYTES_PER_READER: usize = 16;
const ANY_DATABASE: u8 = 0;

/// Sorted client ids. The ids of disconnected clients remain until the key is invalidated.
type ReaderIds = Vec<u64>;

#[derive(Default)]
pub(super) struct TrackedReads {
    table: KeyTable<ReaderIds>,
    reader_count: AtomicUsize,
    used_bytes: AtomicUsize,
    /// The maximum number of tracked keys, or 0 for no limit.
    max_key_count: AtomicUsize,
}

impl TrackingTable {
    pub fn count_tracked_keys(&self) -> usize {
        self.reads.table.len()
    }

    /// Returns the number of tracked (key, client) pairs.
    pub fn count_tracked_items(&self) -> usize {
        self.reads.reader_count.load(Relaxed)
    }
}

impl KeyEventDispatcher {
    /// Records that `client_id` read `key`, which must still be locked so that no write is missed.
    pub fn track_read(&self, client_id: u64, key: &[u8]) {
        let reads = &self.tracking.reads;
        reads.table.upsert_entry(ANY_DATABASE, key, ReaderIds::new, |reader_ids| {
            if let Err(index) = reader_ids.binary_search(&client_id) {
                let added_bytes = estimate_reader_bytes(key, reader_ids.len() + 1)
                    - estimate_reader_bytes(key, reader_ids.len());
                reader_ids.insert(index, client_id);
                reads.reader_count.fetch_add(1, Relaxed);
                reads.used_bytes.fetch_add(added_bytes, Relaxed);
                self.clients.budget.adjust_charge(MemoryCategory::Other, 0, added_bytes);
            }
        });
        self.trim_tracked_reads();
    }

    pub fn set_max_tracked_keys(&self, max_keys: usize) {
        self.tracking.reads.max_key_count.store(max_keys, Relaxed);
        self.trim_tracked_reads();
    }

    #[inline]
    pub(super) fn invalidate_tracked_read(&self, key: &[u8], writer_id: u64) {
        if let Some(reader_ids) =
            self.tracking.reads.table.update_entry(ANY_DATABASE, key, |_| EntryAction::Remove)
        {
            self.notify_readers(key, &reader_ids, writer_id);
        }
    }

    pub(super) fn clear_tracked_reads(&self) {
        self.tracking.reads.table.update_entries(|_, key, reader_ids| {
            self.release_reader_memory(key, reader_ids);
            EntryAction::Remove
        });
    }

    fn trim_tracked_reads(&self) {
        let reads = &self.tracking.reads;
        let has_too_many_keys = || (1..reads.table.len()).contains(&reads.max_key_count.load(Relaxed));
        while (has_too_many_keys()
            || reads.used_bytes.load(Relaxed) > self.clients.budget.get_quota_bytes(Quota::Tracking))
            && let Some((key, reader_ids)) = reads.table.remove_random_entry()
        {
            self.notify_readers(&key, &reader_ids, 0);
        }
    }

    fn notify_readers(&self, key: &[u8], reader_ids: &ReaderIds, writer_id: u64) {
        self.release_reader_memory(key, reader_ids);
        let trackers = self.tracking.trackers.read();
        for tracker in reader_ids.iter().filter_map(|client_id| trackers.by_id.get(client_id)) {
            if tracker.should_notify_for_writer(writer_id) && !tracker.options.is_broadcast() {
                self.send_invalidation(tracker, |reply| reply.write_bulk_array([key]));
            }
        }
    }

    fn release_reader_memory(&self, key: &[u8], reader_ids: &ReaderIds) {
        let reads = &self.tracking.reads;
        let released_bytes = estimate_reader_bytes(key, reader_ids.len());
        reads.reader_count.fetch_sub(reader_ids.len(), Relaxed);
        reads.used_bytes.fetch_sub(released_bytes, Relaxed);
        self.clients.budget.adjust_charge(MemoryCategory::Other, released_bytes, 0);
    }
}

fn estimate_reader_bytes(key: &[u8], reader_count: usize) -> usize {
    if reader_count == 0 {
        0
    } else {
        KeyTable::<ReaderIds>::estimate_entry_bytes(key) + (reader_count + 1) * BYTES_PER_READER
    }
}
