//! Buffers appended values into blocks, which the writer thread writes one at a time.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::{Condvar, Mutex, MutexGuard};
use tokio::sync::Notify;

use super::block_allocator::BlockAllocator;
use super::buffer::AlignedBuffer;
use super::file::WRITE_ALIGNMENT_BYTES;
use super::{DISK_BLOCK_BYTES, SharedDiskState};
use crate::memory::{MIB, MemoryBudget};
use crate::store::stub::DiskExtent;

/// If no block write completes within this timeout, appends stop waiting until one does.
const WRITE_TIMEOUT: Duration = Duration::from_secs(2);
/// One buffer is filled while the other is written.
pub const MIN_WRITE_BUFFER_COUNT: usize = 2;

pub struct BlockLog {
    state: Mutex<BlockLogState>,
    block_sealed: Condvar,
    block_written: Condvar,
    reclaim_requested: Condvar,
    is_backlogged: AtomicBool,
    backlog_cleared: Notify,
}

struct BlockLogState {
    allocator: BlockAllocator,
    open_block: Option<PendingBlock<AlignedBuffer>>,
    /// The write queue. The front block is being written.
    sealed_blocks: VecDeque<PendingBlock<Arc<AlignedBuffer>>>,
    free_buffers: Vec<AlignedBuffer>,
    is_stalled: bool,
    is_closed: bool,
}

#[derive(Clone)]
struct PendingBlock<B> {
    block_index: u32,
    buffer: B,
    used_bytes: usize,
}

fn compute_buffer_count(budget: &MemoryBudget) -> usize {
    (budget.limit_bytes() / (32 * MIB)).clamp(MIN_WRITE_BUFFER_COUNT, 16)
}

fn allocate_buffer(budget: &Arc<MemoryBudget>) -> AlignedBuffer {
    let mut buffer = AlignedBuffer::new(budget, DISK_BLOCK_BYTES, WRITE_ALIGNMENT_BYTES);
    // Zeroed pages are not resident yet, so their charge would mask as much untracked memory.
    buffer.fill(u8::MAX);
    buffer
}

impl BlockLog {
    pub fn new(budget: &Arc<MemoryBudget>, block_count: u32, recovered_blocks: &[u32]) -> Self {
        let free_buffers = (0..compute_buffer_count(budget)).map(|_| allocate_buffer(budget)).collect();
        let state = BlockLogState {
            allocator: BlockAllocator::new(block_count, recovered_blocks),
            open_block: None,
            sealed_blocks: VecDeque::new(),
            free_buffers,
            is_stalled: false,
            is_closed: false,
        };
        Self {
            state: Mutex::new(state),
            block_sealed: Condvar::new(),
            block_written: Condvar::new(),
            reclaim_requested: Condvar::new(),
            is_backlogged: AtomicBool::new(false),
            backlog_cleared: Notify::new(),
        }
    }

    /// Frees or allocates buffers if the memory limit has changed. A buffer that is in use is left for a later call.
    pub fn fit_buffers_to_limit(&self, budget: &Arc<MemoryBudget>) {
        let mut state = self.state.lock();
        let used_count = usize::from(state.open_block.is_some()) + state.sealed_blocks.len();
        let max_free_count = compute_buffer_count(budget).saturating_sub(used_count);
        state.free_buffers.truncate(max_free_count);
        if state.free_buffers.len() < max_free_count
            && budget.get_available_bytes() > DISK_BLOCK_BYTES as isize
        {
            state.free_buffers.push(allocate_buffer(budget));
        }
        self.notify_waiters(&state);
    }

    pub fn update_allocator<T>(&self, update: impl FnOnce(&mut BlockAllocator) -> T) -> T {
        let mut state = self.state.lock();
        let result = update(&mut state.allocator);
        self.notify_waiters(&state);
        result
    }

    /// Appends `bytes` and adds their locations, retained for the caller, to `extents`. Returns false if they did not
    /// all fit. It blocks only if every buffer is full, which callers avoid by checking [`Self::is_backlogged`].
    pub fn append_bytes(&self, mut bytes: &[u8], extents: &mut Vec<DiskExtent>, is_rewrite: bool) -> bool {
        let mut state = self.state.lock();
        while !bytes.is_empty() && self.ensure_open_block(&mut state, is_rewrite) {
            let BlockLogState { open_block: Some(open_block), allocator, .. } = &mut *state else { break };
            let part = bytes
                .split_off(..bytes.len().min(DISK_BLOCK_BYTES - open_block.used_bytes))
                .unwrap_or_default();
            let extent = DiskExtent {
                block_index: open_block.block_index,
                offset: open_block.used_bytes as u32,
                len: part.len() as u32,
            };
            open_block.buffer[extent.to_range()].copy_from_slice(part);
            open_block.used_bytes += part.len();
            allocator.retain_extent(extent);
            match extents.last_mut() {
                Some(last_extent)
                    if last_extent.block_index == extent.block_index
                        && last_extent.to_range().end == extent.to_range().start =>
                {
                    last_extent.len += extent.len
                }
                _ => extents.push(extent),
            }
            if open_block.used_bytes == DISK_BLOCK_BYTES {
                self.seal_block(&mut state);
            }
        }
        self.notify_waiters(&state);
        bytes.is_empty()
    }

