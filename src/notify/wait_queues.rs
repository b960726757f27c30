//! FIFO wait queues for clients that are blocked on keys.
//!
//! A write to a key starts a wake-up round: the key's waiters are woken one at a time in arrival order,
//! and each wakes the next after it has retried its command or left the queue. The round ends at the end
//! of the queue, or when the key is deleted and no waiter asked to be woken for that. The writer's reply and
//! next command wait for the round, so the writer observes the same state as on a single-threaded server. Other
//! clients' commands on the key are deferred for the same reason, and then resume one at a time.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::task::{Context, Poll, Waker};

use dashmap::DashMap;
use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::KeyEventDispatcher;
use super::key_table::{EntryAction, KeyTable};
use crate::clients::ClientRegistry;
use crate::clients::client::ReplyBarrier;
use crate::clients::status::ClientFlags;
use crate::memory::{MemoryCategory, MemoryCharge};
use crate::store::{KeyChange, ListenerCount, ListenerGuard};

/// Covers a B-tree node in the queue and the waiter's reference to the key.
const BYTES_PER_QUEUE_ENTRY: usize = 256;

/// The reply barriers of the writers that wait for a round, by client id.
type WriterBarriers = BTreeMap<u64, Arc<ReplyBarrier>>;

#[derive(Default)]
pub struct WaitQueues {
    queues: KeyTable<WaitQueue>,
    waiters_by_client_id: DashMap<u64, Arc<BlockedClient>, ahash::RandomState>,
    last_sequence: AtomicU64,
    /// Counts the queues that have a woken waiter.
    active_rounds: ListenerCount,
}

/// Why a wait ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WakeReason {
    /// A key was written, so the blocked command may now succeed.
    KeyReady,
    TimedOut,
    /// `CLIENT UNBLOCK ... ERROR` ended the wait.
    Aborted,
}

#[derive(Default)]
struct WaitQueue {
    waiters_by_sequence: BTreeMap<u64, Arc<BlockedClient>>,
    /// The number of waiters that the key's deletion wakes.
    delete_waiter_count: usize,
    /// During a round, the lowest sequence number that has not been woken since the last write.
    next_sequence: Option<u64>,
    /// The sequence number of the currently woken waiter.
    woken_sequence: Option<u64>,
    writer_barriers: WriterBarriers,
    active_rounds: ListenerCount,
    /// This queue's count in `active_rounds`, while `woken_sequence` is set.
    round_guard: Option<ListenerGuard>,
    /// Commands that wait for the round to end, in order of arrival.
    deferred_commands: VecDeque<oneshot::Sender<()>>,
    /// Later waiters that were woken for another key. Dropped when `woken_sequence` changes.
    deferred_waiters: Vec<oneshot::Sender<()>>,
}

/// A command that waits for the round of one key to end. Dropping it resumes the next such command.
pub struct DeferredCommand {
    events: Arc<KeyEventDispatcher>,
    database: u8,
    key: Box<[u8]>,
    receiver: oneshot::Receiver<()>,
}

struct BlockedClient {
    sequence: u64,
    wakes_on_delete: bool,
    state: Mutex<WakeState>,
}

#[derive(Default)]
struct WakeState {
    reason: Option<WakeReason>,
    waker: Option<Waker>,
    /// The writers that wait for this wake-up, and for any round that it starts (as BLMOVE can).
    writer_barriers: WriterBarriers,
}

/// A client's entry in the queues of its keys. Dropping it dequeues the client and advances any round.
pub struct WaitQueueEntry {
    events: Arc<KeyEventDispatcher>,
    waiter: Arc<BlockedClient>,
    client_id: u64,
    database: u8,
    keys: Vec<Box<[u8]>>,
    _listener_guard: ListenerGuard,
    _charge: MemoryCharge,
}

impl WaitQueues {
    pub fn count_blocking_keys(&self) -> usize {
        self.queues.len()
    }

    /// Returns the number of keys whose deletion wakes a client.
    pub fn count_keys_waking_on_delete(&self) -> usize {
        let mut key_count = 0;
        self.queues.visit_entries(|_, _, queue| key_count += usize::from(queue.delete_waiter_count > 0));
        key_count
    }

    /// Returns true if any round is active. The result is exact for keys that the caller has locked.
    #[inline]
    pub fn has_active_round(&self) -> bool {
        !self.active_rounds.is_empty()
    }

    /// Wakes `client_id` with `reason`. Returns true if the client was blocked.
    pub fn unblock_client(&self, client_id: u64, reason: WakeReason) -> bool {
        self.waiters_by_client_id
            .get(&client_id)
            .map(|waiter| waiter.state.lock().wake_with_reason(reason))
            .is_some()
    }

