//! Reads a body, from a client or an origin, into a SET request that counts against the memory limit.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use hyper::body::{Body, Incoming};
use tokio::time::{Instant, timeout_at};

use super::session::HttpSession;
use crate::clients::{BufferState, ConnectedClient};
use crate::command::ServerState;
use crate::memory::{KIB, MemoryCategory, MemoryCharge};
use crate::protocol::redis::get_worker_index;
use crate::protocol::reserve_buffer_memory;
use crate::resp::{Args, OwnedArgs};
use crate::store::MemoryPurpose;

/// A read times out when the sender falls behind this rate by more than the timeout.
const MIN_BYTES_PER_SECOND: f64 = 16.0 * KIB as f64;
/// A body up to this size is no larger than hyper's own buffer, and does not enter the buffer queue.
const MAX_UNQUEUED_BYTES: usize = 16 * KIB;
/// A body up to this size does not wait for background compression.
const MAX_UNTHROTTLED_BYTES: usize = 64 * KIB;
/// Extra capacity for SET's options.
const SET_OPTIONS_BYTES: usize = 32;

/// Builds the request `SET key body [PX ttl]`.
pub struct BodyReader {
    request: OwnedArgs,
    charge: MemoryCharge,
    /// The last field, so that waiters are woken after the memory is freed.
    queue_entry: Option<QueueEntryGuard>,
}

/// The reason that a body was not read completely. The bytes already read are retained.
#[derive(Clone, Copy, Debug)]
pub enum BodyReadError {
    TooLarge,
    OutOfMemory,
    TimedOut,
    Malformed,
}

/// Releases the client's reservation, or cancels its request, when dropped.
struct QueueEntryGuard {
    server: Arc<ServerState>,
    client: Arc<ConnectedClient>,
}

impl Drop for QueueEntryGuard {
    fn drop(&mut self) {
        self.server.events.clients.update_buffer_usage(&self.client, |state| {
            (state.input_bytes, state.is_waiting_for_quota) = (0, false);
        });
    }
}

impl BodyReader {
    pub fn new(http_session: &HttpSession, key: &[u8]) -> Self {
        let request = OwnedArgs::from_iter([b"SET", key, b""]);
        Self {
            charge: http_session
                .get_server()
                .store
                .budget
                .charge_bytes(MemoryCategory::ClientBuffers, request.get_heap_bytes()),
            request,
            queue_entry: None,
        }
    }

