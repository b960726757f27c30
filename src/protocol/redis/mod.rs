//! Serves a RESP connection: reads, executes and writes, with one read and one write per pipeline.
//!
//! A connection owns buffers only while it has unexecuted input or unsent output. It keeps reading while
//! replies are unsent, because client libraries write a whole pipeline before they read.

mod input;
mod reading;
mod worker_buffers;
mod writing;

use std::future::poll_fn;
use std::io;
use std::pin::Pin;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite};

use crate::clients::MAX_UNRESERVED_BYTES;
use crate::command::{ClientSession, PipelineProgress};
use crate::memory::KIB;
use crate::protocol::reserve_buffer_memory;
use crate::resp::{OutputBuffer, RequestParser};
use input::InputBuffer;
use reading::ReadWait;
use worker_buffers::{READ_BUFFER_BYTES, WorkerBuffers};
pub use worker_buffers::{get_worker_index, install_worker_buffers, with_worker_buffers};

/// Execution pauses when unsent replies exceed this plus the size of the requests that produced them.
const MAX_BACKLOG_BYTES: usize = 256 * KIB;
/// Pending input up to this size is copied to the worker's buffer for the next read.
const MAX_COPIED_INPUT_BYTES: usize = 4 * KIB;
/// Pending input up to this size is kept without reclaiming memory for it.
const MAX_UNRECLAIMED_INPUT_BYTES: usize = KIB;
/// Up to this many bytes of one request are read without yielding, while its first bytes are still in the CPU cache.
const MAX_READ_BYTES_PER_POLL: usize = 1024 * KIB;
/// A client that has read no reply for this long may be writing a whole pipeline first.
const SLOW_READER_GRACE_PERIOD: Duration = Duration::from_millis(20);

/// Serves `session`. `register_socket` registers the socket with the runtime of the worker that polls the future.
pub fn serve_connection<S>(
    register_socket: impl FnOnce() -> io::Result<S> + Send,
    session: ClientSession,
) -> impl Future<Output = ()> + Send
where
    S: AsyncRead + AsyncWrite + Unpin + Send,
{
    // Boxed, because the future would otherwise store a second copy of the captured value.
    let session = Box::new(session);
    async move {
        if let Ok(stream) = register_socket() {
            RespConnection::new(stream, session).serve_requests().await;
        }
    }
}

struct RespConnection<S> {
    stream: S,
    parser: RequestParser,
    input: Option<Box<InputBuffer>>,
    output_backlog: Option<Box<OutputBuffer>>,
    /// The approximate size of the requests whose replies are in `output_backlog`.
    backlog_request_bytes: usize,
    /// `input` may contain complete requests, so execution can continue without a read.
    has_pending_requests: bool,
    /// Delays the next read.
    read_pause: Option<Pin<Box<dyn Future<Output = ()> + Send>>>,
    read_wait: Option<ReadWait>,
    /// Many clients hold unreserved buffers, so this one must keep its own small.
    is_congested: bool,
    /// A read returned EOF or an error.
    is_input_closed: bool,
    /// A write failed. Requests that were already received are still executed.
    is_output_closed: bool,
    /// The stream may have buffered unsent bytes, as TLS does.
    needs_flush: bool,
    /// The last field, because dropping it wakes the clients that wait for the memory of the other fields.
    session: Box<ClientSession>,
}

/// The action after one iteration of the connection loop.
#[derive(PartialEq)]
enum PollAction {
    Continue,
    /// More work is pending, but other connections run first.
    Yield,
    Wait,
    Close,
}

impl<S: AsyncRead + AsyncWrite + Unpin> RespConnection<S> {
    fn new(stream: S, session: Box<ClientSession>) -> Self {
        Self {
            stream,
            session,
            parser: RequestParser::default(),
            input: None,
            output_backlog: None,
            backlog_request_bytes: 0,
            has_pending_requests: false,
            read_pause: None,
            read_wait: None,
            is_congested: false,
            is_input_closed: false,
            is_output_closed: false,
            needs_flush: false,
        }
    }

    async fn serve_requests(&mut self) {
        while poll_fn(|cx| self.poll_connection(cx)).await == PollAction::Yield {
            tokio::task::yield_now().await;
        }
    }

