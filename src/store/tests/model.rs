//! Compares random operations with a hash map. A key may be evicted, but never has a wrong value.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use fastrand::Rng;
use tempfile::TempDir;

use super::model_value::{ModelValue, edit_collection, edit_string, read_value};
use super::*;

const COMPRESSION_MODES: [CompressionMode; 5] = [
    CompressionMode::Auto,
    CompressionMode::Snappy,
    CompressionMode::Gzip,
    CompressionMode::Zstd,
    CompressionMode::None,
];

/// A database and a key number.
type KeyId = (u8, usize);

/// One thread's keys and their expected values.
struct ReferenceModel<'a> {
    store: &'a Store,
    worker_index: usize,
    rng: Rng,
    key_count: usize,
    allows_eviction: bool,
    entries: HashMap<KeyId, (ModelValue, Option<u64>)>,
    /// The lookups that returned a value, indexed by value type.
    hit_counts: [u64; ValueType::ALL.len()],
    /// The lookups of unexpired keys that returned nothing.
    missing_key_count: u64,
}

impl<'a> ReferenceModel<'a> {
    fn new(
        store: &'a Store,
        worker_index: usize,
        seed: u64,
        key_count: usize,
        allows_eviction: bool,
    ) -> Self {
        Self {
            store,
            worker_index,
            rng: Rng::with_seed(seed),
            key_count,
            allows_eviction,
            entries: HashMap::new(),
            hit_counts: Default::default(),
            missing_key_count: 0,
        }
    }

    /// Returns a random value, usually JSON whose fields depend on `schema_version`, so that dictionaries are trained
    /// and retired.
    fn generate_value(&mut self, schema_version: usize) -> Vec<u8> {
        let rng = &mut self.rng;
        let format_record = |item_number: u32| {
            format!(
                r#"{{"era{schema_version}":{item_number},"name_{schema_version}":"item {}","in stock since {schema_version}":true}}"#,
                item_number % 97
            )
        };
        match rng.u32(..200) {
            0 => format_record(rng.u32(..)).repeat(rng.usize(..6000)).into_bytes(),
            1..4 => generate_random_bytes(rng.u64(..), rng.usize(..200_000)),
            4..60 => generate_random_bytes(rng.u64(..), rng.usize(..2000)),
            60..90 => generate_random_bytes(rng.u64(..), 8),
            _ => (0..rng.usize(1..8)).flat_map(|_| format_record(rng.u32(..)).into_bytes()).collect(),
        }
    }

    fn run_random_operation(&mut self, schema_version: usize) {
        // The product of two draws favours low numbers, so that some keys are hot.
        let key_number = self.rng.usize(..self.key_count) * self.rng.usize(..self.key_count) / self.key_count;
        let key_id = (self.rng.u8(..2), key_number);
        let key_name = self.format_key(key_id);
        let value_type = get_value_type(key_id);
        let value = self.generate_value(schema_version);
        let mut guard = self.store.lock_worker_context(self.worker_index);
        let ttl_ms = [self.rng.u64(1..3000), self.rng.u64(1..90_000), 1 << 45][self.rng.usize(..3)];
        let new_expiry_ms = self.rng.bool().then_some(guard.get_time_ms() + ttl_ms);
        let operation_index = self.rng.u8(..10);
        let offset_seed = self.rng.usize(..);
        let key = guard.hash_key(key_id.0, key_name.as_bytes());
        if self.store.disk_tier().is_some_and(|tier| tier.is_eager) {
            force_demote_value(&mut guard, key);
        }
        if self.rng.u8(..4) == 0 {
            guard.writer.compress_elements(&mut guard.locks.lock_entry(key), 0);
            guard.unlock_keys();
        }
        let result = run_command(&mut guard, value.len(), |guard| {
            let (old_value, old_expiry_ms) = self.check_key(guard, key_id).unzip();
            let mut expires_at_ms = old_expiry_ms.flatten();
            let new_value = match (operation_index, old_value) {
                (0..5, Some(ModelValue::Collection(elements))) => {
                    edit_collection(guard, key, value_type, elements, &value)?
                }
                (0..5, None) if value_type != ValueType::String => {
                    edit_collection(guard, key, value_type, Vec::new(), &value)?
                }
                (0..4, _) => {
                    expires_at_ms = new_expiry_ms;
                    guard.set_string(
                        key,
                        &value,
                        expires_at_ms.map_or(ExpiryUpdate::Never, ExpiryUpdate::At),
                    )?;
                    Some(ModelValue::String(value.clone()))
                }
                (4, old_value) => {
                    let bytes =
                        if let Some(ModelValue::String(bytes)) = old_value { bytes } else { Vec::new() };
                    let offset = offset_seed % (bytes.len() + 10);
                    Some(edit_string(guard, key, bytes, offset, &value[..value.len().min(20_000)])?)
                }
                (5, old_value) => {
                    expires_at_ms = new_expiry_ms;
                    assert_eq!(guard.set_expiry_time(key, expires_at_ms)?, old_value.is_some());
                    old_value
                }
                (6, old_value) => {
                    assert_eq!(guard.remove_key(key), old_value.is_some());
                    None
                }
                (_, old_value) => old_value,
            };
            match new_value {
                Some(new_value) => self.entries.insert(key_id, (new_value, expires_at_ms)),
                None => self.entries.remove(&key_id),
            };
            Ok(())
        });
        assert_eq!(result, Ok(()));
    }

