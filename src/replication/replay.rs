//! Applies a stream of effects to a store.

use std::mem;

use super::decode_library_change;
use super::record::{
    DatabaseKey, EffectHeader, EffectType, RecordAssembler, decode_command, encode_field_expiry,
};
use crate::resp::{Args, OwnedArgs};
use crate::store::disk::PendingReads;
use crate::store::serialization::{CorruptDataError, ImportStats, KeyImporter, chunk};
use crate::store::types::Hash;
use crate::store::{LibraryChange, Store, StoreError, StoreGuard};

/// Runs replayed commands through the server's dispatcher.
pub trait ReplayExecutor: Send + Sync {
    /// Starts the disk reads that [`replay_command`](Self::replay_command) will need for `request`.
    fn start_disk_reads<'s>(
        &'s self,
        store: &mut StoreGuard<'s>,
        database: u8,
        request: Args,
    ) -> PendingReads;

    /// Returns the key that `request` changes.
    fn find_key<'a>(&self, request: Args<'a>) -> Option<&'a [u8]>;

    /// Runs `request` in `database`, and returns true if it succeeded. It fails if its key does not exist.
    fn replay_command<'s>(&'s self, store: &mut StoreGuard<'s>, database: u8, request: Args) -> bool;

    fn replay_library_change(&self, store: &mut StoreGuard, change: &LibraryChange);
}

/// The decoder of one stream. It must get each chunk exactly once, in order, and must not be used after an error.
pub struct EffectReplayer {
    importer: KeyImporter,
    assembler: RecordAssembler,
    state: ReplayState,
}

#[derive(Default)]
struct ReplayState {
    is_group_open: bool,
    has_flushed_all: bool,
    ignores_libraries: bool,
    request: OwnedArgs,
    missing_keys: Vec<DatabaseKey>,
}

impl EffectReplayer {
    pub fn new(store: &Store) -> Self {
        Self {
            importer: KeyImporter::new(store),
            assembler: RecordAssembler::new(store),
            state: ReplayState::default(),
        }
    }

    /// Sets whether changes to the function libraries are skipped.
    pub fn set_ignores_libraries(&mut self, ignores_libraries: bool) {
        self.state.ignores_libraries = ignores_libraries;
    }

    pub fn get_import_stats(&self) -> ImportStats {
        self.importer.stats
    }

    /// Returns true if the store has only a part of an atomic group.
    pub fn is_group_open(&self) -> bool {
        self.state.is_group_open
    }

    /// Returns the keys whose deltas could not be applied since the last call, for example after an eviction. They
    /// are now absent, and the sender must export them again.
    pub fn take_missing_keys(&mut self) -> Vec<DatabaseKey> {
        mem::take(&mut self.state.missing_keys)
    }

    /// Starts to read the values on disk that the deltas in `chunks` change. The caller awaits the result, and keeps
    /// it until it has applied the chunks.
    pub fn start_disk_reads(
        shared_store: &Store,
        executor: &dyn ReplayExecutor,
        chunks: &[&[u8]],
    ) -> Vec<PendingReads> {
        let mut all_reads = Vec::new();
        if shared_store.disk_tier().is_some() {
            let mut store = shared_store.lock_background_context();
            let mut request = OwnedArgs::default();
            for (header, payload) in chunks.iter().flat_map(|bytes| chunk::iter_effects(bytes)) {
                if let Ok(EffectHeader { effect_type: EffectType::Command, database, .. }) =
                    EffectHeader::parse(header)
                    && decode_command(payload, &mut request).is_ok()
                {
                    all_reads.push(executor.start_disk_reads(&mut store, database, request.as_args()));
                }
            }
            all_reads.retain(|reads| !reads.is_empty());
        }
        all_reads
    }

