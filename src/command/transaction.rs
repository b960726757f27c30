//! Transaction state: queued commands and watched keys, both charged as client buffers.

use std::collections::hash_map::Entry;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use ahash::AHashMap;

use super::dispatch::{Dispatcher, Request};
use super::error::{CommandError, CommandResult};
use super::request_keys::iter_keys;
use super::session::ClientSession;
use super::spec::{CommandFlags, CommandSpec};
use crate::clients::ConnectedClient;
use crate::memory::{KIB, MIB, MemoryCategory, MemoryCharge, MemoryReservation};
use crate::notify::{KeyEventDispatcher, KeyWatch};
use crate::resp::{Args, OwnedArgs};
use crate::store::{HashedKey, MAX_INLINE_VALUE_BYTES, MemoryPurpose, StoreGuard, reserve_memory};

/// A transaction may use this much even when the store is out of memory, so that it can still read and delete.
const GUARANTEED_BYTES: usize = 16 * KIB;
const MAX_CHUNK_BYTES: usize = 16 * KIB;
const MAX_TRANSACTION_BYTES: usize = 1024 * MIB;
/// A transaction with more commands locks all workers instead of its keys.
const MAX_KEY_LOCKED_COMMANDS: usize = 128;
/// The memory of a watch, here and in the event dispatcher, excluding the copy of the key in each.
const OVERHEAD_BYTES_PER_WATCH: usize = 256;

