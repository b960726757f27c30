//! The segment lifecycle: opened for one writer, sealed, scanned under the segment lock, and freed.

use std::collections::BTreeSet;
use std::io;
use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize};
use std::sync::{Arc, OnceLock};

use crossbeam_utils::CachePadded;
use parking_lot::{Mutex, MutexGuard};

use super::arena::{EXTENT_BYTES, SEGMENT_BYTES, SegmentArena};
use super::record::{RecordHeader, RecordLayout, ValueEncoding};
use crate::memory::{MemoryBudget, MemoryCategory};
use crate::store::segment_metadata::SegmentMetadata;
use crate::sys::cpu::prefetch_address;
use crate::sys::sanitizer::{poison_region, unpoison_region};

pub type SegmentId = u32;

const SEGMENTS_PER_EXTENT: SegmentId = (EXTENT_BYTES / SEGMENT_BYTES) as SegmentId;
/// [`Segment`] descriptors are allocated lazily, in groups of this size.
const SEGMENTS_PER_GROUP: usize = 256;

static NEXT_POOL_ID: AtomicU32 = AtomicU32::new(0);

/// The counters and the lock of one segment. Its records are in the arena.
#[derive(Default)]
#[repr(align(64))]
pub struct Segment {
    /// The total size of the completely written records.
    used_bytes: AtomicU32,
    dead_bytes: AtomicU32,
    /// Every record before this offset is dead, so scans start here.
    scan_offset: AtomicU32,
    is_sealed: AtomicBool,
    /// The records that expire first, in descending order of expiry time. This mutex is the segment lock.
    expiry_queue: Mutex<Vec<ExpiryEntry>>,
    pub metadata: SegmentMetadata,
}

impl Segment {
    pub fn is_sealed(&self) -> bool {
        self.is_sealed.load(Acquire)
    }

    pub fn used_bytes(&self) -> u32 {
        self.used_bytes.load(Acquire)
    }

    pub fn scan_offset(&self) -> u32 {
        self.scan_offset.load(Relaxed)
    }

    /// Returns the total size of the dead records after `scan_offset`.
    pub fn get_garbage_bytes(&self) -> usize {
        self.dead_bytes.load(Relaxed).saturating_sub(self.scan_offset()) as usize
    }

    /// Returns true if the segment is sealed and has no live record, so that it can be freed.
    pub fn is_fully_dead(&self) -> bool {
        self.is_sealed() && self.dead_bytes.load(Acquire) == self.used_bytes()
    }
}

/// An expiry time and a record offset, packed into one integer that sorts by time.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct ExpiryEntry(u64);

impl ExpiryEntry {
    const OFFSET_BITS: u32 = SEGMENT_BYTES.ilog2();
    const MAX_TIME_MS: u64 = u64::MAX >> Self::OFFSET_BITS;

    fn get_time_ms(self) -> u64 {
        self.0 >> Self::OFFSET_BITS
    }

    fn get_record_offset(self) -> usize {
        self.0 as usize % SEGMENT_BYTES
    }
}

/// Allocates segments from the arena and charges them to the memory budget.
pub struct SegmentPool {
    /// Unique in the process. It ties each [`SegmentWriter`] to its pool.
    pool_id: u32,
    pub(super) arena: SegmentArena,
    segment_groups: Box<[OnceLock<Box<[Segment]>>]>,
    /// The number of segments in committed extents.
    segment_count: AtomicU32,
    free_segments: CachePadded<Mutex<FreeSegments>>,
    resident_free_bytes: AtomicUsize,
    pub(super) budget: Arc<MemoryBudget>,
}

#[derive(Default)]
struct FreeSegments {
    /// Still resident and charged, so that a full cache reuses them without a system call.
    resident_ids: Vec<SegmentId>,
    /// Committed, but neither resident nor charged.
    released_ids: BTreeSet<SegmentId>,
}

impl SegmentPool {
    pub(super) fn new(budget: Arc<MemoryBudget>) -> io::Result<Self> {
        let arena = SegmentArena::reserve_address_space(budget.limit_bytes())?;
        let segment_groups = (0..(arena.size_bytes() / SEGMENT_BYTES).div_ceil(SEGMENTS_PER_GROUP))
            .map(|_| OnceLock::new())
            .collect();
        Ok(Self {
            pool_id: NEXT_POOL_ID.fetch_add(1, Relaxed),
            arena,
            segment_groups,
            segment_count: 0.into(),
            free_segments: CachePadded::default(),
            resident_free_bytes: 0.into(),
            budget,
        })
    }