    /// Applies the stream's next chunk. An atomic group locks all workers until `store` is dropped, so clients see
    /// no part of a group whose chunks are all applied through one guard.
    pub fn apply_chunk<'s>(
        &mut self,
        store: &mut StoreGuard<'s>,
        executor: &'s dyn ReplayExecutor,
        chunk: &[u8],
    ) -> Result<(), CorruptDataError> {
        self.importer.import_chunk_with_effects(store, chunk, |store, header, payload| {
            self.assembler.add_record(store, header, payload, |store, header, payload| {
                let result = self.state.apply_effect(store, executor, header, payload);
                if payload.len() >= chunk::TARGET_BYTES {
                    self.state.request = OwnedArgs::default();
                }
                result
            })
        })?;
        if mem::take(&mut self.state.has_flushed_all) {
            self.importer = KeyImporter::new(store.store());
        }
        Ok(())
    }
}

impl ReplayState {
    fn apply_effect<'s>(
        &mut self,
        store: &mut StoreGuard<'s>,
        executor: &'s dyn ReplayExecutor,
        EffectHeader { effect_type, database, .. }: EffectHeader,
        payload: &[u8],
    ) -> Result<(), CorruptDataError> {
        let mut run_database_command = |arguments: &[&str]| {
            let is_applied =
                executor.replay_command(store, database, OwnedArgs::from_iter(arguments).as_args());
            if is_applied { Ok(()) } else { Err(CorruptDataError::Malformed) }
        };
        let mut missing_key = None;
        match effect_type {
            EffectType::FlushDatabase => run_database_command(&["FLUSHDB"])?,
            EffectType::FlushAll => {
                run_database_command(&["FLUSHALL"])?;
                self.has_flushed_all = true;
            }
            EffectType::SwapDatabases => {
                let other = payload.first().ok_or(CorruptDataError::Malformed)?;
                run_database_command(&["SWAPDB", &database.to_string(), &other.to_string()])?
            }
            // The importer stores the value that follows.
            EffectType::Value | EffectType::Fragment => return Ok(()),
            EffectType::Command => {
                decode_command(payload, &mut self.request)?;
                let request = self.request.as_args();
                if !executor.replay_command(store, database, request) {
                    missing_key = executor.find_key(request);
                }
            }
            EffectType::Deleted | EffectType::Expired | EffectType::Evicted => {
                store.remove_key(store.hash_key(database, payload));
            }
            EffectType::FieldsExpired => {
                let (unix_ms, key) = payload.split_first_chunk().ok_or(CorruptDataError::Malformed)?;
                if expire_fields(store, database, key, i64::from_le_bytes(*unix_ms)) != Ok(true) {
                    missing_key = Some(key);
                }
            }
            EffectType::Library if self.ignores_libraries => {}
            EffectType::Library => {
                let change = decode_library_change(store, payload)?;
                executor.replay_library_change(store, &change);
            }
            EffectType::BeginGroup => {
                self.is_group_open = true;
                store.lock_all_workers();
            }
            EffectType::EndGroup => self.is_group_open = false,
        }
        if let Some(key) = missing_key {
            // Later deltas must fail too, until the full value arrives.
            store.remove_key(store.hash_key(database, key));
            self.missing_keys.push((database, key.into()));
        }
        store.unlock_keys();
        Ok(())
    }
}

/// Removes the fields of the hash `key` that expire until `unix_ms`. Returns true if any field remains.
fn expire_fields(store: &mut StoreGuard, database: u8, key: &[u8], unix_ms: i64) -> Result<bool, StoreError> {
    let time_ms = store.store().clock.convert_from_unix_ms(unix_ms);
    let hashed_key = store.hash_key(database, key);
    let has_fields = store.edit_collection::<Hash, _, StoreError>(hashed_key, |hash| {
        let has_changed = hash.remove_expired_fields(time_ms) > 0;
        Ok((!hash.is_empty(), has_changed))
    })?;
    store.describe_change(hashed_key, |delta| encode_field_expiry(key, unix_ms, delta));
    Ok(has_fields)
}
