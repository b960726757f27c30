//! Starts and stops the cluster's threads.

use std::io;
use std::net::{IpAddr, SocketAddr, TcpListener, ToSocketAddrs, UdpSocket};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::runtime::{Builder, Handle, Runtime};
use tokio::sync::watch;
use tokio_rustls::TlsAcceptor;

use super::membership::run_membership;
use super::reconciler::{TopologyReconciler, run_reconciler};
use super::state::{ClusterState, TopologyView, get_announced_address};
use super::topology::{ClusterNode, NodeAddress};
use super::transport::{ClusterBus, Dialer, EtcdClient};
use crate::config::Config;
use crate::notify::KeyEventDispatcher;
use crate::replication::ReplayExecutor;
use crate::store::Store;
use crate::sys::process::get_hostname;

/// The server's operations that the cluster calls.
pub trait CommandExecutor: ReplayExecutor {
    fn get_tls_acceptor(&self) -> Option<TlsAcceptor>;

    fn stop_server(&self);
}

/// The state that the cluster's tasks share.
pub(super) struct ClusterContext {
    pub cluster: Arc<ClusterState>,
    pub store: Arc<Store>,
    pub events: Arc<KeyEventDispatcher>,
    pub executor: Box<dyn CommandExecutor>,
    pub bus: ClusterBus,
    /// The newest known topology. The reconciler copies it to `cluster` after it has purged the invalid keys.
    pub latest_view: watch::Sender<TopologyView>,
    /// The last time that contact with etcd was stable, on the store's clock.
    pub etcd_contact_ms: AtomicU64,
    /// The outgoing migrations that are complete, but not yet recorded in the topology.
    pub sealed_migration_ids: Mutex<Vec<u64>>,
    pub reconciler: TopologyReconciler,
    /// The runtime for tasks that may block on the store.
    pub replication_runtime: Handle,
    /// The error that stopped the node.
    fatal_error: Mutex<Option<io::Error>>,
}

impl ClusterContext {
    pub fn get_node_id(&self) -> String {
        self.latest_view.borrow().node_id.clone()
    }

    /// Returns the epoch of the topology that is in effect.
    pub fn get_epoch(&self) -> u64 {
        self.cluster.view.borrow().topology.epoch
    }

    pub fn stop_with_error(&self, message: String) {
        *self.fatal_error.lock() = Some(io::Error::other(message));
        self.executor.stop_server();
    }
}

/// The running threads. Dropping it ends the node's membership immediately, so no command may run afterwards.
pub struct ClusterThreads {
    context: Arc<ClusterContext>,
    stop_sender: watch::Sender<bool>,
    threads: Vec<JoinHandle<()>>,
}

impl ClusterThreads {
    pub fn start_threads(
        config: Arc<Config>,
        cluster: Arc<ClusterState>,
        store: Arc<Store>,
        events: Arc<KeyEventDispatcher>,
        executor: Box<dyn CommandExecutor>,
    ) -> io::Result<Self> {
        let dialer = Dialer(Arc::clone(&config));
        let etcd = EtcdClient::new(dialer.clone())?;
        let (listener, local_node) = bind_cluster_bus(&config, &etcd)?;
        let build_runtime = || Builder::new_current_thread().enable_all().build();
        let control_runtime = build_runtime()?;
        let replication_runtime = build_runtime()?;
        let context = Arc::new(ClusterContext {
            latest_view: watch::Sender::new(cluster.get_view()),
            cluster,
            bus: ClusterBus { dialer, store: Arc::clone(&store) },
            store,
            events,
            executor,
            etcd_contact_ms: AtomicU64::new(0),
            sealed_migration_ids: Mutex::default(),
            reconciler: TopologyReconciler::default(),
            replication_runtime: replication_runtime.handle().clone(),
            fatal_error: Mutex::default(),
        });
        let stop_sender = watch::Sender::new(false);
        let membership_task =
            run_membership(Arc::clone(&context), etcd, listener, local_node, stop_sender.subscribe());
        let replication_task = run_replication(Arc::clone(&context), stop_sender.subscribe());
        let threads = vec![
            spawn_runtime_thread("cluster-control", control_runtime, membership_task)?,
            spawn_runtime_thread("cluster-repl", replication_runtime, replication_task)?,
        ];
        Ok(Self { context, stop_sender, threads })
    }