    /// Returns the highest memory limit that the arena supports: 7/8 of its size.
    pub fn get_max_memory_limit(&self) -> usize {
        self.arena.size_bytes() / 8 * 7
    }

    /// Returns the memory of the descriptors of all segments that were used. It is never freed.
    pub fn get_descriptor_bytes(&self) -> usize {
        self.segment_count() as usize * size_of::<Segment>()
    }

    /// Returns the exclusive upper bound of the segment ids.
    pub fn segment_count(&self) -> SegmentId {
        self.segment_count.load(Acquire)
    }

    #[inline]
    pub fn get_segment(&self, id: SegmentId) -> &Segment {
        let group = self.segment_groups[id as usize / SEGMENTS_PER_GROUP]
            .get_or_init(|| (0..SEGMENTS_PER_GROUP).map(|_| Segment::default()).collect());
        &group[id as usize % SEGMENTS_PER_GROUP]
    }

    #[inline]
    pub fn get_record_segment(&self, header: RecordHeader) -> &Segment {
        self.get_segment((self.get_arena_offset(header) / SEGMENT_BYTES) as SegmentId)
    }

    pub fn resident_free_bytes(&self) -> usize {
        self.resident_free_bytes.load(Relaxed)
    }

    /// Returns a writer for an empty segment. It ignores the memory limit: callers reserve memory first.
    pub fn open_segment(&self) -> SegmentWriter {
        loop {
            if let Some(id) = self.free_segments.lock().resident_ids.pop() {
                self.resident_free_bytes.fetch_sub(SEGMENT_BYTES, Relaxed);
                poison_region(self.get_segment_pointer(id), SEGMENT_BYTES);
                return SegmentWriter { pool_id: self.pool_id, id, used_bytes: 0 };
            }
            self.allocate_segments();
        }
    }

    /// Allocates resident free segments up to `target_bytes`, while ample memory is available.
    pub fn preallocate_segments(&self, target_bytes: usize) {
        while self.resident_free_bytes() < target_bytes && self.can_allocate_extent() {
            self.allocate_segments();
        }
    }

    pub fn seal_segment(&self, writer: SegmentWriter) {
        assert!(writer.pool_id == self.pool_id, "the writer belongs to another pool");
        self.get_segment(writer.id).is_sealed.store(true, Release);
    }

    /// Releases one resident free segment to the OS. Returns false if there is none.
    pub fn release_free_segment(&self) -> bool {
        let Some(id) = self.free_segments.lock().resident_ids.pop() else { return false };
        self.resident_free_bytes.fetch_sub(SEGMENT_BYTES, Relaxed);
        unpoison_region(self.get_segment_pointer(id), SEGMENT_BYTES);
        // SAFETY: a free segment has no records, and this one is now in neither free list.
        unsafe { self.arena.release_segment(id as usize * SEGMENT_BYTES) };
        self.free_segments.lock().released_ids.insert(id);
        self.budget.adjust_charge(MemoryCategory::Segments, SEGMENT_BYTES, 0);
        true
    }