    fn format_key(&self, (_, key_number): KeyId) -> String {
        format!("{}:{key_number}", self.worker_index)
    }

    /// Checks the key `key_id` against the model, and returns its value and expiry time.
    fn check_key(&mut self, guard: &mut StoreGuard, key_id: KeyId) -> Option<(ModelValue, Option<u64>)> {
        let key_name = self.format_key(key_id);
        let key = guard.hash_key(key_id.0, key_name.as_bytes());
        let expected = self.entries.get(&key_id).filter(|(_, expires_at_ms)| {
            expires_at_ms.is_none_or(|expires_at_ms| expires_at_ms > guard.get_time_ms())
        });
        let Some(value) = read_value(guard, key, get_value_type(key_id)) else {
            assert!(expected.is_none() || self.allows_eviction, "key {key_name} is missing");
            self.missing_key_count += u64::from(expected.is_some());
            self.entries.remove(&key_id);
            return None;
        };
        let actual = (value, guard.get_key_info(key).unwrap().expires_at_ms);
        assert!(expected == Some(&actual), "key {key_name} differs from the model");
        self.hit_counts[get_value_type(key_id) as usize] += 1;
        Some(actual)
    }

    /// Checks every key, and adds the expected statistics of each database to `expected_stats`.
    fn check_all_keys(&mut self, expected_stats: &mut [DatabaseStats; 2]) {
        for key_id in self.entries.keys().copied().collect::<Vec<_>>() {
            let mut guard = self.store.lock_worker_context(0);
            let Some((value, expires_at_ms)) = self.check_key(&mut guard, key_id) else { continue };
            let database_stats = &mut expected_stats[usize::from(key_id.0)];
            database_stats.key_count += 1;
            database_stats.expiring_key_count += u64::from(expires_at_ms.is_some());
            database_stats.raw_bytes += match value {
                ModelValue::String(bytes) => bytes.len(),
                // A collection's size depends on its encoding, which the model does not track.
                ModelValue::Collection(_) => {
                    let key_name = self.format_key(key_id);
                    let key = guard.hash_key(key_id.0, key_name.as_bytes());
                    guard.locks.lock_entry(key).as_record().unwrap().get_footprint().raw_bytes
                }
            } as u64;
        }
    }
}

/// Returns the type of the key's values: a collection type for 1/4 of the keys.
fn get_value_type((_, key_number): KeyId) -> ValueType {
    *ValueType::ALL.get(key_number % 16).unwrap_or(&ValueType::String)
}

