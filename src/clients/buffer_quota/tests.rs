use std::sync::Arc;

use super::*;
use crate::clients::PeerAddress;
use crate::memory::{MIB, MemoryBudget, MemoryCharge};

/// Has a quota of 48 MiB.
fn create_registry() -> ClientRegistry {
    ClientRegistry::new(&MemoryBudget::new(128 * MIB))
}

/// Registers a client with an unsent, unreserved reply of `reply_bytes`.
fn register_reader(clients: &ClientRegistry, reply_bytes: usize) -> (Arc<ConnectedClient>, MemoryCharge) {
    let address = PeerAddress::Tcp(([127, 0, 0, 1], 0).into());
    let client = clients.register_client(address.clone(), address, 0);
    let charge = clients.budget.charge_bytes(MemoryCategory::ClientBuffers, reply_bytes);
    clients.update_buffer_usage(&client, |state| {
        (state.output_bytes, state.output_memory_bytes) = (reply_bytes, reply_bytes);
    });
    (client, charge)
}

#[test]
fn reader_of_a_removed_value_is_not_disconnected_for_the_memory_limit() {
    let clients = create_registry();
    let (value_reader, _block_charge) = register_reader(&clients, 128 * KIB);
    clients.update_buffer_usage(&value_reader, |state| state.removed_value_bytes = 9 * MIB);
    let (reply_reader, _reply_charge) = register_reader(&clients, 2 * MIB);
    let _dataset_charge = clients.budget.charge_bytes(MemoryCategory::Segments, 127 * MIB);
    clients.enforce_memory_limit();
    assert!(!value_reader.is_killed() && reply_reader.is_killed());
}

#[test]
fn overage_of_a_lowered_limit_disconnects_no_client() {
    let clients = create_registry();
    let _dataset_charge = clients.budget.charge_bytes(MemoryCategory::Segments, 100 * MIB);
    let (reader, _reply_charge) = register_reader(&clients, 2 * MIB);
    clients.budget.set_limit(64 * MIB);
    clients.enforce_memory_limit();
    assert!(!reader.is_killed());
}

#[test]
fn unreserved_buffers_may_exceed_the_quota_until_keys_need_the_memory() {
    let clients = create_registry();
    let (reader, _reply_charge) = register_reader(&clients, 70 * MIB);
    assert!(!reader.is_killed());
    let _dataset_charge = clients.budget.charge_bytes(MemoryCategory::Segments, 55 * MIB);
    clients.enforce_buffer_quota();
    assert!(reader.is_killed());
}

#[test]
fn lagging_client_is_disconnected_before_a_larger_one_that_keeps_up() {
    let clients = create_registry();
    let _dataset_charge = clients.budget.charge_bytes(MemoryCategory::Segments, 60 * MIB);
    let (lagging_reader, _lagging_charge) = register_reader(&clients, 20 * MIB);
    clients.update_buffer_usage(&lagging_reader, |state| state.has_waited_for_peer = true);
    clients.disconnect_stalled_clients();
    assert!(!lagging_reader.is_killed());
    let (fast_reader, _fast_charge) = register_reader(&clients, 45 * MIB);
    assert!(lagging_reader.is_killed() && !fast_reader.is_killed());
}
