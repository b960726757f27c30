//! Writes replies to the socket, and keeps the unsent remainder as a backlog.

use std::io::ErrorKind;
use std::pin::Pin;
use std::task::{Context, Poll};

use tokio::io::{AsyncRead, AsyncWrite};

use super::worker_buffers::WorkerBuffers;
use super::{MAX_BACKLOG_BYTES, RespConnection};
use crate::protocol::reserve_buffer_memory;
use crate::resp::OutputBuffer;

impl<S: AsyncRead + AsyncWrite + Unpin> RespConnection<S> {
    pub(super) fn send_backlog(&mut self, cx: &mut Context) -> usize {
        let Some(mut backlog) = self.output_backlog.take_if(|_| !self.session.client.has_reply_barrier())
        else {
            return 0;
        };
        let sent_bytes = self.write_output(&mut backlog, cx);
        self.output_backlog = Some(backlog).filter(|backlog| !backlog.is_empty());
        sent_bytes
    }

    /// Sends this iteration's replies and moves the remainder to the backlog. Returns the bytes sent.
    pub(super) fn send_replies(&mut self, buffers: &mut WorkerBuffers, cx: &mut Context) -> usize {
        let reply = &mut buffers.pipeline.reply;
        let store = &buffers.server.store;
        // A client that receives the reply to a list push must observe that blocked clients have already popped.
        let may_send = self.output_backlog.is_none() && !self.session.client.has_reply_barrier();
        let sent_bytes = if may_send { self.write_output(reply, cx) } else { 0 };
        if !reply.is_empty() {
            let retained_bytes = reply.len().min(MAX_BACKLOG_BYTES);
            self.output_backlog
                .get_or_insert_with(|| Box::new(OutputBuffer::new(&store.budget)))
                .append(reply);
            if reserve_buffer_memory(store, buffers.worker_index, retained_bytes).is_err() {
                buffers.server.events.clients.enforce_memory_limit();
            }
        }
        sent_bytes
    }

    /// Writes until the socket is full or the per-call limit is reached. Returns the bytes sent.
    fn write_output(&mut self, output: &mut OutputBuffer, cx: &mut Context) -> usize {
        let mut sent_bytes = 0;
        while !output.is_empty() && !self.is_output_closed && sent_bytes < 4 * MAX_BACKLOG_BYTES {
            let stream = Pin::new(&mut self.stream);
            let write_result = output.send_bytes(|slices| {
                let poll_result = match slices {
                    [slice] => stream.poll_write(cx, slice),
                    _ => stream.poll_write_vectored(cx, slices),
                };
                if let Poll::Ready(result) = poll_result { result } else { Err(ErrorKind::WouldBlock.into()) }
            });
            match write_result {
                Ok(written_bytes @ 1..) => sent_bytes += written_bytes,
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                Ok(0) | Err(_) => self.is_output_closed = true,
            }
        }
        if self.is_output_closed {
            output.clear();
        }
        self.needs_flush =
            (sent_bytes > 0 || self.needs_flush) && Pin::new(&mut self.stream).poll_flush(cx).is_pending();
        self.backlog_request_bytes =
            if output.is_empty() { 0 } else { self.backlog_request_bytes.saturating_sub(sent_bytes) };
        sent_bytes
    }
}
