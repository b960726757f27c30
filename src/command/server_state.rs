//! The state that all commands share: the store, the event dispatcher, users, statistics and configuration.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use parking_lot::Mutex;
use tokio::sync::watch;

use super::dispatch::permission;
use super::dispatch::propagation::StoreListener;
use super::instrumentation::Instrumentation;
use super::instrumentation::stats::ServerStats;
use crate::acl::{AclLog, UserRegistry};
use crate::cluster::ClusterState;
use crate::codec::SharedCodecState;
use crate::config::Config;
use crate::memory::MemoryBudget;
use crate::notify::KeyEventDispatcher;
use crate::persistence::SnapshotManager;
use crate::replication::EffectLog;
use crate::script::{FunctionManager, ScriptManager};
use crate::store::{self, MonotonicClock, Store};
use crate::tls::TlsContext;

pub struct ServerState {
    pub store: Arc<Store>,
    pub events: Arc<KeyEventDispatcher>,
    pub effects: Arc<EffectLog>,
    pub cluster: Option<Arc<ClusterState>>,
    pub stats: ServerStats,
    pub instrumentation: Instrumentation,
    pub scripts: ScriptManager,
    pub functions: FunctionManager,
    pub snapshots: SnapshotManager,
    pub users: UserRegistry,
    pub acl_log: Mutex<AclLog>,
    pub tls: TlsContext,
    /// A copy of the setting, which every approximate trim reads.
    pub stream_node_max_entries: AtomicUsize,
    config: watch::Sender<Arc<Config>>,
    shutdown_signal: watch::Sender<bool>,
}

impl ServerState {
    pub fn new(
        config: Config,
        budget: Arc<MemoryBudget>,
        clock: Arc<MonotonicClock>,
    ) -> io::Result<Arc<Self>> {
        let users = UserRegistry::new(permission::build_acl_catalog());
        let tls = TlsContext::default();
        users.grant_channels_by_default(config.acl_pubsub_default);
        users
            .load_configured_users(&config)
            .and_then(|()| tls.load_certificates(&config))
            .map_err(io::Error::other)?;
        let events = KeyEventDispatcher::new(&budget);
        let scripts = ScriptManager::new(&budget);
        let effects = EffectLog::new(&budget, &clock, events.listener_count.clone());
        let cluster = config.is_cluster().then(|| ClusterState::new(&config, &budget, &effects));
        let store = Store::new(store::StoreOptions {
            codecs: SharedCodecState::new(config.compression, Arc::clone(&budget)),
            budget,
            clock,
            policy: config.maxmemory_policy,
            worker_count: config.threads,
            listener: Arc::new(StoreListener { events: Arc::clone(&events), effects: Arc::clone(&effects) }),
            listener_count: events.listener_count.clone(),
        })?;
        if let Some(directory) = &config.disk_path {
            store.attach_disk_tier(directory, config.disk_size, config.disk_eager)?;
        }
        let stats = ServerStats::new(&store, config.threads);
        let server = Self {
            functions: FunctionManager::new(&store.budget),
            snapshots: SnapshotManager::new(&store, config.dir.as_deref())?,
            store,
            events,
            effects,
            cluster,
            stats,
            instrumentation: Instrumentation::default(),
            scripts,
            users,
            acl_log: Mutex::default(),
            tls,
            stream_node_max_entries: AtomicUsize::default(),
            config: watch::Sender::new(Arc::new(config)),
            shutdown_signal: watch::Sender::new(false),
        };
        server.apply_config(&server.get_config());
        Ok(Arc::new(server))
    }

    /// Returns the current configuration. Hot paths use the copies that `apply_config` distributes instead.
    pub fn get_config(&self) -> Arc<Config> {
        Arc::clone(&self.config.borrow())
    }

    pub fn watch_config(&self) -> watch::Receiver<Arc<Config>> {
        self.config.subscribe()
    }

    /// Applies `update` to a copy of the configuration and activates it. If `update` fails, nothing changes.
    pub fn update_config<E>(&self, update: impl FnOnce(&mut Config) -> Result<(), E>) -> Result<(), E> {
        let mut result = Ok(());
        self.config.send_if_modified(|current_config| {
            let mut config = Config::clone(current_config);
            result = update(&mut config).map(|()| {
                self.apply_config(&config);
                *current_config = Arc::new(config);
            });
            result.is_ok()
        });
        result
    }

    /// Resets the counters outside the store. The caller must have locked all workers.
    pub fn reset_stats(&self) {
        self.stats.reset_counters();
        self.events.clients.evicted_client_count.store(0, Relaxed);
        self.acl_log.lock().reset_totals();
    }

    /// Returns false for a cluster node without a valid lease: it has not joined yet, or is fenced.
    pub fn is_serving(&self) -> bool {
        self.cluster
            .as_ref()
            .is_none_or(|cluster| self.store.clock.get_time_ms() < cluster.lease_valid_until_ms())
    }

    /// Starts a graceful shutdown.
    pub fn request_shutdown(&self) {
        self.scripts.control.close_admission();
        self.shutdown_signal.send_replace(true);
    }

    pub async fn wait_for_shutdown(&self) {
        // The sender lives as long as `self`, so this cannot fail.
        let _ = self.shutdown_signal.subscribe().wait_for(|&is_stopping| is_stopping).await;
    }

    fn apply_config(&self, config: &Config) {
        self.users.grant_channels_by_default(config.acl_pubsub_default);
        self.instrumentation.configure_slowlog(config.slowlog_log_slower_than, config.slowlog_max_len);
        self.store.set_memory_limit(config.maxmemory);
        self.stream_node_max_entries.store(config.stream_node_max_entries, Relaxed);
        self.store.set_eviction_policy(config.maxmemory_policy);
        self.events.set_event_classes(config.notify_keyspace_events);
        self.events.set_max_tracked_keys(config.tracking_table_max_keys);
        if self.store.codecs.mode() != config.compression {
            self.store.codecs.set_mode(config.compression);
        }
    }
}
