//! Connects commands to the effect log: handlers describe their changes, and a replica replays them.

use std::fmt::NumBuffer;
use std::io;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio_rustls::TlsAcceptor;

use super::prefetch;
use crate::clients::PeerAddress;
use crate::cluster::{ClusterThreads, CommandExecutor};
use crate::command::{
    ClientSession, CommandContext, CommandError, CommandFlags, CommandSpec, Dispatcher, Request,
    RequestOrigin, ServerState, table,
};
use crate::notify::KeyEventDispatcher;
use crate::replication::{EffectLog, ReplayExecutor, encode_command};
use crate::resp::{Args, ReplyWriter, RespVersion};
use crate::store::disk::PendingReads;
use crate::store::{HashedKey, KeyChange, KeyChangeListener, LibraryChange, PendingChanges, StoreGuard};

impl CommandContext<'_, '_> {
    /// Logs the update that the handler has just made to `key` as the command `name key arguments...`. Its result
    /// must depend only on its arguments and the key's value. Without such a call or the flag
    /// [`CommandFlags::VERBATIM`], a change is logged as the key's new value. Does nothing if `key` is unchanged.
    ///
    /// A small key is sent as its value even after this call: the effect log discards the command if the key's
    /// uncompressed size is at most `MAX_FULL_VALUE_BYTES`. The value is also sent if the key's commands exceed
    /// [`EffectLog::get_max_delta_bytes`].
    #[inline]
    pub fn propagate<'a>(
        &mut self,
        name: &'a str,
        key: HashedKey<'a>,
        arguments: impl IntoIterator<Item = &'a [u8], IntoIter: Clone>,
    ) {
        self.propagate_request(key, [name.as_bytes(), key.bytes()].into_iter().chain(arguments));
    }

    /// Like [`propagate`](Self::propagate), for a whole request whose only key is `key`, at any index.
    #[inline]
    pub fn propagate_request<'a>(
        &mut self,
        key: HashedKey,
        request_arguments: impl Iterator<Item = &'a [u8]> + Clone,
    ) {
        if self.store.has_pending_changes() {
            let request_bytes: usize = request_arguments.clone().map(<[u8]>::len).sum();
            let max_delta_bytes = self.server.effects.get_max_delta_bytes();
            self.store.describe_change(key, |deltas| {
                if deltas.len() + request_bytes <= max_delta_bytes {
                    encode_command(request_arguments, deltas);
                }
            });
        }
    }

    /// Like [`propagate`](Self::propagate), for a command whose arguments are integers.
    #[inline]
    pub fn propagate_with_integers<const N: usize>(
        &mut self,
        name: &str,
        key: HashedKey,
        integers: [i64; N],
    ) {
        if self.store.has_pending_changes() {
            let mut buffers = [(); N].map(|()| NumBuffer::new());
            let mut integers = integers.into_iter();
            let arguments = buffers
                .each_mut()
                .map(|buffer| integers.next().unwrap_or_default().format_into(buffer).as_bytes());
            self.propagate(name, key, arguments);
        }
    }
}

/// Logs the request of a [`CommandFlags::VERBATIM`] command that has succeeded. Its key is still locked.
#[inline(never)]
pub(super) fn propagate_verbatim(context: &mut CommandContext) {
    if context.command.flags.contains(CommandFlags::VERBATIM) {
        context.propagate(context.command.name, context.get_key(1), context.args.skip(2).iter());
    }
}

/// Passes the store's changes to the effect log and to the subscribers of key events.
pub(in crate::command) struct StoreListener {
    pub events: Arc<KeyEventDispatcher>,
    pub effects: Arc<EffectLog>,
}

impl KeyChangeListener for StoreListener {
    fn handle_key_change(&self, database: u8, key: &[u8], change: KeyChange, client_id: u64) {
        if self.effects.has_subscribers() {
            self.effects.record_key_change(database, key, change);
        }
        self.events.handle_key_change(database, key, change, client_id);
    }

    fn collects_changes(&self) -> bool {
        self.effects.has_subscribers()
    }

