//! The interface through which the store reports key changes to the layers above it.

use super::{PendingChanges, StoreGuard};
use crate::store::changes::KeyChange;

/// Receives key changes while any [`ListenerGuard`](crate::store::ListenerGuard) exists. It is called under the
/// key's shard lock, so the changes of one key arrive in order. It must not access the store.
pub trait KeyChangeListener: Send + Sync {
    /// `client_id` identifies the client whose command made the change, or is 0.
    fn handle_key_change(&self, database: u8, key: &[u8], change: KeyChange, client_id: u64);

    /// Returns true if writes and deletes must also be collected for [`commit_changes`](Self::commit_changes).
    fn collects_changes(&self) -> bool {
        false
    }

    /// Receives the writes and deletes of one command, before its keys are unlocked. It may read these keys.
    fn commit_changes(&self, _store: &mut StoreGuard, _changes: &mut PendingChanges) {}
}
