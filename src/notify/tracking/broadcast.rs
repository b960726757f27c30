//! Batches the keys that a command changes under tracked prefixes into one message per prefix.

use std::collections::BTreeMap;
use std::ops::Bound;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use parking_lot::Mutex;

use crate::memory::KIB;
use crate::notify::KeyEventDispatcher;

/// A batch of this size is sent without waiting for the command to end.
const MAX_PENDING_BYTES: usize = 32 * KIB;
const BYTES_PER_KEY: usize = 16;

#[derive(Default)]
pub(super) struct BroadcastState {
    is_enabled: AtomicBool,
    /// Cleared only after the messages are enqueued, so that no writer's reply precedes them.
    has_pending: AtomicBool,
    pending_invalidations: Mutex<PendingInvalidations>,
}

#[derive(Default)]
struct PendingInvalidations {
    /// Maps each key to its writer's client id, or to 0 if it had no writer or several.
    writer_by_key: BTreeMap<Box<[u8]>, u64>,
    used_bytes: usize,
}

impl BroadcastState {
    pub fn set_enabled(&self, is_enabled: bool) {
        self.is_enabled.store(is_enabled, Relaxed);
    }
}

impl KeyEventDispatcher {
    #[inline]
    pub(super) fn queue_broadcast(&self, key: &[u8], writer_id: u64) {
        let broadcasts = &self.tracking.broadcasts;
        if !broadcasts.is_enabled.load(Relaxed)
            || !self.tracking.trackers.read().by_prefix.keys().any(|prefix| key.starts_with(prefix))
        {
            return;
        }
        let mut pending_invalidations = broadcasts.pending_invalidations.lock();
        let recorded_writer_id = pending_invalidations.writer_by_key.entry(key.into()).or_insert(writer_id);
        *recorded_writer_id = if *recorded_writer_id == writer_id { writer_id } else { 0 };
        pending_invalidations.used_bytes += key.len() + BYTES_PER_KEY;
        broadcasts.has_pending.store(true, Relaxed);
        // Expiry and eviction can occur outside a command, so no later flush is guaranteed.
        if writer_id == 0 || pending_invalidations.used_bytes >= MAX_PENDING_BYTES {
            self.send_pending_invalidations(&mut pending_invalidations);
        }
    }

    /// Sends the pending invalidations. Call it after each command.
    #[inline]
    pub fn flush_broadcasts(&self) {
        if self.tracking.broadcasts.has_pending.load(Acquire) {
            self.send_pending_invalidations(&mut self.tracking.broadcasts.pending_invalidations.lock());
        }
    }

    fn send_pending_invalidations(&self, pending_invalidations: &mut PendingInvalidations) {
        let PendingInvalidations { writer_by_key, .. } = std::mem::take(pending_invalidations);
        let trackers = self.tracking.trackers.read();
        for (prefix, client_ids) in &trackers.by_prefix {
            let keys_from_prefix =
                writer_by_key.range::<[u8], _>((Bound::Included(&**prefix), Bound::Unbounded));
            let changed_keys = keys_from_prefix.take_while(|(key, _)| key.starts_with(prefix));
            if changed_keys.clone().next().is_none() {
                continue;
            }
            for tracker in client_ids.iter().filter_map(|client_id| trackers.by_id.get(client_id)) {
                let invalidated_keys = changed_keys
                    .clone()
                    .filter(|&(_, &writer_id)| tracker.should_notify_for_writer(writer_id));
                if let key_count @ 1.. = invalidated_keys.clone().count() {
                    self.send_invalidation(tracker, |reply| {
                        reply.write_array_header(key_count);
                        for (key, _) in invalidated_keys {
                            reply.write_bulk(key);
                        }
                    });
                }
            }
        }
        self.tracking.broadcasts.has_pending.store(false, Release);
    }
}