    fn commit_changes(&self, store: &mut StoreGuard, changes: &mut PendingChanges) {
        self.effects.commit_changes(store, changes);
    }
}

/// Runs replicated commands in a session of its own, and discards their replies.
pub struct ReplicaExecutor {
    server: Arc<ServerState>,
    session_and_reply: Mutex<(ClientSession, ReplyWriter)>,
}

impl ReplicaExecutor {
    pub fn new(server: &Arc<ServerState>) -> Self {
        let address = PeerAddress::Tcp(([0, 0, 0, 0], 0).into());
        let mut session = ClientSession::new(server, address.clone(), address);
        session.is_replication_link = true;
        server.events.clients.unregister_client(&session.client);
        let reply = ReplyWriter::new(&server.store.budget, RespVersion::Resp2);
        Self { server: Arc::clone(server), session_and_reply: Mutex::new((session, reply)) }
    }

    /// Calls `run` with a dispatcher and the command of `args`. Returns `None` unless that is a valid write command.
    fn with_dispatcher<'s, T>(
        &'s self,
        store: &mut StoreGuard<'s>,
        database: u8,
        args: Args,
        run: impl FnOnce(&mut Dispatcher<'_, 's>, &'static CommandSpec) -> T,
    ) -> Option<T> {
        let command = table::resolve_command(args).ok().filter(|command| {
            command.flags.contains(CommandFlags::WRITE) && command.is_valid_argument_count(args.len())
        })?;
        let (session, reply) = &mut *self.session_and_reply.lock();
        session.database = database;
        let result =
            run(&mut Dispatcher { server: &self.server, store, session, reply, is_nested: true }, command);
        reply.clear();
        Some(result)
    }
}

impl ReplayExecutor for ReplicaExecutor {
    fn start_disk_reads<'s>(&'s self, store: &mut StoreGuard<'s>, database: u8, args: Args) -> PendingReads {
        self.with_dispatcher(store, database, args, |dispatcher, command| {
            prefetch::start_replica_reads(dispatcher, command, args)
        })
        .unwrap_or_default()
    }

    fn find_key<'a>(&self, args: Args<'a>) -> Option<&'a [u8]> {
        let key_index =
            table::resolve_command(args).ok().and_then(|command| command.iter_key_indexes(args).next());
        args.get(key_index.map_or(1, |(index, _)| index))
    }

    fn replay_command<'s>(&'s self, store: &mut StoreGuard<'s>, database: u8, args: Args) -> bool {
        // This node may have evicted the key, and must not create a value from the delta alone.
        let mut replay_handler = |context: &mut CommandContext| {
            if let &[key] = context.declared_keys
                && !context.store.contains_key(key)
            {
                return Err(CommandError::NoSuchKey);
            }
            (context.command.handler)(context)
        };
        let result = self.with_dispatcher(store, database, args, |dispatcher, command| {
            dispatcher.dispatch_with_handler(
                Request::new(command, args, RequestOrigin::Replication),
                &mut replay_handler,
            )
        });
        matches!(result, Some(Ok(())))
    }

    fn replay_library_change(&self, store: &mut StoreGuard, change: &LibraryChange) {
        self.server.apply_library_change(store, change);
    }
}

impl CommandExecutor for ReplicaExecutor {
    fn get_tls_acceptor(&self) -> Option<TlsAcceptor> {
        self.server.tls.create_acceptor()
    }

    fn stop_server(&self) {
        self.server.request_shutdown();
    }
}

impl ServerState {
    /// Joins the cluster, if the settings name an etcd. The node is a member until the result is dropped.
    pub fn join_cluster(self: &Arc<Self>) -> io::Result<Option<ClusterThreads>> {
        let config = self.get_config();
        let Some(cluster) = self.cluster.clone().filter(|_| !config.cluster_etcd.is_empty()) else {
            return Ok(None);
        };
        let executor = Box::new(ReplicaExecutor::new(self));
        ClusterThreads::start_threads(
            config,
            cluster,
            Arc::clone(&self.store),
            Arc::clone(&self.events),
            executor,
        )
        .map(Some)
    }
}
