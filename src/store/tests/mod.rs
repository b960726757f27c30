//! Tests of the store against a reference model, and of its memory, eviction and expiry guarantees.

mod admission;
mod collection_compression;
mod compression;
mod contexts;
mod eviction;
mod expiry;
mod metadata;
mod model;
mod model_value;
mod scan;

use std::sync::Arc;

use super::*;
use crate::codec::{CodecContext, CompressionMode};
use crate::memory::MemoryCategory;

const START_TIME_MS: u64 = 1_800_000_000_000;

struct NoopListener;

impl KeyChangeListener for NoopListener {
    fn handle_key_change(&self, _: u8, _: &[u8], _: KeyChange, _: u64) {}
}

fn create_store(limit_mib: usize, policy: EvictionPolicy, compression: CompressionMode) -> Arc<Store> {
    create_store_with_workers(limit_mib, policy, compression, 4)
}

fn create_store_with_workers(
    limit_mib: usize,
    policy: EvictionPolicy,
    compression: CompressionMode,
    worker_count: usize,
) -> Arc<Store> {
    let budget = MemoryBudget::new(limit_mib * MIB);
    let codecs = SharedCodecState::new(compression, Arc::clone(&budget));
    let clock = MonotonicClock::with_manual_time(START_TIME_MS);
    let listener = Arc::new(NoopListener);
    let listener_count = ListenerCount::default();
    Store::new(StoreOptions { budget, clock, codecs, policy, worker_count, listener, listener_count })
        .unwrap()
}

fn create_lru_store(limit_mib: usize) -> Arc<Store> {
    create_store(limit_mib, EvictionPolicy::AllKeysLru, CompressionMode::Auto)
}

/// Runs `command` as the dispatcher does: reserves `request_bytes`, and retries on `RetryWithMemory`.
fn run_command<T>(
    guard: &mut StoreGuard,
    request_bytes: usize,
    mut command: impl FnMut(&mut StoreGuard) -> Result<T, StoreError>,
) -> Result<T, StoreError> {
    let mut required_bytes = request_bytes + 64;
    loop {
        reserve_for_command(guard, required_bytes, MemoryPurpose::Write)?;
        let result = command(guard);
        guard.unlock_keys();
        match result {
            Err(StoreError::RetryWithMemory(retry_bytes)) => required_bytes = retry_bytes,
            result => return result,
        }
    }
}

fn set_string(store: &Store, key_name: &str, value: &[u8], expiry: ExpiryUpdate) -> Result<(), StoreError> {
    run_command(&mut store.lock_worker_context(0), value.len(), |guard| {
        guard.set_string(guard.hash_key(0, key_name.as_bytes()), value, expiry)
    })
}

fn get_string(store: &Store, key_name: &str) -> Option<Vec<u8>> {
    let mut guard = store.lock_worker_context(0);
    let key = guard.hash_key(0, key_name.as_bytes());
    guard.get_string(key).unwrap().map(|string| string.to_contiguous().into_owned())
}

/// Returns `byte_count` incompressible bytes.
fn generate_random_bytes(seed: u64, byte_count: usize) -> Vec<u8> {
    let mut bytes = vec![0; byte_count];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

/// Writes `total_mib` of values of `value_bytes` each to new keys, and checks the limit after every write.
fn fill_store(store: &Store, prefix: &str, total_mib: usize, value_bytes: usize, expiry: ExpiryUpdate) {
    let value = generate_random_bytes(1, value_bytes);
    for index in 0..total_mib * MIB / value_bytes {
        set_string(store, &format!("{prefix}:{index}"), &value, expiry).unwrap();
        assert!(store.budget.estimate_used_bytes() <= store.budget.limit_bytes());
    }
}

fn get_dataset_bytes(store: &Store) -> usize {
    store.budget.get_charged_bytes(MemoryCategory::Segments)
        + store.budget.get_charged_bytes(MemoryCategory::HeapObjects)
}

fn run_maintenance_until_idle(store: &Store) {
    let mut codec_context = CodecContext::new(Arc::clone(&store.codecs));
    while store.run_maintenance(true) || store.compress_next_large_string(&mut codec_context) {}
}
