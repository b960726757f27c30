//! One reserved address range that contains every segment, so that a record handle is an offset.

use std::io;

use crate::memory::{KIB, MIB};
use crate::sys::mapping::MemoryMapping;
use crate::sys::process::{get_address_space_limit, get_physical_memory_bytes};

pub const SEGMENT_BYTES: usize = 256 * KIB;
/// The size of a huge page, and the unit in which the arena grows.
pub const EXTENT_BYTES: usize = 2 * MIB;
/// The range of a 40-bit record handle.
const MAX_ARENA_BYTES: usize = 1 << 40;

pub struct SegmentArena {
    mapping: MemoryMapping,
}

impl SegmentArena {
    /// Reserves address space, not memory, with enough headroom to raise `limit_bytes` at run time.
    pub fn reserve_address_space(limit_bytes: usize) -> io::Result<Self> {
        let size_bytes = compute_size(limit_bytes, get_physical_memory_bytes(), get_address_space_limit())?;
        let mapping = MemoryMapping::reserve_address_space(size_bytes, EXTENT_BYTES).map_err(|error| {
            io::Error::other(format!("cannot reserve {} MiB of address space: {error}", size_bytes / MIB))
        })?;
        Ok(Self { mapping })
    }

    pub fn size_bytes(&self) -> usize {
        self.mapping.size_bytes()
    }

    #[inline]
    pub fn get_pointer(&self, offset: usize) -> *mut u8 {
        self.mapping.get_pointer(offset)
    }

    /// Makes the extent at `offset` readable and writable. Its pages become resident when written.
    pub fn commit_extent(&self, offset: usize) -> io::Result<()> {
        self.mapping.commit_range(offset, EXTENT_BYTES)?;
        self.mapping.set_huge_pages(offset, EXTENT_BYTES, false);
        Ok(())
    }

    /// Backs the extent at `offset` with one huge page, if the kernel has one. The advice is reverted
    /// immediately, or the kernel would later refill the holes that released segments leave.
    ///
    /// # Safety
    /// The extent is committed, and none of its segments is in use.
    pub unsafe fn allocate_huge_page(&self, offset: usize) {
        self.mapping.set_huge_pages(offset, EXTENT_BYTES, true);
        // SAFETY: the caller guarantees that the byte is writable and unused.
        unsafe { self.get_pointer(offset).write_volatile(0) };
        self.mapping.set_huge_pages(offset, EXTENT_BYTES, false);
    }

    /// Makes the committed segment at `offset` resident. Charged but non-resident memory would mask the same
    /// amount of untracked memory in the RSS, and one call is cheaper than a fault per page.
    pub fn populate_segment(&self, offset: usize) {
        self.mapping.populate_range(offset, SEGMENT_BYTES);
    }

    /// Releases the pages of the segment at `offset` to the OS.
    ///
    /// # Safety
    /// The segment is committed and not in use.
    pub unsafe fn release_segment(&self, offset: usize) {
        // SAFETY: the caller guarantees that the segment is unused. If the call fails, the budget measures the
        // pages as untracked memory.
        unsafe { self.mapping.discard_range(offset, SEGMENT_BYTES) };
    }
}

/// Returns the arena size: twice the larger of `limit_bytes` and `physical_bytes`. Under `ulimit -v` it is capped
/// at 1/3 of the address space, or the minimum for `limit_bytes` if that is larger. The rest is for the heap,
/// which may also grow to `limit_bytes`.
fn compute_size(
    limit_bytes: usize,
    physical_bytes: usize,
    address_space_limit: Option<usize>,
) -> io::Result<usize> {
    let mut size_bytes = limit_bytes.max(physical_bytes).saturating_mul(2).min(MAX_ARENA_BYTES);
    if let Some(address_space_bytes) = address_space_limit {
        // `SegmentPool::get_max_memory_limit` is 7/8 of the arena.
        let min_size_bytes = limit_bytes.div_ceil(7).saturating_mul(8);
        let required_bytes = min_size_bytes.saturating_add(limit_bytes);
        if required_bytes > address_space_bytes {
            return Err(io::Error::other(format!(
                "maxmemory of {} MiB needs over {} MiB of address space, but `ulimit -v` allows {} MiB",
                limit_bytes / MIB,
                required_bytes / MIB,
                address_space_bytes / MIB
            )));
        }
        size_bytes = size_bytes.min(min_size_bytes.max(address_space_bytes / 3));
    }
    Ok(size_bytes.next_multiple_of(EXTENT_BYTES))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn arena_size_fits_address_space_limit() {
        let compute_mib = |limit_mib: usize, address_space_mib: Option<usize>| {
            compute_size(limit_mib * MIB, 8192 * MIB, address_space_mib.map(|mib| mib * MIB))
                .map(|size_bytes| size_bytes / MIB)
        };
        assert_eq!(compute_mib(64, None).unwrap(), 16384);
        assert_eq!(compute_mib(64, Some(3000)).unwrap(), 1000);
        assert_eq!(compute_mib(1400, Some(3000)).unwrap(), 1600);
        assert!(
            compute_mib(1500, Some(3000)).unwrap_err().to_string().contains("`ulimit -v` allows 3000 MiB")
        );
    }
}
