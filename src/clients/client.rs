//! The state of a connected client that is shared with other threads.

use std::collections::BTreeSet;
use std::fmt;
use std::future::poll_fn;
use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, AtomicUsize};
use std::task::{Poll, Waker};

use atomic_waker::AtomicWaker;
use parking_lot::Mutex;

use super::buffer_usage::BufferUsage;
use super::status::{ClientLibraryInfo, ClientStatus};
use crate::acl::AclUser;
use crate::memory::MemoryBudget;
use crate::resp::{ReplyWriter, RespVersion};

/// One end of a connection.
#[derive(Clone, Debug)]
pub enum PeerAddress {
    Tcp(SocketAddr),
    Unix(Arc<Path>),
}

impl PeerAddress {
    pub fn is_local(&self) -> bool {
        match self {
            Self::Tcp(address) => address.ip().to_canonical().is_loopback(),
            Self::Unix(_) => true,
        }
    }
}

impl fmt::Display for PeerAddress {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Tcp(address) => address.fmt(f),
            Self::Unix(path) => write!(f, "{}:0", path.display()),
        }
    }
}

/// A client's shared state. Thousands of clients can be idle, so rarely used fields are boxed to reduce its size.
pub struct ConnectedClient {
    pub id: u64,
    pub remote_address: PeerAddress,
    pub local_address: PeerAddress,
    /// The store clock's time when the client connected.
    pub connected_at_ms: u64,
    pub last_active_at_ms: AtomicU64,
    /// True while the client is blocked or subscribed.
    pub is_idle_timeout_exempt: AtomicBool,
    pub name: Mutex<Option<Box<str>>>,
    pub library_info: Mutex<Option<Box<ClientLibraryInfo>>>,
    pub status: Mutex<ClientStatus>,
    pub buffer_usage: BufferUsage,
    auth_state: Mutex<AuthState>,
    pub subscriptions: Mutex<Option<Box<ClientSubscriptions>>>,
    is_resp3: AtomicBool,
    /// Messages that other threads wrote for this client.
    push_queue: Mutex<Option<Box<ReplyWriter>>>,
    push_queue_bytes: AtomicUsize,
    is_killed: AtomicBool,
    reply_barrier_count: AtomicU32,
    waker: AtomicWaker,
}

enum AuthState {
    AnonymousSince(u64),
    Authenticated(Arc<AclUser>),
}

impl ConnectedClient {
    pub fn new(id: u64, remote_address: PeerAddress, local_address: PeerAddress, now_ms: u64) -> Self {
        Self {
            id,
            remote_address,
            local_address,
            connected_at_ms: now_ms,
            last_active_at_ms: now_ms.into(),
            is_idle_timeout_exempt: false.into(),
            name: Mutex::default(),
            library_info: Mutex::default(),
            status: Mutex::default(),
            buffer_usage: BufferUsage::default(),
            auth_state: Mutex::new(AuthState::AnonymousSince(now_ms)),
            subscriptions: Mutex::default(),
            is_resp3: false.into(),
            push_queue: Mutex::default(),
            push_queue_bytes: 0.into(),
            is_killed: false.into(),
            reply_barrier_count: 0.into(),
            waker: AtomicWaker::new(),
        }
    }

    /// Returns the authenticated user, or `None` before authentication.
    pub fn get_user(&self) -> Option<Arc<AclUser>> {
        if let AuthState::Authenticated(user) = &*self.auth_state.lock() {
            Some(Arc::clone(user))
        } else {
            None
        }
    }

    pub fn get_anonymous_since_ms(&self) -> Option<u64> {
        if let AuthState::AnonymousSince(since_ms) = *self.auth_state.lock() { Some(since_ms) } else { None }
    }

    pub fn set_user(&self, user: Option<Arc<AclUser>>, now_ms: u64) {
        let since_ms = self.get_anonymous_since_ms().unwrap_or(now_ms);
        *self.auth_state.lock() = user.map_or(AuthState::AnonymousSince(since_ms), AuthState::Authenticated);
    }

    pub fn get_protocol(&self) -> RespVersion {
        if self.is_resp3.load(Relaxed) { RespVersion::Resp3 } else { RespVersion::Resp2 }
    }

    pub fn set_protocol(&self, protocol: RespVersion) {
        self.is_resp3.store(protocol == RespVersion::Resp3, Relaxed);
    }

    /// Closes the connection and discards its unsent output.
    pub fn kill_connection(&self) {
        self.is_killed.store(true, Relaxed);
        let mut push_queue = self.push_queue.lock();
        *push_queue = None;
        self.push_queue_bytes.store(0, Relaxed);
        self.waker.wake();
    }

    pub fn is_killed(&self) -> bool {
        self.is_killed.load(Relaxed)
    }

    /// Returns true while the client's reply and next command wait for blocked clients to consume its write.
    #[inline]
    pub fn has_reply_barrier(&self) -> bool {
        self.reply_barrier_count.load(Acquire) > 0
    }

    /// Registers `waker` to be woken by a push message, a kill, the buffer queue or the release of the last reply
    /// barrier.
    pub fn register_waker(&self, waker: &Waker) {
        self.waker.register(waker);
    }

    pub(super) fn wake_connection(&self) {
        self.waker.wake();
    }

    /// Waits until `condition` holds, which is evaluated each time the connection is woken.
    pub async fn wait_until(&self, condition: impl Fn() -> bool) {
        poll_fn(|cx| {
            self.register_waker(cx.waker());
            if condition() { Poll::Ready(()) } else { Poll::Pending }
        })
        .await;
    }

    pub fn get_push_queue_bytes(&self) -> usize {
        self.push_queue_bytes.load(Acquire)
    }

    /// Moves the queued push messages to the end of `reply`.
    pub fn drain_push_queue(&self, reply: &mut ReplyWriter) {
        if self.get_push_queue_bytes() > 0 {
            let mut push_queue = self.push_queue.lock();
            self.push_queue_bytes.store(0, Relaxed);
            if let Some(mut messages) = push_queue.take() {
                reply.append(&mut messages);
            }
        }
    }

    pub fn enqueue_push(&self, budget: &Arc<MemoryBudget>, write_message: impl FnOnce(&mut ReplyWriter)) {
        let mut push_queue = self.push_queue.lock();
        if self.is_killed() {
            return;
        }
        let was_empty = push_queue.is_none();
        let reply = push_queue.get_or_insert_with(|| Box::new(ReplyWriter::new(budget, RespVersion::Resp2)));
        reply.protocol = self.get_protocol();
        write_message(reply);
        self.push_queue_bytes.store(reply.len(), Release);
        push_queue.take_if(|reply| reply.is_empty());
        drop(push_queue);
        if was_empty {
            self.waker.wake();
        }
    }
}

/// Delays a client's reply and next command until it is dropped.
pub struct ReplyBarrier(Arc<ConnectedClient>);

impl ReplyBarrier {
    pub fn new(client: Arc<ConnectedClient>) -> Arc<Self> {
        client.reply_barrier_count.fetch_add(1, Relaxed);
        Arc::new(Self(client))
    }
}

impl Drop for ReplyBarrier {
    fn drop(&mut self) {
        if self.0.reply_barrier_count.fetch_sub(1, Release) == 1 {
            self.0.waker.wake();
        }
    }
}

/// The names that one client subscribes to: channels, patterns and shard channels.
#[derive(Default)]
pub struct ClientSubscriptions(pub [BTreeSet<Box<[u8]>>; 3]);