pub struct Transaction {
    state: TransactionState,
    /// The concatenated arguments of all queued commands. A single buffer would be copied each time it grows.
    argument_chunks: Vec<OwnedArgs>,
    /// Each queued command, with its argument count.
    commands: Vec<(&'static CommandSpec, usize)>,
    watches: AHashMap<(u8, Box<[u8]>), KeyWatch>,
    client: Arc<ConnectedClient>,
    used_bytes: usize,
    charge: MemoryCharge,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum TransactionState {
    /// Before MULTI.
    Watching,
    /// Before MULTI, and a key could not be watched.
    WatchFailed,
    Queueing,
    /// A command was rejected while queueing, so EXEC will abort.
    Failed,
}

impl ClientSession {
    /// Returns true between MULTI and EXEC.
    #[inline]
    pub fn is_queueing(&self) -> bool {
        self.transaction.as_ref().is_some_and(|transaction| {
            matches!(transaction.state, TransactionState::Queueing | TransactionState::Failed)
        })
    }

    /// Returns true if `command` must be queued for EXEC instead of running now.
    #[inline]
    pub(super) fn should_queue(&self, command: &CommandSpec) -> bool {
        self.is_queueing() && !command.flags.contains(CommandFlags::NO_QUEUE)
    }

    pub fn get_or_create_transaction(&mut self) -> &mut Transaction {
        self.transaction.get_or_insert_with(|| {
            Box::new(Transaction {
                state: TransactionState::Watching,
                argument_chunks: Vec::new(),
                commands: Vec::new(),
                watches: AHashMap::new(),
                client: Arc::clone(&self.client),
                used_bytes: 0,
                charge: self.server.store.budget.charge_bytes(MemoryCategory::ClientBuffers, 0),
            })
        })
    }
}

/// Adds `request` to the session's transaction, and replies `QUEUED`.
#[inline(never)]
pub(super) fn queue_request(dispatcher: &mut Dispatcher, request: &Request) -> CommandResult {
    let Dispatcher { session, store, reply, .. } = dispatcher;
    if session.get_or_create_transaction().commands.is_empty() {
        session.queued_write_count = 0;
    }
    session.queued_write_count =
        session.queued_write_count.saturating_add(request.command.may_write().into());
    session.get_or_create_transaction().queue_command(store, request.command, request.args)?;
    reply.write_raw_bytes(b"+QUEUED\r\n");
    Ok(())
}

impl Transaction {
    pub fn start_queueing(&mut self) {
        self.state = if self.state == TransactionState::WatchFailed {
            TransactionState::Failed
        } else {
            TransactionState::Queueing
        };
    }

    pub fn mark_failed(&mut self) {
        self.state = TransactionState::Failed;
    }

    pub fn has_failed(&self) -> bool {
        self.state == TransactionState::Failed
    }

    fn queue_command(
        &mut self,
        store: &mut StoreGuard,
        command: &'static CommandSpec,
        args: Args,
    ) -> CommandResult {
        if command.flags.contains(CommandFlags::NO_MULTI) {
            return Err(CommandError::other("Command not allowed inside a transaction"));
        }
        if self.has_failed() {
            return Ok(());
        }
        let command_bytes = size_of::<(&CommandSpec, usize)>() + args.get_span_bytes() + 8 * args.len();
        let _reservation =
            self.reserve_bytes(store, command_bytes, command.flags.contains(CommandFlags::DENY_OOM))?;
        match self.argument_chunks.last_mut() {
            Some(chunk) if chunk.as_args().get_span_bytes() + command_bytes <= MAX_CHUNK_BYTES => {
                args.iter().for_each(|argument| chunk.push(argument));
            }
            _ => self.argument_chunks.push(OwnedArgs::from(args)),
        }
        self.update_charge();
        self.commands.push((command, args.len()));
        Ok(())
    }

    pub fn iter_queued_commands(&self) -> impl ExactSizeIterator<Item = (&'static CommandSpec, Args<'_>)> {
        let mut chunks = self.argument_chunks.iter().map(OwnedArgs::as_args);
        let mut chunk_remainder: Option<Args> = None;
        self.commands.iter().map(move |&(command, argument_count)| {
            let remaining_args = (chunk_remainder.filter(|args| !args.is_empty()))
                .or_else(|| chunks.next())
                .expect("the chunks hold the arguments of every command");
            let args = remaining_args.take(argument_count);
            chunk_remainder = Some(remaining_args.skip(argument_count));
            (command, args)
        })
    }

    /// Isolates the transaction. Locks only its keys if it has few commands and all are constant-time, which bounds
    /// its memory use. Otherwise locks all workers.
    pub fn lock_keys(&self, store: &mut StoreGuard, database: u8) {
        let is_constant_time = |(command, _): &(&CommandSpec, usize)| {
            command.is_constant_time()
                && !command.flags.intersects(
                    CommandFlags::EXCLUSIVE | CommandFlags::MANUAL_LOCKING | CommandFlags::BLOCKING,
                )
                && !command.key_specs.is_empty()
        };
        let key_names = iter_keys(self.iter_queued_commands(), database).map(|key| (key.database, key.name));
        let key_names = key_names.chain(self.watches.keys().map(|(database, name)| (*database, &name[..])));
        if store.should_lock_transaction_keys()
            && self.commands.len() <= MAX_KEY_LOCKED_COMMANDS
            && self.commands.iter().all(is_constant_time)
        {
            let hashed_keys: Vec<HashedKey> =
                key_names.map(|(database, name)| store.hash_key(database, name)).collect();
            let max_request_bytes =
                self.iter_queued_commands().map(|(_, args)| args.get_span_bytes()).max().unwrap_or(0);
            let edit_commands = self
                .iter_queued_commands()
                .filter(|(command, _)| command.flags.contains(CommandFlags::EDITS_STRING));
            let growth_bytes =
                max_request_bytes + edit_commands.map(|(_, args)| args.get_span_bytes()).sum::<usize>();
            // Each argument can cause one copy of a value, into a reply or into a new record.
            store.lock_transaction_keys(&hashed_keys, |max_value_bytes| {
                let argument_count: usize = self.commands.iter().map(|(_, count)| count).sum();
                argument_count.saturating_mul(max_value_bytes + growth_bytes)
            });
        } else {
            store.lock_all_workers();
            store.prefetch_keys(key_names.map(|(database, name)| store.hash_key(database, name)));
        }
    }

    /// Returns the memory of the string versions that replies will keep alive, because a later command edits their
    /// key. Call [`Self::lock_keys`] first.
    pub fn estimate_retained_bytes(&self, store: &mut StoreGuard, database: u8) -> usize {
        #[derive(Default)]
        struct StringState {
            appended_bytes: usize,
            is_in_reply: bool,
        }
        if !self.commands.iter().any(|(command, _)| command.flags.contains(CommandFlags::EDITS_STRING)) {
            return 0;
        }
        let mut states = AHashMap::<_, StringState>::new();
        let mut retained_bytes = 0;
        for key in iter_keys(self.iter_queued_commands(), database) {
            let state = states.entry((key.database, key.name)).or_default();
            if key.command.flags.contains(CommandFlags::EDITS_STRING) {
                if std::mem::take(&mut state.is_in_reply) {
                    let initial_len =
                        store.get_string_len(store.hash_key(key.database, key.name)).unwrap_or(0);
                    store.unlock_keys();
                    let len = initial_len + state.appended_bytes;
                    retained_bytes += if len > MAX_INLINE_VALUE_BYTES { len } else { 0 };
                }
                state.appended_bytes += key.args.get_span_bytes();
            } else {
                state.is_in_reply |= key.may_share_string();
            }
        }
        retained_bytes
    }

    pub fn count_watched_keys(&self) -> usize {
        self.watches.len()
    }

    /// Reserves memory for watching `key_names`.
    pub fn reserve_watch_memory(&mut self, store: &mut StoreGuard, key_names: Args) -> CommandResult {
        let watch_bytes = 2 * key_names.get_span_bytes() + OVERHEAD_BYTES_PER_WATCH * key_names.len();
        self.reserve_bytes(store, watch_bytes, false)
            .map(|_reservation| self.update_charge())
            .inspect_err(|_| self.state = TransactionState::WatchFailed)
    }

    /// Watches `key`. If it is already watched, keeps the first watch and releases the duplicate reservation.
    pub fn watch_key(
        &mut self,
        events: &Arc<KeyEventDispatcher>,
        database: u8,
        key: HashedKey,
        key_exists: bool,
    ) {
        match self.watches.entry((database, key.bytes().into())) {
            Entry::Vacant(entry) => {
                _ = entry.insert(KeyWatch::new(events, database, key.bytes(), key_exists))
            }
            Entry::Occupied(_) => self.used_bytes -= 2 * key.bytes().len() + OVERHEAD_BYTES_PER_WATCH,
        }
    }

    /// Removes all watches, and returns true if no watched key has changed. Call [`Self::lock_keys`] first.
    pub fn validate_and_clear_watches(&mut self, store: &mut StoreGuard) -> bool {
        self.watches.drain().all(|((database, name), watch)| {
            // The lookup also deletes the key if it has expired.
            let key = store.hash_key(database, &name);
            let key_exists = store.contains_key(key);
            store.pin_keys(&[key]);
            store.unlock_keys();
            watch.is_unchanged(key_exists)
        })
    }

    /// Adds `additional_bytes` to `used_bytes`. The caller uses the memory, and then calls [`Self::update_charge`].
    fn reserve_bytes<'s>(
        &mut self,
        store: &mut StoreGuard<'s>,
        additional_bytes: usize,
        is_write: bool,
    ) -> CommandResult<Option<MemoryReservation<'s>>> {
        let total_bytes = self.used_bytes + additional_bytes;
        let budget = self.charge.budget();
        if total_bytes > MAX_TRANSACTION_BYTES.min(budget.get_client_buffer_hard_limit()) {
            return Err(CommandError::TransactionTooLarge);
        }
        // A size above the context's credit makes it check the budget, which queueing alone would never do.
        let min_bytes = if total_bytes > GUARANTEED_BYTES { MAX_CHUNK_BYTES } else { 0 };
        let reservation = (is_write || min_bytes > 0)
            .then(|| reserve_memory(store, additional_bytes.max(min_bytes), MemoryPurpose::Write))
            .transpose()?;
        self.used_bytes = total_bytes;
        Ok(reservation)
    }

    fn update_charge(&mut self) {
        self.charge.set_size(self.used_bytes.next_multiple_of(KIB));
        self.client.buffer_usage.transaction_bytes.store(self.used_bytes, Relaxed);
    }
}

impl Drop for Transaction {
    fn drop(&mut self) {
        self.client.buffer_usage.transaction_bytes.store(0, Relaxed);
    }
}
