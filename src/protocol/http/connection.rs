//! Serves one HTTP/1 connection, and enforces the memory limits that apply to all clients.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll};
use std::time::Duration;

use hyper::body::Body as _;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::sync::Mutex;
use tokio::time::{Sleep, sleep, timeout};

use super::error::HttpError;
use super::session::HttpSession;
use super::{HttpState, router};
use crate::clients::ConnectedClient;
use crate::command::{ClientSession, CommandResult, ServerState};
use crate::memory::{KIB, ValueHandle};
use crate::protocol::redis::get_worker_index;
use crate::protocol::reserve_buffer_memory;

/// The timeout for a request's headers, measured from the end of the previous request.
const HEADER_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_HEADER_BYTES: usize = 32 * KIB;
/// The timeout for a write that makes no progress.
const WRITE_TIMEOUT: Duration = Duration::from_secs(30);
/// How long input is drained before closing. Unread input would cause a TCP reset, which can discard the response.
const LINGER_TIMEOUT: Duration = Duration::from_secs(2);
/// One connection is allowed per this many bytes of `maxmemory`. With maximal headers, it uses half of this quota.
const QUOTA_BYTES_PER_CONNECTION: usize = 96 * KIB;
/// RSS is measured again each time a connection's buffers may have grown by this much.
const GROWTH_STEP_BYTES: usize = 4 * KIB;

/// A new connection and its admission result.
pub struct AcceptedConnection {
    state: Arc<HttpState>,
    admission: Result<ClientSession, HttpError>,
    _connection_token: Arc<()>,
}

impl HttpState {
    /// Applies the HTTP connection limit to the listener's `admission`, which is a session or a rejection.
    pub fn admit_connection(self: &Arc<Self>, admission: CommandResult<ClientSession>) -> AcceptedConnection {
        let admission = admission.map_err(HttpError::from).and_then(|session| {
            if Arc::strong_count(&self.connection_counter)
                <= session.server.store.budget.limit_bytes() / QUOTA_BYTES_PER_CONNECTION
            {
                return Ok(session);
            }
            session.server.stats.rejected_connection_count.fetch_add(1, Relaxed);
            Err(HttpError::unavailable("too many HTTP connections for 'maxmemory'"))
        });
        AcceptedConnection {
            state: Arc::clone(self),
            admission,
            _connection_token: Arc::clone(&self.connection_counter),
        }
    }
}

pub async fn serve_connection(
    mut stream: impl AsyncRead + AsyncWrite + Unpin + Send,
    connection: AcceptedConnection,
) {
    let mut builder = http1::Builder::new();
    builder
        .timer(TokioTimer::new())
        .header_read_timeout(HEADER_TIMEOUT)
        .max_buf_size(MAX_HEADER_BYTES)
        .half_close(true);
    // Connection errors are ignored, because there is no client left to report them to.
    match connection.admission {
        Ok(session) => {
            let server = Arc::clone(&session.server);
            let client = Arc::clone(&session.client);
            let http_session = Mutex::new(HttpSession::new(session));
            let response_progress = parking_lot::Mutex::default();
            let service = service_fn(|request| async {
                let response =
                    router::handle_request(&connection.state, &mut *http_session.lock().await, request).await;
                let (memory_bytes, stored_value) = response.body().get_retained_memory();
                let unsent_bytes = response.body().size_hint().lower() as usize;
                *response_progress.lock() = ResponseProgress { unsent_bytes, memory_bytes, stored_value };
                Ok::<_, !>(response)
            });
            let metered_stream = MeteredStream {
                stream: &mut stream,
                server: &server,
                client: &client,
                response_progress: &response_progress,
                request_bytes: 0,
                next_growth_bytes: 0,
                write_timer: None,
            };
            tokio::select! {
                biased;
                () = client.wait_until(|| client.is_killed()) => return,
                _ = builder.serve_connection(TokioIo::new(metered_stream), service) => {}
            }
        }
        Err(error) => {
            let service = service_fn(|_| async { Ok::<_, !>(error.clone().into_response()) });
            let _ = Box::pin(builder.keep_alive(false).serve_connection(TokioIo::new(&mut stream), service))
                .await;
        }
    }
    let _ = timeout(LINGER_TIMEOUT, tokio::io::copy(&mut stream, &mut tokio::io::sink())).await;
}

/// The approximate progress of the current response.
#[derive(Default)]
struct ResponseProgress {
    unsent_bytes: usize,
    /// The memory and the value that the response retains until it is completely sent.
    memory_bytes: usize,
    stored_value: Option<ValueHandle>,
}