/// Runs one step of each background thread.
fn run_background_tasks(store: &Store, codec_context: &mut CodecContext) {
    store.clock.advance_time(200);
    store.run_maintenance(false);
    store.train_dictionaries();
    store.reclaim_disk_blocks(Duration::ZERO);
    while store.compress_next_large_string(codec_context) {}
}

fn check_stats_and_flush(store: &Store, models: &mut [ReferenceModel]) {
    let mut expected_stats = [DatabaseStats::default(); 2];
    store.run_maintenance(false);
    for model in &mut *models {
        model.check_all_keys(&mut expected_stats);
    }
    // Every missing key must have been reported as evicted.
    let lost_count: u64 = models.iter().map(|model| model.missing_key_count).sum();
    let evicted_count = store.get_operation_stats().evicted_key_count;
    assert!(lost_count <= evicted_count, "{lost_count} keys are missing after {evicted_count} evictions");
    for (database, database_stats) in (0..).zip(expected_stats) {
        assert_eq!(DatabaseStats { stored_bytes: 0, ..store.get_database_stats(database) }, database_stats);
    }
    store.lock_worker_context(0).flush_all_databases();
    run_maintenance_until_idle(store);
    assert_eq!(
        (
            store.budget.get_charged_bytes(MemoryCategory::HeapObjects),
            store.codecs.get_stats().dictionary_count
        ),
        (0, 0)
    );
    assert!(store.disk_tier().is_none_or(|tier| (
        tier.get_stats().value_count,
        tier.get_used_bytes(),
        tier.get_stats().read_error_count
    ) == (0, 0, 0)));
}

#[test]
fn no_data_is_lost_below_the_limit_in_any_compression_mode() {
    for (seed, mode) in (0..).zip(COMPRESSION_MODES) {
        assert_no_data_loss(&create_store(128, EvictionPolicy::AllKeysLru, mode), seed, 3000);
    }
}

#[test]
fn no_data_is_lost_with_every_value_on_disk() {
    for (seed, mode) in (0..).zip([CompressionMode::Auto, CompressionMode::Gzip]) {
        let (store, directory) =
            (create_store(128, EvictionPolicy::AllKeysLru, mode), TempDir::new().unwrap());
        store.attach_disk_tier(directory.path(), 1024 * MIB, true).unwrap();
        assert_no_data_loss(&store, seed, 1600);
        assert!(store.disk_tier().unwrap().get_stats().read_count > 500);
    }
}

fn assert_no_data_loss(store: &Store, seed: u64, step_count: usize) {
    let (mut model, mut codec_context) =
        (ReferenceModel::new(store, 0, seed, 300, false), CodecContext::new(Arc::clone(&store.codecs)));
    for step in 0..step_count {
        model.run_random_operation(0);
        if step % 100 == 0 {
            run_background_tasks(store, &mut codec_context);
        }
        if step == step_count / 2 {
            store.lock_worker_context(0).flush_database(1);
            model.entries.retain(|(database, _), _| *database != 1);
        }
    }
    check_stats_and_flush(store, &mut [model]);
}

#[test]
fn concurrent_reads_match_model_during_eviction_retraining_and_codec_changes() {
    run_concurrent_models(&create_lru_store(64), 12 * MIB, || true);
}

#[test]
fn concurrent_reads_match_model_with_full_disk_tier() {
    let (store, directory) = (create_lru_store(64), TempDir::new().unwrap());
    store.attach_disk_tier(directory.path(), 16 * MIB, false).unwrap();
    // The bytes written to disk depend on how often the background thread advances the clock and frees blocks,
    // so the workers continue until twice the file's size has been written.
    run_concurrent_models(&store, 12 * MIB, || {
        let stats = store.disk_tier().unwrap().get_stats();
        stats.promotion_count > 0 && stats.eviction_count > 0 && stats.bytes_written > 32 * MIB as u64
    });
}