    pub fn as_args(&self) -> Args<'_> {
        self.request.as_args()
    }

    pub fn append_ttl(&mut self, ttl: Duration) {
        self.request.push(b"PX");
        self.request.push(ttl.as_millis().to_string().as_bytes());
    }

    pub async fn read_body(
        &mut self,
        http_session: &mut HttpSession,
        body: &mut Incoming,
        max_bytes: usize,
        timeout: Duration,
    ) -> Result<(), BodyReadError> {
        let content_length =
            body.size_hint().exact().map(|body_bytes| usize::try_from(body_bytes).unwrap_or(usize::MAX));
        if content_length.is_some_and(|body_bytes| body_bytes > max_bytes) {
            return Err(BodyReadError::TooLarge);
        }
        let mut deadline = Instant::now() + timeout;
        let mut capacity_bytes = 0;
        loop {
            let next_frame = poll_fn(|cx| {
                let frame = Pin::new(&mut *body).poll_frame(cx);
                if frame.is_pending() {
                    self.report_usage(|state| state.has_waited_for_peer = true);
                }
                frame
            });
            let Some(frame) = timeout_at(deadline, next_frame).await.map_err(|_| BodyReadError::TimedOut)?
            else {
                return Ok(());
            };
            let Ok(chunk) = frame.map_err(|_| BodyReadError::Malformed)?.into_data() else { continue };
            let body_bytes = self.as_ref().len() + chunk.len();
            let mut result = Ok(());
            if body_bytes > capacity_bytes {
                let clients = &http_session.get_server().events.clients;
                capacity_bytes = match content_length {
                    Some(content_length) => clients.compute_buffer_capacity(body_bytes, content_length),
                    None => (2 * body_bytes).min(max_bytes),
                }
                .max(body_bytes);
                let wait_start = Instant::now();
                result = self.grow_buffer(http_session, capacity_bytes, content_length).await;
                deadline += wait_start.elapsed();
            }
            // A proxied body continues after an error, so the chunk is retained in any case.
            if result.is_err() {
                self.request.reserve(chunk.len());
            }
            self.request.extend_last_argument(&chunk);
            self.charge.set_size(self.request.get_heap_bytes());
            self.report_usage(|state| {
                state.input_bytes = self.charge.size_bytes();
                state.transferred_bytes += chunk.len();
            });
            if body_bytes > max_bytes {
                return Err(BodyReadError::TooLarge);
            }
            result?;
            deadline = (deadline + Duration::from_secs_f64(chunk.len() as f64 / MIN_BYTES_PER_SECOND))
                .min(Instant::now() + timeout);
        }
    }

    /// Waits in the buffer queue, and then grows the buffer to hold a body of `capacity_bytes`.
    async fn grow_buffer(
        &mut self,
        http_session: &mut HttpSession,
        capacity_bytes: usize,
        content_length: Option<usize>,
    ) -> Result<(), BodyReadError> {
        let (server, client) = (&http_session.session.server, &http_session.session.client);
        let expected_bytes = content_length.unwrap_or(capacity_bytes);
        if expected_bytes > MAX_UNTHROTTLED_BYTES {
            server.store.wait_for_compression(expected_bytes).await;
        }
        if expected_bytes <= MAX_UNQUEUED_BYTES {
            self.try_resize_buffer(http_session, capacity_bytes);
            return Ok(());
        }
        self.queue_entry.get_or_insert_with(|| QueueEntryGuard {
            server: Arc::clone(server),
            client: Arc::clone(client),
        });
        self.report_usage(|state| state.input_bytes = self.charge.size_bytes());
        let clients = &server.events.clients;
        let additional_bytes = capacity_bytes.saturating_sub(self.charge.size_bytes());
        let final_bytes = content_length.map(|content_length| content_length - self.as_ref().len());
        clients.reserve_buffer(client, additional_bytes, final_bytes).await;
        while !self.try_resize_buffer(http_session, capacity_bytes) {
            let Some(requested_bytes) =
                clients.requeue_client(client, &server.store, capacity_bytes, MemoryPurpose::Temporary)
            else {
                return Err(BodyReadError::OutOfMemory);
            };
            clients.reserve_buffer(client, requested_bytes, Some(requested_bytes)).await;
        }
        Ok(())
    }

    /// Returns false if the store has no memory for a body of `capacity_bytes`.
    fn try_resize_buffer(&mut self, http_session: &HttpSession, capacity_bytes: usize) -> bool {
        let store = &http_session.get_server().store;
        // The old buffer stays charged until it is freed, so the whole new one needs memory.
        let reservation = reserve_buffer_memory(store, get_worker_index(), capacity_bytes);
        if reservation.is_ok() {
            self.request.reserve(capacity_bytes - self.as_ref().len() + SET_OPTIONS_BYTES);
            self.charge =
                store.budget.charge_bytes(MemoryCategory::ClientBuffers, self.request.get_heap_bytes());
        }
        reservation.is_ok()
    }

    fn report_usage(&self, update: impl FnOnce(&mut BufferState)) {
        if let Some(QueueEntryGuard { server, client }) = &self.queue_entry {
            server.events.clients.update_buffer_usage(client, update);
        }
    }
}

/// Returns the body bytes read so far.
impl AsRef<[u8]> for BodyReader {
    fn as_ref(&self) -> &[u8] {
        self.as_args().get_argument(2)
    }
}
