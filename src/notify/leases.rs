//! Leases: one client gets the exclusive right to fill a missing key while other clients wait.
//!
//! A lease is a table entry for its key, and any change to that key removes it. Removal is always safe:
//! the fill is rejected, and the waiters retry.

use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

use tokio::sync::watch;

use super::KeyEventDispatcher;
use super::key_table::{EntryAction, KeyTable};
use crate::memory::{MemoryCategory, Quota};
use crate::store::{KeyChange, ListenerGuard};

/// Covers the watch channel that a lease can keep alive after its owner disconnects.
const BYTES_PER_OWNER: usize = 384;
/// Tokens stay below 10^14, which JavaScript and Lua print exactly.
const INITIAL_TOKEN_RANGE: std::ops::Range<u64> = 1..1 << 45;

pub struct LeaseTable {
    table: KeyTable<KeyLease>,
    /// Starts at a random value, so that a token issued before a restart does not match a new lease.
    next_token: AtomicU64,
    used_bytes: AtomicUsize,
}

struct KeyLease {
    token: u64,
    expires_at_ms: u64,
    owner_signal: watch::Receiver<()>,
    /// Dropped with the lease, which wakes its waiters.
    release_signal: Option<watch::Sender<()>>,
    _listener_guard: ListenerGuard,
}

/// A connection's ownership of its leases. After it is dropped, other clients can acquire them.
#[derive(Default)]
pub struct LeaseOwner(watch::Sender<()>);

pub enum AcquireResult {
    Granted { token: u64 },
    Contended(LeaseWaiter),
}

/// A handle for waiting on a lease that another client owns.
pub struct LeaseWaiter {
    pub expires_at_ms: u64,
    owner_signal: watch::Receiver<()>,
    release_signal: watch::Receiver<()>,
}

impl LeaseWaiter {
    /// Waits until the lease is filled or revoked, or its owner disconnects.
    pub async fn wait_for_release(&mut self) {
        // Nothing is ever sent, so these return when their senders are dropped.
        tokio::select! {
            _ = self.release_signal.changed() => {}
            _ = self.owner_signal.changed() => {}
        }
    }
}

impl Default for LeaseTable {
    fn default() -> Self {
        Self {
            table: KeyTable::default(),
            next_token: fastrand::u64(INITIAL_TOKEN_RANGE).into(),
            used_bytes: 0.into(),
        }
    }
}

impl LeaseTable {
    pub fn count_leases(&self) -> usize {
        self.table.len()
    }

    /// Returns true if `token` may fill `key`, which must stay locked until it is written.
    pub fn is_token_valid(&self, database: u8, key: &[u8], token: u64, now_ms: u64) -> bool {
        self.table.visit_entry(database, key, |lease| lease.token == token && lease.expires_at_ms > now_ms)
            == Some(true)
    }
}

impl KeyEventDispatcher {
    /// Tries to acquire the lease for `key`, which must have stayed locked since the cache miss.
    pub fn acquire_lease(
        &self,
        database: u8,
        key: &[u8],
        owner: &LeaseOwner,
        now_ms: u64,
        expires_at_ms: u64,
    ) -> AcquireResult {
        let leases = &self.leases;
        let waiter = leases.table.visit_entry(database, key, |lease| {
            (lease.expires_at_ms > now_ms && lease.owner_signal.has_changed().is_ok()).then(|| LeaseWaiter {
                expires_at_ms: lease.expires_at_ms,
                owner_signal: lease.owner_signal.clone(),
                release_signal: lease.release_signal.get_or_insert_default().subscribe(),
            })
        });
        if let Some(waiter) = waiter.flatten() {
            return AcquireResult::Contended(waiter);
        }
        self.revoke_lease(database, key);
        while leases.used_bytes.load(Relaxed) > self.clients.budget.get_quota_bytes(Quota::Leases)
            && let Some((evicted_key, _)) = leases.table.remove_random_entry()
        {
            self.release_lease_memory(&evicted_key);
        }
        leases.used_bytes.fetch_add(estimate_lease_bytes(key), Relaxed);
        self.clients.budget.adjust_charge(MemoryCategory::Other, 0, estimate_lease_bytes(key));
        let token = leases.next_token.fetch_add(1, Relaxed);
        let owner_signal = owner.0.subscribe();
        let lease = KeyLease {
            token,
            expires_at_ms,
            owner_signal,
            release_signal: None,
            _listener_guard: self.listener_count.register_listener(),
        };
        leases.table.upsert_entry(database, key, || lease, |_| ());
        AcquireResult::Granted { token }
    }

    /// Revokes the leases whose database and key match `predicate`.
    pub fn revoke_leases(&self, predicate: impl Fn(u8, &[u8]) -> bool) {
        self.remove_leases(|database, key, _| predicate(database, key));
    }

    /// Removes the leases that have expired at `now_ms`.
    pub fn remove_expired_leases(&self, now_ms: u64) {
        self.remove_leases(|_, _, lease| lease.expires_at_ms <= now_ms);
    }

    #[inline]
    pub(super) fn revoke_lease_on_change(&self, database: u8, key: &[u8], change: KeyChange) {
        if change != KeyChange::Missed {
            self.revoke_lease(database, key);
        }
    }

    #[inline]
    fn revoke_lease(&self, database: u8, key: &[u8]) {
        if self.leases.table.update_entry(database, key, |_| EntryAction::Remove).is_some() {
            self.release_lease_memory(key);
        }
    }

    fn remove_leases(&self, predicate: impl Fn(u8, &[u8], &KeyLease) -> bool) {
        self.leases.table.update_entries(|database, key, lease| {
            let should_remove = predicate(database, key, lease);
            if should_remove {
                self.release_lease_memory(key);
            }
            EntryAction::from_should_remove(should_remove)
        });
    }

    fn release_lease_memory(&self, key: &[u8]) {
        self.leases.used_bytes.fetch_sub(estimate_lease_bytes(key), Relaxed);
        self.clients.budget.adjust_charge(MemoryCategory::Other, estimate_lease_bytes(key), 0);
    }
}

fn estimate_lease_bytes(key: &[u8]) -> usize {
    KeyTable::<KeyLease>::estimate_entry_bytes(key) + BYTES_PER_OWNER
}
