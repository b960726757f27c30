//! Reads from a client's socket, subject to the buffer queue and to backpressure.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll};

use bytes::BufMut;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite};

use super::input::MIN_READ_BYTES;
use super::worker_buffers::{READ_BUFFER_BYTES, WorkerBuffers};
use super::{MAX_COPIED_INPUT_BYTES, RespConnection};
use crate::clients::{ClientRegistry, MAX_UNRESERVED_BYTES};
use crate::memory::KIB;
use crate::protocol::reserve_buffer_memory;
use crate::store::MemoryPurpose;

/// Extra capacity for the arguments after a large one, such as SET's options.
const TRAILER_BYTES: usize = KIB;
/// Replaces [`MAX_COPIED_INPUT_BYTES`] during congestion, and so bounds the input of each waiting client.
const MAX_CONGESTED_COPY_BYTES: usize = KIB;
const MIN_GROWTH_BYTES: usize = 16 * KIB;

/// What the server makes a connection wait for before it reads.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum ReadWait {
    Quota,
    Compression,
}

/// The next size of a full input buffer.
struct InputGrowth {
    capacity_bytes: usize,
    /// The memory for executing the request.
    working_bytes: usize,
    /// The capacity that completes the request, if it is known.
    final_bytes: Option<usize>,
}

impl<S: AsyncRead + AsyncWrite + Unpin> RespConnection<S> {
    /// Reads into the connection's buffer if that is large, or else into the worker's. Returns the byte count.
    /// Lowers `max_request_bytes` if the current request does not fit in memory, so that it is rejected.
    pub(super) fn read_input(
        &mut self,
        buffers: &mut WorkerBuffers,
        cx: &mut Context,
        max_request_bytes: &mut usize,
    ) -> usize {
        buffers.input.clear();
        if self.read_pause.as_mut().is_some_and(|pause| pause.as_mut().poll(cx).is_pending()) {
            return 0;
        }
        self.read_pause = None;
        let was_waiting = self.read_wait.take().is_some();
        if !self.may_read() {
            return 0;
        }
        let max_copied_bytes =
            if self.is_congested { MAX_CONGESTED_COPY_BYTES } else { MAX_COPIED_INPUT_BYTES };
        if let Some(pending_input) =
            self.input.take_if(|input| input.get_pending_bytes().len() <= max_copied_bytes)
        {
            buffers.input.extend_from_slice(pending_input.get_pending_bytes());
        }
        if (self.input.is_some() || self.session.client.buffer_usage.needs_update())
            && !self.prepare_read(buffers, cx, was_waiting, max_request_bytes)
        {
            return 0;
        }
        let (buffer, max_read_bytes) = match &mut self.input {
            Some(input) => (&mut input.bytes, usize::MAX),
            // The client may have to wait with what it reads here.
            None if self.is_congested => {
                let max_read_bytes = max_copied_bytes + MIN_READ_BYTES - buffers.input.len();
                (&mut buffers.input, max_read_bytes)
            }
            None => (&mut buffers.input, usize::MAX),
        };
        match pin!(self.stream.read_buf(&mut buffer.limit(max_read_bytes))).poll(cx) {
            Poll::Ready(Ok(received_bytes @ 1..)) => received_bytes,
            Poll::Ready(Ok(0) | Err(_)) => {
                self.is_input_closed = true;
                0
            }
            Poll::Pending => 0,
        }
    }

    fn may_read(&self) -> bool {
        // Apply backpressure to a fast sender, unless its replies are backlogged (it may be writing a whole
        // pipeline first) or it is blocked (its disconnection must be detected).
        let is_backlogged =
            self.is_input_backlogged() && !self.is_output_backlogged() && !self.session.is_blocked();
        !(is_backlogged
            || self.is_input_closed
            || self.session.is_closing
            || self.session.is_in_buffer_queue())
    }

    /// Reads nothing until `future` completes.
    pub(super) fn pause_reading(
        &mut self,
        future: impl Future<Output = ()> + Send + 'static,
        cx: &mut Context,
    ) {
        self.read_pause = Some(Box::pin(future));
        self.read_wait = None;
        cx.waker().wake_by_ref();
    }

