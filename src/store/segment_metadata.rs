//! The queue that a segment belongs to, and its state for eviction, expiry and garbage collection.

use std::sync::atomic::Ordering::{AcqRel, Relaxed};
use std::sync::atomic::{AtomicU8, AtomicU16, AtomicU32, AtomicU64};

use crate::codec;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EvictionQueue {
    /// New values, uncompressed.
    Window,
    /// Frequently used values, uncompressed.
    HotUncompressed,
    /// Keys that have not been used since they were written.
    Small,
    /// Keys that have been used since they were written.
    Main,
    /// Keys that the policy protects from eviction.
    NonEvictable,
    /// With a disk tier, the keys that would have been evicted: stubs, and values too small to move.
    Demoted,
}

impl EvictionQueue {
    pub const ALL: [Self; 6] =
        [Self::Window, Self::HotUncompressed, Self::Small, Self::Main, Self::NonEvictable, Self::Demoted];

    pub fn may_hold_stubs(self) -> bool {
        matches!(self, Self::Demoted | Self::NonEvictable)
    }

    pub fn is_uncompressed(self) -> bool {
        matches!(self, Self::Window | Self::HotUncompressed)
    }
}

#[derive(Default)]
pub struct SegmentMetadata {
    queue: AtomicU8,
    /// Orders the segments of a queue; the oldest has the lowest number.
    pub sequence_number: AtomicU64,
    /// For an open segment, its used bytes when it last moved to the tail. Later records are too new to scan.
    pub eligible_offset: AtomicU32,
    /// The codec generation when the segment was opened.
    pub codec_generation: AtomicU32,
    /// A bit for each dictionary that its frames may reference.
    pub dictionary_mask: AtomicU64,
    /// When the last record was appended, or `u64::MAX` while the segment is open.
    pub sealed_at_ms: AtomicU64,
    /// When the sweeper must next scan the segment.
    pub next_scan_at_ms: AtomicU64,
    /// The earliest time in the segment's expiry queue.
    pub next_expiry_at_ms: AtomicU64,
    /// A bit for each flushed database whose records it may still hold.
    pub flushed_database_mask: AtomicU16,
}

impl SegmentMetadata {
    #[inline]
    pub fn queue(&self) -> EvictionQueue {
        EvictionQueue::ALL[usize::from(self.queue.load(Relaxed))]
    }

    /// Initializes the metadata of a segment that was just opened in `queue`.
    pub fn reset_fields(&self, queue: EvictionQueue, codec_generation: u32) {
        self.queue.store(queue as u8, Relaxed);
        self.eligible_offset.store(0, Relaxed);
        self.dictionary_mask.store(0, Relaxed);
        self.codec_generation.store(codec_generation, Relaxed);
        self.sealed_at_ms.store(u64::MAX, Relaxed);
        self.next_scan_at_ms.store(u64::MAX, Relaxed);
        self.next_expiry_at_ms.store(u64::MAX, Relaxed);
    }

    /// Schedules a sweep at or before `time_ms`. It is always a read-modify-write, so that either a concurrent scan
    /// sees the new record, or `time_ms` stays scheduled.
    #[inline]
    pub fn schedule_scan(&self, time_ms: u64) {
        self.next_scan_at_ms.fetch_min(time_ms, AcqRel);
    }

    /// Like [`schedule_scan`](Self::schedule_scan), for a record that every scan already visits. Its shard lock orders
    /// this call with a scan, so a load suffices to check that one is scheduled early enough.
    #[inline]
    pub fn schedule_rescan(&self, time_ms: u64) {
        if time_ms < self.next_scan_at_ms.load(Relaxed) {
            self.schedule_scan(time_ms);
        }
    }

    #[inline]
    pub fn record_frame_dictionary(&self, frame: &[u8]) {
        self.dictionary_mask.fetch_or(codec::get_dictionary_mask(frame), AcqRel);
    }
}