    /// Returns `None` if the segment is already locked.
    pub fn try_lock_segment(&self, id: SegmentId) -> Option<SegmentGuard<'_>> {
        let segment = self.get_segment(id);
        Some(SegmentGuard { pool: self, id, segment, expiry_queue: segment.expiry_queue.try_lock()? })
    }

    /// Blocks until the segment is unlocked. The caller must hold no segment or shard lock.
    pub fn wait_until_unlocked(&self, id: SegmentId) {
        drop(self.get_segment(id).expiry_queue.lock());
    }

    /// Marks a record dead after its removal from the index. Its bytes must not be accessed afterwards.
    #[inline]
    pub(super) fn mark_record_dead(&self, header: RecordHeader) {
        let (segment, size_bytes) = (self.get_record_segment(header), header.get_size());
        header.mark_dead();
        segment.dead_bytes.fetch_add(size_bytes as u32, Release);
    }

    #[inline]
    pub(super) fn get_arena_offset(&self, header: RecordHeader) -> usize {
        header.start_pointer.addr() - self.arena.get_pointer(0).addr()
    }

    pub(super) fn contains_record(&self, header: RecordHeader) -> bool {
        header.start_pointer.addr().wrapping_sub(self.arena.get_pointer(0).addr()) < self.arena.size_bytes()
    }

    fn get_segment_pointer(&self, id: SegmentId) -> *mut u8 {
        self.arena.get_pointer(id as usize * SEGMENT_BYTES)
    }

    /// Makes at least one more free segment resident. Page faults are slow, so they occur outside the lock.
    fn allocate_segments(&self) {
        let segment_ids = self.take_released_segments();
        self.budget.adjust_charge(MemoryCategory::Segments, 0, segment_ids.len() * SEGMENT_BYTES);
        self.resident_free_bytes.fetch_add(segment_ids.len() * SEGMENT_BYTES, Relaxed);
        if segment_ids.len() > 1 {
            // SAFETY: `segment_ids` are all the segments of one extent, and they are in neither free list.
            unsafe { self.arena.allocate_huge_page(segment_ids.start as usize * SEGMENT_BYTES) };
        }
        for id in segment_ids.clone() {
            self.arena.populate_segment(id as usize * SEGMENT_BYTES);
        }
        self.free_segments.lock().resident_ids.extend(segment_ids.rev());
    }

    /// Removes a whole extent from the released set if a huge page is justified, and otherwise one segment.
    fn take_released_segments(&self) -> Range<SegmentId> {
        let released_ids = &mut self.free_segments.lock().released_ids;
        if released_ids.is_empty() {
            let first_id = self.segment_count();
            self.arena
                .commit_extent(first_id as usize * SEGMENT_BYTES)
                .expect("committing an arena extent within the memory limit succeeds");
            released_ids.extend(first_id..first_id + SEGMENTS_PER_EXTENT);
            self.segment_count.store(first_id + SEGMENTS_PER_EXTENT, Release);
        }
        let first_id = *released_ids.first().expect("an extent was just added");
        let extent_ids = first_id..first_id + SEGMENTS_PER_EXTENT;
        let is_full_extent = first_id.is_multiple_of(SEGMENTS_PER_EXTENT)
            && released_ids.range(extent_ids.clone()).count() == extent_ids.len();
        let segment_ids =
            if is_full_extent && self.can_allocate_extent() { extent_ids } else { first_id..first_id + 1 };
        for id in segment_ids.clone() {
            released_ids.remove(&id);
        }
        segment_ids
    }

    /// Returns false for a nearly empty or nearly full cache, where a huge page would waste memory.
    fn can_allocate_extent(&self) -> bool {
        self.budget.get_charged_bytes(MemoryCategory::Segments) >= EXTENT_BYTES
            && self.budget.get_available_bytes() > 4 * EXTENT_BYTES as isize
    }
}

impl Drop for SegmentPool {
    fn drop(&mut self) {
        for guard in (0..self.segment_count()).filter_map(|id| self.try_lock_segment(id)) {
            for header in guard
                .iter_records()
                .filter(|header| header.get_encoding() == ValueEncoding::Object && !header.is_dead())
            {
                // SAFETY: a live record owns its object, and `&mut self` excludes other users of the pool.
                drop(unsafe { Box::from_raw(header.get_object_pointer()) });
            }
        }
        // A later mapping may reuse these addresses.
        unpoison_region(self.get_segment_pointer(0), self.segment_count() as usize * SEGMENT_BYTES);
    }
}

/// Exclusive permission to append records to one segment.
pub struct SegmentWriter {
    pool_id: u32,
    id: SegmentId,
    used_bytes: usize,
}

impl SegmentWriter {
    pub fn id(&self) -> SegmentId {
        self.id
    }

    #[inline]
    pub fn has_capacity_for(&self, size_bytes: usize) -> bool {
        self.used_bytes + size_bytes <= SEGMENT_BYTES
    }

    /// Writes the record that `layout` describes and returns its arena offset.
    #[inline]
    pub(super) fn append_record(&mut self, pool: &SegmentPool, layout: &RecordLayout) -> usize {
        assert!(self.pool_id == pool.pool_id, "the writer belongs to another pool");
        assert!(self.has_capacity_for(layout.compute_size()));
        let offset = self.id as usize * SEGMENT_BYTES + self.used_bytes;
        unpoison_region(pool.arena.get_pointer(offset), layout.compute_size());
        // SAFETY: the record fits, and no reader accesses a segment beyond its `used_bytes`.
        unsafe { layout.write_record(pool.arena.get_pointer(offset)) };
        self.used_bytes += layout.compute_size();
        pool.get_segment(self.id).used_bytes.store(self.used_bytes as u32, Release);
        offset
    }
}

