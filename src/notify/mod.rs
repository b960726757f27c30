//! Dispatches key changes to blocked clients, WATCH, leases, client-side tracking and pub/sub.

mod key_table;
mod keyspace_events;
mod leases;
mod pubsub;
mod tracking;
mod wait_queues;
mod watch;

use std::sync::Arc;

pub use leases::{AcquireResult, LeaseOwner, LeaseTable, LeaseWaiter};
pub use pubsub::{PubSubRegistry, SubscriptionType};
pub use tracking::{TrackingClient, TrackingOptions, TrackingTable};
pub use wait_queues::{DeferredCommand, WaitQueueEntry, WaitQueues, WakeReason};
pub use watch::KeyWatch;

use crate::clients::ClientRegistry;
use crate::memory::MemoryBudget;
use crate::store::{KeyChange, KeyChangeListener, ListenerCount};

pub struct KeyEventDispatcher {
    pub clients: ClientRegistry,
    pub waiters: WaitQueues,
    pub pubsub: PubSubRegistry,
    pub tracking: TrackingTable,
    pub leases: LeaseTable,
    /// The store reports key changes only while at least one listener is registered here.
    pub listener_count: ListenerCount,
    watches: watch::WatchTable,
    notifications: keyspace_events::KeyspaceEventSettings,
}

impl KeyEventDispatcher {
    pub fn new(budget: &Arc<MemoryBudget>) -> Arc<Self> {
        Arc::new(Self {
            clients: ClientRegistry::new(budget),
            waiters: WaitQueues::default(),
            pubsub: PubSubRegistry::default(),
            tracking: TrackingTable::default(),
            leases: LeaseTable::default(),
            listener_count: ListenerCount::default(),
            watches: Default::default(),
            notifications: Default::default(),
        })
    }

    /// Notifies blocked clients, leases and tracking. Call it before flushing `database` (`None` for all databases),
    /// with the store locked exclusively.
    pub fn handle_database_flush(&self, database: Option<u8>) {
        self.waiters.handle_database_flush(database);
        self.revoke_leases(|lease_database, _| database.is_none_or(|database| database == lease_database));
        self.invalidate_all_keys();
    }

    /// Notifies listeners after `first_database` and `second_database` are swapped. The store must be locked exclusively.
    /// `key_exists` takes a database and a key, and must not emit key change events.
    pub fn handle_database_swap(
        &self,
        first_database: u8,
        second_database: u8,
        key_exists: impl FnMut(u8, &[u8]) -> bool,
    ) {
        self.waiters.handle_database_swap([first_database, second_database]);
        self.watches.handle_database_swap(first_database, second_database, key_exists);
        self.revoke_leases(|lease_database, _| [first_database, second_database].contains(&lease_database));
        self.invalidate_all_keys();
    }
}

impl KeyChangeListener for KeyEventDispatcher {
    fn handle_key_change(&self, database: u8, key: &[u8], change: KeyChange, writer_id: u64) {
        self.waiters.handle_key_change(&self.clients, database, key, change, writer_id);
        self.watches.handle_key_change(database, key, change);
        self.revoke_lease_on_change(database, key, change);
        self.invalidate_key(key, change, writer_id);
        self.notify_store_change(database, key, change);
    }
}