    /// Reserves the memory that the next read adds to, and grows a full buffer. Returns false if the read must wait.
    fn prepare_read(
        &mut self,
        buffers: &WorkerBuffers,
        cx: &mut Context,
        was_waiting: bool,
        max_request_bytes: &mut usize,
    ) -> bool {
        let (store, clients) = (&buffers.server.store, &buffers.server.events.clients);
        let quota_bytes = *max_request_bytes;
        let transaction_bytes = self.session.client.buffer_usage.transaction_bytes.load(Relaxed);
        let output_bytes = self.output_backlog.as_ref().map_or(0, |backlog| backlog.get_memory_bytes());
        let pending_bytes = self.input.as_ref().map_or(0, |input| input.get_pending_bytes().len());
        if transaction_bytes > MAX_UNRESERVED_BYTES {
            *max_request_bytes = quota_bytes.saturating_sub(transaction_bytes).max(MAX_UNRESERVED_BYTES);
        }
        if (self.has_pending_requests || output_bytes > 0) && pending_bytes + output_bytes >= quota_bytes {
            return false;
        }
        // Queued commands and the replies to a pipeline grow by one read at a time, and are reserved afterwards.
        let is_accumulating =
            transaction_bytes + output_bytes.min(self.backlog_request_bytes) > MAX_UNRESERVED_BYTES;
        let Some(growth) = self.plan_growth(clients, quota_bytes.saturating_sub(output_bytes)) else {
            return !is_accumulating || self.try_reserve_quota(clients, 0, None);
        };

        let expected_bytes = self.parser.get_expected_bytes();
        if !was_waiting
            && expected_bytes > READ_BUFFER_BYTES
            && store.is_compression_backlogged(expected_bytes)
        {
            let store = Arc::clone(store);
            self.pause_reading(async move { store.wait_for_compression(expected_bytes).await }, cx);
            self.read_wait = Some(ReadWait::Compression);
            return false;
        }
        let InputGrowth { capacity_bytes, working_bytes, final_bytes } = growth;
        let heap_bytes = self.input.as_ref().map_or(0, |input| input.get_heap_bytes());
        let to_additional_bytes = |size_bytes: usize| (size_bytes + working_bytes).saturating_sub(heap_bytes);
        let final_bytes = final_bytes.filter(|_| !is_accumulating).map(to_additional_bytes);
        let additional_bytes = to_additional_bytes(capacity_bytes);
        if !self.try_reserve_quota(clients, additional_bytes, final_bytes) {
            return false;
        }

        // The old buffer stays charged until it is freed, so the whole new one needs memory.
        let required_bytes = capacity_bytes + working_bytes;
        let reservation = reserve_buffer_memory(store, buffers.worker_index, required_bytes);
        if reservation.is_err() && capacity_bytes > READ_BUFFER_BYTES {
            match clients.requeue_client(
                &self.session.client,
                store,
                required_bytes,
                MemoryPurpose::Temporary,
            ) {
                Some(_) => {
                    self.read_wait = Some(ReadWait::Quota);
                    // The queue wakes no client whose request it grants at once.
                    if !self.session.client.buffer_usage.get_state().is_waiting_for_quota {
                        cx.waker().wake_by_ref();
                    }
                }
                None => *max_request_bytes = pending_bytes,
            }
            return false;
        }
        if let Some(input) = &mut self.input {
            input.resize_buffer(capacity_bytes, working_bytes);
        }
        true
    }

    fn try_reserve_quota(
        &mut self,
        clients: &ClientRegistry,
        additional_bytes: usize,
        final_bytes: Option<usize>,
    ) -> bool {
        let is_granted = clients.try_reserve_buffer(&self.session.client, additional_bytes, final_bytes);
        self.read_wait = (!is_granted).then_some(ReadWait::Quota);
        is_granted
    }

    /// Returns the next size of the input buffer, which exceeds `max_bytes` by at most one read, or `None` if the
    /// buffer is not full.
    fn plan_growth(&self, clients: &ClientRegistry, max_bytes: usize) -> Option<InputGrowth> {
        let pending_input = self.input.as_ref().filter(|input| input.is_full())?.get_pending_bytes();
        let pending_bytes = pending_input.len();
        let announced_bytes = Some(self.parser.get_expected_bytes())
            .filter(|&expected_bytes| expected_bytes > pending_bytes && !self.has_pending_requests)
            .map(|expected_bytes| expected_bytes + TRAILER_BYTES);
        let final_bytes = announced_bytes.filter(|_| self.parser.is_in_last_value(pending_input));
        let step_bytes = announced_bytes
            .map_or(0, |announced_bytes| clients.compute_buffer_capacity(pending_bytes, announced_bytes))
            .max(pending_bytes + MIN_GROWTH_BYTES);
        let capacity_bytes = match final_bytes {
            Some(final_bytes) => step_bytes.min(final_bytes),
            None => step_bytes.max(pending_bytes + pending_bytes / 2),
        };
        let working_bytes = self.parser.estimate_working_bytes(capacity_bytes);
        let max_capacity_bytes =
            max_bytes.saturating_sub(working_bytes).max(pending_bytes) + READ_BUFFER_BYTES;
        Some(InputGrowth {
            capacity_bytes: capacity_bytes.min(max_capacity_bytes),
            working_bytes,
            final_bytes,
        })
    }
}