    fn poll_connection(&mut self, cx: &mut Context) -> Poll<PollAction> {
        self.session.client.register_waker(cx.waker());
        with_worker_buffers(|buffers| {
            let mut read_budget_bytes = MAX_READ_BYTES_PER_POLL;
            loop {
                match self.run_iteration(buffers, cx, &mut read_budget_bytes) {
                    PollAction::Continue => {}
                    PollAction::Wait => return Poll::Pending,
                    action => return Poll::Ready(action),
                }
            }
        })
    }

    fn run_iteration(
        &mut self,
        buffers: &mut WorkerBuffers,
        cx: &mut Context,
        read_budget_bytes: &mut usize,
    ) -> PollAction {
        if self.session.client.is_killed() {
            return PollAction::Close;
        }
        // Load this first: requests delayed by a reply barrier must run even if the input is closed.
        let has_reply_barrier = self.session.client.has_reply_barrier();
        self.is_congested = buffers.server.events.clients.is_congested();
        let mut sent_bytes = self.send_backlog(cx);
        if sent_bytes > 0 && self.is_input_backlogged() {
            self.pause_reading(tokio::time::sleep(SLOW_READER_GRACE_PERIOD), cx);
        }
        self.drain_push_queue(buffers);
        let has_resumed = self.resume_command(buffers, cx);
        let mut max_request_bytes = buffers.server.store.budget.get_client_buffer_hard_limit();
        let received_bytes = self.read_input(buffers, cx, &mut max_request_bytes);
        let progress = self.run_requests(buffers, max_request_bytes);
        self.drain_push_queue(buffers);
        sent_bytes += self.send_replies(buffers, cx);
        let has_progressed = received_bytes + sent_bytes + progress.consumed_bytes > 0 || has_resumed;
        if has_progressed {
            self.record_activity(buffers, received_bytes, sent_bytes);
        }
        if self.input.is_some()
            || self.output_backlog.is_some()
            || self.session.is_in_buffer_queue()
            || self.session.client.buffer_usage.needs_update()
        {
            self.report_buffer_usage(buffers, received_bytes + sent_bytes, has_progressed);
        }

        *read_budget_bytes = read_budget_bytes.saturating_sub(received_bytes);
        let should_yield = *read_budget_bytes == 0
            || (received_bytes >= READ_BUFFER_BYTES / 2 && progress.consumed_bytes > 0);
        if progress.is_interrupted || should_yield || sent_bytes >= MAX_BACKLOG_BYTES {
            PollAction::Yield
        } else if has_progressed {
            PollAction::Continue
        } else if !has_reply_barrier && self.is_finished() {
            PollAction::Close
        } else {
            PollAction::Wait
        }
    }

    fn is_finished(&self) -> bool {
        // A blocked command does not keep the connection open: no client would receive what it pops.
        let has_running_command = self.session.suspended_command.is_some() && !self.session.is_blocked();
        (self.session.is_closing || (self.is_input_closed && !has_running_command))
            && self.output_backlog.is_none()
            && !self.needs_flush
    }

    fn is_output_backlogged(&self) -> bool {
        let max_bytes = if self.is_congested { 0 } else { MAX_BACKLOG_BYTES };
        self.output_backlog
            .as_ref()
            .is_some_and(|backlog| backlog.len() >= max_bytes + self.backlog_request_bytes)
    }

    fn is_input_backlogged(&self) -> bool {
        self.has_pending_requests
            && self.input.as_ref().is_some_and(|input| input.get_pending_bytes().len() >= READ_BUFFER_BYTES)
    }

    /// Leaves messages in the push queue while there is a backlog, so that a kill frees them immediately.
    fn drain_push_queue(&mut self, buffers: &mut WorkerBuffers) {
        if self.output_backlog.is_none() {
            self.session.client.drain_push_queue(&mut buffers.pipeline.reply);
        }
    }

    fn resume_command(&mut self, buffers: &mut WorkerBuffers, cx: &mut Context) -> bool {
        let Some(Poll::Ready(continuation)) = self
            .session
            .suspended_command
            .as_mut()
            .map(|suspended_command| suspended_command.future.as_mut().poll(cx))
        else {
            return false;
        };
        buffers.pipeline.resume_command(&buffers.server, &mut self.session, continuation);
        true
    }

