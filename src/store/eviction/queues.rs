//! The eviction queues, each a sequence of segments from oldest to newest.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicIsize, Ordering::Relaxed};

use parking_lot::Mutex;

use crate::codec::SharedCodecState;
use crate::store::raw::{SEGMENT_BYTES, SegmentGuard, SegmentId, SegmentPool, SegmentWriter, ValueEncoding};
use crate::store::segment_metadata::{EvictionQueue, SegmentMetadata};

impl EvictionQueue {
    /// Returns the queue to use instead of this one for `encoding`. Stubs must be in `Demoted` or `NonEvictable`,
    /// the only queues that the disk tier searches.
    pub fn select_for_encoding(self, encoding: ValueEncoding) -> Self {
        if encoding == ValueEncoding::OnDisk && self != Self::NonEvictable { Self::Demoted } else { self }
    }
}

#[derive(Default)]
pub struct EvictionQueues {
    order: Mutex<SegmentOrder>,
    /// For each queue, the size of its sealed segments and of its records' heap objects.
    queue_bytes: [AtomicIsize; EvictionQueue::ALL.len()],
    open_segment_bytes: AtomicIsize,
}

#[derive(Default)]
struct SegmentOrder {
    by_sequence_number: [BTreeMap<u64, SegmentId>; EvictionQueue::ALL.len()],
    last_sequence_number: u64,
}

impl SegmentOrder {
    fn remove(&mut self, metadata: &SegmentMetadata) {
        self.by_sequence_number[metadata.queue() as usize].remove(&metadata.sequence_number.swap(0, Relaxed));
    }

    fn move_segment_to_tail(&mut self, segment_id: SegmentId, metadata: &SegmentMetadata) {
        self.remove(metadata);
        self.last_sequence_number += 1;
        metadata.sequence_number.store(self.last_sequence_number, Relaxed);
        self.by_sequence_number[metadata.queue() as usize].insert(self.last_sequence_number, segment_id);
    }
}

/// The result of searching for a queue's oldest records.
pub enum OldestSegment<'a> {
    /// The locked segment, and the offset before which its records may be scanned.
    Found(SegmentGuard<'a>, usize),
    /// Other threads have locked every segment that has eligible records. This is the oldest of them.
    Busy(SegmentId),
    Empty,
}

/// A sealed segment and its sequence number, so that a context can resume it without the shared `order` lock.
#[derive(Clone, Copy, Default)]
pub struct QueueCursor(Option<(SegmentId, u64)>);

impl QueueCursor {
    fn try_lock_segment(self, pool: &SegmentPool) -> Option<SegmentGuard<'_>> {
        let (segment_id, sequence_number) = self.0?;
        pool.try_lock_segment(segment_id)
            .filter(|guard| guard.segment.metadata.sequence_number.load(Relaxed) == sequence_number)
    }
}

impl EvictionQueues {
    pub fn get_queue_bytes(&self, queue: EvictionQueue) -> isize {
        self.queue_bytes[queue as usize].load(Relaxed)
    }

    pub fn get_open_segment_bytes(&self) -> isize {
        self.open_segment_bytes.load(Relaxed)
    }

    pub fn add_bytes(&self, queue: EvictionQueue, delta_bytes: isize) {
        self.queue_bytes[queue as usize].fetch_add(delta_bytes, Relaxed);
    }

    /// Returns `open_writer`, after replacing its segment with a new one in `queue` if `record_bytes` do not fit.
    #[inline]
    pub fn get_segment_writer<'a>(
        &self,
        pool: &SegmentPool,
        codecs: &SharedCodecState,
        queue: EvictionQueue,
        open_writer: &'a mut Option<SegmentWriter>,
        record_bytes: usize,
        now_ms: u64,
    ) -> &'a mut SegmentWriter {
        if let Some(full_writer) = open_writer.take_if(|writer| !writer.has_capacity_for(record_bytes)) {
            self.seal_segment(pool, full_writer, now_ms);
        }
        open_writer.get_or_insert_with(|| self.open_segment(pool, codecs, queue))
    }

    #[cold]
    fn open_segment(
        &self,
        pool: &SegmentPool,
        codecs: &SharedCodecState,
        queue: EvictionQueue,
    ) -> SegmentWriter {
        let writer = pool.open_segment();
        self.open_segment_bytes.fetch_add(SEGMENT_BYTES as isize, Relaxed);
        let metadata = &pool.get_segment(writer.id()).metadata;
        metadata.reset_fields(queue, codecs.get_generation());
        self.order.lock().move_segment_to_tail(writer.id(), metadata);
        writer
    }

    #[cold]
    pub fn seal_segment(&self, pool: &SegmentPool, writer: SegmentWriter, now_ms: u64) {
        let metadata = &pool.get_segment(writer.id()).metadata;
        metadata.sealed_at_ms.store(now_ms, Relaxed);
        let mut order = self.order.lock();
        order.move_segment_to_tail(writer.id(), metadata);
        self.add_bytes(metadata.queue(), SEGMENT_BYTES as isize);
        self.open_segment_bytes.fetch_sub(SEGMENT_BYTES as isize, Relaxed);
        pool.seal_segment(writer);
    }

    /// Locks the oldest segment of `queue` that has eligible records. Open segments are included, because a few
    /// records can reference gigabytes of heap objects.
    pub fn lock_oldest_segment<'a>(
        &self,
        pool: &'a SegmentPool,
        queue: EvictionQueue,
        cursor: &mut QueueCursor,
    ) -> OldestSegment<'a> {
        if let Some(guard) = cursor.try_lock_segment(pool) {
            return OldestSegment::Found(guard, usize::MAX);
        }
        let mut order = self.order.lock();
        let newest_sequence_number = order.last_sequence_number;
        let mut visited_sequence_number = 0;
        let mut busy_segment_id = None;
        while let Some((&sequence_number, &segment_id)) =
            order.by_sequence_number[queue as usize].range(visited_sequence_number + 1..).next()
        {
            visited_sequence_number = sequence_number;
            let segment = pool.get_segment(segment_id);
            let end_offset =
                if segment.is_sealed() { u32::MAX } else { segment.metadata.eligible_offset.load(Relaxed) };
            if segment.scan_offset() < end_offset {
                match pool.try_lock_segment(segment_id) {
                    Some(guard) => {
                        *cursor = QueueCursor(segment.is_sealed().then_some((segment_id, sequence_number)));
                        return OldestSegment::Found(guard, end_offset as usize);
                    }
                    None => busy_segment_id = busy_segment_id.or(Some(segment_id)),
                }
            } else if sequence_number <= newest_sequence_number {
                segment.metadata.eligible_offset.store(segment.used_bytes(), Relaxed);
                order.move_segment_to_tail(segment_id, &segment.metadata);
            }
        }
        busy_segment_id.map_or(OldestSegment::Empty, OldestSegment::Busy)
    }

    /// Unlocks the segment of `guard`, and frees it if it has no live record.
    pub fn release_segment(&self, guard: SegmentGuard) {
        if guard.segment.is_fully_dead() {
            self.order.lock().remove(&guard.segment.metadata);
            self.add_bytes(guard.segment.metadata.queue(), -(SEGMENT_BYTES as isize));
            guard.free_segment();
        }
    }
}