/// Counts a stream's traffic, and reports the memory that a slow reader retains to the client registry.
struct MeteredStream<'a, S> {
    stream: &'a mut S,
    server: &'a ServerState,
    client: &'a ConnectedClient,
    response_progress: &'a parking_lot::Mutex<ResponseProgress>,
    /// The bytes read since the last write.
    request_bytes: usize,
    /// The value of `request_bytes` at which hyper's buffer is next assumed to have grown.
    next_growth_bytes: usize,
    write_timer: Option<Pin<Box<Sleep>>>,
}

impl<S> MeteredStream<'_, S> {
    /// Counts `received_bytes`. hyper's buffers are not charged to the budget, so this measures RSS and
    /// reclaims memory before many connections together can exceed `maxmemory`.
    fn record_received_bytes(&mut self, received_bytes: usize) {
        let store = &self.server.store;
        self.server
            .stats
            .get_worker_traffic(get_worker_index())
            .received_bytes
            .add_delta(received_bytes as i64);
        self.request_bytes += received_bytes;
        if self.request_bytes >= self.next_growth_bytes && self.next_growth_bytes <= MAX_HEADER_BYTES {
            self.next_growth_bytes = self.request_bytes + GROWTH_STEP_BYTES;
            store.budget.measure_rss();
            // Failure is ignored: reads and deletes must still work when eviction is not allowed.
            let _ = reserve_buffer_memory(store, get_worker_index(), MAX_HEADER_BYTES);
        }
    }

    fn record_write_result(
        &mut self,
        cx: &mut Context,
        write_result: Poll<io::Result<usize>>,
    ) -> Poll<io::Result<usize>> {
        let store = &self.server.store;
        let clients = &self.server.events.clients;
        let sent_bytes = if let Poll::Ready(Ok(sent_bytes)) = write_result { sent_bytes } else { 0 };
        let mut progress = self.response_progress.lock();
        let unsent_bytes = progress.unsent_bytes.saturating_sub(sent_bytes);
        progress.unsent_bytes = unsent_bytes;
        self.request_bytes = 0;
        self.server.stats.get_worker_traffic(get_worker_index()).sent_bytes.add_delta(sent_bytes as i64);
        if write_result.is_pending() || self.client.buffer_usage.needs_update() {
            // `unsent_bytes` reaches 0 early, by the length of the headers.
            let is_sending = unsent_bytes > 0 || write_result.is_pending();
            clients.update_buffer_usage(self.client, |state| {
                state.output_bytes = unsent_bytes.max(is_sending.into());
                state.output_memory_bytes = if is_sending { progress.memory_bytes } else { 0 };
                state.removed_value_bytes = progress
                    .stored_value
                    .as_ref()
                    .filter(|_| is_sending)
                    .map_or(0, ValueHandle::get_removed_bytes);
                state.transferred_bytes += sent_bytes;
                state.has_waited_for_peer |= write_result.is_pending();
            });
        }
        drop(progress);
        if write_result.is_ready() {
            self.write_timer = None;
            return write_result;
        }
        let retained_bytes = unsent_bytes.min(QUOTA_BYTES_PER_CONNECTION);
        if reserve_buffer_memory(store, get_worker_index(), retained_bytes).is_err() {
            clients.enforce_memory_limit();
        }
        let write_timer = self.write_timer.get_or_insert_with(|| Box::pin(sleep(WRITE_TIMEOUT)));
        write_timer.as_mut().poll(cx).map(|()| Err(io::ErrorKind::TimedOut.into()))
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for MeteredStream<'_, S> {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context, buffer: &mut ReadBuf) -> Poll<io::Result<()>> {
        let previous_len = buffer.filled().len();
        let read_result = Pin::new(&mut self.stream).poll_read(cx, buffer);
        self.record_received_bytes(buffer.filled().len() - previous_len);
        read_result
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for MeteredStream<'_, S> {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
        slices: &[IoSlice],
    ) -> Poll<io::Result<usize>> {
        let write_result = Pin::new(&mut self.stream).poll_write_vectored(cx, slices);
        self.record_write_result(cx, write_result)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        match Pin::new(&mut self.stream).poll_flush(cx) {
            Poll::Pending => self.record_write_result(cx, Poll::Pending).map_ok(drop),
            result => result,
        }
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        match Pin::new(&mut self.stream).poll_shutdown(cx) {
            Poll::Pending => self.record_write_result(cx, Poll::Pending).map_ok(drop),
            result => result,
        }
    }
}