    #[inline]
    pub(super) fn handle_key_change(
        &self,
        clients: &ClientRegistry,
        database: u8,
        key: &[u8],
        change: KeyChange,
        writer_id: u64,
    ) {
        match change {
            KeyChange::Created
            | KeyChange::Updated
            | KeyChange::StreamStateUpdated { wakes_readers: true } => {
                self.queues.visit_entry(database, key, |queue| {
                    self.signal_key_ready(queue, clients, writer_id);
                })
            }
            KeyChange::Deleted | KeyChange::Expired | KeyChange::Evicted => {
                self.queues.visit_entry(database, key, |queue| match queue.delete_waiter_count {
                    0 => queue.next_sequence = None,
                    _ => self.signal_key_ready(queue, clients, writer_id),
                })
            }
            _ => None,
        };
    }

    pub(super) fn handle_database_flush(&self, flushed_database: Option<u8>) {
        self.queues.visit_entries(|database, _, queue| {
            if queue.delete_waiter_count > 0 && flushed_database.is_none_or(|flushed| flushed == database) {
                queue.start_wake_sequence();
            }
        });
    }

    pub(super) fn handle_database_swap(&self, databases: [u8; 2]) {
        self.queues.visit_entries(|database, _, queue| {
            if databases.contains(&database) {
                queue.start_wake_sequence();
            }
        });
    }

    fn signal_key_ready(&self, queue: &mut WaitQueue, clients: &ClientRegistry, writer_id: u64) {
        // A writer that is itself a waiter is retrying its command after a wake-up.
        match self.waiters_by_client_id.get(&writer_id) {
            Some(waiter) if queue.woken_sequence == Some(waiter.sequence) => {
                // It popped from this key, or emptied and refilled it.
                queue.next_sequence.get_or_insert(0);
                return;
            }
            Some(waiter) => queue.writer_barriers.extend(waiter.state.lock().writer_barriers.clone()),
            None => queue
                .writer_barriers
                .extend(clients.get(writer_id).map(|client| (writer_id, ReplyBarrier::new(client)))),
        }
        queue.start_wake_sequence();
    }
}

impl WaitQueue {
    fn start_wake_sequence(&mut self) {
        self.next_sequence = Some(0);
        if self.woken_sequence.is_none() {
            self.wake_next_waiter();
        }
    }

    fn advance_wake_sequence(&mut self, sequence: u64) {
        if self.woken_sequence == Some(sequence) {
            self.wake_next_waiter();
        }
    }

    fn wake_next_waiter(&mut self) {
        let waiter = self
            .next_sequence
            .and_then(|next_sequence| self.waiters_by_sequence.range(next_sequence..).next())
            .map(|(_, waiter)| waiter);
        self.woken_sequence = waiter.map(|waiter| waiter.sequence);
        self.next_sequence = self.woken_sequence.map(|sequence| sequence + 1);
        self.deferred_waiters.clear();
        let Some(waiter) = waiter else {
            self.round_guard = None;
            self.writer_barriers.clear();
            return self.resume_deferred_command();
        };
        self.round_guard.get_or_insert_with(|| self.active_rounds.register_listener());
        let mut state = waiter.state.lock();
        state.writer_barriers.extend(self.writer_barriers.clone());
        state.wake_with_reason(WakeReason::KeyReady);
    }

    /// Resumes one deferred command only, because a push starts another round that would defer the others again.
    fn resume_deferred_command(&mut self) {
        while self.woken_sequence.is_none()
            && let Some(sender) = self.deferred_commands.pop_front()
            && sender.send(()).is_err()
        {}
    }
}

impl DeferredCommand {
    /// Returns `None` if `key`, which must be locked, has no active round, or if `client_id` is a waiter.
    pub fn register(
        events: &Arc<KeyEventDispatcher>,
        client_id: u64,
        database: u8,
        key: &[u8],
    ) -> Option<Self> {
        let waiters = &events.waiters;
        let receiver = waiters.queues.visit_entry(database, key, |queue| {
            (queue.woken_sequence.is_some() && !waiters.waiters_by_client_id.contains_key(&client_id)).then(
                || {
                    let (sender, receiver) = oneshot::channel();
                    queue.deferred_commands.push_back(sender);
                    receiver
                },
            )
        })??;
        Some(Self { events: Arc::clone(events), database, key: key.into(), receiver })
    }

    pub async fn wait_until_resumed(&mut self) {
        // An error means that the queue was removed, which also ends its round.
        let _ = (&mut self.receiver).await;
    }
}

impl Drop for DeferredCommand {
    fn drop(&mut self) {
        self.receiver.close();
        self.events.waiters.queues.visit_entry(self.database, &self.key, WaitQueue::resume_deferred_command);
    }
}

