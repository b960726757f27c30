//! Buffers that all connections of a worker thread share, so that an idle connection owns none.

use std::cell::RefCell;
use std::sync::Arc;

use crate::command::{RequestPipeline, ServerState};
use crate::memory::KIB;

pub const READ_BUFFER_BYTES: usize = 64 * KIB;

/// The buffers that a connection borrows while it is polled.
pub struct WorkerBuffers {
    pub worker_index: usize,
    pub server: Arc<ServerState>,
    pub pipeline: RequestPipeline,
    pub input: Vec<u8>,
}

thread_local! {
    static WORKER_BUFFERS: RefCell<Option<WorkerBuffers>> = const { RefCell::new(None) };
}

pub fn with_worker_buffers<T>(operation: impl FnOnce(&mut WorkerBuffers) -> T) -> T {
    WORKER_BUFFERS
        .with_borrow_mut(|buffers| operation(buffers.as_mut().expect("connections run on worker threads")))
}

/// Returns the index of this thread's worker. A connection can move to another worker between polls.
pub fn get_worker_index() -> usize {
    with_worker_buffers(|buffers| buffers.worker_index)
}

/// Allocates the current thread's buffers. It must be called before the thread polls a connection.
pub fn install_worker_buffers(server: &Arc<ServerState>, worker_index: usize) {
    WORKER_BUFFERS.set(Some(WorkerBuffers {
        worker_index,
        server: Arc::clone(server),
        pipeline: RequestPipeline::new(server, worker_index),
        input: Vec::with_capacity(READ_BUFFER_BYTES),
    }));
}