/// The segment lock: exclusive permission to scan a segment and to free it.
pub struct SegmentGuard<'a> {
    pool: &'a SegmentPool,
    pub id: SegmentId,
    pub segment: &'a Segment,
    expiry_queue: MutexGuard<'a, Vec<ExpiryEntry>>,
}

impl SegmentGuard<'_> {
    /// Iterates over the records after the scan offset, dead ones included, oldest first.
    pub fn iter_records(&self) -> impl Iterator<Item = RecordHeader<'_>> {
        let mut offset = self.segment.scan_offset() as usize;
        let end_offset = self.segment.used_bytes() as usize;
        std::iter::from_fn(move || {
            // SAFETY: the scan offset, each record's end and `end_offset` are record boundaries.
            let header = (offset < end_offset).then(|| unsafe { self.read_header(offset) })?;
            offset += header.get_size();
            prefetch_address(header.start_pointer.wrapping_add(header.get_size()));
            Some(header)
        })
    }

    /// Returns the offset of `header` in this segment. Panics if the record is in another segment.
    pub fn get_record_offset(&self, header: RecordHeader) -> usize {
        let offset = self.pool.get_arena_offset(header).wrapping_sub(self.id as usize * SEGMENT_BYTES);
        assert!(offset < SEGMENT_BYTES, "the record is in another segment");
        offset
    }

    /// Makes later scans start after `header`. All records up to and including it must be dead.
    pub fn advance_scan_offset(&self, header: RecordHeader) {
        self.segment.scan_offset.store((self.get_record_offset(header) + header.get_size()) as u32, Relaxed);
    }

    /// Rebuilds the expiry queue from the `max_entry_count` records with the earliest `get_expiry_time`.
    /// Returns the earliest expiry time that did not fit.
    pub fn rebuild_expiry_queue(
        &mut self,
        max_entry_count: usize,
        mut get_expiry_time: impl FnMut(RecordHeader) -> Option<u64>,
    ) -> Option<u64> {
        let create_entry = |header: RecordHeader| {
            let time_ms = get_expiry_time(header)?.min(ExpiryEntry::MAX_TIME_MS);
            Some(ExpiryEntry(time_ms << ExpiryEntry::OFFSET_BITS | self.get_record_offset(header) as u64))
        };
        let mut entries: Vec<ExpiryEntry> = self.iter_records().filter_map(create_entry).collect();
        let first_omitted_ms = (entries.len() > max_entry_count)
            .then(|| entries.select_nth_unstable(max_entry_count).1.get_time_ms());
        entries.truncate(max_entry_count);
        entries.sort_unstable_by(|a, b| b.cmp(a));
        *self.expiry_queue = entries.as_slice().to_vec();
        first_omitted_ms
    }

    pub fn peek_expiry_time(&self) -> Option<u64> {
        self.expiry_queue.last().map(|entry| entry.get_time_ms())
    }

    /// Pops the earliest entry of the expiry queue if it is due at `now_ms`, and returns its record.
    pub fn pop_due_record(&mut self, now_ms: u64) -> Option<RecordHeader<'_>> {
        let entry = self.expiry_queue.pop_if(|entry| entry.get_time_ms() <= now_ms)?;
        // SAFETY: the entries are built from this segment's records, and cleared when it is freed.
        Some(unsafe { self.read_header(entry.get_record_offset()) })
    }

    /// Returns the segment to the pool. Panics unless it is [fully dead](Segment::is_fully_dead).
    pub fn free_segment(mut self) {
        assert!(self.segment.is_fully_dead());
        self.segment.is_sealed.store(false, Relaxed);
        for counter in [&self.segment.used_bytes, &self.segment.dead_bytes, &self.segment.scan_offset] {
            counter.store(0, Relaxed);
        }
        *self.expiry_queue = Vec::new();
        poison_region(self.pool.get_segment_pointer(self.id), SEGMENT_BYTES);
        let mut free_segments = self.pool.free_segments.lock();
        free_segments.resident_ids.push(self.id);
        self.pool.resident_free_bytes.fetch_add(SEGMENT_BYTES, Relaxed);
    }

    /// # Safety
    /// A record starts at `offset`.
    unsafe fn read_header(&self, offset: usize) -> RecordHeader<'_> {
        // SAFETY: only this guard can free the segment, and the header borrows the guard.
        unsafe {
            RecordHeader::from_pointer(self.pool.arena.get_pointer(self.id as usize * SEGMENT_BYTES + offset))
        }
    }
}
