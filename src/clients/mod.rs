//! The registry of connected clients, with their buffer quotas and push queues.

mod buffer_queue;
mod buffer_quota;
mod buffer_usage;
pub mod client;
pub mod status;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

use dashmap::DashMap;

use crate::memory::MemoryBudget;
use crate::resp::ReplyWriter;
use buffer_quota::BufferQuota;
pub use buffer_quota::MAX_UNRESERVED_BYTES;
pub use buffer_usage::{BufferState, STALL_CHECK_INTERVAL};
pub use client::{ConnectedClient, PeerAddress};
pub use status::{ClientFlags, ClientStatus};

pub struct ClientRegistry {
    clients_by_id: DashMap<u64, Arc<ConnectedClient>, ahash::RandomState>,
    client_count: AtomicUsize,
    last_client_id: AtomicU64,
    buffer_quota: BufferQuota,
    /// The number of clients that were disconnected for their memory usage.
    pub evicted_client_count: AtomicU64,
    pub budget: Arc<MemoryBudget>,
}

impl ClientRegistry {
    pub fn new(budget: &Arc<MemoryBudget>) -> Self {
        Self {
            clients_by_id: DashMap::default(),
            client_count: 0.into(),
            last_client_id: 0.into(),
            buffer_quota: BufferQuota::default(),
            evicted_client_count: 0.into(),
            budget: Arc::clone(budget),
        }
    }

    pub fn register_client(
        &self,
        remote_address: PeerAddress,
        local_address: PeerAddress,
        now_ms: u64,
    ) -> Arc<ConnectedClient> {
        let client = Arc::new(ConnectedClient::new(
            self.last_client_id.fetch_add(1, Relaxed) + 1,
            remote_address,
            local_address,
            now_ms,
        ));
        self.clients_by_id.insert(client.id, Arc::clone(&client));
        self.client_count.fetch_add(1, Relaxed);
        client
    }

    pub fn unregister_client(&self, client: &ConnectedClient) {
        self.clients_by_id.remove(&client.id);
        self.client_count.fetch_sub(1, Relaxed);
        if client.buffer_usage.needs_update() {
            self.update_buffer_usage(client, |state| *state = BufferState::default());
        }
    }

    pub fn client_count(&self) -> usize {
        self.client_count.load(Relaxed)
    }

    pub fn get(&self, client_id: u64) -> Option<Arc<ConnectedClient>> {
        self.clients_by_id.get(&client_id).map(|client| Arc::clone(&client))
    }

    /// Returns the clients that match `predicate`, in unspecified order.
    pub fn filter_clients(&self, predicate: impl Fn(&ConnectedClient) -> bool) -> Vec<Arc<ConnectedClient>> {
        self.clients_by_id
            .iter()
            .filter(|client| predicate(client))
            .map(|client| Arc::clone(&client))
            .collect()
    }

    /// Enqueues the out-of-band message that `write_message` produces for `client`. Any thread may call this.
    pub fn enqueue_push(&self, client: &ConnectedClient, write_message: impl FnOnce(&mut ReplyWriter)) {
        client.enqueue_push(&self.budget, write_message);
        self.enforce_buffer_quota();
    }
}
