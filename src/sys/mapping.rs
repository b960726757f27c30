//! Anonymous memory mappings.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::io;
use std::ptr::{NonNull, null_mut};

use rustix::mm::{Advice, MapFlags, MprotectFlags, ProtFlags, madvise, mmap_anonymous, mprotect, munmap};

/// An aligned range of address space, inaccessible until committed. Methods that take a range panic if it is out
/// of bounds.
pub struct MemoryMapping {
    start_pointer: NonNull<u8>,
    mapped_bytes: usize,
    /// The first aligned address at or after `start_pointer`. Offsets are relative to it.
    base_pointer: NonNull<u8>,
    size_bytes: usize,
}

// SAFETY: the mapping only returns raw pointers, whose users synchronize their accesses.
unsafe impl Send for MemoryMapping {}
// SAFETY: as above.
unsafe impl Sync for MemoryMapping {}

impl MemoryMapping {
    /// Reserves `size_bytes` of address space at a multiple of `alignment_bytes`, a power of two.
    pub fn reserve_address_space(size_bytes: usize, alignment_bytes: usize) -> io::Result<Self> {
        let mapped_bytes = size_bytes.checked_add(alignment_bytes).ok_or(io::ErrorKind::OutOfMemory)?;
        let flags = MapFlags::PRIVATE | MapFlags::NORESERVE;
        // SAFETY: a new anonymous mapping, at an address that the kernel selects, overlaps nothing.
        let start_pointer = unsafe { mmap_anonymous(null_mut(), mapped_bytes, ProtFlags::empty(), flags) }?;
        let start_pointer = NonNull::new(start_pointer.cast::<u8>()).ok_or(io::ErrorKind::OutOfMemory)?;
        // SAFETY: the offset is below `alignment_bytes`, which were mapped in addition to `size_bytes`.
        let base_pointer = unsafe { start_pointer.add(start_pointer.align_offset(alignment_bytes)) };
        Ok(Self { start_pointer, mapped_bytes, base_pointer, size_bytes })
    }

    #[inline]
    pub fn size_bytes(&self) -> usize {
        self.size_bytes
    }

    #[inline]
    pub fn get_pointer(&self, offset: usize) -> *mut u8 {
        self.base_pointer.as_ptr().wrapping_add(offset)
    }

    /// Makes a range readable and writable. Its pages become resident when written.
    pub fn commit_range(&self, offset: usize, len: usize) -> io::Result<()> {
        let flags = MprotectFlags::READ | MprotectFlags::WRITE;
        // SAFETY: the range is in this mapping, and allowing more access invalidates no reference.
        Ok(unsafe { mprotect(self.check_range(offset, len), len, flags) }?)
    }

    /// Allows or forbids huge pages for a range. It has no effect on a kernel without them.
    pub fn set_huge_pages(&self, offset: usize, len: usize, is_enabled: bool) {
        let advice = if is_enabled { Advice::LinuxHugepage } else { Advice::LinuxNoHugepage };
        // SAFETY: the range is in this mapping, and the advice does not change its contents.
        let _ = unsafe { madvise(self.check_range(offset, len), len, advice) };
    }

    /// Makes a committed range resident. It has no effect before Linux 5.14.
    pub fn populate_range(&self, offset: usize, len: usize) {
        // SAFETY: the range is in this mapping, and the advice does not change its contents.
        let _ = unsafe { madvise(self.check_range(offset, len), len, Advice::LinuxPopulateWrite) };
    }

    /// Releases the pages of a range to the OS, which zeroes it. On failure they stay resident.
    ///
    /// # Safety
    /// Nothing references any page that the range overlaps.
    pub unsafe fn discard_range(&self, offset: usize, len: usize) {
        // SAFETY: the range is in this mapping, and the caller guarantees that its contents are unused.
        let _ = unsafe { madvise(self.check_range(offset, len), len, Advice::LinuxDontNeed) };
    }

    fn check_range(&self, offset: usize, len: usize) -> *mut c_void {
        let size_bytes = self.size_bytes;
        assert!(
            offset.saturating_add(len) <= size_bytes,
            "{len} bytes at offset {offset} exceed the mapping of {size_bytes} bytes"
        );
        self.get_pointer(offset).cast()
    }
}

impl Drop for MemoryMapping {
    fn drop(&mut self) {
        // SAFETY: this is the whole mapping, and pointers into it are valid only while it lives.
        let _ = unsafe { munmap(self.start_pointer.as_ptr().cast(), self.mapped_bytes) };
    }
}