impl WakeState {
    fn wake_with_reason(&mut self, reason: WakeReason) {
        if matches!(self.reason, None | Some(WakeReason::KeyReady)) {
            self.reason = Some(reason);
        }
        if let Some(waker) = self.waker.take() {
            waker.wake();
        }
    }
}

impl WaitQueueEntry {
    /// Estimates the memory needed to wait on `keys`.
    pub fn estimate_bytes<'k>(keys: impl Iterator<Item = &'k [u8]>) -> usize {
        keys.map(|key| KeyTable::<WaitQueue>::estimate_entry_bytes(key) + key.len() + BYTES_PER_QUEUE_ENTRY)
            .sum()
    }

    /// Appends the client to each key's queue. `keys` must have stayed locked since the command checked them.
    pub fn enqueue_client<'k>(
        events: &Arc<KeyEventDispatcher>,
        client_id: u64,
        database: u8,
        keys: impl Iterator<Item = &'k [u8]>,
        wakes_on_delete: bool,
    ) -> Self {
        let waiters = &events.waiters;
        let keys: Vec<Box<[u8]>> = keys.map(Box::from).collect();
        let sequence = waiters.last_sequence.fetch_add(1, Relaxed);
        let waiter = Arc::new(BlockedClient { sequence, wakes_on_delete, state: Mutex::default() });
        for key in &keys {
            let create_queue =
                || WaitQueue { active_rounds: waiters.active_rounds.clone(), ..WaitQueue::default() };
            waiters.queues.upsert_entry(database, key, create_queue, |queue| {
                let is_new = queue.waiters_by_sequence.insert(sequence, Arc::clone(&waiter)).is_none();
                queue.delete_waiter_count += usize::from(is_new && wakes_on_delete);
            });
        }
        waiters.waiters_by_client_id.insert(client_id, Arc::clone(&waiter));
        let _charge = events
            .clients
            .budget
            .charge_bytes(MemoryCategory::Other, Self::estimate_bytes(keys.iter().map(|key| &**key)));
        Self {
            events: Arc::clone(events),
            waiter,
            client_id,
            database,
            keys,
            _listener_guard: events.listener_count.register_listener(),
            _charge,
        }
    }

    pub fn iter_keys(&self) -> impl Iterator<Item = &[u8]> {
        self.keys.iter().map(|key| &**key)
    }

    pub fn poll_wake(&self, cx: &mut Context) -> Poll<WakeReason> {
        let mut state = self.waiter.state.lock();
        state.waker = Some(cx.waker().clone());
        state.reason.take().map_or(Poll::Pending, Poll::Ready)
    }

    /// If an earlier waiter is woken for `key`, returns a receiver that closes when that waiter has run.
    /// Waiting only for lower sequence numbers cannot deadlock.
    pub fn find_earlier_waiter(&self, key: &[u8]) -> Option<oneshot::Receiver<()>> {
        self.events.waiters.queues.visit_entry(self.database, key, |queue| {
            queue.woken_sequence.is_some_and(|sequence| sequence < self.waiter.sequence).then(|| {
                let (sender, receiver) = oneshot::channel();
                queue.deferred_waiters.push(sender);
                receiver
            })
        })?
    }

    /// Wakes the next waiter after a failed retry, keeping this queue entry. The keys must still be locked.
    pub fn yield_to_next_waiter(&self) {
        for key in self.iter_keys() {
            self.events.waiters.queues.visit_entry(self.database, key, |queue| {
                queue.advance_wake_sequence(self.waiter.sequence);
            });
        }
        self.waiter.state.lock().writer_barriers.clear();
    }
}

impl Drop for WaitQueueEntry {
    fn drop(&mut self) {
        // The connection would clear the flag too late for a writer that sends INFO right after its reply.
        if let Some(client) = self.events.clients.get(self.client_id) {
            client.status.lock().flags.remove(ClientFlags::BLOCKED);
        }
        let waiters = &self.events.waiters;
        let sequence = self.waiter.sequence;
        waiters.waiters_by_client_id.remove_if(&self.client_id, |_, waiter| waiter.sequence == sequence);
        for key in self.iter_keys() {
            waiters.queues.update_entry(self.database, key, |queue| {
                let removed_waiter = queue.waiters_by_sequence.remove(&sequence);
                queue.delete_waiter_count -=
                    usize::from(removed_waiter.is_some_and(|waiter| waiter.wakes_on_delete));
                queue.advance_wake_sequence(sequence);
                EntryAction::from_should_remove(queue.waiters_by_sequence.is_empty())
            });
        }
    }
}