    /// Retains `extent`. If its block is not written yet, copies its bytes to `output` and returns true.
    pub fn retain_and_copy_extent(&self, extent: DiskExtent, output: &mut [u8]) -> bool {
        let mut state = self.state.lock();
        state.allocator.retain_extent(extent);
        let open_block =
            state.open_block.iter().map(|open_block| (open_block.block_index, &open_block.buffer));
        let mut unwritten_blocks = open_block.chain(
            state.sealed_blocks.iter().map(|sealed_block| (sealed_block.block_index, &*sealed_block.buffer)),
        );
        unwritten_blocks
            .find(|(block_index, _)| *block_index == extent.block_index)
            .map(|(_, bytes)| output.copy_from_slice(&bytes[extent.to_range()]))
            .is_some()
    }

    /// Seals the open block and waits until every queued block write has completed or failed.
    pub fn flush_blocks(&self) {
        let mut state = self.state.lock();
        self.seal_block(&mut state);
        self.block_written.wait_while(&mut state, |state| !state.sealed_blocks.is_empty());
    }

    #[inline]
    pub fn is_backlogged(&self) -> bool {
        self.is_backlogged.load(Relaxed)
    }

    pub async fn wait_for_backlog(&self) {
        let notified = self.backlog_cleared.notified();
        if self.is_backlogged() {
            notified.await;
        }
    }

    /// Waits up to `timeout` for a request to reclaim blocks. Returns true if there is one.
    pub fn wait_for_reclaim_request(&self, timeout: Duration) -> bool {
        let mut state = self.state.lock();
        self.reclaim_requested.wait_while_for(
            &mut state,
            |state| state.allocator.requested_block_count.is_none(),
            timeout,
        );
        state.allocator.requested_block_count.is_some()
    }

    pub fn stop_writer(&self) {
        self.state.lock().is_closed = true;
        self.block_sealed.notify_all();
    }

    /// Opens a block unless one is open. Returns false if no block or buffer is available.
    fn ensure_open_block(&self, state: &mut MutexGuard<BlockLogState>, is_rewrite: bool) -> bool {
        let must_wait = |state: &mut BlockLogState| {
            state.open_block.is_none() && state.free_buffers.is_empty() && !state.is_stalled
        };
        if self.block_written.wait_while_for(state, must_wait, WRITE_TIMEOUT).timed_out() {
            tracing::error!(
                "disk tier write timed out after {WRITE_TIMEOUT:?}; evicting instead of demoting"
            );
            state.is_stalled = true;
        }
        if state.open_block.is_none() && !state.free_buffers.is_empty() {
            let block_index = state.allocator.allocate_block(is_rewrite);
            state.open_block = block_index.and_then(|block_index| {
                Some(PendingBlock { block_index, buffer: state.free_buffers.pop()?, used_bytes: 0 })
            });
        }
        state.open_block.is_some()
    }

    fn seal_block(&self, state: &mut BlockLogState) {
        if let Some(PendingBlock { block_index, mut buffer, used_bytes }) = state.open_block.take() {
            // The last page is written in full, and a reused buffer holds older, possibly deleted values there.
            buffer[used_bytes..used_bytes.next_multiple_of(WRITE_ALIGNMENT_BYTES)].fill(0);
            state.sealed_blocks.push_back(PendingBlock { block_index, buffer: Arc::new(buffer), used_bytes });
            self.block_sealed.notify_one();
        }
    }

    /// Updates the backlog flag after a state change, and wakes the waiters that it affects.
    fn notify_waiters(&self, state: &BlockLogState) {
        let is_backlogged =
            !state.is_stalled && (state.free_buffers.is_empty() || state.allocator.is_backlogged());
        if is_backlogged != self.is_backlogged() {
            self.is_backlogged.store(is_backlogged, Relaxed);
            self.backlog_cleared.notify_waiters();
        }
        if state.allocator.requested_block_count.is_some() {
            self.reclaim_requested.notify_one();
        }
    }
}

impl SharedDiskState {
    pub(super) fn release_extents(&self, extents: impl IntoIterator<Item = DiskExtent>) {
        self.log.update_allocator(|allocator| {
            for extent in extents {
                allocator.release_extent(extent);
            }
        });
    }

    pub(super) fn run_writer_loop(&self) {
        let (log, counters) = (&self.log, &self.counters);
        let mut state = log.state.lock();
        loop {
            log.block_sealed
                .wait_while(&mut state, |state| state.sealed_blocks.is_empty() && !state.is_closed);
            let Some(PendingBlock { block_index, buffer, used_bytes }) = state.sealed_blocks.front().cloned()
            else {
                return;
            };
            let write_result = MutexGuard::unlocked(&mut state, || {
                self.file.write_block(block_index, &buffer, used_bytes).map_err(|error| {
                    let message =
                        format!("disk tier write failed, discarding the values of block {block_index}");
                    self.report_error(&counters.write_error_count, &message, &error)
                })
            });
            counters.bytes_written.fetch_add(write_result.unwrap_or(0) as u64, Relaxed);
            state.sealed_blocks.pop_front();
            state.free_buffers.extend(Arc::into_inner(buffer));
            state.allocator.complete_write(block_index, write_result.is_ok());
            state.is_stalled = false;
            log.notify_waiters(&state);
            log.block_written.notify_all();
        }
    }
}