    /// Stops the threads, and returns the fatal error if one stopped the node.
    pub fn stop_threads(self) -> io::Result<()> {
        self.context.fatal_error.lock().take().map_or(Ok(()), Err)
    }
}

impl Drop for ClusterThreads {
    fn drop(&mut self) {
        self.stop_sender.send_replace(true);
        for thread in self.threads.drain(..) {
            // A panic in the thread has already been logged.
            let _ = thread.join();
        }
    }
}

async fn run_replication(context: Arc<ClusterContext>, stop_receiver: watch::Receiver<bool>) {
    tokio::select! {
        () = wait_for_shutdown(&context, stop_receiver) => {}
        () = run_reconciler(&context) => {}
    }
}

/// Waits until the server has stopped and the replicas have acknowledged its last writes.
pub(super) async fn wait_for_shutdown(context: &ClusterContext, mut stop_receiver: watch::Receiver<bool>) {
    // An error means that `ClusterThreads` was dropped, which also requests a stop.
    let _ = stop_receiver.wait_for(|&is_stopping| is_stopping).await;
    context.cluster.replicas.wait_for_replicas(Duration::from_secs(1)).await;
}

fn spawn_runtime_thread(
    thread_name: &str,
    runtime: Runtime,
    task: impl Future<Output = ()> + Send + 'static,
) -> io::Result<JoinHandle<()>> {
    thread::Builder::new().name(thread_name.into()).spawn(move || runtime.block_on(task))
}

/// Binds the listener for node links, and returns it with this node's description.
fn bind_cluster_bus(config: &Config, etcd: &EtcdClient) -> io::Result<(TcpListener, ClusterNode)> {
    let bind_address =
        config.bind.iter().min_by_key(|address| (address.ip.is_loopback(), address.is_optional));
    let bind_ip = bind_address
        .ok_or_else(|| io::Error::other("cluster mode requires an address in the bind setting"))?
        .ip;
    let address = SocketAddr::new(bind_ip, config.cluster_port);
    let listener = TcpListener::bind(address)
        .map_err(|error| io::Error::other(format!("cannot listen for other nodes on {address}: {error}")))?;
    listener.set_nonblocking(true)?;
    let own_ip = if bind_ip.is_unspecified() {
        etcd.iter_addresses().find_map(|etcd| find_source_address(bind_ip, etcd))
    } else {
        Some(bind_ip)
    };
    let own_ip = own_ip.ok_or_else(|| {
        io::Error::other(
            "cannot determine this node's IP address: no cluster-etcd host is resolvable and routable",
        )
    })?;
    let bus_port = Some(config.cluster_announce_bus_port).filter(|&port| port != 0);
    let bus = NodeAddress {
        host: config.cluster_announce_bus_ip.clone().unwrap_or(own_ip.to_string()),
        port: bus_port.unwrap_or(listener.local_addr()?.port()),
    };
    let machine = config.cluster_machine.clone().unwrap_or_else(get_hostname);
    Ok((
        listener,
        ClusterNode {
            address: get_announced_address(config, &bus.host),
            bus,
            http_port: config.http_port,
            machine,
            ..ClusterNode::default()
        },
    ))
}

/// Returns the local address of the route to `destination`. Connecting a UDP socket sends no packet.
fn find_source_address(unspecified_ip: IpAddr, destination: &NodeAddress) -> Option<IpAddr> {
    let socket = UdpSocket::bind((unspecified_ip, 0)).ok()?;
    (destination.host.as_str(), destination.port)
        .to_socket_addrs()
        .ok()?
        .find(|address| socket.connect(address).is_ok())?;
    Some(socket.local_addr().ok()?.ip())
}