    fn run_requests(&mut self, buffers: &mut WorkerBuffers, max_request_bytes: usize) -> PipelineProgress {
        let WorkerBuffers { server, pipeline, input: worker_input, worker_index, .. } = buffers;
        let pending_input = self.input.as_ref().map_or(&worker_input[..], |input| input.get_pending_bytes());
        let must_wait = self.is_output_backlogged() || !self.session.is_ready();
        let mut progress = if pending_input.is_empty() || must_wait {
            PipelineProgress { has_pending_requests: must_wait, ..PipelineProgress::default() }
        } else {
            pipeline.set_congested(self.is_congested);
            pipeline.run_requests(
                server,
                &mut self.session,
                &mut self.parser,
                pending_input,
                max_request_bytes,
            )
        };
        // Backpressure skipped the read, so schedule another iteration to perform it.
        progress.is_interrupted |= self.is_input_backlogged() && !progress.has_pending_requests;
        self.has_pending_requests = progress.has_pending_requests;
        self.backlog_request_bytes += progress.consumed_bytes;
        match (&pending_input[progress.consumed_bytes..], self.input.is_some()) {
            ([], _) => self.input = None,
            (remaining_input, has_own_buffer)
                if !has_own_buffer
                    || (remaining_input.len() <= MAX_COPIED_INPUT_BYTES && progress.consumed_bytes > 0) =>
            {
                // Many clients can each send the start of a request at once. A failure must not lose those bytes.
                let _reservation = (remaining_input.len() > MAX_UNRECLAIMED_INPUT_BYTES)
                    .then(|| reserve_buffer_memory(&server.store, *worker_index, remaining_input.len()));
                self.input = Some(InputBuffer::new(&server.store.budget, remaining_input));
            }
            _ => {
                if let Some(input) = &mut self.input {
                    input.consume_bytes(progress.consumed_bytes);
                }
            }
        }
        progress
    }

    fn record_activity(&self, buffers: &WorkerBuffers, received_bytes: usize, sent_bytes: usize) {
        let server = &buffers.server;
        let client = &self.session.client;
        let traffic = server.stats.get_worker_traffic(buffers.worker_index);
        traffic.received_bytes.add_delta(received_bytes as i64);
        traffic.sent_bytes.add_delta(sent_bytes as i64);
        client.is_idle_timeout_exempt.store(self.session.is_idle_timeout_exempt(), Relaxed);
    }

    /// Reports the buffers to the queue, which releases unused quota and learns whether the client is stalled.
    #[inline(never)]
    fn report_buffer_usage(&self, buffers: &WorkerBuffers, transferred_bytes: usize, has_progressed: bool) {
        let (session, backlog) = (&self.session, self.output_backlog.as_deref());
        buffers.server.events.clients.update_buffer_usage(&session.client, |state| {
            // A large request keeps its reservation while it is suspended. Idle blocked clients are not tracked.
            let suspended_bytes = (session.suspended_command.as_ref())
                .map(|suspended| suspended.get_heap_bytes())
                .filter(|&suspended_bytes| suspended_bytes > READ_BUFFER_BYTES);
            state.input_bytes =
                self.input.as_ref().map_or(0, |input| input.get_heap_bytes()) + suspended_bytes.unwrap_or(0);
            state.output_bytes = backlog.map_or(0, OutputBuffer::len);
            state.output_memory_bytes = backlog.map_or(0, OutputBuffer::get_memory_bytes);
            state.transferred_bytes += transferred_bytes;
            state.is_waiting_for_quota &=
                self.read_wait == Some(ReadWait::Quota) || session.is_in_buffer_queue();
            // A blocking command can wait forever, so a long pipeline behind it counts as stalled.
            let is_waiting_for_server = self.read_wait.is_some()
                || !(session.is_ready()
                    || session.is_closing
                    || (session.is_blocked()
                        && (backlog.is_some() || state.input_bytes > MAX_UNRESERVED_BYTES)));
            let is_waiting_for_peer = !has_progressed && !is_waiting_for_server;
            // This scans the backlog, so it runs once per stall check.
            if backlog.is_none() || (is_waiting_for_peer && !state.has_waited_for_peer) {
                state.removed_value_bytes = backlog.map_or(0, OutputBuffer::sum_removed_value_bytes);
            }
            state.has_waited_for_peer |= is_waiting_for_peer;
        });
    }
}