fn run_concurrent_models(
    store: &Store,
    limit_bytes: usize,
    has_enough_coverage: impl Fn() -> bool + Copy + Send,
) {
    const STEP_COUNT: usize = 16_000;
    let is_finished = AtomicBool::new(false);
    // The store was created with a limit that allows several contexts.
    store.set_memory_limit(limit_bytes);
    let mut models = thread::scope(|scope| {
        scope.spawn(|| {
            let mut codec_context = CodecContext::new(Arc::clone(&store.codecs));
            while !is_finished.load(Relaxed) {
                run_background_tasks(store, &mut codec_context);
                store.lock_background_context().lock_all_workers();
                thread::sleep(Duration::from_millis(5));
            }
        });
        // A second background thread, which appends to the same open segments.
        scope.spawn(|| {
            while !is_finished.load(Relaxed) {
                store.run_maintenance(true);
                thread::sleep(Duration::from_millis(5));
            }
        });
        let workers = [0, 1, 2].map(|worker_index| {
            scope.spawn(move || {
                let mut model =
                    ReferenceModel::new(store, worker_index, 10 + worker_index as u64, 6000, true);
                for step in (0..).take_while(|&step| step < STEP_COUNT || !has_enough_coverage()) {
                    assert!(step < 20 * STEP_COUNT, "coverage condition not met after {step} steps");
                    model.run_random_operation(step * 3 / STEP_COUNT);
                    if worker_index == 0 && step > STEP_COUNT * 3 / 4 && step % 500 == 0 {
                        store.codecs.set_mode(COMPRESSION_MODES[step / 500 % COMPRESSION_MODES.len()]);
                    }
                }
                model
            })
        });
        let join_results = workers.map(|handle| handle.join());
        is_finished.store(true, Relaxed);
        join_results.map(Result::unwrap)
    });
    assert!(
        store.get_operation_stats().evicted_key_count > 0
            && store.get_operation_stats().expired_key_count > 0
    );
    assert!(store.codecs.get_stats().decompression_count > 0);
    for ReferenceModel { hit_counts, missing_key_count, .. } in &models {
        // Typically each collection type has over 100 hits, and 50% of the lookups of live keys hit.
        assert!(hit_counts.iter().all(|&hit_count| hit_count >= 30), "hits by type: {hit_counts:?}");
        assert!(
            hit_counts.iter().sum::<u64>() > missing_key_count / 3,
            "{hit_counts:?} hits, {missing_key_count} missing keys"
        );
    }
    // Raise the limit, so that the final reads evict nothing.
    store.set_memory_limit(64 * MIB);
    check_stats_and_flush(store, &mut models);
}

#[test]
fn multi_key_updates_are_atomic() {
    let store = create_lru_store(64);
    let key_names: Vec<String> = (0..8).map(|account_number| format!("account:{account_number}")).collect();
    key_names.iter().for_each(|key_name| set_string(&store, key_name, &[100], ExpiryUpdate::Never).unwrap());
    thread::scope(|scope| {
        for worker_index in 0..4 {
            let (store, mut key_names) = (&store, key_names.clone());
            scope.spawn(move || {
                let mut rng = Rng::with_seed(worker_index as u64);
                for _ in 0..2000 {
                    rng.shuffle(&mut key_names);
                    let mut guard = store.lock_worker_context(worker_index);
                    let keys: Vec<HashedKey> =
                        key_names.iter().map(|key_name| guard.hash_key(0, key_name.as_bytes())).collect();
                    if rng.u8(..10) == 0 {
                        guard.lock_all_workers()
                    } else {
                        guard.lock_keys(&keys)
                    }
                    let balances: Vec<u8> = keys
                        .iter()
                        .map(|&key| guard.get_string(key).unwrap().unwrap().to_contiguous()[0])
                        .collect();
                    assert_eq!(
                        balances.iter().fold(0u8, |sum, &balance| sum.wrapping_add(balance)),
                        800u16 as u8
                    );
                    guard.set_string(keys[0], &[balances[0].wrapping_sub(1)], ExpiryUpdate::Never).unwrap();
                    guard.set_string(keys[1], &[balances[1].wrapping_add(1)], ExpiryUpdate::Never).unwrap();
                }
            });
        }
    });
}
