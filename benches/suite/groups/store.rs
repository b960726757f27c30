//! The store in process, without a protocol, sockets or prefetching across requests.

use std::{hint::black_box, io, time::Instant};

use fastrand::Rng;
use larder::internal::{
    ExpiryUpdate, HashedKey, MaintenanceThreads, MemoryPurpose, StoreError, StoreGuard, reserve_for_command,
};
use larder::{Config, MemoryBudget, MonotonicClock, ServerState};

use crate::RowFilter;

const GROUP_NAME: &str = "store";
const KEY_COUNT: u64 = 1_000_000;
/// Approximates how many requests a worker runs each time that it locks its context.
const OPERATIONS_PER_LOCK: u64 = 64;
const HOUR_MS: u64 = 3_600_000;

type StoreOperation = fn(&mut StoreGuard, HashedKey, &[u8]) -> Result<(), StoreError>;

/// Row name, memory limit, whether the keys are written first, and the operation to run on each key.
const ROWS: [(&str, &str, bool, StoreOperation); 7] = [
    ("read", "1gb", true, read_key),
    ("read of an absent key", "1gb", false, read_key),
    ("insert", "1gb", false, write_key),
    ("insert that evicts", "32mb", true, write_key),
    ("overwrite", "1gb", true, write_key),
    ("overwrite that adds a TTL", "1gb", true, write_key_with_ttl),
    ("remove", "1gb", true, remove_key),
];

pub fn run_group(filter: &RowFilter) -> io::Result<()> {
    let rows: Vec<_> =
        ROWS.into_iter().filter(|(row_name, ..)| filter.matches_row(GROUP_NAME, row_name)).collect();
    if !rows.is_empty() {
        println!("\n{GROUP_NAME}: ns per operation, on a million 16-byte keys with random 64-byte values");
    }
    for (row_name, memory_limit, is_prefilled, operation) in rows {
        filter.report_progress(GROUP_NAME, row_name);
        let config = Config::with_settings(&[("maxmemory", memory_limit), ("threads", "1")])
            .map_err(io::Error::other)?;
        let budget = MemoryBudget::new(config.maxmemory);
        let server = ServerState::new(config, budget, MonotonicClock::from_system_time())?;
        let _maintenance = MaintenanceThreads::start_threads(&server.store)?;
        if is_prefilled {
            for_each_key(&server, 1, write_key)?;
        }
        let start_time = Instant::now();
        for_each_key(&server, 7919, operation)?;
        println!("{row_name:38} {:7}", start_time.elapsed().as_nanos() / u128::from(KEY_COUNT));
    }
    Ok(())
}

/// Runs `operation` once on every key, stepping by `stride`. A large prime stride avoids the locality of
/// insertion order.
fn for_each_key(server: &ServerState, stride: u64, operation: StoreOperation) -> io::Result<()> {
    let mut rng = Rng::with_seed(1);
    let mut value = [0; 64];
    for batch_start in (0..KEY_COUNT).step_by(OPERATIONS_PER_LOCK as usize) {
        let mut store = server.store.lock_worker_context(0);
        for operation_index in batch_start..batch_start + OPERATIONS_PER_LOCK {
            let key_bytes = u128::from(operation_index * stride % KEY_COUNT).to_le_bytes();
            let key = store.hash_key(0, &key_bytes);
            rng.fill(&mut value);
            operation(&mut store, key, &value).map_err(|error| io::Error::other(format!("{error:?}")))?;
            store.unlock_keys();
        }
    }
    Ok(())
}

fn read_key(store: &mut StoreGuard, key: HashedKey, _: &[u8]) -> Result<(), StoreError> {
    black_box(store.get_string(key)?);
    Ok(())
}

fn write_key(store: &mut StoreGuard, key: HashedKey, value: &[u8]) -> Result<(), StoreError> {
    set_with_retry(store, key, value, ExpiryUpdate::Never)
}

fn write_key_with_ttl(store: &mut StoreGuard, key: HashedKey, value: &[u8]) -> Result<(), StoreError> {
    set_with_retry(store, key, value, ExpiryUpdate::At(store.get_time_ms() + HOUR_MS))
}

fn set_with_retry(
    store: &mut StoreGuard,
    key: HashedKey,
    value: &[u8],
    expiry: ExpiryUpdate,
) -> Result<(), StoreError> {
    let mut required_bytes = 2 * value.len();
    loop {
        reserve_for_command(store, required_bytes, MemoryPurpose::Write)?;
        match store.set_string(key, value, expiry) {
            Err(StoreError::RetryWithMemory(retry_bytes)) => required_bytes = retry_bytes,
            result => return result,
        }
        store.unlock_keys();
    }
}

fn remove_key(store: &mut StoreGuard, key: HashedKey, _: &[u8]) -> Result<(), StoreError> {
    black_box(store.remove_key(key));
    Ok(())
}
