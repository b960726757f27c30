//! Client-side caching: sends invalidation messages to clients that cache values.
//!
//! A client is notified once for each key that it has read (`reads`), or for every key under its
//! prefixes (`broadcast`). As in Redis, keys are tracked by name, regardless of their database.

mod broadcast;
mod reads;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use parking_lot::RwLock;

use super::KeyEventDispatcher;
use crate::clients::ConnectedClient;
use crate::memory::MemoryCategory;
use crate::resp::{ReplyWriter, RespVersion};
use crate::store::{KeyChange, ListenerGuard};
use broadcast::BroadcastState;
use reads::TrackedReads;

/// The channel on which a RESP2 connection receives redirected invalidations.
const INVALIDATION_CHANNEL: &str = "__redis__:invalidate";
/// Covers a prefix's entries in two B-trees.
const BYTES_PER_PREFIX: usize = 256;

#[derive(Default)]
pub struct TrackingTable {
    trackers: RwLock<TrackerRegistry>,
    reads: TrackedReads,
    broadcasts: BroadcastState,
}

#[derive(Default)]
struct TrackerRegistry {
    by_id: HashMap<u64, Arc<TrackingClient>, ahash::RandomState>,
    by_prefix: BTreeMap<Box<[u8]>, BTreeSet<u64>>,
}

/// The options of CLIENT TRACKING.
#[derive(Clone, Default)]
pub struct TrackingOptions {
    /// REDIRECT: the client that receives the invalidations.
    pub redirect_client_id: Option<u64>,
    /// NOLOOP: suppresses invalidations for the client's own writes.
    pub is_no_loop: bool,
    /// Non-empty only in BCAST mode. No element is a prefix of another.
    pub prefixes: BTreeSet<Box<[u8]>>,
}

/// A client that has tracking enabled.
pub struct TrackingClient {
    client: Arc<ConnectedClient>,
    pub options: TrackingOptions,
    is_redirect_broken: AtomicBool,
    _listener_guard: ListenerGuard,
}

impl TrackingOptions {
    pub fn is_broadcast(&self) -> bool {
        !self.prefixes.is_empty()
    }

    pub fn estimate_prefix_bytes(&self) -> usize {
        self.prefixes.iter().map(|prefix| 2 * prefix.len() + BYTES_PER_PREFIX).sum()
    }
}

impl TrackingClient {
    pub fn is_redirect_broken(&self) -> bool {
        self.is_redirect_broken.load(Relaxed)
    }

    fn should_notify_for_writer(&self, writer_id: u64) -> bool {
        !(self.options.is_no_loop && writer_id == self.client.id)
    }
}

impl TrackingTable {
    pub fn count_prefixes(&self) -> usize {
        self.trackers.read().by_prefix.len()
    }

    pub fn find_tracker(&self, client_id: u64) -> Option<Arc<TrackingClient>> {
        self.trackers.read().by_id.get(&client_id).cloned()
    }
}

impl KeyEventDispatcher {
    /// Enables tracking for `client`, or replaces its options. `options` must include all previous prefixes.
    pub fn start_tracking(
        &self,
        client: &Arc<ConnectedClient>,
        options: TrackingOptions,
    ) -> Arc<TrackingClient> {
        let client = Arc::clone(client);
        let _listener_guard = self.listener_count.register_listener();
        let tracker =
            Arc::new(TrackingClient { client, options, is_redirect_broken: false.into(), _listener_guard });
        let mut trackers = self.tracking.trackers.write();
        for prefix in &tracker.options.prefixes {
            trackers.by_prefix.entry(prefix.clone()).or_default().insert(tracker.client.id);
        }
        let previous_tracker = trackers.by_id.insert(tracker.client.id, Arc::clone(&tracker));
        let old_prefix_bytes =
            previous_tracker.map_or(0, |previous_tracker| previous_tracker.options.estimate_prefix_bytes());
        self.clients.budget.adjust_charge(
            MemoryCategory::Other,
            old_prefix_bytes,
            tracker.options.estimate_prefix_bytes(),
        );
        self.tracking.broadcasts.set_enabled(!trackers.by_prefix.is_empty());
        tracker
    }

    pub fn stop_tracking(&self, client_id: u64) {
        let mut trackers = self.tracking.trackers.write();
        let Some(tracker) = trackers.by_id.remove(&client_id) else { return };
        for prefix in &tracker.options.prefixes {
            if trackers
                .by_prefix
                .get_mut(prefix)
                .is_some_and(|client_ids| client_ids.remove(&client_id) && client_ids.is_empty())
            {
                trackers.by_prefix.remove(prefix);
            }
        }
        self.clients.budget.adjust_charge(MemoryCategory::Other, tracker.options.estimate_prefix_bytes(), 0);
        self.tracking.broadcasts.set_enabled(!trackers.by_prefix.is_empty());
        if trackers.by_id.is_empty() {
            self.clear_tracked_reads();
        }
    }

    #[inline]
    pub(super) fn invalidate_key(&self, key: &[u8], change: KeyChange, origin_client_id: u64) {
        let writer_id = match change {
            KeyChange::Created | KeyChange::Updated | KeyChange::Deleted => origin_client_id,
            // The client whose command triggered an expiry or eviction did not request it, so NOLOOP does not apply.
            KeyChange::Expired | KeyChange::Evicted | KeyChange::FieldsExpired { .. } => 0,
            KeyChange::StreamStateUpdated { .. } | KeyChange::DeletedAbsent | KeyChange::Missed => return,
        };
        self.invalidate_tracked_read(key, writer_id);
        self.queue_broadcast(key, writer_id);
    }

    /// Sends a null invalidation to every tracking client. The store must be locked exclusively.
    pub(super) fn invalidate_all_keys(&self) {
        self.clear_tracked_reads();
        for tracker in self.tracking.trackers.read().by_id.values() {
            self.send_invalidation(tracker, ReplyWriter::write_null);
        }
    }

    fn send_invalidation(&self, tracker: &TrackingClient, write_keys: impl FnOnce(&mut ReplyWriter)) {
        let target_client = match tracker.options.redirect_client_id.map(|id| self.clients.get(id).ok_or(id))
        {
            None => Arc::clone(&tracker.client),
            Some(Ok(target_client)) => target_client,
            Some(Err(target_id)) => return self.notify_broken_redirect(tracker, target_id),
        };
        // RESP2 can deliver the message only to a subscriber, so the lock prevents a concurrent unsubscribe.
        let subscriptions = target_client.subscriptions.lock();
        self.clients.enqueue_push(&target_client, |reply| {
            let header: &[&str] = match reply.protocol {
                RespVersion::Resp3 => &["invalidate"],
                RespVersion::Resp2
                    if tracker.options.redirect_client_id.is_some() && subscriptions.is_some() =>
                {
                    &["message", INVALIDATION_CHANNEL]
                }
                RespVersion::Resp2 => return,
            };
            reply.write_push_header(header.len() + 1);
            for element in header {
                reply.write_bulk(element);
            }
            write_keys(reply);
        });
    }

    fn notify_broken_redirect(&self, tracker: &TrackingClient, target_id: u64) {
        tracker.is_redirect_broken.store(true, Relaxed);
        self.clients.enqueue_push(&tracker.client, |reply| {
            if reply.is_resp3() {
                reply.write_push_header(2);
                reply.write_bulk("tracking-redir-broken");
                reply.write_integer(target_id as i64);
            }
        });
    }
}
